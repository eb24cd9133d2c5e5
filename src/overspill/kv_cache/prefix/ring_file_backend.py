"""The page backend for temporary pages: a ring buffer in an unnamed file, which is deleted with its process."""

import contextlib
import errno
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import IO, NamedTuple, override

from overspill import platform
from overspill.kv_cache.prefix.page_backend import PageBackend
from overspill.sizes import ceil_div
from overspill.storage.disk_quota import DiskQuota, DiskReservation

_RECLAIM_CHECK_INTERVAL_S = 0.1
_GROWTH_BACKOFF_S = 2  # After a reclaim, so that the requesting process gets the freed space.


class _RingRecord(NamedTuple):
    offset: int
    name: str


class RingFileBackend(PageBackend):
    """The file grows while the quota allows. Then writing wraps around, and overwrites the oldest pages.

    A thread halves the file whenever another process requests space, even while the engine is idle.
    """

    def __init__(self, quota: DiskQuota) -> None:
        self._reservation = DiskReservation(quota, is_ring=True)
        self._lock = threading.RLock()
        self._close_requested = threading.Event()
        self._reclaim_thread = threading.Thread(target=self._serve_reclaims, name="overspill-reclaim", daemon=True)
        self._next_growth_time = 0.0
        self._file: IO[bytes] | None = None  # It is created by the first write.
        self._write_offset = 0
        self._offsets: dict[str, int] = {}  # The file offset of each valid page, by name.
        # Both queues are in ascending order of offset, and may include removed pages.
        self._current_lap: deque[_RingRecord] = deque()  # The records before `_write_offset`.
        self._previous_lap: deque[_RingRecord] = deque()  # The records from `_write_offset` to the end of the file.

    @override
    def __contains__(self, name: str) -> bool:
        return name in self._offsets

    @override
    @contextmanager
    def open_for_write(self, name: str, size_bytes: int) -> Iterator[IO[bytes]]:
        with self._lock:
            if not self._file:
                self._file = self._reservation.open_file()
                self._reclaim_thread.start()
            file = self._file
            if self._write_offset + size_bytes > self._reservation.size_bytes:
                self._grow_or_wrap(size_bytes)
            self._invalidate_previous_lap(self._write_offset + size_bytes)
            file.seek(self._write_offset)
            yield file
            platform.drop_page_cache(file, is_dirty=True)
            self._current_lap.append(_RingRecord(self._write_offset, name))
            self._offsets[name] = self._write_offset
            self._write_offset += size_bytes

    @override
    @contextmanager
    def open_for_read(self, name: str) -> Iterator[IO[bytes]]:
        with self._lock:
            offset = self._offsets.get(name)
            if not self._file or offset is None:
                raise FileNotFoundError(name)
            self._file.seek(offset)
            yield self._file
            platform.drop_page_cache(self._file, is_dirty=False)

    @override
    def remove_page(self, name: str) -> None:
        self._offsets.pop(name, None)

    @override
    def refresh_index(self) -> None:
        """No other process can access the file."""

    @override
    def touch_pages(self, names: Iterable[str]) -> None:
        """Pages are overwritten in FIFO order, regardless of use."""

    @override
    def shrink(self, size_bytes: int) -> bool:
        with self._lock, contextlib.suppress(OSError):
            if self._file and self._reservation.size_bytes:
                max_file_bytes = self._reservation.size_bytes - size_bytes
                offsets = (record.offset for record in (*self._current_lap, *self._previous_lap))
                file_bytes = max((offset for offset in offsets if offset <= max_file_bytes), default=0)
                for records in (self._previous_lap, self._current_lap):
                    while records and records[-1].offset >= file_bytes:
                        self._invalidate_record(records.pop())
                self._write_offset = min(self._write_offset, file_bytes)
                self._file.truncate(file_bytes)
                self._reservation.resize(file_bytes)
                return True
        return False

    @override
    def close(self) -> None:
        self._close_requested.set()
        if self._reclaim_thread.is_alive():
            self._reclaim_thread.join()
        if self._file:
            self._file.close()
        self._reservation.release()

    def _grow_or_wrap(self, size_bytes: int) -> None:
        """Make the file long enough for `size_bytes` at the write offset, or else move that offset to 0."""
        try:
            if time.monotonic() < self._next_growth_time:
                raise OSError(errno.ENOSPC, "another process has requested the space")
            self._reservation.resize(self._write_offset + size_bytes)
        except OSError:
            if size_bytes > self._reservation.size_bytes:
                raise
            self._invalidate_previous_lap(self._reservation.size_bytes)
            self._previous_lap = self._current_lap
            self._current_lap = deque()
            self._write_offset = 0

    def _serve_reclaims(self) -> None:
        while not self._close_requested.wait(_RECLAIM_CHECK_INTERVAL_S):
            with contextlib.suppress(OSError):
                self._reservation.reclaim_path.unlink()  # It raises FileNotFoundError if there is no request.
                with self._lock:
                    self._next_growth_time = time.monotonic() + _GROWTH_BACKOFF_S
                    self.shrink(ceil_div(self._reservation.size_bytes, 2))

    def _invalidate_previous_lap(self, end_offset: int) -> None:
        """Remove the pages of the previous lap that start before `end_offset`."""
        while self._previous_lap and self._previous_lap[0].offset < end_offset:
            self._invalidate_record(self._previous_lap.popleft())

    def _invalidate_record(self, record: _RingRecord) -> None:
        if self._offsets.get(record.name) == record.offset:  # Otherwise the page was removed, or written again since.
            self.remove_page(record.name)
