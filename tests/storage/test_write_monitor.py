"""A read must fail if its file was overwritten, and must not if only the file's metadata changed."""

import os
import sys
from contextlib import closing

import pytest

from overspill import platform
from overspill.checkpoint import SourceFile
from overspill.errors import CheckpointError
from overspill.memory.arena import view_host_memory
from overspill.storage.weight_reader import ReadRequest, WeightReader

FILE_BYTES = platform.DIRECT_IO_ALIGNMENT
ORIGINAL_DATA = b"a" * FILE_BYTES
METADATA_CHANGES = {
    "none": lambda path: None,
    "rename": lambda path: path.rename(path.with_name("renamed")),
    "unlink": lambda path: path.unlink(),
    "chmod": lambda path: path.chmod(0o400),
    "link": lambda path: os.link(path, path.with_name("link")),
}
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="inotify")


@pytest.fixture
def source_file(tmp_path):
    path = tmp_path / "weights"
    path.write_bytes(ORIGINAL_DATA)
    with path.open("rb") as file:
        source_file = SourceFile.from_descriptor(path, file.fileno())
    probe = tmp_path / "probe"
    probe.touch()
    while probe.stat().st_ctime_ns <= source_file.changed_ns:  # Timestamps advance once per kernel tick.
        probe.touch()
    return source_file


def overwrite_keeping_mtime(source_file):
    source_file.path.write_bytes(b"b" * FILE_BYTES)
    os.utime(source_file.path, ns=(source_file.modified_ns, source_file.modified_ns))


def read_file(reader, source_file):
    mapping, address = platform.map_pages(FILE_BYTES)
    with mapping:
        reader.submit_reads([ReadRequest(source_file, 0, FILE_BYTES, address)]).wait()
        return bytes(view_host_memory(address, FILE_BYTES))


@pytest.mark.parametrize("change", METADATA_CHANGES)
def test_overwrite_with_the_same_size_and_mtime_fails_the_read(source_file, change):
    with closing(WeightReader([source_file])) as reader:
        overwrite_keeping_mtime(source_file)
        METADATA_CHANGES[change](source_file.path)
        with pytest.raises(CheckpointError, match="changed while it was in use"):
            read_file(reader, source_file)


def test_overwrite_between_reading_the_header_and_opening_is_rejected(source_file):
    overwrite_keeping_mtime(source_file)
    with pytest.raises(CheckpointError, match="changed while it was in use"):
        WeightReader([source_file])


@pytest.mark.parametrize("change", METADATA_CHANGES)
def test_metadata_change_does_not_fail_the_read(source_file, change):
    with closing(WeightReader([source_file])) as reader:
        METADATA_CHANGES[change](source_file.path)
        assert read_file(reader, source_file) == ORIGINAL_DATA


def test_without_inotify_an_overwrite_fails_and_an_unlink_does_not(source_file, monkeypatch):
    monkeypatch.setattr("overspill.storage.write_monitor._LOCAL_FILESYSTEMS", ())
    with closing(WeightReader([source_file])) as reader:
        overwrite_keeping_mtime(source_file)
        with pytest.raises(CheckpointError, match="changed while it was in use"):
            read_file(reader, source_file)
    with source_file.path.open("rb") as file:
        new_file = SourceFile.from_descriptor(source_file.path, file.fileno())
    with closing(WeightReader([new_file])) as reader:
        new_file.path.unlink()
        assert read_file(reader, new_file) == b"b" * FILE_BYTES
