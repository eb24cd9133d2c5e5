"""Reader threads behind the interface of Linux AIO, so that kernels read in one way on every system."""

import ctypes
import queue
from collections.abc import Callable
from functools import partial

from overspill.memory.arena import view_host_memory
from overspill.platform import get_function_address
from overspill.platform.linux_aio import IO_EVENT, IOCB, AioCalls
from overspill.storage.io_executor import IoExecutor

_SUBMIT_NUMBER = 0
_GET_EVENTS_NUMBER = 1
_SYSCALL_TYPE = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 7)

type ReadInto = Callable[[int, memoryview, int], int]  # Takes a descriptor, a target and an offset. Returns the bytes.


class ThreadedAio:
    """Implements io_submit(2) and io_getevents(2) for one request or event at a time."""

    def __init__(self, executor: IoExecutor, read_into: ReadInto) -> None:
        self._executor = executor
        self._read_into = read_into
        self._events: queue.SimpleQueue[tuple[int, int]] = queue.SimpleQueue()  # Request ids and byte counts.
        self._callback = _SYSCALL_TYPE(self._run_syscall)
        self.calls = AioCalls(get_function_address(self._callback), 0, _SUBMIT_NUMBER, _GET_EVENTS_NUMBER, True)

    def _run_syscall(self, number: int, _context: int, *arguments: int) -> int:
        if number == _SUBMIT_NUMBER:
            return self._submit_read(iocb_address=ctypes.c_int64.from_address(arguments[1]).value)
        return self._get_event(event_address=arguments[2], timeout_address=arguments[3])

    def _submit_read(self, iocb_address: int) -> int:
        self._executor.submit(partial(self._read, *IOCB.unpack(view_host_memory(iocb_address, IOCB.size))))
        return 1

    def _get_event(self, event_address: int, timeout_address: int) -> int:
        seconds, nanoseconds = view_host_memory(timeout_address, 16).cast("q")
        try:
            event = self._events.get(timeout=seconds + nanoseconds / 1e9)
        except queue.Empty:
            return 0
        IO_EVENT.pack_into(view_host_memory(event_address, IO_EVENT.size), 0, *event)
        return 1

    def _read(self, request_id: int, descriptor: int, address: int, size_bytes: int, offset: int) -> None:
        """A failed read has 0 bytes. The caller then repeats it, and reports the error."""
        byte_count = 0
        try:
            byte_count = self._read_into(descriptor, view_host_memory(address, size_bytes), offset)
        finally:
            self._events.put((request_id, byte_count))
