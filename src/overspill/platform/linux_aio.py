"""A ctypes binding of Linux native AIO (io_submit(2)). Its reads proceed without a thread, a core or the GIL."""

import ctypes
import errno
import itertools
import platform
import struct
import sys
from collections.abc import Sequence
from typing import NamedTuple, Self

from overspill.platform.native_calls import get_function_address

type AioRead = tuple[int, int, int, int]  # descriptor, address, size_bytes, offset


class _SyscallNumbers(NamedTuple):
    io_setup: int
    io_destroy: int
    io_getevents: int
    io_submit: int


_SYSCALLS_BY_MACHINE = {"x86_64": _SyscallNumbers(206, 207, 208, 209), "aarch64": _SyscallNumbers(0, 1, 4, 2)}
IOCB = struct.Struct("<Q12xIQQq16x")  # struct iocb for a read: request id, then the fields of `AioRead`
IO_EVENT = struct.Struct("<Q8xq8x")  # struct io_event: request id, result
# The same structures as 64-bit words. A descriptor is in the upper half of its word, after a zero opcode (pread).
IOCB_WORDS = IOCB.size // 8
IOCB_READ_WORD = 2  # The first of the fields of `AioRead`.
IO_EVENT_WORDS = IO_EVENT.size // 8
IO_EVENT_RESULT_WORD = 2
_QUEUE_DEPTH = 256


class AioCalls(NamedTuple):
    """What compiled code needs to call io_submit and io_getevents itself, through a function like syscall(2)."""

    syscall_address: int
    context: int
    submit_number: int
    get_events_number: int
    takes_gil: bool = False


class AioQueue:
    """An AIO context. It is not thread-safe, and its reads are asynchronous only on files opened for direct I/O."""

    def __init__(self) -> None:
        self._syscall = ctypes.CDLL(None, use_errno=True).syscall
        self._syscall.argtypes = [ctypes.c_long] * 6
        self._syscall.restype = ctypes.c_long
        self._numbers = _SYSCALLS_BY_MACHINE[platform.machine()]
        context = ctypes.c_long()
        if self._syscall(self._numbers.io_setup, _QUEUE_DEPTH, ctypes.addressof(context), 0, 0, 0):
            raise OSError(ctypes.get_errno(), "io_setup")
        self._context = context.value
        self._iocbs = ctypes.create_string_buffer(IOCB.size * _QUEUE_DEPTH)
        iocbs_address = ctypes.addressof(self._iocbs)
        iocb_addresses = range(iocbs_address, iocbs_address + len(self._iocbs), IOCB.size)
        self._iocb_pointers = (ctypes.c_long * _QUEUE_DEPTH)(*iocb_addresses)
        self._io_events = ctypes.create_string_buffer(IO_EVENT.size * _QUEUE_DEPTH)
        self._request_ids = itertools.count()
        self._results: dict[int, int] = {}  # By request id: a byte count, or a negated errno.

    @classmethod
    def try_open(cls) -> Self | None:
        """Return a queue, or None if this system has no native AIO or refuses another context."""
        if sys.platform != "linux" or platform.machine() not in _SYSCALLS_BY_MACHINE:
            return None
        try:
            return cls()
        except OSError:
            return None

    def get_calls(self) -> AioCalls:
        """The caller may use them only while this object has no read in flight, and must collect all its events."""
        numbers = self._numbers
        return AioCalls(get_function_address(self._syscall), self._context, numbers.io_submit, numbers.io_getevents)

    def submit_reads(self, reads: Sequence[AioRead]) -> list[int]:
        """Start `reads`, and return their request ids. A read that the kernel refuses completes with 0 bytes."""
        request_ids = [next(self._request_ids) for _ in reads]
        iocb_count = min(len(reads), _QUEUE_DEPTH)
        for index in range(iocb_count):
            IOCB.pack_into(self._iocbs, index * IOCB.size, request_ids[index], *reads[index])
        pointers_address = ctypes.addressof(self._iocb_pointers)
        accepted_count = self._syscall(self._numbers.io_submit, self._context, iocb_count, pointers_address, 0, 0)
        for request_id in request_ids[max(accepted_count, 0) :]:
            self._results[request_id] = 0
        return request_ids

    def are_done(self, request_ids: Sequence[int]) -> bool:
        """Return whether all these reads have completed, without blocking."""
        required_ids = set(request_ids)
        if self._results.keys() >= required_ids:
            return True
        self._collect_events(min_count=0)
        return self._results.keys() >= required_ids

    def wait_for_result(self, request_id: int) -> int:
        """Wait for a read, and return its byte count, which is 0 if it failed. Call this once for each read."""
        while request_id not in self._results:
            self._collect_events(min_count=1)
        return max(self._results.pop(request_id), 0)

    def close(self) -> None:
        """Wait for the reads in flight, and destroy the context."""
        if self._context:  # The kernel may reuse a destroyed context's id for another queue.
            self._syscall(self._numbers.io_destroy, self._context, 0, 0, 0, 0)
            self._context = 0

    def _collect_events(self, min_count: int) -> None:
        events_address = ctypes.addressof(self._io_events)
        count = self._syscall(self._numbers.io_getevents, self._context, min_count, _QUEUE_DEPTH, events_address, 0)
        if count < 0 and ctypes.get_errno() != errno.EINTR:
            raise OSError(ctypes.get_errno(), "io_getevents")
        if count > 0:
            self._results.update(IO_EVENT.iter_unpack(memoryview(self._io_events)[: count * IO_EVENT.size]))
