"""One table that stays on disk: its row cache, and the reads that fill the cache before a layer needs the rows."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial

import numpy as np

from overspill.array_types import ByteArray, Int64Array
from overspill.backends.row_tables.row_cache import RowCache, get_row_cache_bytes
from overspill.backends.row_tables.row_indices import NgramHasher, TokenSpan, concatenate_token_ids
from overspill.backends.row_tables.stats import TableStats
from overspill.backends.specs.tables import MAX_ROW_CACHE_BYTES, NgramHash
from overspill.checkpoint.types import Tensor
from overspill.errors import CheckpointError
from overspill.memory.arena import MemoryRange
from overspill.platform import DIRECT_IO_ALIGNMENT
from overspill.sizes import ceil_div, round_up
from overspill.storage.io_executor import IoExecutor
from overspill.storage.row_reader import RowReader, get_row_staging_bytes

type RowReaderFactory = Callable[[Sequence[Tensor], MemoryRange], RowReader]  # Takes the parts and staging memory.

_CACHED_TOKENS = 8192  # Four of the largest default steps, so that almost no set overflows within one step.


class RowTable:
    """Each step calls `start_reads` and then `copy_rows`, on the engine thread.

    Reads before `copy_rows` are only a prefetch. It reads whatever is still missing, and so it alone reports errors.
    One batch of reads is submitted by the engine thread, and more by a background thread. Only one of the two uses the
    cache and the reader at a time.
    """

    def __init__(self, parts: Sequence[Tensor], ngram_hash: NgramHash | None) -> None:
        """Without `ngram_hash`, a token id is a row index."""
        self.parts = parts
        self.row_bytes = parts[0].size_bytes // parts[0].shape[0]
        self.rows_per_token = len(ngram_hash.head_offsets) if ngram_hash else 1
        self._compute_row_indices = NgramHasher(ngram_hash).compute_row_indices if ngram_hash else concatenate_token_ids
        row_count = sum(part.shape[0] for part in parts)
        max_slot_count = min(_CACHED_TOKENS * self.rows_per_token, ceil_div(MAX_ROW_CACHE_BYTES, self.row_bytes))
        self._slot_count = min(row_count, max_slot_count)
        self._staging_bytes = get_row_staging_bytes(self.row_bytes)
        cache_bytes = get_row_cache_bytes(self._slot_count, self.row_bytes)
        self.memory_bytes = round_up(self._staging_bytes + cache_bytes, DIRECT_IO_ALIGNMENT)
        self.stats = TableStats(allocated_bytes=self.memory_bytes, total_bytes=row_count * self.row_bytes)
        self.deferred_error: CheckpointError | None = None  # Of `copy_rows`, if its caller had to finish the step.

        self._row_indices = np.empty(0, np.int64)  # Those of the current step.
        self._upcoming_spans: Sequence[TokenSpan] = ()
        self._submitted_rows: Int64Array | None = None  # The engine thread's batch in flight.
        self._background_load: Future[None] | None = None  # The latest one. They run in order.
        self._is_closed = False

    def open(self, address: int, create_reader: RowReaderFactory) -> None:
        """`address` has `memory_bytes` of zeros, and is aligned for direct I/O."""
        self._cache = RowCache(self._slot_count, self.row_bytes, address + self._staging_bytes)
        self._reader = create_reader(self.parts, MemoryRange(address, self._staging_bytes))
        self._executor = IoExecutor(1, "overspill-row-prefetch")

    def close(self) -> None:
        """Stop reading. The table's memory may be freed afterwards."""
        self._is_closed = True
        self._executor.close(cancels_queued=True)
        self._reader.close()
        self._row_indices.fill(0)

    def start_reads(self, spans: Sequence[TokenSpan], upcoming_spans: Sequence[TokenSpan]) -> None:
        """Start reading the rows of a step's `spans`. Those of `upcoming_spans` follow after `copy_rows`."""
        start_time = time.perf_counter()
        self._complete_submitted_rows()  # There are some if the previous step failed early.
        row_indices = self._compute_row_indices(spans)
        self.deferred_error = None
        self._row_indices = row_indices
        self._upcoming_spans = upcoming_spans
        self.stats.requested_row_count += len(row_indices)
        is_busy = self._background_load is not None and not self._background_load.done()
        if is_busy or len(row_indices) > self._reader.max_row_count:
            self._submit_prefetch(row_indices.copy(), is_requested=True)
        else:
            missing_rows = self._find_missing_rows(row_indices, is_requested=True)
            if len(missing_rows):
                self._reader.submit_rows(missing_rows)
                self._submitted_rows = missing_rows
        self.stats.host_s += time.perf_counter() - start_time

    def copy_rows(self, target: ByteArray) -> None:
        """Wait for the step's rows, and copy them in order to `target`, [row, byte]. Raise `CheckpointError`."""
        start_time = time.perf_counter()
        self._complete_submitted_rows()
        if background_load := self._background_load:
            self._background_load = None
            background_load.result()
        copy_start_time = time.perf_counter()
        self.stats.stall_s += copy_start_time - start_time

        slots, is_hit = self._cache.find_slots(self._row_indices)
        self._cache.copy_slots(slots, target)
        read_s = 0.0
        if not is_hit.all():
            read_start_time = time.perf_counter()
            self._read_into_target(np.flatnonzero(~is_hit), target)
            read_s = time.perf_counter() - read_start_time
        self._row_indices.fill(0)
        if self._upcoming_spans:
            upcoming_rows = self._compute_row_indices(self._upcoming_spans)
            self._upcoming_spans = ()
            self._submit_prefetch(upcoming_rows, is_requested=False)
        self.stats.stall_s += read_s
        self.stats.host_s += time.perf_counter() - copy_start_time - read_s

    def _find_missing_rows(self, row_indices: Int64Array, *, is_requested: bool) -> Int64Array:
        """Return the distinct rows that are not cached, in ascending order."""
        _, is_hit = self._cache.find_slots(row_indices)
        missing_rows = row_indices[~is_hit]
        if len(missing_rows) > 1:
            missing_rows.sort()
            missing_rows = missing_rows[np.append(True, missing_rows[1:] != missing_rows[:-1])]
        if is_requested:
            self.stats.hit_count += len(row_indices) - len(missing_rows)
        return missing_rows

    def _complete_submitted_rows(self) -> None:
        row_indices = self._submitted_rows
        if row_indices is not None:
            self._submitted_rows = None
            with contextlib.suppress(CheckpointError):
                self._receive_rows(row_indices).fill(0)
            row_indices.fill(0)

    def _submit_prefetch(self, row_indices: Int64Array, *, is_requested: bool) -> None:
        task = partial(self._prefetch_rows, row_indices, is_requested=is_requested)
        self._background_load = self._executor.submit(task)

    def _prefetch_rows(self, row_indices: Int64Array, *, is_requested: bool) -> None:
        missing_rows = self._find_missing_rows(row_indices, is_requested=is_requested)
        with contextlib.suppress(CheckpointError):
            for _, rows in self._read_batches(missing_rows[: self._slot_count]):
                rows.fill(0)
                if self._is_closed:
                    break
        missing_rows.fill(0)
        row_indices.fill(0)

    def _read_into_target(self, target_indices: Int64Array, target: ByteArray) -> None:
        """Read the rows that the prefetch failed to read, or that the cache could not keep."""
        target_indices = target_indices[self._row_indices[target_indices].argsort()]
        missing_rows, source_indices = np.unique(self._row_indices[target_indices], return_inverse=True)
        for start, rows in self._read_batches(missing_rows):
            first_index, stop_index = source_indices.searchsorted([start, start + len(rows)])
            for index in range(first_index, stop_index, len(rows)):  # Repeated rows could make one copy large.
                batch = slice(index, min(index + len(rows), stop_index))
                repeated_rows = rows[source_indices[batch] - start]
                target[target_indices[batch]] = repeated_rows
                repeated_rows.fill(0)
            rows.fill(0)
        missing_rows.fill(0)

    def _read_batches(self, missing_rows: Int64Array) -> Iterator[tuple[int, ByteArray]]:
        """Read and cache `missing_rows`. Yield each batch's first index, and its rows for the caller to clear."""
        for start in range(0, len(missing_rows), self._reader.max_row_count):
            row_indices = missing_rows[start : start + self._reader.max_row_count]
            self._reader.submit_rows(row_indices)
            yield start, self._receive_rows(row_indices)

    def _receive_rows(self, row_indices: Int64Array) -> ByteArray:
        rows = self._reader.wait_for_rows()
        self.stats.bytes_read = self._reader.bytes_read
        self._cache.insert_rows(row_indices, rows)
        return rows
