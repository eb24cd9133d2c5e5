"""Parses `--kv-offload` into the fraction of each layer's blocks that must be offloaded."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from overspill.array_types import Float64Array
from overspill.backends.specs.kv_cache import KvCacheSpec
from overspill.errors import InputError
from overspill.sizes import parse_range


class OffloadConfig(NamedTuple):
    layer_fractions: Float64Array  # [layer] The fraction of blocks that is offloaded even if it would fit in memory.
    capacity_bytes: int  # The swap space: on disk, and for a GPU also in host memory.
    memory_bytes: int | None  # An approximate upper bound on KV memory, if the options give one.

    @classmethod
    def from_option(
        cls,
        value: str | float,
        specs: Sequence[KvCacheSpec],
        capacity_bytes: int,
        memory_bytes: int | None,
        decoder_layers: Sequence[int],
    ) -> Self:
        """`value` is `auto`, `layer`, a list of layers such as `layer:4-23,30`, a fraction, or a percentage.

        That list names decoder layers. `decoder_layers` has the one that each of `specs` belongs to.
        """
        decoder_fractions = _parse_layer_fractions(str(value).strip().lower(), max(decoder_layers) + 1)
        requested_fractions = decoder_fractions[list(decoder_layers)]
        is_offloadable = [spec.is_offloadable for spec in specs]
        layer_fractions = np.where(is_offloadable, requested_fractions, 0.0)
        if requested_fractions.any() and not layer_fractions.any():
            layer_types = {specs[layer].layer_type for layer in np.flatnonzero(requested_fractions).tolist()}
            type_names = " and ".join(sorted(layer_types))
            raise InputError(f"--kv-offload {value} names only {type_names} layers, which always stay in memory")
        if requested_fractions.any() and not capacity_bytes:
            raise InputError(
                f"--kv-offload {value} has no disk space for KV: raise --disk, or set --cache-dir to a disk"
            )
        return cls(layer_fractions, capacity_bytes if any(is_offloadable) else 0, memory_bytes)


def _parse_layer_fractions(text: str, layer_count: int) -> Float64Array:
    if text == "auto":
        return np.zeros(layer_count)
    if text == "layer":
        return np.ones(layer_count)
    fraction = _parse_fraction(text)
    if fraction is not None:
        return np.full(layer_count, fraction)

    mode, _, layer_list = text.partition(":")
    layer_ranges = [parse_range(item) for item in layer_list.split(",")]
    if mode != "layer" or not all(layer_ranges):
        raise InputError(f"--kv-offload must be auto, layer, layer:4-23 or a fraction such as 0.5, not {text!r:.60}")
    layer_fractions = np.zeros(layer_count)
    for first_layer, last_layer in filter(None, layer_ranges):
        if not first_layer <= last_layer < layer_count:
            raise InputError(f"--kv-offload {text} is not within this model's layers, which are 0 to {layer_count - 1}")
        layer_fractions[first_layer : last_layer + 1] = 1
    return layer_fractions


def _parse_fraction(text: str) -> float | None:
    """Return None unless `text` is a number from 0 to 1, or a percentage from 0 to 100."""
    try:
        fraction = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        return None
    return fraction if 0 <= fraction <= 1 else None
