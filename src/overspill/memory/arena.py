"""Allocates one device's memory in slabs, under a hard capacity."""

import ctypes
import mmap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from overspill import platform
from overspill.errors import BudgetError
from overspill.memory.events import CompletedEvent, Event
from overspill.sizes import MIB, format_size, round_up

# One oversized array type serves every view, so that ctypes does not create a type for each size.
_UnboundedByteArray = ctypes.c_char * (1 << 46)


class MemoryRange(NamedTuple):
    """A contiguous range of host or device memory, such as a slab or a slot."""

    address: int
    size_bytes: int


def view_host_memory(address: int, size_bytes: int) -> memoryview:
    """Return a writable byte view. It does not own the memory, and must not be used after the memory is freed."""
    return memoryview(_UnboundedByteArray.from_address(address)).cast("B")[:size_bytes]


@contextmanager
def allocate_temporary_buffer(size_bytes: int) -> Iterator[int]:
    """Yield the address of zeroed, page-aligned host memory that no arena counts. It is cleared on exit."""
    mapping, address = platform.map_pages(size_bytes)
    try:
        yield address
    finally:
        ctypes.memset(address, 0, size_bytes)
        mapping.close()


class Arena:
    """The allocator for host memory. A subclass for another device overrides `_map`, `_unmap`, `copy` and `clear`.

    Dense weights, KV, workspaces and experts share one arena. The expert cache uses whatever the others leave, so it
    registers a reclaim callback, through which the others' allocations evict experts.

    An arena is not thread-safe.
    """

    granularity_bytes = 2 * MIB  # Every slab is a multiple of this.
    budget_flag = "--memory"  # The option that error messages recommend increasing.

    def __init__(self, capacity_bytes: int) -> None:
        self.capacity_bytes = capacity_bytes
        self.allocated_bytes = 0
        self.is_device_exhausted = False  # The device refused an allocation that fitted in `capacity_bytes`.
        self._reclaim_callback: Callable[[int], None] = lambda free_bytes: None
        self._mappings: dict[int, mmap.mmap] = {}  # By slab address.

    @property
    def free_bytes(self) -> int:
        return self.capacity_bytes - self.allocated_bytes

    @property
    def max_slab_bytes(self) -> int:
        """The largest allocation that needs nothing to be reclaimed."""
        return max(self.free_bytes - self.free_bytes % self.granularity_bytes, 0)

    def set_capacity(self, capacity_bytes: int) -> None:
        """Change the limit. This frees nothing, so `free_bytes` is negative until the excess has been freed."""
        self.capacity_bytes = capacity_bytes

    def set_reclaim_callback(self, callback: Callable[[int], None]) -> None:
        """`allocate` calls `callback(size_bytes)`, which frees slabs until that many bytes are free, if it can."""
        self._reclaim_callback = callback

    def allocate(self, size_bytes: int, *, may_reclaim: bool = True) -> MemoryRange:
        """Return a zeroed slab of `size_bytes`, rounded up to `granularity_bytes`, or raise `BudgetError`.

        If the device itself is out of memory, `capacity_bytes` drops to `allocated_bytes` and the call retries.
        """
        size_bytes = round_up(size_bytes, self.granularity_bytes)
        while True:
            if size_bytes > self.free_bytes and may_reclaim:
                self._reclaim_callback(size_bytes)
            if size_bytes > self.free_bytes:
                raise self._make_budget_error(size_bytes)
            if address := self._map(size_bytes):
                self.allocated_bytes += size_bytes
                return MemoryRange(address, size_bytes)
            self.capacity_bytes = self.allocated_bytes
            self.is_device_exhausted = True

    def free(self, slab: MemoryRange, *, is_cleared: bool = False) -> None:
        """Zero `slab`, unless it `is_cleared` already, and return it to the system."""
        if not is_cleared:
            self.clear(slab.address, slab.size_bytes)
        self._unmap(slab.address)
        self.allocated_bytes -= slab.size_bytes

    def copy(self, target_address: int, source_address: int, size_bytes: int) -> Event:
        """Start a copy. Neither range may be reused until the returned event completes."""
        ctypes.memmove(target_address, source_address, size_bytes)
        return CompletedEvent()

    def clear(self, address: int, size_bytes: int) -> None:
        """Fill the range with zeros."""
        ctypes.memset(address, 0, size_bytes)

    def _map(self, size_bytes: int) -> int:
        """Return the address of new zeroed memory. An override returns 0 if its device is out of memory."""
        try:
            mapping, address = platform.map_pages(size_bytes)
        except OSError as error:
            raise BudgetError(f"the system refused to allocate {format_size(size_bytes)}: lower --memory") from error
        self._mappings[address] = mapping
        return address

    def _unmap(self, address: int) -> None:
        self._mappings.pop(address).close()

    def _make_budget_error(self, size_bytes: int) -> BudgetError:
        usage = f"{format_size(self.allocated_bytes)} of the {format_size(self.capacity_bytes)} arena is in use"
        if self.is_device_exhausted:
            remedy = "other programs have taken the rest of the device's memory"
        else:
            remedy = f"raise {self.budget_flag}"
        return BudgetError(f"cannot allocate {format_size(size_bytes)}: {usage}; {remedy}")
