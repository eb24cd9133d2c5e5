"""A drafter's KV: one allocation of a fixed size, apart from the block pool and the prefix cache."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from overspill.array_types import Int64Array
from overspill.backends.specs.kv_cache import BLOCK_TOKENS, KvCacheSpec
from overspill.kv_cache.memory_estimator import count_blocks
from overspill.memory.arena import Arena
from overspill.sizes import round_up

_ALIGNMENT_BYTES = 256
_STATES_PER_SEQUENCE = 2  # One after its last real token, and a copy that its draft tokens advance.


class DraftKvSize(NamedTuple):
    token_count: int  # For all sequences together. A multiple of `BLOCK_TOKENS`.
    sequence_count: int


class DraftKvLayout:
    """A *row* is one block of every attention cache. A sliding window keeps all its blocks, like full attention."""

    def __init__(self, specs: Sequence[KvCacheSpec]) -> None:
        self.is_recurrent = np.array([spec.state_bytes > 0 for spec in specs])  # [layer]
        block_sizes = np.array([round_up(spec.block_bytes, _ALIGNMENT_BYTES) for spec in specs])
        *self.row_offsets, self.row_bytes = accumulate(block_sizes[~self.is_recurrent].tolist(), initial=0)
        *self.state_offsets, self.state_bytes = accumulate(block_sizes[self.is_recurrent].tolist(), initial=0)

    def compute_bytes(self, size: DraftKvSize) -> int:
        """Return the arena memory of a `DraftKvCache`."""
        row_count = size.token_count // BLOCK_TOKENS
        size_bytes = row_count * self.row_bytes + _STATES_PER_SEQUENCE * size.sequence_count * self.state_bytes
        return round_up(size_bytes, Arena.granularity_bytes)


@dataclass
class SequenceKv:
    """The two block tables, [block, layer], differ only in the recurrent states, which are in the first row."""

    state_address: int
    committed_table: Int64Array
    draft_table: Int64Array
    row_addresses: list[int] = field(default_factory=list)


class DraftKvCache:
    """Free rows and states are zero."""

    def __init__(self, layout: DraftKvLayout, size: DraftKvSize, arena: Arena) -> None:
        self.size = size
        self.row_count = size.token_count // BLOCK_TOKENS
        self.has_recurrent_layers = layout.state_bytes > 0
        self._layout = layout
        self._arena = arena
        self._slab = arena.allocate(layout.compute_bytes(size))
        self._sequence_state_bytes = _STATES_PER_SEQUENCE * layout.state_bytes
        states_address = self._slab.address + self.row_count * layout.row_bytes
        self._free_rows = [self._slab.address + index * layout.row_bytes for index in range(self.row_count)]
        self._free_states = [
            states_address + index * self._sequence_state_bytes for index in range(size.sequence_count)
        ]

    def allocate_sequence(self) -> SequenceKv:
        """Return KV with no rows. Fewer than `size.sequence_count` sequences must have any."""
        layout = self._layout
        state_address = self._free_states.pop()
        tables = np.zeros((_STATES_PER_SEQUENCE, self.row_count, len(layout.is_recurrent)), np.int64)
        for index, table in enumerate(tables):
            table[0, layout.is_recurrent] = np.add(layout.state_offsets, state_address + index * layout.state_bytes)
        return SequenceKv(state_address, *tables)

    def allocate_rows(self, kv: SequenceKv, token_count: int) -> None:
        """Make `kv` cover `token_count` tokens. Enough rows must be free."""
        layout = self._layout
        for row in range(len(kv.row_addresses), count_blocks(token_count)):
            kv.row_addresses.append(self._free_rows.pop())
            for table in (kv.committed_table, kv.draft_table):
                table[row, ~layout.is_recurrent] = np.add(layout.row_offsets, kv.row_addresses[-1])

    def free_sequence(self, kv: SequenceKv) -> None:
        self._free_rows += kv.row_addresses
        self._free_states.append(kv.state_address)
        if self._layout.row_bytes:
            for address in kv.row_addresses:
                self._arena.clear(address, self._layout.row_bytes)
        if self.has_recurrent_layers:
            self._arena.clear(kv.state_address, self._sequence_state_bytes)

    def close(self) -> None:
        self._arena.free(self._slab)
