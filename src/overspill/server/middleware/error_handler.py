"""Converts exceptions to error responses in the format of the request's API protocol."""

import asyncio
from collections.abc import Sequence

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from overspill.server.api_protocol import ApiProtocol, select_protocol
from overspill.server.errors import ApiError, ClientDisconnectedError, convert_to_api_error
from overspill.server.json_response import make_json_response
from overspill.server.middleware.response_recorder import get_log_record


class ErrorHandlerMiddleware:
    """Catches every exception. If one reached uvicorn, it would log the message, which may quote a prompt."""

    def __init__(self, app: ASGIApp, protocols: Sequence[ApiProtocol]) -> None:
        self._app = app
        self._protocols = protocols

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_response_started = False

        async def send_and_record(message: Message) -> None:
            nonlocal has_response_started
            has_response_started = True
            await send(message)

        async def send_error(error: ApiError) -> None:
            get_log_record(scope).record_error(error)
            if has_response_started:  # The status has been sent. uvicorn closes the connection instead.
                return
            body = select_protocol(self._protocols, scope).format_error(error)
            response = make_json_response(body, error.status_code, error.headers)
            await response(scope, receive, send)

        try:
            await self._app(scope, receive, send_and_record)
        except ClientDisconnectedError:
            pass
        except asyncio.CancelledError:  # uvicorn cancels the requests that are still running after --drain seconds.
            await send_error(ApiError(503, "the server is stopping"))
        except Exception as error:
            await send_error(convert_to_api_error(error))
