"""Cancels a request's handler when its client disconnects."""

import asyncio

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from overspill.server.middleware.replay import prepend_message


class DisconnectMiddleware:
    """Runs the handler in a task, and cancels that task on `http.disconnect`.

    Starlette does this only for streaming responses. This also covers a request that is queued or not streamed.
    It must run after `BodyLimitMiddleware`, which delivers the whole body as one message. The only message that can
    follow is `http.disconnect`.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        handler_receive = prepend_message(await receive(), _wait_forever)
        handler_task = asyncio.ensure_future(self._app(scope, handler_receive, send))
        disconnect_task = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([handler_task, disconnect_task], return_when=asyncio.FIRST_COMPLETED)
            if handler_task.done():
                handler_task.result()  # Raises the handler's exception, if any.
        finally:
            handler_task.cancel()
            disconnect_task.cancel()


async def _wait_forever() -> Message:
    """The handler never receives the disconnect message, because it is cancelled instead."""
    return await asyncio.Future[Message]()
