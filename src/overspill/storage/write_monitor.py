"""Detects writes to open files, including those after which the size and mtime were restored."""

import contextlib
import ctypes
import os
import select
import sys
from functools import cached_property
from pathlib import Path

import psutil

from overspill.checkpoint.types import SourceFile

_IN_MODIFY = 0x2
_IN_CLOSE_WRITE = 0x8  # A write through mmap raises only this event.
# inotify misses writes by other machines, and by the host of a virtual machine.
_LOCAL_FILESYSTEMS = ("ext2", "ext3", "ext4", "xfs", "btrfs", "bcachefs", "f2fs", "zfs", "overlay", "tmpfs")


class WriteMonitor:
    """Every write advances a file's ctime, which cannot be restored, but so do rename, link, unlink and chmod.

    inotify distinguishes writes from these. For a file that it cannot watch, a new ctime counts as a write unless the
    file has been renamed, replaced or deleted.
    """

    def __init__(self) -> None:
        self._inotify_descriptor = -1
        self._watched_files: set[SourceFile] = set()

    def add_file(self, file: SourceFile, descriptor: int) -> bool:
        """Start monitoring. Return False if the file has changed in any way since `file` was recorded."""
        if sys.platform == "linux" and self._is_local(file):
            libc = ctypes.CDLL(None)
            if self._inotify_descriptor < 0:
                self._inotify_descriptor = libc.inotify_init1(os.O_CLOEXEC)
            path = f"/proc/self/fd/{descriptor}".encode()
            if libc.inotify_add_watch(self._inotify_descriptor, path, _IN_MODIFY | _IN_CLOSE_WRITE) >= 0:
                self._watched_files.add(file)
        current = SourceFile.from_descriptor(file.path, descriptor)
        return current == file and current.changed_ns == file.changed_ns

    def is_unchanged(self, file: SourceFile, descriptor: int) -> bool:
        """Thread-safe. It costs one fstat while the ctime is the same."""
        current = SourceFile.from_descriptor(file.path, descriptor)
        if current != file:
            return False
        if current.changed_ns == file.changed_ns:
            return True
        if file in self._watched_files:
            return not self._has_write_event()
        with contextlib.suppress(FileNotFoundError):
            return file.path.stat().st_ino != file.inode
        return True

    def close(self) -> None:
        if self._inotify_descriptor >= 0:
            os.close(self._inotify_descriptor)
        self._inotify_descriptor = -1

    @cached_property
    def _filesystem_types(self) -> dict[Path, str]:
        """By mount point."""
        return {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}

    def _is_local(self, file: SourceFile) -> bool:
        path = file.path.resolve()
        mount_point = next((parent for parent in (path, *path.parents) if parent in self._filesystem_types), None)
        return mount_point is not None and self._filesystem_types[mount_point] in _LOCAL_FILESYSTEMS

    def _has_write_event(self) -> bool:
        """Events are never consumed, so the result stays true."""
        poller = select.poll()
        poller.register(self._inotify_descriptor, select.POLLIN)
        return bool(poller.poll(0))
