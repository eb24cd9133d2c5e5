"""Linux native AIO for batches of small reads, with no Python work for each read."""

import ctypes
import errno

import numpy as np

from overspill.array_types import Int64Array
from overspill.platform.linux_aio import IO_EVENT_RESULT_WORD, IO_EVENT_WORDS, IOCB_READ_WORD, IOCB_WORDS, AioQueue

_IOCB_READ_WORDS = slice(IOCB_READ_WORD, IOCB_READ_WORD + 4)


class AioBatchQueue(AioQueue):
    """A queue with one batch in flight at a time. Do not mix its methods with `submit_reads`."""

    def __init__(self) -> None:
        super().__init__()
        self._iocb_words = np.frombuffer(memoryview(self._iocbs), np.int64).reshape(-1, IOCB_WORDS)
        self._iocb_words[:, 0] = np.arange(len(self._iocb_words))  # The request id is the index in the batch.
        self._event_words = np.frombuffer(memoryview(self._io_events), np.int64).reshape(-1, IO_EVENT_WORDS)
        self._batch_size = 0
        self._in_flight_count = 0

    def submit_batch(self, reads: Int64Array) -> None:
        """Start `reads`, which are [read, field of `AioRead`]. Any beyond the queue's depth complete with 0 bytes."""
        self._batch_size = len(reads)
        iocbs = self._iocb_words[: len(reads), _IOCB_READ_WORDS]
        iocbs[:] = reads[: len(iocbs)]
        iocbs[:, 0] <<= 32
        pointers_address = ctypes.addressof(self._iocb_pointers)
        accepted_count = self._syscall(self._numbers.io_submit, self._context, len(iocbs), pointers_address, 0, 0)
        self._in_flight_count = max(accepted_count, 0)
        iocbs.fill(0)  # The kernel has copied them, and their offsets can reveal a prompt.

    def wait_for_batch(self) -> Int64Array:
        """Return the byte count of each read of the batch, which is 0 if it failed."""
        byte_counts = np.zeros(self._batch_size, np.int64)
        events_address = ctypes.addressof(self._io_events)
        while self._in_flight_count:
            required_count = self._in_flight_count
            count = self._syscall(
                self._numbers.io_getevents, self._context, required_count, required_count, events_address, 0
            )
            if count < 0 and ctypes.get_errno() != errno.EINTR:
                raise OSError(ctypes.get_errno(), "io_getevents")
            events = self._event_words[: max(count, 0)]
            byte_counts[events[:, 0]] = np.maximum(events[:, IO_EVENT_RESULT_WORD], 0)
            self._in_flight_count -= len(events)
        return byte_counts
