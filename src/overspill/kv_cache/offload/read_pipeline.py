"""Streams offloaded blocks to attention through a few staging buffers, one extent at a time.

Reading, decryption and attention overlap, and reads run ahead across layers.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from overspill.backends.interface import KvBlockRange
from overspill.kv_cache.offload.swap_space import SwappedBlockList, SwappedRun
from overspill.memory.events import CompletedEvent, Event

DECRYPT_THREAD_COUNT = 2  # Each has a plaintext buffer.
_READ_BUFFER_COUNT = 4
STAGING_BUFFER_COUNT = _READ_BUFFER_COUNT + DECRYPT_THREAD_COUNT  # Each has the size of an extent.

type BlockConsumer = Callable[[KvBlockRange], Event]  # The blocks' memory stays valid until the event is done.
type ReadPlan = Iterable[SwappedBlockList | None]  # The lists that will be streamed, in order. None is a barrier.


class _BusyBuffer(NamedTuple):
    address: int
    event: Event  # Completes when the read into the buffer, or the kernel that uses it, has finished.


class _ClaimedRun(NamedTuple):
    """A run whose read has finished, and which one thread will decrypt and pass to its consumer."""

    run: SwappedRun
    read_buffer: int
    plaintext_buffer: int
    predecessor_lock: threading.Lock  # It is locked until the previous run has been passed to its consumer.
    successor_lock: threading.Lock  # The next run's `predecessor_lock`.


class ReadAheadPipeline:
    """A step calls `begin_step`, then `make_stream_worker` for each list in its plan, in order, and then `end_step`."""

    def __init__(self, staging_address: int, extent_bytes: int) -> None:
        """`staging_address` is the start of `STAGING_BUFFER_COUNT` extents of host memory."""
        buffers = [staging_address + index * extent_bytes for index in range(STAGING_BUFFER_COUNT)]
        self.stall_s = 0.0  # The time spent waiting for reads.
        self._lock = threading.Lock()  # It guards the fields below while workers run.
        self._free_read_buffers = buffers[:_READ_BUFFER_COUNT]
        self._pending_reads: deque[_BusyBuffer] = deque()
        self._plaintext_buffers = deque(
            _BusyBuffer(address, CompletedEvent()) for address in buffers[_READ_BUFFER_COUNT:]
        )
        self._planned_runs: Iterator[SwappedRun | None] = iter(())
        self._is_paused = False  # At a barrier, or at the end of the plan.
        self._order_lock = threading.Lock()  # The `successor_lock` of the last claimed run.

    def begin_step(self, plan: ReadPlan) -> None:
        """Start reading. `plan` is consumed lazily, and not past a barrier until `resume_read_ahead` is called."""
        self._planned_runs = _iter_planned_runs(plan)
        self.resume_read_ahead()

    def resume_read_ahead(self) -> None:
        """Continue past a barrier, after the caller has finished modifying offloaded blocks."""
        self._is_paused = False
        self._start_reads()

    def make_stream_worker(self, block_list: SwappedBlockList) -> Callable[[BlockConsumer], None]:
        """Return a function that passes `block_list`, which must be next in the plan, to a consumer.

        Up to `DECRYPT_THREAD_COUNT` threads may call the function at once, each with its own consumer. They share the
        extents and decrypt in parallel, but the consumers are called one at a time, in block order.
        """
        runs = deque(block_list.iter_runs())

        def stream_blocks(consume: BlockConsumer) -> None:
            with self._lock:
                claimed = self._claim_next_run(runs)
            while claimed:
                run, read_buffer, plaintext_buffer, predecessor_lock, successor_lock = claimed
                consumer_event: Event = CompletedEvent()
                try:
                    blocks = run.tier.finish_streaming(run.location, run.block_indices, read_buffer, plaintext_buffer)
                    with predecessor_lock:
                        consumer_event = consume(blocks)
                except BaseException:
                    with self._lock:
                        runs.clear()  # The other threads stop after their current run.
                    raise
                finally:
                    successor_lock.release()
                    with self._lock:
                        self._free_read_buffers.append(read_buffer)
                        self._plaintext_buffers.append(_BusyBuffer(plaintext_buffer, consumer_event))
                        self._start_reads()
                        claimed = self._claim_next_run(runs)

        return stream_blocks

    def borrow_plaintext_buffers(self) -> list[int]:
        """Return the addresses of `DECRYPT_THREAD_COUNT` buffers that are free until the next list is streamed."""
        for buffer in self._plaintext_buffers:
            buffer.event.wait()
        return [buffer.address for buffer in self._plaintext_buffers]

    def end_step(self) -> None:
        """Discard the rest of the plan, and wait for the reads in progress. No worker or kernel may be running."""
        self._planned_runs = iter(())
        while self._pending_reads:
            self._pending_reads[0].event.wait()
            self._free_read_buffers.append(self._pending_reads.popleft().address)

    def _claim_next_run(self, runs: deque[SwappedRun]) -> _ClaimedRun | None:
        """Wait for the next run's read and for a plaintext buffer. The caller holds `_lock`."""
        if not runs:
            return None
        run = runs.popleft()
        self._plaintext_buffers[0].event.wait()
        start_time = time.perf_counter()
        self._pending_reads[0].event.wait()
        self.stall_s += time.perf_counter() - start_time

        predecessor_lock = self._order_lock
        self._order_lock = threading.Lock()
        self._order_lock.acquire()
        read_buffer = self._pending_reads.popleft().address
        plaintext_buffer = self._plaintext_buffers.popleft().address
        return _ClaimedRun(run, read_buffer, plaintext_buffer, predecessor_lock, self._order_lock)

    def _start_reads(self) -> None:
        while self._free_read_buffers and not self._is_paused:
            run = next(self._planned_runs, None)
            if run is None:
                self._is_paused = True
                return
            address = self._free_read_buffers.pop()
            read_event = run.tier.start_streaming(run.location, len(run.block_indices), address)
            self._pending_reads.append(_BusyBuffer(address, read_event))


def _iter_planned_runs(plan: ReadPlan) -> Iterator[SwappedRun | None]:
    for block_list in plan:
        if block_list is None:
            yield None
        else:
            yield from block_list.iter_runs()
