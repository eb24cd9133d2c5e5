"""The interface through which all KV moves between the block pool and slower storage.

Two policies use it. They differ in how KV is addressed, and in what a failed transfer means:

    Policy           Interface     Host memory       Disk              Other engine   A failed transfer
    `PrefixCache`    `PrefixTier`  `HostPrefixTier`  `DiskPrefixTier`  `RemoteTier`   is a cache miss
    `KvOffloader`    `SwapTier`    `HostSwapTier`    `SwapFile`                       fails the request

The host tiers exist only when the block pool is on a GPU. `KvSerializer` drives `RemoteTier`.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from overspill.errors import StorageError
from overspill.memory.arena import Arena, MemoryRange, view_host_memory
from overspill.memory.events import Event, EventGroup

_RATE_DECAY = 0.8  # The weight that earlier transfers keep in the measured rate after each new transfer.


class KvTier[LocationT](Protocol):
    """Storage outside the block pool, in which a `LocationT` identifies a list of blocks.

    The memory of `blocks` must stay allocated, and must not move, until the returned event is done. A failed transfer
    raises `StorageError` from `Event.wait`. A tier that transfers on the calling thread may raise it at once.
    """

    def store(self, location: LocationT, blocks: Sequence[MemoryRange]) -> Event:
        """Start copying `blocks` to `location`."""

    def load(self, location: LocationT, blocks: Sequence[MemoryRange]) -> Event:
        """Start copying the data at `location` into `blocks`, which have the sizes that were stored.

        After a failure the contents of `blocks` are undefined.
        """


class FailedEvent:
    """The event of a transfer that has already failed."""

    def __init__(self, message: str) -> None:
        self._message = message

    def is_done(self) -> bool:
        return True

    def wait(self) -> None:
        raise StorageError(self._message)


@dataclass
class TransferStats:
    """The traffic of one tier in one direction."""

    total_bytes: int = 0
    failure_count: int = 0
    last_end_time: float = 0.0  # From `time.perf_counter`.
    last_duration_s: float = 0.0
    _decayed_bytes: float = 0.0
    _decayed_duration_s: float = 0.0

    @property
    def seconds_per_byte(self) -> float:
        """An exponential moving average, which is 0 before the first transfer."""
        return self._decayed_duration_s / max(self._decayed_bytes, 1)

    def record_transfer(self, size_bytes: int, start_time: float) -> None:
        """Count a transfer that began at `start_time` (from `time.perf_counter`) and has just ended."""
        self.total_bytes += size_bytes
        self.last_end_time = time.perf_counter()
        self.last_duration_s = self.last_end_time - start_time
        self._decayed_bytes = _RATE_DECAY * self._decayed_bytes + size_bytes
        self._decayed_duration_s = _RATE_DECAY * self._decayed_duration_s + self.last_duration_s


def copy_blocks(device_arena: Arena, targets: Sequence[MemoryRange], sources: Sequence[MemoryRange]) -> Event:
    """Start copying each source to its target. Either side may be in `device_arena` or in host memory."""
    copies = [
        device_arena.copy(target.address, source.address, source.size_bytes)
        for target, source in zip(targets, sources, strict=True)
    ]
    return EventGroup(copies)


def view_blocks(blocks: Sequence[MemoryRange]) -> list[memoryview]:
    """Return a writable view of each of `blocks`, which must be in host memory."""
    return [view_host_memory(block.address, block.size_bytes) for block in blocks]
