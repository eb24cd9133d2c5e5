"""Formats errors as Anthropic's API does."""

from overspill.server.errors import ApiError, ContextLengthError
from overspill.server.json_response import JsonObject

_ERROR_TYPES_BY_STATUS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


def format_anthropic_error(error: ApiError) -> JsonObject:
    """Return the body of an error response, which is also the data of an error event in a stream."""
    default_type = "api_error" if error.status_code >= 500 else "invalid_request_error"
    message = error.message
    if isinstance(error, ContextLengthError):  # Claude Code compacts only on this wording, by the difference.
        message = f"prompt is too long: {error.prompt_token_count} tokens > {error.context_length - 1} maximum"
    error_type = _ERROR_TYPES_BY_STATUS.get(error.status_code, default_type)
    return {"type": "error", "error": {"type": error_type, "message": message}}
