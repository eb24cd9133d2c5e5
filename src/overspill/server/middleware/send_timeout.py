"""Ends a request whose client has stopped reading the response."""

import asyncio

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from overspill.server.errors import ClientDisconnectedError

SEND_TIMEOUT_S = 60


class SendTimeoutMiddleware:
    """Raises `ClientDisconnectedError` if one `send` waits `SEND_TIMEOUT_S` for the write buffer to drain."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_timeout(message: Message) -> None:
            try:
                async with asyncio.timeout(SEND_TIMEOUT_S):
                    await send(message)
            except TimeoutError:
                raise ClientDisconnectedError from None

        await self._app(scope, receive, send_with_timeout)
