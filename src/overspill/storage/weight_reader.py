"""Reads weights from a checkpoint's files into host memory, asynchronously and without the page cache."""

import ctypes
import errno
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from overspill.checkpoint.types import SourceFile, Tensor
from overspill.errors import CheckpointError
from overspill.memory.arena import MemoryRange, allocate_temporary_buffer, view_host_memory
from overspill.memory.events import Event
from overspill.platform import DIRECT_IO_ALIGNMENT, UncachedFile
from overspill.platform.descriptors import reserve_descriptors
from overspill.platform.linux_aio import AioCalls
from overspill.sizes import MIB, round_up
from overspill.storage.async_reader import AsyncFileReader
from overspill.storage.batch_reader import BatchFile
from overspill.storage.row_reader import FileRowReader, RowReader
from overspill.storage.write_monitor import WriteMonitor

_TENSORS_PER_SUBMISSION = 32
_LOAD_CHUNK_BYTES = 16 * MIB
_LOAD_THREAD_COUNT = 8
_HEADROOM_DESCRIPTORS = 192  # Beyond the model's files, so that they do not take the calling program's descriptors.
_FOREGROUND_THREAD_COUNT = 4  # Used only without AIO.
_BACKGROUND_THREAD_COUNT = 4


class ReadRequest(NamedTuple):
    """One read into host memory. Bytes past the end of the file read as zeros.

    `offset`, `size_bytes` and `address` are multiples of `DIRECT_IO_ALIGNMENT`.
    """

    file: SourceFile
    offset: int
    size_bytes: int
    address: int
    record_location: Any = None  # What `PackedStoreReader` needs to verify the data.


def get_aligned_read_bytes(size_bytes: int) -> int:
    """Return the size of an aligned read that covers `size_bytes` at any file offset."""
    return round_up(size_bytes, DIRECT_IO_ALIGNMENT) + DIRECT_IO_ALIGNMENT


def make_aligned_read(tensor: Tensor, address: int) -> ReadRequest:
    """Return the read that puts the data of `tensor` at `address + tensor.offset % DIRECT_IO_ALIGNMENT`."""
    aligned_offset = tensor.offset - tensor.offset % DIRECT_IO_ALIGNMENT
    return ReadRequest(tensor.file, aligned_offset, get_aligned_read_bytes(tensor.size_bytes), address)


class WeightReader:
    """Reads an ordinary checkpoint, whose weights have one version. `PackedStoreReader` extends it to packed stores.

    A read raises `CheckpointError` if its file has changed since the header was parsed. Only one thread at a time may
    submit reads or wait for them.
    """

    needs_verification = False  # Whether `finish_read` must be called even for a read that is complete.
    is_encrypted = False

    def __init__(self, files: Collection[SourceFile]) -> None:
        self._files: dict[SourceFile, UncachedFile] = {}
        self._write_monitor = WriteMonitor()
        try:
            self._open_files(files)
        except BaseException:
            self._close_files()
            raise
        is_direct = all(file.is_direct for file in self._files.values())
        self._foreground_reader = AsyncFileReader("overspill-read", _FOREGROUND_THREAD_COUNT, use_aio=is_direct)
        # Background reads must finish while no thread waits for them, which AIO reads do not.
        self._background_reader = AsyncFileReader("overspill-preload", _BACKGROUND_THREAD_COUNT, use_aio=False)

    def submit_reads(self, reads: Sequence[ReadRequest], *, background: bool = False) -> Event:
        """Start `reads`. A `background` read may queue behind many others, but runs at once when it is waited for."""
        reader = self._background_reader if background else self._foreground_reader
        aio_reads = [(self._files[read.file].descriptor, read.address, read.size_bytes, read.offset) for read in reads]
        return reader.submit_reads(aio_reads, partial(self._finish_reads, reads))

    def load_tensors(self, addresses: Mapping[Tensor, int]) -> None:
        """Read each tensor synchronously, to the location that `make_aligned_read` gives for its address."""
        reads = [make_aligned_read(tensor, address) for tensor, address in addresses.items()]
        if sum(read.size_bytes for read in reads) > _LOAD_THREAD_COUNT * _LOAD_CHUNK_BYTES:
            self._read_in_parallel(reads)
            return
        for start in range(0, len(reads), _TENSORS_PER_SUBMISSION):
            self.submit_reads(reads[start : start + _TENSORS_PER_SUBMISSION]).wait()

    def make_slot_reads(self, tensors: Sequence[Tensor], slot_address: int) -> list[ReadRequest]:
        """Return the reads that load one expert's `tensors` in the layout of `WeightSource.get_slot_layout`."""
        reads = []
        address = slot_address
        for tensor in tensors:
            read = make_aligned_read(tensor, address)
            reads.append(read)
            address += read.size_bytes
        return reads

    def get_aio_calls(self) -> AioCalls:
        """Return the calls with which kernels read from `get_descriptor`, while no `submit_reads` is in flight."""
        files = {file.descriptor: file for file in self._files.values()}
        return self._foreground_reader.get_aio_calls(
            lambda descriptor, target, offset: files[descriptor].read_into(target, offset)
        )

    def get_descriptor(self, file: SourceFile) -> int:
        return self._files[file].descriptor

    def finish_read(self, read: ReadRequest, byte_count: int) -> None:
        """Complete and validate a read that a kernel made, of which `byte_count` bytes have arrived. Thread-safe."""
        self._finish_reads([read], [byte_count])

    def check_files(self, descriptors: Collection[int]) -> None:
        """Raise `CheckpointError` if one of these files has changed. Call it before using what kernels have read."""
        for file, uncached_file in self._files.items():
            if uncached_file.descriptor in descriptors:
                self._check_unchanged(file)

    def open_row_reader(self, parts: Sequence[Tensor], staging: MemoryRange) -> RowReader:
        """Return a reader of the concatenated rows of `parts`. Another thread may use it. Close it before this one."""
        return FileRowReader(parts, [self._make_batch_file(part.file) for part in parts], staging)

    def refresh_versions(self) -> bool:
        """Switch to the latest committed version of each expert. Return whether any update had been committed."""
        return False

    def make_version_getter(self, experts: Iterable[Sequence[Tensor]]) -> Callable[[], NDArray[np.void]]:
        """Return a function that gives the current version of each of `experts`, as a new structured array.

        An entry has the version's `number`, and may have other fields. Equal entries imply equal weights.
        """
        expert_count = sum(1 for _ in experts)
        return np.zeros(expert_count, [("number", "<i8")]).copy

    def get_version_fingerprint(self) -> bytes:
        """Return a value that identifies the current versions of all weights."""
        return b""

    def close(self) -> None:
        """Cancel the reads that have not started, wait for the others, and close the files."""
        self._background_reader.close()
        self._foreground_reader.close()
        self._close_files()

    def _open_files(self, files: Collection[SourceFile]) -> None:
        reserve_descriptors(len(files) + _HEADROOM_DESCRIPTORS)
        with allocate_temporary_buffer(DIRECT_IO_ALIGNMENT) as probe_address:
            probe_buffer = view_host_memory(probe_address, DIRECT_IO_ALIGNMENT)
            try:
                for file in files:
                    self._files[file] = UncachedFile(file.path.open("rb", buffering=0), probe_buffer)
                    self._start_monitoring(file)
            except OSError as error:
                message = f"cannot open {error.filename}: {error.strerror}"
                if error.errno == errno.EMFILE:
                    message += f"; the model has {len(files)} files, so raise the hard limit (ulimit -Hn)"
                raise CheckpointError(message) from error

    def _close_files(self) -> None:
        for file in self._files.values():
            file.close()
        self._write_monitor.close()

    def _read_in_parallel(self, reads: Sequence[ReadRequest]) -> None:
        """Reading into new memory is bound by page faults, which AIO would take on the submitting thread alone."""
        chunks = [
            ReadRequest(file, offset + start, min(_LOAD_CHUNK_BYTES, size_bytes - start), address + start)
            for file, offset, size_bytes, address, _ in reads
            for start in range(0, size_bytes, _LOAD_CHUNK_BYTES)
        ]
        with ThreadPoolExecutor(_LOAD_THREAD_COUNT, "overspill-read") as executor:
            list(executor.map(lambda chunk: self._finish_reads([chunk], [0]), chunks))

    def _make_batch_file(self, file: SourceFile) -> BatchFile:
        def read_remaining(address: int, size_bytes: int, offset: int, done_bytes: int) -> None:
            self._read_remaining(ReadRequest(file, offset, size_bytes, address), done_bytes)

        return BatchFile(self._files[file], read_remaining, partial(self._check_unchanged, file))

    def _finish_reads(self, reads: Sequence[ReadRequest], byte_counts: Sequence[int]) -> None:
        """Complete `reads`, of which `byte_counts` have arrived, and validate them. It may run on a pool thread."""
        for read, done_bytes in zip(reads, byte_counts, strict=True):
            if done_bytes < read.size_bytes:
                self._read_remaining(read, done_bytes)
        for file in {read.file for read in reads}:
            self._check_unchanged(file)

    def _read_remaining(self, read: ReadRequest, done_bytes: int) -> None:
        bytes_to_end_of_file = max(read.file.size_bytes - read.offset, 0)
        required_bytes = min(read.size_bytes, bytes_to_end_of_file)
        target = view_host_memory(read.address, read.size_bytes)
        try:
            self._files[read.file].read_remaining(target, read.offset, done_bytes, required_bytes)
        except OSError as error:
            self._check_unchanged(read.file)  # If the file was truncated, report that instead.
            raise CheckpointError(f"cannot read {read.file.path} {error}") from error
        ctypes.memset(read.address + required_bytes, 0, read.size_bytes - required_bytes)

    def _start_monitoring(self, file: SourceFile) -> None:
        if not self._write_monitor.add_file(file, self._files[file].descriptor):
            raise _make_changed_error(file)

    def _check_unchanged(self, file: SourceFile) -> None:
        if not self._write_monitor.is_unchanged(file, self._files[file].descriptor):
            raise _make_changed_error(file)


def _make_changed_error(file: SourceFile) -> CheckpointError:
    return CheckpointError(f"{file.path} changed while it was in use: load the model again")
