"""Declares statistics as dataclasses whose fields carry their public key and their metric type.

Every field of a stats class becomes one key of the public dictionary:

- A field declared with `counter` or `gauge` is a metric.
- A field annotated with another stats class is a nested dictionary, which is omitted when the value is None.
- Any other field is copied unchanged and is not a metric.

A subclass has the keys of its base class at the same level as its own.
"""

from dataclasses import Field, field, fields, is_dataclass
from enum import Enum
from functools import cache
from typing import Any, get_args, get_type_hints

type KeyPath = tuple[str, ...]


class MetricType(Enum):
    COUNTER = "counter"  # Never decreases.
    GAUGE = "gauge"  # May increase or decrease.


def counter(key: str | None = None, default: float = 0) -> Any:
    """Declare a field that never decreases. `key` is its public key, and defaults to the field's name."""
    return field(default=default, metadata={"key": key, "metric_type": MetricType.COUNTER})


def gauge(key: str | None = None, default: float = 0) -> Any:
    """Declare a field that holds a current value. `key` is its public key, and defaults to the field's name."""
    return field(default=default, metadata={"key": key, "metric_type": MetricType.GAUGE})


def to_dict(stats: Any) -> dict[str, Any]:
    """Return the public dictionary for an instance of a stats class."""
    stats_class: type = type(stats)
    nested_classes = _find_nested_classes(stats_class)
    result: dict[str, Any] = {}
    for stats_field in fields(stats):
        key = _get_public_key(stats_field)
        value = getattr(stats, stats_field.name)
        if stats_field.name not in nested_classes:
            result[key] = value
        elif value is not None:
            result[key] = to_dict(value)
    return result


def get_metric_types(stats_class: type) -> dict[KeyPath, MetricType]:
    """Return the type of each metric of `stats_class` and its nested classes, by its path of public keys."""
    nested_classes = _find_nested_classes(stats_class)
    metric_types: dict[KeyPath, MetricType] = {}
    for stats_field in fields(stats_class):
        key = _get_public_key(stats_field)
        if stats_field.name in nested_classes:
            for path, metric_type in get_metric_types(nested_classes[stats_field.name]).items():
                metric_types[key, *path] = metric_type
        elif "metric_type" in stats_field.metadata:
            metric_types[key,] = stats_field.metadata["metric_type"]
    return metric_types


def _get_public_key(stats_field: Field[Any]) -> str:
    return stats_field.metadata.get("key") or stats_field.name


@cache
def _find_nested_classes(stats_class: type) -> dict[str, type]:
    """Return the stats class of each field that is annotated with `SomeStats` or `SomeStats | None`, by field name."""
    nested_classes: dict[str, type] = {}
    for name, annotation in get_type_hints(stats_class).items():
        for candidate in (annotation, *get_args(annotation)):
            if isinstance(candidate, type) and is_dataclass(candidate):
                nested_classes[name] = candidate
    return nested_classes
