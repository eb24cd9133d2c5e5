"""The exceptions that Overspill raises to its users. Each message is one line that gives the cause and the remedy."""


class OverspillError(Exception):
    """The base class of all expected errors."""


class CheckpointError(OverspillError):
    """The model's files are missing, malformed or unreadable, or they changed while in use."""


class CorruptStoreError(CheckpointError):
    """A packed store failed an integrity check.

    A reader also gets this error if a writer has reused the file space of the record version that it tried to read.
    """


class UnsupportedError(OverspillError):
    """The model is valid, but it needs an architecture, a format or a feature that Overspill does not support."""


class BudgetError(OverspillError):
    """The operation does not fit in the memory budget."""

    min_budget_bytes = 0  # The smallest sufficient host memory budget, or 0 if it is unknown.


class RequestTooLargeError(BudgetError):
    """One request needs more memory than the budget leaves for all requests."""


class OverloadedError(BudgetError):
    """Other requests hold the memory that this request needs, so a retry may succeed."""


class DeviceError(OverspillError):
    """The GPU is missing, cannot be used, or has failed."""


class StorageError(OverspillError):
    """Writing KV or a packed store to disk failed, or offloaded KV could not be read back."""


class InputError(OverspillError, ValueError):
    """An option, prompt or message is invalid."""


class ContextError(InputError):
    """The prompt fills or exceeds the context."""

    context_length = 0
    prompt_token_count = 0  # A lower bound if the prompt is several times as long as the context.
