"""Declares options as dataclass fields, and validates their values."""

import json
import math
import numbers
from collections.abc import Mapping
from dataclasses import Field, dataclass, field, fields
from typing import Any, NamedTuple, Self, cast

from overspill.chat.json_values import copy_json_value
from overspill.errors import InputError

# The maximum of an integer option that has no limit of its own. It keeps values within int64, and errors omit it.
UNBOUNDED = 2**62


class OptionSpec(NamedTuple):
    value_type: type  # How the command line parses the value. `dict` and `list` also accept JSON text.
    description: str  # The flag's help text.
    minimum: float  # The bounds are inclusive, and apply only to `int` and `float`.
    maximum: float


def declare_option(
    default: Any, value_type: type, description: str, minimum: float = -math.inf, maximum: float = math.inf
) -> Any:
    """Return a field for a subclass of `BaseOptions`. See `OptionSpec` for the arguments."""
    spec = OptionSpec(value_type, description, minimum, maximum)
    return field(default=default, metadata={"spec": spec})


def get_option_spec(option: Field[Any]) -> OptionSpec:
    return cast("OptionSpec", option.metadata["spec"])


@dataclass(frozen=True)
class BaseOptions:
    """Validates numeric, boolean and JSON fields on construction, and replaces None by the field's default."""

    def __post_init__(self) -> None:
        for option in fields(self):
            value = getattr(self, option.name)
            value = option.default if value is None else _validate_value(option.name, value, get_option_spec(option))
            object.__setattr__(self, option.name, value)

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Construct from keywords. An unknown name raises an `InputError` that lists the valid ones."""
        names = [option.name for option in fields(cls)]
        unknown_names = sorted(values.keys() - names)
        if unknown_names:
            raise InputError(f"there is no option {unknown_names[0]!r}: use {', '.join(names)}")
        return cls(**values)


def validate_number(name: str, value: Any, value_type: type, minimum: float, maximum: float) -> Any:
    """Return `value` as `value_type`, which is `int` or `float`. Booleans and NaN are refused."""
    accepted_type = numbers.Integral if value_type is int else numbers.Real
    is_number = isinstance(value, accepted_type) and not isinstance(value, bool)
    if not (is_number and minimum <= value <= maximum):
        type_name = "an integer" if value_type is int else "a number"
        bounds = f"from {minimum} to {maximum}" if maximum < UNBOUNDED else f"of at least {minimum}"
        raise InputError(f"{name} must be {type_name} {bounds}, not {value!r}")
    return value_type(value)


def _validate_value(name: str, value: Any, spec: OptionSpec) -> Any:
    if spec.value_type in (int, float):
        return validate_number(name, value, spec.value_type, spec.minimum, spec.maximum)
    if spec.value_type in (dict, list):
        return _validate_json(name, value, spec.value_type)
    if spec.value_type is bool and not isinstance(value, bool):
        raise InputError(f"{name} must be True or False, not {value!r}")
    return value


def _validate_json(name: str, value: Any, value_type: type) -> Any:
    """Return a deep copy of `value`, which is parsed first if it is a string."""
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{name} is not JSON: {error}") from error
    value = copy_json_value(value, str, name)
    if not isinstance(value, value_type):
        type_name = "object" if value_type is dict else "list"
        raise InputError(f"{name} must be a JSON {type_name}, not {value!r:.60}")
    return value
