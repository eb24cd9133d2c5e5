"""Reads chosen rows of a table that stays on disk."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import override

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from overspill.array_types import ByteArray, Int64Array
from overspill.checkpoint.types import Tensor
from overspill.memory.arena import MemoryRange, view_host_memory
from overspill.platform import DIRECT_IO_ALIGNMENT
from overspill.sizes import MIB, round_up
from overspill.storage.batch_reader import MAX_BATCH_READS, BatchFile, BatchReader

# Enough for the largest dense record of a packed store, which format 1 can verify only as a whole.
_STAGING_BYTES = 4 * MIB + DIRECT_IO_ALIGNMENT
_THREAD_COUNT = 8


def get_row_staging_bytes(row_bytes: int) -> int:
    """Return the size of a `RowReader`'s staging memory."""
    return max(_STAGING_BYTES, _get_read_stride(row_bytes))


class RowReader(ABC):
    """Has one batch of rows in flight at a time. The table is the concatenation of its `parts`' rows."""

    def __init__(self, parts: Sequence[Tensor], files: Sequence[BatchFile], staging: MemoryRange) -> None:
        """`staging` is aligned for direct I/O. It is zero whenever no batch is in flight."""
        self._row_bytes = parts[0].size_bytes // parts[0].shape[0]
        self._staging = staging
        self._batch_reader = BatchReader(files, "overspill-row-read", _THREAD_COUNT)
        self.max_row_count = min(staging.size_bytes // _get_read_stride(self._row_bytes), MAX_BATCH_READS)

    @property
    def bytes_read(self) -> int:
        return self._batch_reader.bytes_read

    @abstractmethod
    def submit_rows(self, row_indices: Int64Array) -> None:
        """Start reading from 1 to `max_row_count` rows, whose indices ascend."""

    @abstractmethod
    def wait_for_rows(self) -> ByteArray:
        """Return the submitted rows as a new [row, byte] array, or raise `CheckpointError`."""

    def close(self) -> None:
        self._batch_reader.close()


class FileRowReader(RowReader):
    """Reads each row of an ordinary checkpoint with one aligned read."""

    def __init__(self, parts: Sequence[Tensor], files: Sequence[BatchFile], staging: MemoryRange) -> None:
        """`files` has the file of each of `parts`."""
        super().__init__(parts, files, staging)
        row_counts = np.array([part.shape[0] for part in parts])
        self._part_stop_rows = row_counts.cumsum()
        # The file offset at which the table's row 0 would be, if the part held all earlier rows too.
        first_rows = self._part_stop_rows - row_counts
        self._part_base_offsets = np.array([part.offset for part in parts]) - first_rows * self._row_bytes
        self._stride_bytes = _get_read_stride(self._row_bytes)
        self._read_starts = self._stride_bytes * np.arange(self.max_row_count)  # Within `staging`.
        self._row_starts = self._read_starts[:0]  # Likewise, of the submitted rows.
        self._rows_by_start = sliding_window_view(np.frombuffer(view_host_memory(*staging), np.uint8), self._row_bytes)

    @override
    def submit_rows(self, row_indices: Int64Array) -> None:
        part_indices = self._part_stop_rows.searchsorted(row_indices, "right")
        offsets = self._part_base_offsets[part_indices] + row_indices * self._row_bytes
        skipped_bytes = offsets % DIRECT_IO_ALIGNMENT
        sizes = (skipped_bytes + (self._row_bytes + DIRECT_IO_ALIGNMENT - 1)) & -DIRECT_IO_ALIGNMENT
        read_starts = self._read_starts[: len(row_indices)]
        self._row_starts = read_starts + skipped_bytes
        self._batch_reader.submit_reads(
            part_indices, self._staging.address + read_starts, sizes, offsets - skipped_bytes
        )

    @override
    def wait_for_rows(self) -> ByteArray:
        try:
            self._batch_reader.wait_for_reads()
            return self._rows_by_start[self._row_starts]
        finally:
            ctypes.memset(self._staging.address, 0, len(self._row_starts) * self._stride_bytes)
            self._row_starts.fill(0)


def _get_read_stride(row_bytes: int) -> int:
    """Return the size of the largest aligned read of one row."""
    return round_up(row_bytes + DIRECT_IO_ALIGNMENT - 1, DIRECT_IO_ALIGNMENT)
