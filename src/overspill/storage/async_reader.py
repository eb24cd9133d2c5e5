"""Asynchronous file reads into host memory, with Linux AIO where possible and a thread pool otherwise."""

import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial

from overspill import platform
from overspill.memory.arena import view_host_memory
from overspill.memory.events import Event
from overspill.platform.linux_aio import AioCalls, AioRead
from overspill.storage.io_executor import IoExecutor
from overspill.storage.threaded_aio import ReadInto, ThreadedAio

# Takes the bytes that have arrived for each read. It reads the rest synchronously, and may verify the data.
type FinishCallback = Callable[[Sequence[int]], None]


class AsyncFileReader:
    """Starts reads and returns their events. Only one thread at a time may submit reads or use their events."""

    def __init__(self, thread_name: str, thread_count: int, *, use_aio: bool) -> None:
        """Set `use_aio` only if all files use direct I/O. Threads are used if it is false, or if AIO is unavailable."""
        self._aio_queue = platform.AioQueue.try_open() if use_aio else None
        self._executor = IoExecutor(thread_count, thread_name)
        self._threaded_aio: ThreadedAio | None = None

    def get_aio_calls(self, read_into: ReadInto) -> AioCalls:
        """Return calls that use AIO if this reader does, and otherwise its threads. See `AioQueue.get_calls`."""
        if self._aio_queue:
            return self._aio_queue.get_calls()
        self._threaded_aio = self._threaded_aio or ThreadedAio(self._executor, read_into)
        return self._threaded_aio.calls

    def submit_reads(self, reads: Sequence[AioRead], finish: FinishCallback) -> Event:
        """Start `reads`. The event's `wait` raises whatever `finish` raises.

        With AIO, `finish` runs in `wait`, and completes short or failed reads. Otherwise it runs on a pool thread with
        counts of zero, and so performs the reads itself.
        """
        if self._aio_queue:
            return _AioReadEvent(self._aio_queue, self._aio_queue.submit_reads(reads), finish)
        task = partial(finish, [0] * len(reads))
        return _ThreadPoolReadEvent(self._executor.submit(task), task)

    def submit_unchecked_read(self, file: platform.UncachedFile, offset: int, size_bytes: int, address: int) -> Event:
        """Start one read whose I/O errors are ignored, for data that the caller authenticates afterwards."""

        def finish(byte_counts: Sequence[int]) -> None:
            if byte_counts[0] < size_bytes:
                with contextlib.suppress(OSError):
                    file.read_remaining(view_host_memory(address, size_bytes), offset, byte_counts[0], size_bytes)

        return self.submit_reads([(file.descriptor, address, size_bytes, offset)], finish)

    def close(self) -> None:
        """Cancel the reads that have not started, and wait for the others."""
        self._executor.close(cancels_queued=True)
        if self._aio_queue:
            self._aio_queue.close()


class _AioReadEvent:
    def __init__(self, aio_queue: platform.AioQueue, request_ids: list[int], finish: FinishCallback) -> None:
        self._aio_queue = aio_queue
        self._request_ids = request_ids
        self._finish = finish

    def is_done(self) -> bool:
        return self._aio_queue.are_done(self._request_ids)

    def wait(self) -> None:
        request_ids = self._request_ids
        self._request_ids = []  # The queue returns each result only once.
        if request_ids:
            self._finish([self._aio_queue.wait_for_result(request_id) for request_id in request_ids])


class _ThreadPoolReadEvent:
    def __init__(self, future: Future[None], task: Callable[[], None]) -> None:
        self._future = future
        self._task = task
        self._has_run_inline = False

    def is_done(self) -> bool:
        return self._future.done()

    def wait(self) -> None:
        """If the task is still queued behind other reads, run it on this thread instead."""
        if not self._future.cancel():
            self._future.result()
        elif not self._has_run_inline:
            self._task()
            self._has_run_inline = True
