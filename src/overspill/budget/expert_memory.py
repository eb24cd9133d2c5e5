"""Estimates the memory that an expert cache needs."""

from collections import Counter

from overspill.array_types import Int64Array
from overspill.memory.arena import Arena
from overspill.memory.slab_allocator import compute_total_slab_bytes

_METADATA_BYTES_PER_EXPERT = 4096  # Tensor descriptions, tables and policy state.


class ExpertMemoryEstimator:
    """Sizes are rounded up to whole slabs, as the cache allocates them."""

    def __init__(self, slot_bytes: Int64Array, scale_metadata_bytes: int) -> None:
        """`slot_bytes` has the size of each expert's cache slot."""
        self._slot_bytes = slot_bytes
        # Metadata is outside the arena, in host memory.
        self.metadata_bytes = _METADATA_BYTES_PER_EXPERT * len(slot_bytes) + scale_metadata_bytes
        self.total_bytes = _compute_slab_bytes(slot_bytes)  # With every expert resident.
        slab_sizes = [compute_total_slab_bytes(size, 1, Arena.granularity_bytes) for size in set(slot_bytes.tolist())]
        self.one_slab_bytes = max(slab_sizes, default=0)  # The smallest cache through which any expert can pass.

    def compute_min_bytes(self, pinned_experts: Int64Array) -> int:
        """Return the size of the smallest cache that works: the pinned experts, and one slab for all the others."""
        return _compute_slab_bytes(self._slot_bytes[pinned_experts]) + self.one_slab_bytes


def _compute_slab_bytes(slot_bytes: Int64Array) -> int:
    slot_counts = Counter(slot_bytes.tolist())
    return sum(compute_total_slab_bytes(size, count, Arena.granularity_bytes) for size, count in slot_counts.items())
