"""Parses the `pin` option."""

from collections.abc import Sequence

import numpy as np

from overspill.array_types import Int64Array
from overspill.errors import InputError
from overspill.eviction.access_stats import AccessStats


def parse_pins(pins: str | Sequence[tuple[int, int]], access_stats: AccessStats) -> Int64Array:
    """Return the sorted, unique expert indices for a string `LAYER:EXPERT,...` or for (layer, expert) pairs."""
    try:
        selectors = pins.split(",") if isinstance(pins, str) else [f"{layer:d}:{expert:d}" for layer, expert in pins]
    except (TypeError, ValueError) as error:
        raise InputError(f"pin must be text like '3:17,4:0' or (layer, expert) pairs, not {pins!r:.60}") from error
    expert_indices: set[int] = set()
    for selector in selectors:
        if selector.strip():
            expert_indices.update(access_stats.parse_selector(selector).tolist())
    return np.array(sorted(expert_indices), np.int64)
