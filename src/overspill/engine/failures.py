"""Formats engine errors for clients, without file paths or prompt text."""

from overspill.errors import CheckpointError, OverspillError

ENGINE_DIED_PREFIX = "the engine has died of"
CHECKPOINT_FAILURE_MESSAGE = "the model's files have changed, are damaged, or cannot be read"


def format_client_error(error: BaseException) -> str:
    """Return a message for `error` that is safe to send to any client."""
    if isinstance(error, CheckpointError):  # Its message contains file paths.
        return CHECKPOINT_FAILURE_MESSAGE
    if isinstance(error, OverspillError):
        return str(error)
    return f"an internal {type(error).__name__}"  # A library's message may quote a prompt.


def format_fatal_error(error: BaseException) -> str:
    """Return the client message for an `error` that has ended the engine thread."""
    return f"{ENGINE_DIED_PREFIX} {format_client_error(error)}"
