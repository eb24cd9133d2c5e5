"""The base classes of request bodies. They check types only: the engine validates ranges, messages and tools."""

import logging
import re
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, model_validator

from overspill.server.errors import ApiError

MAX_MESSAGE_COUNT = 16384
MAX_TOP_LOGPROBS = 20

_LOGGER = logging.getLogger("overspill.server")
_MAX_LOGGED_NAMES = 256
_LOGGABLE_NAME_PATTERN = re.compile(r"[\w.-]{1,48}", re.ASCII)  # Any other name could be a client's text.
_logged_names: set[tuple[str, str]] = set()


class StrictModel(BaseModel):
    """Does not coerce types, and keeps unknown fields in `model_extra`."""

    model_config = ConfigDict(strict=True, extra="allow")


class RequestBody(StrictModel):
    """Ignores unknown fields, except those that are known to ask for a result that the server cannot give."""

    ignored_fields: ClassVar[frozenset[str]] = frozenset()  # They cannot change the result, so they are not logged.
    unsupported_fields: ClassVar[Mapping[str, tuple[Any, ...]]] = {}  # With the values that have no effect.

    model: str | None = None  # Ignored, because the server has one model.

    @model_validator(mode="after")
    def _check_extra_fields(self) -> Self:
        check_extra_fields(self.model_extra or {}, self.ignored_fields, self.unsupported_fields)
        return self


def check_extra_fields(
    fields: Mapping[str, Any], ignored_names: frozenset[str], unsupported_fields: Mapping[str, tuple[Any, ...]]
) -> None:
    """Refuse an unsupported field unless it is null or has no effect, and log the name of an unknown one."""
    for name, value in fields.items():
        if value is None or name in ignored_names:
            continue
        if name not in unsupported_fields:
            log_ignored("field", name)
        elif value not in unsupported_fields[name]:
            raise make_unsupported_error(name)


def make_unsupported_error(parameter: str, remedy: str = "") -> ApiError:
    message = f"the parameter {parameter!r} is not supported" + (remedy and f": {remedy}")
    return ApiError(400, message, code="unsupported_parameter", parameter=parameter)


def log_ignored(kind: str, name: str) -> None:
    """Log that a field or a tool type is ignored, once for each `name`."""
    is_new = (kind, name) not in _logged_names and len(_logged_names) < _MAX_LOGGED_NAMES
    if is_new and _LOGGABLE_NAME_PATTERN.fullmatch(name):
        _logged_names.add((kind, name))
        _LOGGER.warning("Ignoring the unknown %s %s in requests", kind, name)


def drop_none(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def get_first_not_none[T](*values: T | None) -> T | None:
    return next((value for value in values if value is not None), None)


def list_stop_strings(stop: Any) -> Any:
    """Return `stop` without empty strings, which clients send to mean none. The engine refuses other types."""
    stop_strings = [stop] if isinstance(stop, str) else stop
    return [text for text in stop_strings if text != ""] if isinstance(stop_strings, list) else stop


def make_thinking_params(setting: bool | str | None, variables: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Return fields of `ChatParams` for an effort, or for reasoning on or off. `variables` take precedence."""
    if setting is True:
        return {"chat_template_kwargs": {"enable_thinking": True, **(variables or {})}}
    return {} if setting is None else {"reasoning_effort": setting or "none"}
