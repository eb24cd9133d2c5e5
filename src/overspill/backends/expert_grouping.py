"""Groups a layer's token-to-expert assignments by expert, on the host."""

import numpy as np

from overspill.array_types import Float64Array, Int64Array
from overspill.backends.interface import LayerRouting


class ExpertGroups:
    """An assignment is one token's selection of one expert. Its index is `token * top_k + rank`."""

    def __init__(self, expert_ids: Int64Array, expert_count: int) -> None:
        """`expert_ids` is [token, rank]. An id of `expert_count` or more means no expert, and is in no group."""
        self._token_count = len(expert_ids)
        flat_ids = expert_ids.ravel().astype(np.uint16)  # NumPy uses radix sort for 16-bit integers.
        self.order = flat_ids.argsort(kind="stable")  # Assignment indices, sorted by expert id.
        self.counts = np.bincount(flat_ids, minlength=expert_count)[:expert_count]  # [expert id]
        self.starts = self.counts.cumsum() - self.counts  # [expert id] offsets into `order`.
        self.used_ids = self.counts.nonzero()[0]

    def get_assignments(self, expert_id: int) -> Int64Array:
        start = self.starts[expert_id]
        return self.order[start : start + self.counts[expert_id]]

    def to_routing(self, first_expert_index: int) -> LayerRouting:
        return LayerRouting(self.used_ids + first_expert_index, self._get_token_fractions)

    def _get_token_fractions(self) -> Float64Array:
        return self.counts[self.used_ids] / self._token_count
