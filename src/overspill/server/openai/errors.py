"""Formats errors as the OpenAI API does."""

from overspill.server.errors import ApiError
from overspill.server.json_response import JsonObject

_ERROR_TYPES_BY_STATUS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def format_openai_error(error: ApiError) -> JsonObject:
    """Return the body of an error response, which is also the data of an error event in a stream."""
    default_type = "server_error" if error.status_code >= 500 else "invalid_request_error"
    error_type = _ERROR_TYPES_BY_STATUS.get(error.status_code, default_type)
    return {"error": {"message": error.message, "type": error_type, "param": error.parameter, "code": error.code}}
