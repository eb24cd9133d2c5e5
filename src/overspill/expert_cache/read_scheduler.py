"""Schedules disk reads: demand loads are submitted at once, and prefetches only when the disk has spare capacity.

Timing decides when a prefetch is read. It never decides what is cached.
"""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Protocol

from overspill.errors import OverspillError
from overspill.memory.events import Event
from overspill.memory.slot_loader import IoPriority
from overspill.storage.weight_reader import ReadRequest

_MAX_QUEUE_DEPTH = 6
_SATURATED_WAIT_FRACTION = 0.75  # The disk is the bottleneck if the engine spends more of its time waiting for it.
_DECAY_PER_WAIT = 0.995  # Each wait multiplies the accumulated wait and compute times by this factor.
_MAX_COMPUTE_INTERVAL_S = 0.05  # A longer interval between two waits means that the engine was idle.


class RangeReader(Protocol):
    """The part of `WeightReader` that the scheduler uses."""

    def submit_reads(self, reads: Sequence[ReadRequest], *, background: bool = False) -> Event:
        """Start `reads`, and return one event for all. `background` reads progress while nothing waits for them."""


class ReadScheduler:
    """Submits a prefetch's reads only while fewer than `queue_depth` reads are in flight.

    The depth grows when the disk was idle although a correct prefetch was queued, and shrinks when a mispredicted one
    is in flight. While the disk is saturated there is too little compute to hide reads behind, so a prefetch is not
    read until it is demanded.
    """

    def __init__(self, reader: RangeReader, clock: Callable[[], float] = time.perf_counter) -> None:
        self.bytes_read = 0
        self.queue_depth = 1
        self._reader = reader
        self._clock = clock
        self._queued_prefetches: dict[ScheduledLoad, None] = {}  # An ordered set, oldest first.
        self._in_flight: deque[tuple[Event, int]] = deque()  # Each submission's event and number of reads.
        self._in_flight_count = 0
        self._last_wait_end_time = clock()
        self._wait_s = 0.0
        self._compute_s = 0.0

    def schedule_load(self, reads: Sequence[ReadRequest], priority: IoPriority) -> "ScheduledLoad":
        load = ScheduledLoad(self, reads)
        if priority is IoPriority.PREFETCH:
            self._queued_prefetches[load] = None
        else:
            self._submit_reads(load, len(reads), background=priority is IoPriority.BACKGROUND)
        return load

    def poll(self) -> None:
        """Submit reads of queued prefetches, up to `queue_depth`."""
        queued = self._queued_prefetches
        if not queued or self._wait_s > _SATURATED_WAIT_FRACTION * (self._wait_s + self._compute_s):
            return
        free_depth = self.queue_depth - self._count_in_flight()
        while queued and free_depth > 0:
            free_depth -= self._submit_reads(next(iter(queued)), free_depth)

    def prioritize_load(self, load: "ScheduledLoad") -> None:
        """Submit all remaining reads of `load`."""
        if load in self._queued_prefetches and not self._count_in_flight():
            self.queue_depth = min(self.queue_depth + 1, _MAX_QUEUE_DEPTH)
        if load.unsubmitted_reads:
            self._submit_reads(load, len(load.unsubmitted_reads))

    def suspend_load(self, load: "ScheduledLoad") -> None:
        """Stop submitting the reads of a mispredicted prefetch."""
        self.dequeue_load(load)
        if not all(event.is_done() for event in load.events):
            self.queue_depth = max(self.queue_depth - 1, 1)

    def dequeue_load(self, load: "ScheduledLoad") -> None:
        self._queued_prefetches.pop(load, None)

    def wait_for_event(self, event: Event) -> None:
        """Wait for `event`, and update the estimate of how much of its time the engine spends waiting."""
        start_time = self._clock()
        event.wait()
        end_time = self._clock()
        compute_s = min(start_time - self._last_wait_end_time, _MAX_COMPUTE_INTERVAL_S)
        self._compute_s = _DECAY_PER_WAIT * self._compute_s + compute_s
        self._wait_s = _DECAY_PER_WAIT * self._wait_s + end_time - start_time
        self._last_wait_end_time = end_time
        if self._in_flight_count > 4 * _MAX_QUEUE_DEPTH:
            self._count_in_flight()  # Without prefetches, nothing else would remove the finished events.

    def _count_in_flight(self) -> int:
        """Remove finished submissions from the front of the queue, and return the number of reads that remain."""
        while self._in_flight and self._in_flight[0][0].is_done():
            self._in_flight_count -= self._in_flight.popleft()[1]
        return self._in_flight_count

    def _submit_reads(self, load: "ScheduledLoad", max_count: int, *, background: bool = False) -> int:
        """Submit up to `max_count` more reads of `load`, and return their number."""
        reads = load.unsubmitted_reads[:max_count]
        load.unsubmitted_reads = load.unsubmitted_reads[max_count:]
        event = self._reader.submit_reads(reads, background=background)
        load.events.append(event)
        self.bytes_read += sum(read.size_bytes for read in reads)
        if not background:
            self._in_flight.append((event, len(reads)))
            self._in_flight_count += len(reads)
        if not load.unsubmitted_reads:
            self._queued_prefetches.pop(load, None)
        return len(reads)


class ScheduledLoad:
    """The reads that fill one slot, as a `PendingLoad`."""

    def __init__(self, scheduler: ReadScheduler, reads: Sequence[ReadRequest]) -> None:
        self.unsubmitted_reads = reads
        self.events: list[Event] = []  # One for each submission that has not been awaited.
        self._scheduler = scheduler

    def is_done(self) -> bool:
        return not self.unsubmitted_reads and all(event.is_done() for event in self.events)

    def prioritize(self) -> None:
        self._scheduler.prioritize_load(self)

    def suspend(self) -> None:
        self._scheduler.suspend_load(self)

    def wait(self) -> None:
        scheduler = self._scheduler
        scheduler.prioritize_load(self)
        try:
            while self.events:
                scheduler.wait_for_event(self.events.pop(0))
                scheduler.poll()
        except BaseException:
            self.cancel()  # The other reads must stop writing to the slot before the error is raised.
            raise

    def cancel(self) -> None:
        self._scheduler.dequeue_load(self)
        while self.events:
            with contextlib.suppress(OverspillError):
                self._scheduler.wait_for_event(self.events.pop())
