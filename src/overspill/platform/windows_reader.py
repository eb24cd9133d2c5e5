"""Concurrent reads that bypass Windows' file cache."""

import contextlib
import ctypes
import io
import os
import queue
import sys

_GENERIC_READ = 0x80000000
_FILE_SHARE_ALL = 0x7  # FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE
_FILE_FLAG_NO_BUFFERING = 0x20000000
_INVALID_HANDLE_VALUE = -1


class WindowsReader:
    """Windows serializes the reads of a synchronous handle, so each concurrent read takes its own handle from a pool.

    A read's offset, size and address must be multiples of the sector size.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._is_closed = False
        self._idle_files: queue.SimpleQueue[io.FileIO] = queue.SimpleQueue()
        self._idle_files.put(_reopen_unbuffered(descriptor))

    def read_into(self, target: memoryview, offset: int) -> int:
        if self._is_closed:
            raise ValueError("cannot read from a closed file")
        file = self._acquire_file()
        try:
            file.seek(offset)
            return file.readinto(target) or 0
        finally:
            self._idle_files.put(file)

    def close(self) -> None:
        """No read may be in progress."""
        self._is_closed = True
        while not self._idle_files.empty():
            self._idle_files.get().close()

    def _acquire_file(self) -> io.FileIO:
        with contextlib.suppress(queue.Empty):
            return self._idle_files.get_nowait()
        try:
            return _reopen_unbuffered(self._descriptor)
        except OSError:  # At the descriptor limit, wait for another read to finish.
            return self._idle_files.get()


def _reopen_unbuffered(descriptor: int) -> io.FileIO:
    """ReOpenFile opens the same file as `descriptor`, even if its path now names another."""
    if sys.platform == "win32":
        import _winapi
        import msvcrt

        reopen_file = ctypes.WinDLL("kernel32", use_last_error=True).ReOpenFile
        reopen_file.argtypes = [ctypes.c_ssize_t, ctypes.c_uint32, ctypes.c_uint32, ctypes.c_uint32]
        reopen_file.restype = ctypes.c_ssize_t
        handle = reopen_file(msvcrt.get_osfhandle(descriptor), _GENERIC_READ, _FILE_SHARE_ALL, _FILE_FLAG_NO_BUFFERING)
        if handle == _INVALID_HANDLE_VALUE:
            raise ctypes.WinError(ctypes.get_last_error())
        try:
            return io.FileIO(msvcrt.open_osfhandle(handle, os.O_RDONLY))
        except OSError:
            _winapi.CloseHandle(handle)
            raise
    raise OSError(f"ReOpenFile is unavailable on {sys.platform}")
