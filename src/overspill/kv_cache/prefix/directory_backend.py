"""The page backend for `--persist`: one file for each page, in a directory that processes share."""

import contextlib
import logging
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, override

from overspill import platform
from overspill.kv_cache.prefix.page_backend import PageBackend
from overspill.platform.atomic_file import replace_on_success
from overspill.sizes import format_size
from overspill.storage import page_files
from overspill.storage.disk_quota import DirectoryLock, DiskQuota

_LOGGER = logging.getLogger("overspill")


class DirectoryBackend(PageBackend):
    """A page is the file `CACHE/kv/MODEL_DIRECTORY/NAME.kv`, where `NAME` is 64 hexadecimal digits.

    Pages are evicted in LRU order across all models. Only the first write that fails is logged.
    """

    def __init__(self, quota: DiskQuota, model_directory_name: str) -> None:
        """`model_directory_name` must end in a hyphen and 12 hexadecimal digits, or eviction ignores its pages."""
        self._quota = quota
        self._root = quota.page_directory
        self._model_directory = self._root / model_directory_name
        self._quota_lock = DirectoryLock(quota.swap_directory)
        self._page_names: set[str] = set()
        self._listed_mtime_ns = 0  # The model directory's mtime when `_page_names` was last up to date.
        self._has_reported_failure = False
        self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._enforce_quota()
        self.refresh_index()
        with contextlib.suppress(OSError), self._report_failure():
            quota.check_free_space(self._root, 1)

    @override
    def __contains__(self, name: str) -> bool:
        return name in self._page_names

    @override
    @contextmanager
    def open_for_write(self, name: str, size_bytes: int) -> Iterator[IO[bytes]]:
        """The lock is held throughout, so a `.part` file that another process finds was left by a dead one."""
        staging_path = self._model_directory / f"{name}.part"
        with self._report_failure(), self._reserve_space(size_bytes):
            self._model_directory.mkdir(mode=0o700, exist_ok=True)
            self.refresh_index()
            with replace_on_success(self._get_page_path(name), staging_path) as file:
                yield file
                platform.drop_page_cache(file, is_dirty=True)
            self._listed_mtime_ns = self._model_directory.stat().st_mtime_ns
        self._page_names.add(name)
        self.touch_pages([name])

    @override
    @contextmanager
    def open_for_read(self, name: str) -> Iterator[IO[bytes]]:
        with self._get_page_path(name).open("rb") as file:
            yield file
            platform.drop_page_cache(file, is_dirty=False)

    @override
    def remove_page(self, name: str) -> None:
        self._page_names.discard(name)
        with contextlib.suppress(OSError):
            self._get_page_path(name).unlink()

    @override
    def refresh_index(self) -> None:
        with contextlib.suppress(OSError):
            if not self._model_directory.exists():  # Eviction removes an empty directory.
                self._page_names = set()
                return
            mtime_ns = self._model_directory.stat().st_mtime_ns
            if mtime_ns != self._listed_mtime_ns:
                self._page_names = {path.stem for path in self._model_directory.glob("*.kv")}
                self._listed_mtime_ns = mtime_ns

    @override
    def touch_pages(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self._page_names:
                continue
            now_ns = time.time_ns()  # The kernel's default timestamps are too coarse to order the pages.
            try:
                os.utime(self._get_page_path(name), ns=(now_ns, now_ns))
            except OSError:
                self._page_names.discard(name)

    @override
    def shrink(self, size_bytes: int) -> bool:
        """Persistent pages belong to no process. `DiskReservation.reclaim_space` evicts them."""
        return False

    @override
    def close(self) -> None:
        """No file stays open."""

    def _get_page_path(self, name: str) -> Path:
        return self._model_directory / f"{name}.kv"

    def _enforce_quota(self) -> None:
        """Evict the pages that an earlier process with a larger `--disk` left beyond this one's."""
        with self._quota_lock.acquire():
            removed_bytes = page_files.evict_oldest_pages(self._root, self._quota.limit_bytes)
        if removed_bytes:
            _LOGGER.warning(
                "Removed the oldest %s of KV from %s to fit --disk %s",
                format_size(removed_bytes),
                self._root,
                format_size(self._quota.limit_bytes),
            )

    @contextmanager
    def _reserve_space(self, size_bytes: int) -> Iterator[None]:
        """Count a new page and hold the lock. A full drive refuses the page, and evicts no stored page for it."""
        self._quota.check_free_space(self._root, size_bytes)
        self._quota.shrink_rings(self._root, size_bytes)
        with self._quota_lock.acquire():
            self._quota.evict_pages(self._root, size_bytes)
            self._quota.check_capacity(self._root, size_bytes)
            self._root.mkdir(mode=0o700, exist_ok=True)
            page_files.set_used_bytes(self._root, page_files.get_used_bytes(self._root) + size_bytes)
            yield

    @contextmanager
    def _report_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._has_reported_failure:
                self._has_reported_failure = True
                _LOGGER.warning("--persist cannot store new KV in %s: %s", self._root, error.strerror or error)
            raise


def remove_all_pages(cache_dir: Path) -> None:
    """Remove the persistent pages of every model."""
    quota = DiskQuota(cache_dir)
    if quota.page_directory.exists():
        with DirectoryLock(quota.swap_directory).acquire():
            page_files.evict_oldest_pages(quota.page_directory, max_bytes=-1)  # Below 0, so empty files go too.
