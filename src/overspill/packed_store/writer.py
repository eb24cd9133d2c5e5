"""Writes new record versions to a packed store, under the lock that admits one writer at a time."""

import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from overspill import platform
from overspill.errors import StorageError
from overspill.memory.arena import allocate_temporary_buffer, view_host_memory
from overspill.packed_store.manifest import LOCK_FILE, RECORDS_FILE, Manifest, VersionTable
from overspill.packed_store.record_format import SALT_BYTES, SEGMENT_BYTES, RecordCodec
from overspill.sizes import ceil_div
from overspill.storage.aead import TAG_BYTES

LOCK_TIMEOUT_S = 10.0
_LOCK_POLL_INTERVAL_S = 0.005
_STAGING_BYTES = 64 * SEGMENT_BYTES


@contextmanager
def translate_write_errors(directory: Path) -> Iterator[None]:
    """Convert an `OSError` to a `StorageError` that names `directory`."""
    try:
        yield
    except OSError as error:
        raise StorageError(f"cannot write to {directory}: {error.strerror or error}") from error


class WriterLock:
    """A store's inter-process lock. It is reentrant within a thread, and the system releases it if its process dies."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._lock = FileLock(directory / LOCK_FILE)

    @contextmanager
    def acquire(self) -> Iterator[None]:
        """Hold the lock for the block, or raise `StorageError` after `LOCK_TIMEOUT_S`."""
        with translate_write_errors(self._directory):
            try:
                self._lock.acquire(LOCK_TIMEOUT_S, poll_interval=_LOCK_POLL_INTERVAL_S)
            except Timeout:
                message = f"another writer has locked {self._directory}: try again when it has finished"
                raise StorageError(message) from None
        try:
            yield
        finally:
            self._lock.release()


class RecordWriter:
    """Writes to `RECORDS_FILE`. The caller holds the `WriterLock`."""

    def __init__(self, manifest: Manifest, cleanup: ExitStack) -> None:
        """The writer is usable until `cleanup` is closed."""
        self._manifest = manifest
        self._staging_address = cleanup.enter_context(allocate_temporary_buffer(_STAGING_BYTES))
        raw_file = cleanup.enter_context((manifest.directory / RECORDS_FILE).open("r+b", buffering=0))
        probe_buffer = view_host_memory(self._staging_address, platform.DIRECT_IO_ALIGNMENT)
        self._file = platform.UncachedFile(raw_file, probe_buffer)

    def write_record(self, table: VersionTable, record_index: int, file_offset: int, address: int) -> None:
        """Write the record at `address` as its next version, and enter that in `table`. Readers see it on `commit`."""
        version = table[record_index]["number"] + 1
        salt = np.void(secrets.token_bytes(SALT_BYTES))
        table[record_index] = (version, file_offset, salt)
        codec = self._manifest.make_codec(record_index, table[record_index])
        record = view_host_memory(address, self._manifest.record_sizes[record_index])
        if codec.segment_bytes:
            self._write_segments(codec, record, file_offset)
        else:
            codec.write_checksum(record)
            self._file.write(record, file_offset)

    def commit(self, table: VersionTable) -> None:
        """Make the records durable, and then atomically replace the store's version table with `table`."""
        platform.sync_file(self._file.descriptor)
        self._manifest.write_table(table)

    def _write_segments(self, codec: RecordCodec, record: memoryview, file_offset: int) -> None:
        staging_buffer = view_host_memory(self._staging_address, _STAGING_BYTES)
        segment_count = ceil_div(len(record), codec.segment_bytes - TAG_BYTES)
        segments_per_write = _STAGING_BYTES // codec.segment_bytes
        for first_index in range(0, segment_count, segments_per_write):
            segment_indices = range(first_index, min(first_index + segments_per_write, segment_count))
            stored_bytes = codec.encode_segments(segment_indices, record, staging_buffer)
            self._file.write(staging_buffer[:stored_bytes], file_offset + first_index * codec.segment_bytes)
