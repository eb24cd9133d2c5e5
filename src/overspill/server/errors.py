"""Maps exceptions to HTTP errors. Each `ApiProtocol` renders an `ApiError` in its own format."""

import logging
import traceback
from collections.abc import Mapping

from overspill.engine.failures import CHECKPOINT_FAILURE_MESSAGE
from overspill.errors import (
    CheckpointError,
    ContextError,
    InputError,
    OverloadedError,
    OverspillError,
    RequestTooLargeError,
    UnsupportedError,
)

_LOGGER = logging.getLogger("overspill")
_HEADERS_BY_STATUS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ClientDisconnectedError(Exception):
    """The client has closed the connection or stopped reading, so no response can be sent."""


class ApiError(Exception):
    """An error response, independent of the API protocol.

    `code` is a machine-readable identifier, and `parameter` names the request field that is invalid.
    """

    def __init__(
        self,
        status_code: int,
        message: str,
        *,
        code: str | None = None,
        parameter: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status_code = status_code
        self.message = message
        self.code = code
        self.parameter = parameter
        self.headers = {**_HEADERS_BY_STATUS.get(status_code, {}), **(headers or {})}


class ContextLengthError(ApiError):
    """Each API has its own wording for this, on which agents compact their history."""

    def __init__(self, message: str, prompt_token_count: int, context_length: int) -> None:
        super().__init__(400, message, code="context_length_exceeded")
        self.prompt_token_count = prompt_token_count
        self.context_length = context_length


def convert_to_api_error(error: Exception) -> ApiError:
    """Return the error that the client receives, and log the details that it must not see."""
    match error:
        case ApiError():
            return error
        case ContextError():  # Agent frameworks match either the code or the first words of the message.
            message = f"This model's maximum context length is exceeded: {error}"
            return ContextLengthError(message, error.prompt_token_count, error.context_length)
        case InputError() | UnsupportedError():
            return ApiError(400, str(error))
        case OverloadedError():
            return ApiError(429, str(error), code="rate_limit_exceeded")
        case RequestTooLargeError():
            return ApiError(413, str(error), code="too_large")
        case CheckpointError():  # The message contains paths on the server.
            _LOGGER.error("%s", error)
            return ApiError(503, f"{CHECKPOINT_FAILURE_MESSAGE}: see the server's log")
        case OverspillError():
            return ApiError(503, str(error))
        case _:  # The message is neither logged nor returned, because it may quote a prompt.
            type_name = type(error).__name__
            _LOGGER.error("%s%s", "".join(traceback.format_tb(error.__traceback__)), type_name)
            return ApiError(500, f"an internal {type_name}, which is a bug: the server's log has the traceback")
