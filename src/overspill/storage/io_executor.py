"""A thread pool for I/O into memory that the caller reuses if the submission fails."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor


class IoExecutor:
    """It starts no thread until it is used."""

    def __init__(self, thread_count: int, thread_name: str) -> None:
        self._executor = ThreadPoolExecutor(thread_count, thread_name)

    def submit(self, task: Callable[[], None]) -> Future[None]:
        """Start `task` on a pool thread, or else run it on this one. The future has its exception in both cases.

        `ThreadPoolExecutor.submit` raises after the main thread has exited, and if it cannot start a thread. In the
        second case it has already queued the task, which could then write to memory that has been reused.
        """
        future: Future[None] = Future()
        claim = threading.Lock()

        def run_once() -> None:
            if not claim.acquire(blocking=False) or not future.set_running_or_notify_cancel():
                return
            try:
                task()
            except BaseException as error:
                future.set_exception(error)
            else:
                future.set_result(None)

        try:
            queued_future = self._executor.submit(run_once)
        except RuntimeError:
            run_once()
        else:
            queued_future.add_done_callback(lambda done: done.cancelled() and future.cancel())
        return future

    def close(self, *, cancels_queued: bool = False) -> None:
        """Wait for the running tasks, and for the queued ones unless `cancels_queued`."""
        self._executor.shutdown(cancel_futures=cancels_queued)
