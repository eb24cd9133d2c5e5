"""Reads a packed store's records, and verifies or decrypts each one before it is used."""

import ctypes
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, override

import xxhash

from overspill.checkpoint import SourceFile, Tensor
from overspill.checkpoint.validation import make_checkpoint_error, open_source_file
from overspill.errors import CorruptStoreError, UnsupportedError
from overspill.memory.arena import MemoryRange, allocate_temporary_buffer, view_host_memory
from overspill.packed_store.manifest import RECORDS_FILE, Manifest, RecordRange, VersionTable
from overspill.packed_store.record_format import RecordCodec
from overspill.packed_store.row_reader import StoreRowReader
from overspill.platform import DIRECT_IO_ALIGNMENT
from overspill.storage.row_reader import RowReader
from overspill.storage.weight_reader import ReadRequest, WeightReader
from overspill.storage.weight_source import WeightSource

_UNBOUNDED_FILE_BYTES = 1 << 62


class PackedStore(WeightSource):
    """The weights of a packed store.

    Tensors keep their offsets in the original checkpoint files, so models do not depend on the store's layout. Those
    files no longer exist, and the manifest maps their ranges to records.
    """

    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest
        # It stands in for the inode, so that file signatures identify this store wherever it is copied.
        manifest_hash = xxhash.xxh3_64_intdigest(manifest.json_bytes)
        self.original_files = [
            SourceFile(manifest.directory / name, size_bytes, inode=manifest_hash, modified_ns=0)
            for name, size_bytes in manifest.file_sizes.items()
        ]
        self.files = set(self.original_files)
        self._file_indices = {file: index for index, file in enumerate(self.original_files)}

    def find_ranges(self, tensor: Tensor) -> Iterator[RecordRange]:
        """Yield, in order, the parts of records that hold `tensor`."""
        return self.manifest.find_ranges(self._file_indices[tensor.file], tensor.offset, tensor.size_bytes)

    def locate_expert(self, tensors: Sequence[Tensor]) -> tuple[int, list[int]]:
        """Return the index of the record that holds one expert's `tensors`, and each tensor's offset in that record."""
        ranges = [record_range for tensor in tensors for record_range in self.find_ranges(tensor)]
        record_indices = {record_range.record_index for record_range in ranges}
        if len(ranges) != len(tensors) or len(record_indices) > 1:
            reason = f"does not store each expert of {tensors[0].name!r:.100} in one record; use the original model"
            raise make_checkpoint_error(self.manifest.directory, reason, UnsupportedError)
        return ranges[0].record_index, [record_range.record_offset for record_range in ranges]

    @override
    def get_slot_layout(self, tensors: Sequence[Tensor]) -> tuple[int, list[int]]:
        record_index, offsets = self.locate_expert(tensors)
        return self.manifest.get_slot_bytes(record_index), offsets

    @override
    def open_reader(self) -> "PackedStoreReader":
        return PackedStoreReader(self)

    @override
    def get_largest_file(self) -> SourceFile:
        with open_source_file(self.manifest.directory / RECORDS_FILE) as (_, file):
            return file


class _RecordLocation(NamedTuple):
    """Where the verified record will be in memory."""

    record_index: int
    get_codec: Callable[[], RecordCodec]  # Lazy, because most reads are described only for their file ranges.
    address: int
    size_bytes: int


class PackedStoreReader(WeightReader):
    """Reads the record versions in `version_table` directly into their slots.

    AES-GCM cannot decrypt in place, so a record with segments is read one segment past the start of its slot. Each
    segment is then decoded into the memory that the previous stored segment occupied.
    """

    needs_verification = True

    def __init__(self, store: PackedStore) -> None:
        self._store = store
        self._manifest = store.manifest
        self.is_encrypted = store.manifest.is_encrypted
        records_file = store.get_largest_file()
        self._records_file = replace(records_file, size_bytes=_UNBOUNDED_FILE_BYTES)  # Updates can extend the file.
        self.version_table, self._table_salt = self._manifest.read_table()
        if max(self._manifest.record_sizes) > records_file.size_bytes:
            raise make_checkpoint_error(records_file.path, "is truncated; copy the store again", CorruptStoreError)
        super().__init__([self._records_file])

    def read_record(self, record_index: int, address: int) -> None:
        """Synchronously read a record to `address`, which has `Manifest.get_slot_bytes` of memory."""
        self.submit_reads([self._make_record_read(record_index, address)]).wait()

    @override
    def load_tensors(self, addresses: Mapping[Tensor, int]) -> None:
        # Group by record, so that each record is read once.
        targets_by_record: dict[int, list[tuple[int, RecordRange]]] = defaultdict(list)
        for tensor, address in addresses.items():
            tensor_address = address + tensor.offset % DIRECT_IO_ALIGNMENT
            for record_range in self._store.find_ranges(tensor):
                target_address = tensor_address + record_range.file_range.offset - tensor.offset
                targets_by_record[record_range.record_index].append((target_address, record_range))
        buffer_bytes = max(map(self._manifest.get_slot_bytes, targets_by_record), default=1)
        with allocate_temporary_buffer(buffer_bytes) as record_address:
            for record_index, targets in targets_by_record.items():
                self.read_record(record_index, record_address)
                for target_address, (file_range, _, record_offset) in targets:
                    ctypes.memmove(target_address, record_address + record_offset, file_range.size_bytes)

    @override
    def make_slot_reads(self, tensors: Sequence[Tensor], slot_address: int) -> list[ReadRequest]:
        record_index = next(self._store.find_ranges(tensors[0])).record_index
        return [self._make_record_read(record_index, slot_address)]

    @override
    def open_row_reader(self, parts: Sequence[Tensor], staging: MemoryRange) -> RowReader:
        ranges = [record_range for part in parts for record_range in self._store.find_ranges(part)]
        records_file = self._make_batch_file(self._records_file)
        return StoreRowReader(parts, records_file, staging, self._manifest, ranges, lambda: self.version_table)

    @override
    def refresh_versions(self) -> bool:
        if self._manifest.read_table_salt() == self._table_salt:
            return False
        self.version_table, self._table_salt = self._manifest.read_table()
        return True

    @override
    def make_version_getter(self, experts: Iterable[Sequence[Tensor]]) -> Callable[[], VersionTable]:
        record_indices = [self._store.locate_expert(tensors)[0] for tensors in experts]
        return lambda: self.version_table[record_indices]

    @override
    def get_version_fingerprint(self) -> bytes:
        return self._table_salt

    def _make_record_read(self, record_index: int, slot_address: int) -> ReadRequest:
        manifest = self._manifest
        version_entry = self.version_table[record_index]
        get_codec = partial(manifest.make_codec, record_index, version_entry)
        return ReadRequest(
            file=self._records_file,
            offset=int(version_entry["offset"]),
            size_bytes=manifest.get_stored_bytes(record_index),
            address=slot_address + manifest.get_read_offset(record_index),
            record_location=_RecordLocation(record_index, get_codec, slot_address, manifest.record_sizes[record_index]),
        )

    @override
    def _finish_reads(self, reads: Sequence[ReadRequest], byte_counts: Sequence[int]) -> None:
        super()._finish_reads(reads, byte_counts)
        for read in reads:
            if not self._decode_read(read):
                reason = f"record {read.record_location.record_index} is damaged, or was tampered with"
                raise make_checkpoint_error(self._records_file.path, reason, CorruptStoreError)

    def _decode_read(self, read: ReadRequest) -> bool:
        """Verify a record without segments, or decode its segments. Return whether it is valid."""
        location: _RecordLocation = read.record_location
        record = view_host_memory(location.address, location.size_bytes)
        codec = location.get_codec()
        if not codec.segment_bytes:
            return codec.has_valid_checksum(record)
        return codec.decode_segments(view_host_memory(read.address, read.size_bytes), record)

    @override
    def _start_monitoring(self, file: SourceFile) -> None:
        """Writes are not monitored, since updates legitimately write to the file."""

    @override
    def _check_unchanged(self, file: SourceFile) -> None:
        """Each record's checksum or tags detect a change instead."""
