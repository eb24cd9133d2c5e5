"""How much KV one query reads, from which the cost of a draft token is estimated."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from overspill.array_types import Int64Array
from overspill.backends.specs.kv_cache import KvCacheSpec


class KvReadSizes(NamedTuple):
    attended_bytes: int  # By each query, wherever they are stored.
    selected_bytes: int  # The most that each query reads from swap space, in sparse layers.
    streamed_bytes: int  # Read from swap space once in a step, for all its queries.


class KvReadEstimator:
    def __init__(self, specs: Sequence[KvCacheSpec]) -> None:
        self._layer_counts = Counter(specs)
        self._block_bytes = np.array([spec.block_bytes for spec in specs], np.int64)  # [layer]
        self._selection_bytes = np.array(list(map(_get_selection_bytes, specs)), np.int64)  # [layer]

    def estimate_attended_bytes(self, length: int) -> int:
        """`length` is the number of tokens in a full-attention layer."""
        total_bytes = 0
        for spec, layer_count in self._layer_counts.items():
            layer_bytes = min(length, spec.window_size or length) * spec.token_bytes
            total_bytes += layer_count * min(layer_bytes, _get_selection_bytes(spec) or layer_bytes)
        return total_bytes

    def estimate_reads(self, length: int, offloaded_block_counts: Int64Array | None) -> KvReadSizes:
        """`offloaded_block_counts` is by layer, or None if no block is offloaded."""
        attended_bytes = self.estimate_attended_bytes(length)
        if offloaded_block_counts is None:
            return KvReadSizes(attended_bytes, 0, 0)
        offloaded_bytes = offloaded_block_counts * self._block_bytes
        selected_bytes = np.minimum(offloaded_bytes, self._selection_bytes).sum()
        return KvReadSizes(attended_bytes, int(selected_bytes), int(offloaded_bytes[self._selection_bytes == 0].sum()))


def _get_selection_bytes(spec: KvCacheSpec) -> int:
    return spec.selection.group_count * spec.selection.group_bytes if spec.selection else 0
