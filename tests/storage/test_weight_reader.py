"""Reading checkpoint files with AIO, with threads, and on filesystems that misbehave."""

import errno
import itertools
import os
import random
import sys
from contextlib import closing

import pytest

from overspill.checkpoint import SourceFile, Tensor
from overspill.errors import CheckpointError
from overspill.memory.arena import allocate_temporary_buffer, view_host_memory
from overspill.platform import DIRECT_IO_ALIGNMENT, AioQueue, UncachedFile
from overspill.sizes import KIB
from overspill.storage import weight_reader
from overspill.storage.weight_reader import WeightReader, make_aligned_read

FILE_DATA = random.Random(0).randbytes(50_001)
TENSOR_BYTES = 20_000
SLOT_BYTES = 64 * KIB


@pytest.fixture
def source_file(tmp_path):
    path = tmp_path / "weights"
    path.write_bytes(FILE_DATA)
    with path.open("rb") as stream:
        return SourceFile.from_descriptor(path, stream.fileno())


def assert_reads_fill_slots(source_file, read_count=8, background=False):
    """Read unaligned tensors into dirty memory, all at once. The first tensor ends at the end of the file."""
    buffer_bytes = read_count * SLOT_BYTES
    with allocate_temporary_buffer(buffer_bytes) as address, closing(WeightReader([source_file])) as reader:
        view_host_memory(address, buffer_bytes)[:] = b"\xff" * buffer_bytes
        reads = []
        for index in range(read_count):
            offset = len(FILE_DATA) - TENSOR_BYTES - 77 * index
            tensor = Tensor("t", "F32", (), source_file, offset, TENSOR_BYTES)
            reads.append(make_aligned_read(tensor, address + index * SLOT_BYTES))
        events = [reader.submit_reads([read], background=background) for read in reads]
        for read, event in zip(reads, events, strict=True):
            event.wait()
            expected = FILE_DATA[read.offset : read.offset + read.size_bytes].ljust(read.size_bytes, b"\0")
            assert view_host_memory(read.address, read.size_bytes) == expected


def test_large_load_is_read_in_parallel_chunks(source_file, monkeypatch):
    monkeypatch.setattr(weight_reader, "_LOAD_CHUNK_BYTES", DIRECT_IO_ALIGNMENT)
    offsets = 77, len(FILE_DATA) - TENSOR_BYTES
    with allocate_temporary_buffer(2 * SLOT_BYTES) as address, closing(WeightReader([source_file])) as reader:
        addresses = {
            Tensor("t", "F32", (), source_file, offset, TENSOR_BYTES): address + index * SLOT_BYTES
            for index, offset in enumerate(offsets)
        }
        reader.load_tensors(addresses)
        for tensor, slot_address in addresses.items():
            actual = view_host_memory(slot_address + tensor.offset % DIRECT_IO_ALIGNMENT, TENSOR_BYTES)
            assert actual == FILE_DATA[tensor.offset : tensor.offset + TENSOR_BYTES]
        os.truncate(source_file.path, 100)
        with pytest.raises(CheckpointError, match="changed while it was in use"):
            reader.load_tensors(addresses)


@pytest.mark.parametrize("background", [False, True])
def test_reads_beyond_the_queue_depth_all_complete(source_file, background):
    assert_reads_fill_slots(source_file, read_count=390, background=background)


@pytest.mark.skipif(sys.platform != "linux", reason="direct I/O")
@pytest.mark.parametrize("failing_call", ["fcntl", "preadv"])
def test_filesystem_without_direct_io_is_read_buffered(source_file, monkeypatch, failing_call):
    import fcntl

    original_fcntl = fcntl.fcntl
    original_preadv = os.preadv

    def reject_direct_flag(descriptor, command, flags):
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return original_fcntl(descriptor, command, flags)

    def reject_direct_read(descriptor, buffers, offset):
        if original_fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return original_preadv(descriptor, buffers, offset)

    if failing_call == "fcntl":
        monkeypatch.setattr(fcntl, "fcntl", reject_direct_flag)
    else:
        monkeypatch.setattr(os, "preadv", reject_direct_read)
    assert_reads_fill_slots(source_file)


def test_short_reads_and_transient_errors_are_retried(source_file, monkeypatch):
    original_read_into = UncachedFile.read_into
    call_indices = itertools.count()

    def read_unreliably(file, target, offset):
        if next(call_indices) % 3 == 0:
            raise OSError(errno.EIO, "Input/output error")
        return min(original_read_into(file, target, offset), 5000)

    monkeypatch.setattr(UncachedFile, "read_into", read_unreliably)
    monkeypatch.setattr(AioQueue, "try_open", lambda: None)
    assert_reads_fill_slots(source_file, read_count=1)


def test_short_aio_read_is_completed(source_file, monkeypatch):
    original_submit_reads = AioQueue.submit_reads

    def submit_first_pages(queue, reads):
        short_reads = [(descriptor, address, DIRECT_IO_ALIGNMENT, offset) for descriptor, address, _, offset in reads]
        return original_submit_reads(queue, short_reads)

    monkeypatch.setattr(AioQueue, "submit_reads", submit_first_pages)
    assert_reads_fill_slots(source_file)


def test_file_that_changed_after_its_header_was_read_is_rejected(source_file):
    os.truncate(source_file.path, 100)
    with pytest.raises(CheckpointError, match="changed"):
        WeightReader([source_file])
    source_file.path.unlink()
    with pytest.raises(CheckpointError, match="cannot open"):
        WeightReader([source_file])
