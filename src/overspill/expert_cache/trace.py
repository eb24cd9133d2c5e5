"""Defines and reads routing traces, which `TraceWriter` records and `overspill replay` simulates.

A trace is JSON Lines, with one object per step:

- `layers`: for each layer, the ids of the experts that it used.
- `phase` (optional): `decode` or `prefill`.
- `shares` (optional): for each listed expert, the fraction of the prefill chunk's tokens that it received.
- `sizes` and `experts` (optional, on any one line): for each layer, the bytes of one expert and the number of experts.
- `order` (optional, on any one line): for a model with looped layers, the layer index of each item of `layers`. Every
  list above then has an item for each run of a layer.
"""

import json
import logging
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from overspill.array_types import Float64Array, Int64Array
from overspill.errors import InputError

_LOGGER = logging.getLogger("overspill")
MAX_LAYERS = 256
MAX_EXPERTS = 4096  # Per layer.
MAX_LINE_LENGTH = 1 << 24
_MAX_CONTAINERS_PER_LINE = 1 << 17  # Once parsed, an empty list takes 30 times the memory of its text.
_MAX_EXPERT_BYTES = 1 << 40
_MAX_TOKEN_FRACTION = 1.001  # Allows for rounding.

type _Step = dict[str, Any]


class LayerAccess(NamedTuple):
    expert_indices: Int64Array
    token_fractions: Float64Array | None  # None in decode.

    @property
    def is_prefill(self) -> bool:
        return self.token_fractions is not None


def split_accesses(
    expert_indices: Int64Array, access_bounds: Sequence[int], token_fractions: Float64Array | None = None
) -> Iterator[LayerAccess]:
    """Access `i` has the items from `access_bounds[i]` to `access_bounds[i + 1]`."""
    for start, stop in pairwise(access_bounds):
        yield LayerAccess(expert_indices[start:stop], None if token_fractions is None else token_fractions[start:stop])


class RoutingTrace(NamedTuple):
    size_bytes: list[int]  # By expert index. All are 1 if the trace has no `sizes`.
    layer_indices: list[int]  # By expert index.
    accesses: list[LayerAccess]
    layer_order: list[int] | None = None  # See `AccessStats`.


def read_trace(path: Path) -> RoutingTrace:
    """Parse and validate a trace, or raise an `InputError` that names the invalid line."""
    steps = list(_iterate_steps(path))
    layer_order = next((step["order"] for step in steps if "order" in step), None)
    if layer_order is None:
        layer_order = list(range(len(steps[0]["layers"]))) if steps else []
    expert_counts, expert_sizes = _get_layer_dimensions(steps, layer_order, path)
    layer_offsets = np.cumsum([0, *expert_counts]).tolist()
    accesses = []
    for step in steps:
        for run_index, expert_ids in enumerate(step["layers"]):
            if not expert_ids:
                continue
            unique_ids, positions = np.unique(expert_ids, return_index=True)
            token_fractions = None
            if step.get("phase") == "prefill":
                listed_fractions = step["shares"][run_index] if "shares" in step else [0] * len(expert_ids)
                token_fractions = np.array(listed_fractions, float)[positions]
            accesses.append(LayerAccess(unique_ids + layer_offsets[layer_order[run_index]], token_fractions))
    return RoutingTrace(
        size_bytes=np.repeat(expert_sizes, expert_counts).tolist(),
        layer_indices=np.repeat(range(len(expert_counts)), expert_counts).tolist(),
        accesses=accesses,
        layer_order=layer_order,
    )


def _get_layer_dimensions(steps: list[_Step], layer_order: list[int], path: Path) -> tuple[list[int], list[int]]:
    """Return each layer's expert count and expert size.

    Without `experts`, every layer that routes has as many experts as the highest id in the trace requires.
    """
    max_ids: dict[int, int] = {}  # By layer.
    for step in steps:
        for layer_index, expert_ids in zip(layer_order, step["layers"], strict=True):
            if expert_ids:
                max_ids[layer_index] = max(max_ids.get(layer_index, 0), *expert_ids)
    if not max_ids:
        raise InputError(f"{path} has no expert accesses")

    inferred_count = max(max_ids.values()) + 1
    inferred_counts = [inferred_count if layer_index in max_ids else 0 for layer_index in layer_order]
    counts_by_run = next((step["experts"] for step in steps if "experts" in step), inferred_counts)
    sizes_by_run = next((step["sizes"] for step in steps if "sizes" in step), [1] * len(layer_order))
    expert_counts = [0] * (max(layer_order) + 1)
    expert_sizes = expert_counts.copy()
    for layer_index, expert_count, expert_size in zip(layer_order, counts_by_run, sizes_by_run, strict=True):
        expert_counts[layer_index] = expert_count
        expert_sizes[layer_index] = expert_size
    for layer_index, max_id in max_ids.items():
        if max_id >= expert_counts[layer_index] or not expert_sizes[layer_index]:
            raise InputError(
                f"{path} uses expert {max_id} of layer {layer_index}, but declares that layer to have "
                f"{expert_counts[layer_index]} experts of size {expert_sizes[layer_index]}"
            )
    return expert_counts, expert_sizes


def _iterate_steps(path: Path) -> Iterator[_Step]:
    layer_count = None
    try:
        with path.open(encoding="utf-8-sig") as file:
            lines = iter(lambda: file.readline(MAX_LINE_LENGTH), "")
            for line_number, line in enumerate(lines, 1):
                if layer_count is not None and _is_truncated(line):
                    _LOGGER.warning("Skipping %s, line %d: the file ends in the middle of it", path, line_number)
                elif line.strip():
                    location = f"{path}, line {line_number}"
                    step = _parse_line(line, location)
                    _validate_layers(step["layers"], layer_count, location)
                    _validate_optional_fields(step, location)
                    layer_count = len(step["layers"])
                    yield step
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text: save it as UTF-8") from error


def _is_truncated(line: str) -> bool:
    """Return whether `line` is the unterminated start of a step, as a crash leaves it. A step has no nested objects."""
    return line.startswith("{") and len(line) < MAX_LINE_LENGTH and not line.endswith("\n") and "}" not in line


def _parse_line(line: str, location: str) -> _Step:
    if len(line) == MAX_LINE_LENGTH:
        raise InputError(f"{location} is longer than the limit of {MAX_LINE_LENGTH} characters")
    if line.count("[") + line.count("{") > _MAX_CONTAINERS_PER_LINE:
        raise InputError(f"{location} has too many lists to be one step: put each step on a line of its own")
    try:
        step = json.loads(line)
    except (ValueError, RecursionError) as error:
        cause = f" ({error.msg}, column {error.pos + 1})" if isinstance(error, json.JSONDecodeError) else ""
        excerpt = line.strip()[:30]
        raise InputError(f"{location} is not one JSON object in UTF-8{cause}: it starts {excerpt!r}") from error
    if not isinstance(step, dict) or not isinstance(step.get("layers"), list):
        raise InputError(f'{location} must be an object like {{"layers": [[expert ids], ...]}}')
    return step


def _validate_layers(layers: list[Any], expected_count: int | None, location: str) -> None:
    if expected_count is not None and len(layers) != expected_count:
        raise InputError(f"{location} has {len(layers)} layers, not {expected_count}")
    if len(layers) > MAX_LAYERS:
        raise InputError(f"{location} has {len(layers)} layers, but the limit is {MAX_LAYERS}")
    for expert_ids in layers:
        if not _is_number_list(expert_ids, MAX_EXPERTS):
            raise InputError(
                f"{location}: each layer must be a list of integers from 0 to {MAX_EXPERTS - 1}, "
                f"with no decimal points or quotes, not {expert_ids!r:.60}"
            )


def _validate_optional_fields(step: _Step, location: str) -> None:
    layers = step["layers"]
    if step.get("phase", "decode") not in ("decode", "prefill"):
        raise InputError(f"{location}: the phase must be decode or prefill, not {step['phase']!r:.40}")
    for name, limit in (("sizes", _MAX_EXPERT_BYTES), ("experts", MAX_EXPERTS + 1), ("order", MAX_LAYERS)):
        if name in step and not (_is_number_list(step[name], limit) and len(step[name]) == len(layers)):
            raise InputError(f"{location}: {name} must have an integer below {limit} for each layer")
    if "shares" in step and not _are_valid_fractions(step["shares"], layers):
        raise InputError(f"{location}: shares must have a number from 0 to 1 for each listed expert")


def _are_valid_fractions(fractions_by_layer: Any, layers: list[list[int]]) -> bool:
    if not isinstance(fractions_by_layer, list) or len(fractions_by_layer) != len(layers):
        return False
    return all(
        _is_number_list(fractions, _MAX_TOKEN_FRACTION, (int, float)) and len(fractions) == len(expert_ids)
        for fractions, expert_ids in zip(fractions_by_layer, layers, strict=True)
    )


def _is_number_list(values: Any, limit: float, types: tuple[type, ...] = (int,)) -> bool:
    """Return whether `values` is a list of numbers in [0, `limit`). Comparing exact types excludes booleans."""
    return isinstance(values, list) and all(type(value) in types and 0 <= value < limit for value in values)
