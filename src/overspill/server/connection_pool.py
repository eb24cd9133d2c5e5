"""Bounds the number and the memory of pending connections, by aborting the oldest."""

import asyncio
import time
from dataclasses import dataclass

from overspill.sizes import KIB, MIB

_MAX_POOL_BYTES = 8 * MIB
_MAX_PENDING_CONNECTIONS = 384  # This many fit in _MAX_POOL_BYTES with 2 KiB of headers each.
_READ_BUFFER_BYTES = 16 * KIB  # asyncio's 256 KiB would let each connection buffer that much of pipelined requests.
# Freed buffers fragment the heap: the measured peak is 1.5 times _MAX_POOL_BYTES.
CONNECTION_RESERVE_BYTES = 2 * _MAX_POOL_BYTES


@dataclass(slots=True)
class _PoolEntry:
    start_time: float
    size_bytes: int = 0


class PendingConnectionPool:
    """The connections whose memory no other limit covers, oldest first.

    A connection is pending unless it has a POST request in progress whose body is complete. The request memory pool
    covers those. Only the event loop's thread may use this class.
    """

    def __init__(self) -> None:
        # All connections share this buffer, because each read is consumed before the next one starts.
        self.read_buffer = memoryview(bytearray(_READ_BUFFER_BYTES))
        self._entries: dict[asyncio.Transport, _PoolEntry] = {}
        self._total_bytes = 0

    @property
    def is_full(self) -> bool:
        return len(self._entries) >= _MAX_PENDING_CONNECTIONS

    def update_connection(self, transport: asyncio.Transport, size_bytes: int) -> None:
        """Add the connection as the newest entry, or resize its entry without changing its age.

        If the pool then exceeds its memory limit, the oldest connections are aborted, which may include this one.
        """
        entry = self._entries.setdefault(transport, _PoolEntry(time.monotonic()))
        self._total_bytes += size_bytes - entry.size_bytes
        entry.size_bytes = size_bytes
        while self._total_bytes > _MAX_POOL_BYTES:
            self.evict_oldest(min_age_s=0)

    def remove_connection(self, transport: asyncio.Transport) -> None:
        """Stop tracking the connection, if it is tracked. This does not close it."""
        if entry := self._entries.pop(transport, None):
            self._total_bytes -= entry.size_bytes

    def evict_oldest(self, min_age_s: float) -> bool:
        """Abort the oldest connection if it has been pending for `min_age_s`, and return whether it was aborted."""
        transport = next(iter(self._entries), None)
        if transport is None or time.monotonic() - self._entries[transport].start_time < min_age_s:
            return False
        self.remove_connection(transport)
        transport.abort()
        return True
