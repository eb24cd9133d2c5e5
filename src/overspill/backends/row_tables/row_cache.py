"""A set-associative LRU cache of a table's rows, whose operations are vectorized over many rows."""

import numpy as np

from overspill.array_types import BoolArray, ByteArray, Int64Array
from overspill.memory.arena import view_host_memory
from overspill.sizes import round_up

WAY_COUNT = 8
_METADATA_BYTES_PER_SLOT = 16
_LOOKUP_BATCH_ROWS = 8192  # Bounds the size of temporary arrays.


def get_row_cache_bytes(slot_count: int, row_bytes: int) -> int:
    return round_up(slot_count, WAY_COUNT) * (_METADATA_BYTES_PER_SLOT + row_bytes)


class RowCache:
    """Consecutive rows are in different sets, so a table of at most `slot_count` rows is cached without evictions.

    A row is evicted only by overwriting its bytes and its index. All state is in the caller's memory.
    """

    def __init__(self, slot_count: int, row_bytes: int, address: int) -> None:
        """`address` has `get_row_cache_bytes` of zeros."""
        memory = np.frombuffer(view_host_memory(address, get_row_cache_bytes(slot_count, row_bytes)), np.uint8)
        slot_count = round_up(slot_count, WAY_COUNT)
        metadata_bytes = slot_count * _METADATA_BYTES_PER_SLOT
        self._set_count = slot_count // WAY_COUNT
        # Both are by slot. A tag is a row index plus 1, or 0 in a free slot.
        self._tags, self._last_use_times = memory[:metadata_bytes].view(np.int64).reshape(2, slot_count)
        self._tags_by_set = self._tags.reshape(-1, WAY_COUNT)
        self._rows = memory[metadata_bytes:].reshape(slot_count, row_bytes)
        self._clock = 0

    def find_slots(self, row_indices: Int64Array) -> tuple[Int64Array, BoolArray]:
        """Return a slot for each row, and whether that slot holds the row. Those that do become the most recent."""
        tags = row_indices + 1
        set_indices = row_indices % self._set_count
        slots = set_indices * WAY_COUNT
        for start in range(0, len(slots), _LOOKUP_BATCH_ROWS):
            batch = slice(start, start + _LOOKUP_BATCH_ROWS)
            slots[batch] += (self._tags_by_set[set_indices[batch]] == tags[batch, None]).argmax(axis=1)
        is_hit = self._tags[slots] == tags
        self._clock += 1
        self._last_use_times[slots[is_hit]] = self._clock
        return slots, is_hit

    def copy_slots(self, slots: Int64Array, target: ByteArray) -> None:
        self._rows.take(slots, axis=0, out=target, mode="clip")  # The default mode would copy through a buffer.

    def insert_rows(self, row_indices: Int64Array, rows: ByteArray) -> None:
        """Add distinct rows that are not cached, each in place of the least recently used row of its set."""
        set_indices = row_indices % self._set_count
        order = set_indices.argsort(kind="stable")
        sorted_sets = set_indices[order]
        ranks = np.empty_like(order)  # Among the new rows of the same set.
        ranks[order] = np.arange(len(order)) - sorted_sets.searchsorted(sorted_sets)
        if ranks.max() >= WAY_COUNT:
            fits = ranks < WAY_COUNT
            fitting_rows = rows[fits]
            self.insert_rows(row_indices[fits], fitting_rows)
            fitting_rows.fill(0)
            return
        ways_by_age = self._last_use_times.reshape(-1, WAY_COUNT)[set_indices].argsort(axis=1, kind="stable")
        slots = set_indices * WAY_COUNT + ways_by_age[np.arange(len(ranks)), ranks]
        self._clock += 1
        self._last_use_times[slots] = self._clock
        self._tags[slots] = row_indices + 1
        self._rows[slots] = rows
