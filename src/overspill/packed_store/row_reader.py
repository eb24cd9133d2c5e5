"""Reads a table's rows from a packed store, and verifies or decrypts only the segments that hold them."""

import ctypes
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import override

import numpy as np

from overspill.array_types import ByteArray, Int64Array
from overspill.checkpoint.types import Tensor
from overspill.checkpoint.validation import make_checkpoint_error
from overspill.errors import CorruptStoreError, UnsupportedError
from overspill.memory.arena import MemoryRange, view_host_memory
from overspill.packed_store.manifest import RECORDS_FILE, Manifest, RecordRange, VersionTable
from overspill.packed_store.record_format import SEGMENT_BYTES, RecordCodec
from overspill.storage.aead import TAG_BYTES
from overspill.storage.batch_reader import MAX_BATCH_READS, BatchFile
from overspill.storage.row_reader import RowReader


class StoreRowReader(RowReader):
    """A *piece* is the part of one row that lies in one segment. A record without segments counts as one segment."""

    def __init__(
        self,
        parts: Sequence[Tensor],
        records_file: BatchFile,
        staging: MemoryRange,
        manifest: Manifest,
        ranges: Sequence[RecordRange],
        get_version_table: Callable[[], VersionTable],
    ) -> None:
        """`ranges` hold the table's bytes, in order."""
        self._manifest = manifest
        self._get_version_table = get_version_table
        record_indices = [record_range.record_index for record_range in ranges]
        # These arrays are by range.
        self._record_indices = np.array(record_indices)
        self._stored_sizes = np.array([manifest.get_stored_bytes(index) for index in record_indices])
        segment_sizes = np.array([manifest.get_segment_bytes(index) for index in record_indices])
        self._segment_sizes = np.where(segment_sizes, segment_sizes, self._stored_sizes)
        self._plaintext_sizes = np.where(segment_sizes, segment_sizes - TAG_BYTES, self._stored_sizes)
        range_sizes = np.array([record_range.file_range.size_bytes for record_range in ranges])
        self._range_stops = range_sizes.cumsum()  # Within the table.
        record_offsets = np.array([record_range.record_offset for record_range in ranges])
        self._offset_shifts = record_offsets - (self._range_stops - range_sizes)  # From the table to the record.

        self._stride_bytes = int(self._segment_sizes.max())
        self._max_segment_count = min(staging.size_bytes // self._stride_bytes, MAX_BATCH_READS)
        if not self._max_segment_count:
            reason = f"stores {parts[0].name!r:.100} in records of {self._stride_bytes} bytes; pack the model again"
            raise make_checkpoint_error(manifest.directory, reason, UnsupportedError)
        self._plaintext = np.zeros(SEGMENT_BYTES, np.uint8)
        self._row_count = 0
        self._pieces = np.empty((0, 5), np.int64)
        self._piece_bounds = np.empty(0, np.int64)  # Each segment's first piece, and then the number of pieces.
        super().__init__(parts, [records_file], staging)

    @override
    def submit_rows(self, row_indices: Int64Array) -> None:
        self._row_count = len(row_indices)
        self._pieces = self._split_into_pieces(row_indices)
        is_new_segment = np.diff(self._pieces[:, :2], axis=0, prepend=-1).any(axis=1)
        self._piece_bounds = np.append(np.flatnonzero(is_new_segment), len(self._pieces))
        self._submit_segments(self._piece_bounds[:-1][: self._max_segment_count])

    @override
    def wait_for_rows(self) -> ByteArray:
        rows = np.zeros(self._row_count * self._row_bytes, np.uint8)
        segment_count = len(self._piece_bounds) - 1
        try:
            for start in range(0, segment_count, self._max_segment_count):
                piece_bounds = self._piece_bounds[start : start + self._max_segment_count + 1]
                if start:
                    self._submit_segments(piece_bounds[:-1])
                self._batch_reader.wait_for_reads()
                self._copy_pieces(piece_bounds.tolist(), rows.data)
        except BaseException:
            rows.fill(0)
            raise
        finally:
            ctypes.memset(self._staging.address, 0, min(segment_count, self._max_segment_count) * self._stride_bytes)
            self._plaintext.fill(0)
            self._pieces.fill(0)
        return rows.reshape(self._row_count, self._row_bytes)

    def _split_into_pieces(self, row_indices: Int64Array) -> Int64Array:
        """Return the pieces in the table's order.

        Their fields are: range index, segment index, offset in the segment, size, and offset in the batch's rows.
        """
        starts = row_indices * self._row_bytes  # Of each row's remaining bytes, within the table.
        stops = starts + self._row_bytes
        targets = np.arange(len(row_indices)) * self._row_bytes
        piece_groups = []
        while len(starts):
            range_indices = self._range_stops.searchsorted(starts, "right")
            plaintext_sizes = self._plaintext_sizes[range_indices]
            segment_indices, offsets = np.divmod(starts + self._offset_shifts[range_indices], plaintext_sizes)
            sizes = np.minimum(np.minimum(stops, self._range_stops[range_indices]) - starts, plaintext_sizes - offsets)
            piece_groups.append(np.array((range_indices, segment_indices, offsets, sizes, targets)).T)
            is_unfinished = starts + sizes < stops
            starts = (starts + sizes)[is_unfinished]
            targets = (targets + sizes)[is_unfinished]
            stops = stops[is_unfinished]
        pieces: Int64Array = np.concatenate(piece_groups)
        return pieces[pieces[:, -1].argsort()]

    def _submit_segments(self, first_pieces: Int64Array) -> None:
        range_indices, segment_indices = self._pieces[first_pieces, :2].T
        segment_sizes = self._segment_sizes[range_indices]
        offsets = segment_indices * segment_sizes  # Within the stored record.
        sizes = np.minimum(segment_sizes, self._stored_sizes[range_indices] - offsets)
        offsets += self._get_version_table()["offset"][self._record_indices[range_indices]]
        addresses = self._staging.address + self._stride_bytes * np.arange(len(first_pieces))
        self._batch_reader.submit_reads(np.zeros_like(addresses), addresses, sizes, offsets)

    def _copy_pieces(self, piece_bounds: list[int], rows: memoryview) -> None:
        """Decode the segments that are in the staging memory, and copy their pieces to `rows`."""
        staging = view_host_memory(*self._staging)
        version_table = self._get_version_table()
        codec: RecordCodec | None = None
        for staging_index, (first_piece, stop_piece) in enumerate(pairwise(piece_bounds)):
            pieces = self._pieces[first_piece:stop_piece].tolist()
            range_index, segment_index, *_ = pieces[0]
            record_index = int(self._record_indices[range_index])
            if codec is None or codec.record_index != record_index:
                codec = self._manifest.make_codec(record_index, version_table[record_index])
            plaintext = self._decode_segment(codec, segment_index, staging[staging_index * self._stride_bytes :])
            for _, _, offset, size_bytes, target in pieces:
                rows[target : target + size_bytes] = plaintext[offset : offset + size_bytes]

    def _decode_segment(self, codec: RecordCodec, segment_index: int, stored: memoryview) -> memoryview:
        record_bytes = self._manifest.record_sizes[codec.record_index]
        if codec.segment_bytes:
            segment_plaintext_bytes = codec.segment_bytes - TAG_BYTES
            size_bytes = min(segment_plaintext_bytes, record_bytes - segment_index * segment_plaintext_bytes)
            plaintext = self._plaintext.data[:size_bytes]
            is_valid = codec.decode_segment(segment_index, stored[: size_bytes + TAG_BYTES], plaintext)
        else:
            plaintext = stored[:record_bytes]
            is_valid = codec.has_valid_checksum(plaintext)
        if not is_valid:
            reason = f"record {codec.record_index} is damaged, or was tampered with"
            raise make_checkpoint_error(self._manifest.directory / RECORDS_FILE, reason, CorruptStoreError)
        return plaintext
