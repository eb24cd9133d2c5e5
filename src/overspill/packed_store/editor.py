"""Copy-on-write updates of the experts in a packed store.

A new version is written to unused space in the records file, such as an earlier version's. It takes effect when a
version table that lists it replaces the old table, so a crash leaves either the old version or the new one.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from overspill import platform
from overspill.checkpoint import Tensor
from overspill.checkpoint.dtypes import FLOAT_DTYPES, convert_from_float32, convert_to_float32
from overspill.errors import InputError, UnsupportedError
from overspill.memory.arena import allocate_temporary_buffer, view_host_memory
from overspill.packed_store.manifest import VersionTable
from overspill.packed_store.reader import PackedStore, PackedStoreReader
from overspill.packed_store.writer import RecordWriter, WriterLock, translate_write_errors
from overspill.sizes import FLOAT32_BYTES, MIB
from overspill.storage.weight_source import WeightSource

_IO_BUFFER_BYTES = 8 * MIB  # An allowance for the staging buffers of the reader and the writer.


def estimate_update_bytes(tensors: Sequence[Tensor]) -> int:
    """Return the peak memory of an update of one expert: its stored tensors, their float32 copies, and I/O buffers."""
    stored_bytes = sum(tensor.size_bytes for tensor in tensors)
    element_count = sum(math.prod(tensor.shape) for tensor in tensors)
    return _IO_BUFFER_BYTES + stored_bytes + element_count * FLOAT32_BYTES


class _UpdateBatch(NamedTuple):
    draft_table: VersionTable  # The next version table, which is not committed yet.
    writer: RecordWriter


class StoreEditor:
    """Updates the experts of `weight_source`. It opens nothing until first used, and only then requires a store."""

    def __init__(self, weight_source: WeightSource) -> None:
        self._weight_source = weight_source
        self._updating_records: set[int] = set()
        self._batch: _UpdateBatch | None = None
        self._cleanup = ExitStack()

    @cached_property
    def store(self) -> PackedStore:
        if not isinstance(self._weight_source, PackedStore):
            raise UnsupportedError("a checkpoint is never written to: `overspill pack` it, and load the store")
        return self._weight_source

    @cached_property
    def lock(self) -> WriterLock:
        return WriterLock(self.store.manifest.directory)

    @cached_property
    def reader(self) -> PackedStoreReader:
        """Only the thread that holds `lock` may use it."""
        return self._cleanup.enter_context(closing(self.store.open_reader()))

    def close(self) -> None:
        self._cleanup.close()

    @contextmanager
    def begin_update(self, tensors: Sequence[Tensor]) -> Iterator["UpdateTransaction"]:
        """Hold `lock`, and yield a transaction on the expert that consists of `tensors`."""
        record_index, record_offsets = self.store.locate_expert(tensors)
        for tensor in tensors:
            if tensor.format not in FLOAT_DTYPES:
                raise UnsupportedError(
                    f"this expert is {tensor.format}, and only floats can be updated: pack a float model"
                )
        with self.lock.acquire():
            if record_index in self._updating_records:
                raise InputError("this expert is already being updated")
            self._updating_records.add(record_index)
            try:
                yield UpdateTransaction(self, record_index, tensors, record_offsets)
            finally:
                self._updating_records.remove(record_index)

    @contextmanager
    def batch_updates(self) -> Iterator[None]:
        """Commit the updates in the block atomically, or none if it raises. Each must be of a different expert."""
        directory = self.store.manifest.directory
        with self.lock.acquire(), ExitStack() as cleanup:
            with translate_write_errors(directory):
                # A killed writer may have replaced the table without flushing the directory. That table must be
                # durable before the space that it freed is overwritten.
                platform.sync_directory(directory)
                self.reader.refresh_versions()
                batch = _UpdateBatch(self.reader.version_table.copy(), RecordWriter(self.store.manifest, cleanup))
            self._batch = batch
            try:
                yield
                with translate_write_errors(directory):
                    batch.writer.commit(batch.draft_table)
            finally:
                self._batch = None

    def write_record(self, record_index: int, address: int) -> None:
        """Write the record at `address` as a new version. Outside `batch_updates`, also commit it."""
        if self._batch is None:
            with self.batch_updates():
                self.write_record(record_index, address)
            return
        draft_table, writer = self._batch
        with translate_write_errors(self.store.manifest.directory):
            file_offset = self._find_free_offset(draft_table, record_index)
            writer.write_record(draft_table, record_index, file_offset, address)

    def _find_free_offset(self, draft_table: VersionTable, record_index: int) -> int:
        """Return the first gap that fits the record and that neither table uses, or else the end of the used space."""
        committed_offsets = self.reader.version_table["offset"]
        is_moved = draft_table["offset"] != committed_offsets
        used_starts = np.append(committed_offsets, draft_table["offset"][is_moved])
        used_ends = used_starts + np.append(self._stored_sizes, self._stored_sizes[is_moved])
        order = used_starts.argsort(kind="stable")
        gap_starts = np.append(0, used_ends[order])  # [used ranges + 1]; the last gap is unbounded
        gap_sizes = used_starts[order] - gap_starts[:-1]
        is_large_enough = np.append(gap_sizes >= self._stored_sizes[record_index], True)
        return int(gap_starts[is_large_enough.argmax()])

    @cached_property
    def _stored_sizes(self) -> NDArray[np.int64]:
        """Each record's size on disk."""
        manifest = self.store.manifest
        return np.array([manifest.get_stored_bytes(index) for index in range(manifest.record_count)])


class UpdateTransaction:
    """A read-modify-write of one expert. It is valid only inside the `begin_update` block that yielded it."""

    def __init__(
        self, editor: StoreEditor, record_index: int, tensors: Sequence[Tensor], record_offsets: Sequence[int]
    ) -> None:
        self.version = 0  # The version that `edit_weights` read.
        self.size_bytes = estimate_update_bytes(tensors)  # The memory that the caller must reserve for `edit_weights`.
        self._editor = editor
        self._record_index = record_index
        self._tensors = tensors
        self._record_offsets = record_offsets

    @contextmanager
    def edit_weights(self, *, stochastic_rounding: bool = False) -> Iterator[list[NDArray[np.float32]]]:
        """Yield each tensor as a float32 array of its shape, and write the arrays back unless the block raises.

        On exit the arrays are always filled with NaN. Unlike zeros, NaNs cannot be written back by mistake.
        """
        # These have the stored axis order, and the caller gets transposed views where that differs.
        arrays = [np.empty(_get_stored_shape(tensor), np.float32) for tensor in self._tensors]
        slot_bytes = self._editor.store.manifest.get_slot_bytes(self._record_index)
        with allocate_temporary_buffer(slot_bytes) as address:
            try:
                self._read_arrays(address, arrays)
                yield [
                    array.T if tensor.is_transposed else array
                    for tensor, array in zip(self._tensors, arrays, strict=True)
                ]
                self._write_arrays(address, arrays, stochastic_rounding=stochastic_rounding)
            finally:
                for array in arrays:
                    array.fill(np.nan)

    def _read_arrays(self, address: int, arrays: Sequence[NDArray[np.float32]]) -> None:
        reader = self._editor.reader
        reader.refresh_versions()
        reader.read_record(self._record_index, address)
        self.version = int(reader.version_table[self._record_index]["number"])
        for tensor, record_offset, array in zip(self._tensors, self._record_offsets, arrays, strict=True):
            convert_to_float32(view_host_memory(address + record_offset, tensor.size_bytes), tensor.format, array)

    def _write_arrays(self, address: int, arrays: Sequence[NDArray[np.float32]], *, stochastic_rounding: bool) -> None:
        rng = np.random.default_rng([self._record_index, self.version]) if stochastic_rounding else None
        for tensor, record_offset, array in zip(self._tensors, self._record_offsets, arrays, strict=True):
            stored = view_host_memory(address + record_offset, tensor.size_bytes)
            if not convert_from_float32(array, tensor.format, stored, rng):
                raise InputError(f"the new weights are not all finite in {tensor.format}: nothing was written")
        self._editor.write_record(self._record_index, address)


def _get_stored_shape(tensor: Tensor) -> tuple[int, ...]:
    return tensor.shape[::-1] if tensor.is_transposed else tensor.shape
