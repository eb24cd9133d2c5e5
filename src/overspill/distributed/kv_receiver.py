"""The decode worker's side of a KV transfer over Ray.

The receiver pulls each batch of pages, so the amount in flight never exceeds the memory that it has reserved.
"""

import queue
import secrets
import threading
import time
from collections.abc import Callable, Sequence, Set

import ray
import xxhash
from ray.exceptions import RayError

from overspill.distributed.messages import TransferStatus, WorkerActor
from overspill.distributed.stats import KvReceiverStats
from overspill.engine.kv_connector import RemotePrefillRequest
from overspill.sizes import MIB

PAGE_BATCH_BYTES = 8 * MIB
MAX_BATCHES_IN_FLIGHT = 2  # For all streams of one worker together.
TRANSFER_RESERVE_BYTES = (MAX_BATCHES_IN_FLIGHT + 1) * PAGE_BATCH_BYTES  # One more batch is Ray's serialized copy.

_RPC_TIMEOUT_S = 5.0  # For a call that a healthy worker answers immediately.
_BATCH_SLOT_TIMEOUT_S = 1.0
_ROUTING_PREFIX_TOKENS = 64


class _TransferError(Exception):
    """The prefill worker rejected the request, dropped it, or has stopped making progress."""


class KvReceiver:
    """Opens the streams of one decode worker, and holds the state that they share.

    A prefill worker fails a stream if it makes no progress for `progress_timeout_s`. `wake_engine` is called from a
    stream's thread whenever that stream has new pages or has ended.
    """

    def __init__(
        self, prefill_actors: Sequence[WorkerActor], progress_timeout_s: float, wake_engine: Callable[[], None]
    ) -> None:
        self.prefill_actors = prefill_actors
        self.progress_timeout_s = progress_timeout_s
        self.rpc_timeout_s = min(progress_timeout_s, _RPC_TIMEOUT_S)
        self.wake_engine = wake_engine
        self.batch_slots = threading.Semaphore(MAX_BATCHES_IN_FLIGHT)  # Held from the fetch until the engine takes it.
        self.stats = KvReceiverStats()
        self.active_stream_counts = [0] * len(prefill_actors)
        self._backoff_deadlines = [0.0] * len(prefill_actors)

    def open_stream(self, request: RemotePrefillRequest, stream_id: str) -> "RayKvReceiveStream":
        return RayKvReceiveStream(self, request, stream_id)

    def select_prefill_worker(self, request: RemotePrefillRequest, excluded_indices: Set[int]) -> int | None:
        """Return the index of the available worker with the fewest streams, or None if none is available.

        A hash of the prompt's first tokens breaks ties, so that prompts with a common prefix reach the same cache.
        """
        current_time = time.monotonic()
        candidates = [
            index
            for index, backoff_deadline in enumerate(self._backoff_deadlines)
            if index not in excluded_indices and backoff_deadline <= current_time
        ]
        prefix_hash = xxhash.xxh3_64_intdigest(request.token_ids[:_ROUTING_PREFIX_TOKENS].tobytes())

        def compute_rank(index: int) -> tuple[int, int]:
            return self.active_stream_counts[index], (index - prefix_hash) % len(self.prefill_actors)

        return min(candidates, key=compute_rank, default=None)

    def record_failure(self, worker_index: int) -> None:
        """Count a failed stream, and exclude that prefill worker from selection for a while."""
        self.stats.failed_stream_count += 1
        self._backoff_deadlines[worker_index] = time.monotonic() + self.rpc_timeout_s


class RayKvReceiveStream:
    """Implements `KvReceiveStream`. Its own thread fetches the pages, and the engine's thread takes them.

    If a prefill worker fails, the stream continues from another one. `has_failed` is set when none is left.
    """

    def __init__(self, receiver: KvReceiver, request: RemotePrefillRequest, stream_id: str) -> None:
        self.has_failed = False
        self._receiver = receiver
        self._request = request
        self._stream_id = stream_id
        self._batches: queue.SimpleQueue[list[bytes]] = queue.SimpleQueue()  # Each holds one of the batch slots.
        self._is_closed = False
        self._close_lock = threading.Lock()  # No batch may be queued after `close`, or its slot would leak.
        self._fetched_page_count = 0
        self._fetch_s = 0.0
        self._encryption_s = 0.0
        self._prefill_end_time = 0.0  # The prefill worker's, converted to this process's `perf_counter`.
        threading.Thread(target=self._run, name="overspill-kv-receive", daemon=True).start()

    def take_pages(self) -> list[bytes]:
        pages = []
        while not self._batches.empty():
            pages += self._batches.get()
            self._receiver.batch_slots.release()
        return pages

    def close(self, *, is_complete: bool) -> None:
        with self._close_lock:
            self._is_closed = True
            self.take_pages()
        if is_complete:
            stats = self._receiver.stats
            stats.transfer_s += self._fetch_s + self._encryption_s
            stats.unhidden_s += self._encryption_s + time.perf_counter() - self._prefill_end_time

    def _run(self) -> None:
        has_succeeded = False
        try:
            has_succeeded = self._receive_from_any_worker()
        finally:
            self.has_failed = not has_succeeded
            self._receiver.wake_engine()

    def _receive_from_any_worker(self) -> bool:
        """Try each prefill worker at most once, and return whether one of them succeeded."""
        receiver = self._receiver
        tried_indices: set[int] = set()
        while (worker_index := receiver.select_prefill_worker(self._request, tried_indices)) is not None:
            tried_indices.add(worker_index)
            receiver.active_stream_counts[worker_index] += 1
            try:
                self._receive_from_worker(receiver.prefill_actors[worker_index])
                return True
            except (RayError, _TransferError):
                receiver.record_failure(worker_index)
            finally:
                receiver.active_stream_counts[worker_index] -= 1
        return False

    def _receive_from_worker(self, actor: WorkerActor) -> None:
        transfer_id = secrets.token_hex(16)
        try:
            self._start_transfer(actor, transfer_id)
            self._fetch_all_pages(actor, transfer_id)
        finally:
            actor.release_transfer.remote(transfer_id)

    def _start_transfer(self, actor: WorkerActor, transfer_id: str) -> None:
        stream_id_ref = actor.start_transfer.remote(transfer_id, self._request)
        remote_stream_id = ray.get(stream_id_ref, timeout=self._receiver.rpc_timeout_s)
        if remote_stream_id is None:
            raise _TransferError
        if remote_stream_id != self._stream_id:  # The id covers the weights, the KV layout and the numerics.
            self._receiver.stats.incompatible_stream_count += 1
            raise _TransferError

    def _fetch_all_pages(self, actor: WorkerActor, transfer_id: str) -> None:
        """Poll the transfer's status and fetch its pages, until it has finished or this stream is closed."""
        timeout_s = self._receiver.progress_timeout_s
        duplicate_count = self._fetched_page_count  # A retry sends the pages of the earlier attempts again.
        last_progress = None
        last_progress_time = time.monotonic()
        while not self._is_closed:
            status: TransferStatus | None = ray.get(actor.poll_transfer.remote(transfer_id), timeout=timeout_s)
            if status is None:
                raise _TransferError
            has_progressed = status.progress != last_progress
            if not has_progressed and time.monotonic() - last_progress_time > timeout_s:
                raise _TransferError
            self._encryption_s = status.encryption_s
            self._prefill_end_time = time.perf_counter() - status.since_prefill_end_s
            if status.has_pages:
                duplicate_count = self._fetch_batch(actor, transfer_id, duplicate_count)
            elif status.is_finished:
                return
            if status.has_pages or has_progressed:
                last_progress = status.progress
                last_progress_time = time.monotonic()

    def _fetch_batch(self, actor: WorkerActor, transfer_id: str, duplicate_count: int) -> int:
        """Fetch one batch, and queue it without its first `duplicate_count` pages. Return the duplicates still due."""
        receiver = self._receiver
        # Time out and poll again, because the prefill worker drops a transfer that is not polled.
        if not receiver.batch_slots.acquire(timeout=_BATCH_SLOT_TIMEOUT_S):
            return duplicate_count
        is_queued = False
        try:
            start_time = time.perf_counter()
            pages = ray.get(actor.fetch_pages.remote(transfer_id), timeout=receiver.progress_timeout_s)
            self._fetch_s += time.perf_counter() - start_time
            new_pages = pages[duplicate_count:]
            with self._close_lock:
                if new_pages and not self._is_closed:
                    self._fetched_page_count += len(new_pages)
                    self._batches.put(new_pages)
                    is_queued = True
            receiver.wake_engine()
            return max(duplicate_count - len(pages), 0)
        finally:
            if not is_queued:
                receiver.batch_slots.release()
