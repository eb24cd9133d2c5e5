"""Files without direct I/O leave nothing in the page cache."""

import os
from contextlib import closing

import pytest

from overspill.platform import UncachedFile


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="needs posix_fadvise")
def test_buffered_file_disables_readahead(tmp_path, monkeypatch):
    advice = []
    monkeypatch.setattr(os, "posix_fadvise", lambda descriptor, *arguments: advice.append(arguments))
    monkeypatch.setattr(UncachedFile, "_enable_posix_direct_io", lambda file, probe_buffer: None)
    (tmp_path / "data").write_bytes(bytes(8192))
    buffer = memoryview(bytearray(4096))
    with closing(UncachedFile((tmp_path / "data").open("rb", buffering=0), buffer)) as file:
        file.read_into(buffer, 4096)
    assert advice == [(0, 0, os.POSIX_FADV_RANDOM), (4096, 4096, os.POSIX_FADV_DONTNEED)]
