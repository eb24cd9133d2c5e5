"""Writes and reads encrypted pages on a `PageBackend`, and measures the transfers."""

import contextlib
import errno
import math
import time
from collections.abc import Sequence
from functools import partial

from overspill import platform
from overspill.errors import StorageError
from overspill.kv_cache.prefix.page_backend import PageBackend
from overspill.kv_cache.prefix.page_format import compute_page_bytes, count_segments, decrypt_page, encrypt_page
from overspill.kv_cache.transfer import TransferStats
from overspill.memory.events import Event, FutureEvent
from overspill.storage.io_executor import IoExecutor


class _WriteTimeoutError(Exception):
    """Leaves `PageBackend.open_for_write` without committing the page. It is not counted as a disk failure."""


class EncryptedPageStore:
    """Writes run on the calling thread. Reads run on one other thread, in FIFO order."""

    def __init__(self, backend: PageBackend) -> None:
        self.backend = backend
        self.write_stats = TransferStats()
        self.read_stats = TransferStats()
        self._read_executor = IoExecutor(1, "overspill-kv-page-read")

    def write_page(self, name: str, cipher_key: bytes, buffers: Sequence[memoryview], timeout_s: float) -> bool:
        """Return whether the page was stored, which it is not if the write fails or takes longer than `timeout_s`."""
        segment_count = count_segments(buffers)
        start_time = time.perf_counter()
        written_bytes = 0
        try:
            with self.backend.open_for_write(name, compute_page_bytes(buffers)) as file:
                for written_segment_count, data in enumerate(encrypt_page(name, cipher_key, buffers)):
                    if file.write(data) < len(data):
                        raise OSError(errno.ENOSPC, "the drive is full")
                    written_bytes += len(data)
                    # Timing the disk requires a flush, so the timeout is checked only after 1, 2, 4, ... segments.
                    is_power_of_two = written_segment_count.bit_count() == 1
                    if math.isfinite(timeout_s) and is_power_of_two and written_segment_count < segment_count:
                        platform.drop_page_cache(file, is_dirty=True)
                        if time.perf_counter() - start_time > timeout_s:
                            raise _WriteTimeoutError
        except _WriteTimeoutError:
            self.write_stats.record_transfer(written_bytes, start_time)
            return False
        except OSError:
            self.write_stats.failure_count += 1
            return False
        self.write_stats.record_transfer(written_bytes, start_time)
        return True

    def read_page(self, name: str, cipher_key: bytes, buffers: Sequence[memoryview]) -> Event:
        """Start reading a page into `buffers`.

        If the page is missing or corrupt, it is removed, and the event raises `StorageError`.
        """
        return FutureEvent(self._read_executor.submit(partial(self._read_and_decrypt, name, cipher_key, buffers)))

    def shrink(self, size_bytes: int) -> bool:
        """See `PageBackend.shrink`."""
        return self.backend.shrink(size_bytes)

    def close(self) -> None:
        self._read_executor.close()
        self.backend.close()

    def _read_and_decrypt(self, name: str, cipher_key: bytes, buffers: Sequence[memoryview]) -> None:
        start_time = time.perf_counter()
        is_authentic = False
        with contextlib.suppress(OSError), self.backend.open_for_read(name) as file:
            is_authentic = decrypt_page(name, cipher_key, file, buffers)
        if not is_authentic:
            self.read_stats.failure_count += 1
            self.backend.remove_page(name)
            raise StorageError("a KV page in the cache directory is missing or corrupt")
        self.read_stats.record_transfer(sum(map(len, buffers)), start_time)
