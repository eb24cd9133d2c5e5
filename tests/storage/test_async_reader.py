"""Unchecked reads, and the thread pool fallback. test_weight_reader.py covers retries and short reads."""

import threading
from contextlib import closing
from unittest.mock import Mock

import pytest

from overspill.memory.arena import allocate_temporary_buffer, view_host_memory
from overspill.platform import DIRECT_IO_ALIGNMENT, UncachedFile
from overspill.storage.async_reader import AsyncFileReader

PAGE_BYTES = DIRECT_IO_ALIGNMENT


@pytest.mark.parametrize("use_aio", [True, False])
def test_unchecked_read_past_the_end_of_the_file_does_not_raise(tmp_path, use_aio):
    path = tmp_path / "file"
    path.write_bytes(b"a" * PAGE_BYTES + b"b" * PAGE_BYTES)
    with allocate_temporary_buffer(2 * PAGE_BYTES) as address:
        file = UncachedFile(path.open("rb", buffering=0), view_host_memory(address, PAGE_BYTES))
        with closing(file), closing(AsyncFileReader("test", 1, use_aio=use_aio)) as reader:
            reader.submit_unchecked_read(file, PAGE_BYTES, 2 * PAGE_BYTES, address).wait()
        assert view_host_memory(address, 2 * PAGE_BYTES) == b"b" * PAGE_BYTES + bytes(PAGE_BYTES)


def test_waiting_runs_a_queued_read_once_on_the_calling_thread():
    may_continue = threading.Event()
    finish = Mock()
    with closing(AsyncFileReader("test", 1, use_aio=False)) as reader:
        reader.submit_reads([], lambda byte_counts: may_continue.wait(30))  # Occupies the only pool thread.
        event = reader.submit_reads([], finish)
        event.wait()
        event.wait()
        may_continue.set()
    finish.assert_called_once()
