"""Copies a caller's value into plain JSON types."""

from collections.abc import Callable, Mapping
from typing import Any

from overspill.errors import InputError

_MAX_DEPTH = 64


def copy_json_value(
    value: Any, transform_string: Callable[[str], str], description: str, remaining_depth: int = _MAX_DEPTH
) -> Any:
    """Return a deep copy of `value` in built-in JSON types, with `transform_string` applied to every string and key.

    Jinja's sandbox lets a template call the methods of its variables, so no other type may reach it. `description`
    names the value in the `InputError` for an unsupported type or too much nesting.
    """
    if isinstance(value, str):
        return transform_string(str.__str__(value))  # Also converts a subclass, such as a StrEnum, to `str`.
    if value is None or isinstance(value, int | float):
        return value
    if not remaining_depth:
        raise InputError(f"{description} is nested more deeply than the limit of {_MAX_DEPTH} levels")
    if isinstance(value, Mapping):
        copied_mapping = {}
        for key, item in value.items():
            copied_key = copy_json_value(key, transform_string, description, remaining_depth=0)
            copied_mapping[copied_key] = copy_json_value(item, transform_string, description, remaining_depth - 1)
        return copied_mapping
    if isinstance(value, list | tuple):
        return [copy_json_value(item, transform_string, description, remaining_depth - 1) for item in value]
    raise InputError(f"{description} must hold only JSON values, but has a {type(value).__name__}")
