"""Accounts for the memory that requests hold outside the arena: bodies, token ids, grammars, outputs and responses."""

import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from overspill import platform
from overspill.errors import BudgetError, OverloadedError, RequestTooLargeError
from overspill.sizes import MIB, format_size, round_up
from overspill.stats import gauge

_TRIM_INTERVAL_BYTES = 4 * MIB  # Freed bytes after which the C heap is trimmed.
_GROWTH_ATTEMPTS = 3  # Another thread may take the new capacity first.


@dataclass(kw_only=True)
class RequestMemoryStats:
    held_bytes: int = gauge()
    peak_bytes: int = gauge()
    max_bytes: int = gauge()


def _describe_default_remedy(total_bytes: int) -> str:
    return "send a smaller request"


class RequestMemoryPool:
    """A thread-safe count of the bytes that requests hold. It only counts: the memory itself is on the Python heap.

    Its capacity is `base_bytes`, which the memory plan reserves, plus `borrowed_bytes`, which the memory controller
    takes from the expert and KV caches on demand, up to `max_borrowed_bytes`. While requests need little, the
    expert cache has `released_bytes` of the base.
    """

    def __init__(self, base_bytes: int, describe_remedy: Callable[[int], str] = _describe_default_remedy) -> None:
        """`describe_remedy` returns the advice in the error for a request that needs the given number of bytes."""
        self.base_bytes = base_bytes
        self.released_bytes = 0
        self.borrowed_bytes = 0
        self.max_borrowed_bytes = 0
        self.held_bytes = 0
        self.peak_bytes = 0
        self.demand_bytes = 0  # The largest total that was requested since `reset_demand`.
        self.describe_remedy = describe_remedy
        self._grow_capacity: Callable[[], None] | None = None
        self._headroom_counts: Counter[int] = Counter()  # The number of allocations with each headroom, in bytes.
        self._freed_bytes = 0  # Since the heap was last trimmed.
        self._lock = threading.RLock()  # The garbage collector may release an allocation while the lock is held.

    @property
    def capacity_bytes(self) -> int:
        return self.base_bytes - self.released_bytes + self.borrowed_bytes

    @property
    def max_bytes(self) -> int:
        return self.base_bytes + self.max_borrowed_bytes

    def get_stats(self) -> RequestMemoryStats:
        return RequestMemoryStats(held_bytes=self.held_bytes, peak_bytes=self.peak_bytes, max_bytes=self.max_bytes)

    def set_limits(self, *, max_borrowed_bytes: int) -> None:
        self.max_borrowed_bytes = max_borrowed_bytes

    def set_growth_callback(self, grow_capacity: Callable[[], None]) -> None:
        """`grow_capacity` must block until the memory controller has had a chance to meet `demand_bytes`."""
        self._grow_capacity = grow_capacity

    def add_base(self, size_bytes: int) -> None:
        """Add capacity that the caller has included in the `reserve` option."""
        self.base_bytes += size_bytes

    def add_borrowed(self, size_bytes: int) -> None:
        """Add capacity that the memory controller has taken from the caches."""
        with self._lock:
            self.borrowed_bytes += size_bytes

    def try_shrink_base(self, size_bytes: int) -> bool:
        """Release `size_bytes` of the base, unless some are released already or the demand needs them."""
        with self._lock:
            if self.released_bytes or self.borrowed_bytes or self.demand_bytes > self.base_bytes - size_bytes:
                return False
            self.released_bytes = size_bytes
        return True

    def restore_base(self) -> None:
        """Call it after the expert cache has freed `released_bytes`."""
        self.released_bytes = 0

    def reset_demand(self) -> None:
        with self._lock:
            self.demand_bytes = self.held_bytes

    def release_unused(self, granularity_bytes: int) -> int:
        """Remove the borrowed capacity that was not requested since the last call, and return its size in bytes."""
        with self._lock:
            required_bytes = round_up(max(self.demand_bytes - self.base_bytes, 0), granularity_bytes)
            unused_bytes = max(self.borrowed_bytes - required_bytes, 0)
            self.borrowed_bytes -= unused_bytes
            self.reset_demand()
        return unused_bytes

    def request_growth(self) -> None:
        """If the demand exceeds the capacity, ask the memory controller for more and wait for its decision."""
        if self._grow_capacity and self.demand_bytes > self.capacity_bytes:
            self._grow_capacity()

    def try_allocate(self, size_bytes: int, headroom_bytes: int | None) -> bool:
        """Count `size_bytes` as held if they fit in the capacity, and return whether they did.

        Unless `headroom_bytes` is None, the largest of it and the registered headrooms must also remain available
        under `max_bytes`, so that every queued request can still start.
        """
        if self._freed_bytes >= _TRIM_INTERVAL_BYTES:
            self._freed_bytes = 0
            platform.trim_heap()
        with self._lock:
            total_bytes = self.held_bytes + size_bytes
            required_headroom_bytes = 0 if headroom_bytes is None else max([headroom_bytes, *self._headroom_counts])
            if total_bytes + required_headroom_bytes > self.max_bytes:
                return False
            self.demand_bytes = max(self.demand_bytes, total_bytes)
            if total_bytes > self.capacity_bytes:
                return False
            self.held_bytes += size_bytes
            self.peak_bytes = max(self.peak_bytes, total_bytes)
        return True

    def free(self, size_bytes: int) -> None:
        with self._lock:
            self.held_bytes -= size_bytes
            self._freed_bytes += size_bytes

    def register_headroom(self, headroom_bytes: int) -> None:
        with self._lock:
            self._headroom_counts[headroom_bytes] += 1

    def unregister_headroom(self, headroom_bytes: int) -> None:
        with self._lock:
            self._headroom_counts[headroom_bytes] -= 1
            if not self._headroom_counts[headroom_bytes]:
                del self._headroom_counts[headroom_bytes]


class MemoryAccount:
    """Groups the allocations of one HTTP request or Python call.

    Their total tells a request that can never fit (`RequestTooLargeError`) from one to retry (`OverloadedError`).
    """

    def __init__(self, memory: RequestMemoryPool) -> None:
        self.memory = memory
        self.worst_case_bytes = 0  # In addition to the inputs, if every reply reaches its token limit.
        self._sizes: dict[int, int] = {}  # By allocation id. Dictionary updates are atomic.

    @property
    def held_bytes(self) -> int:
        return sum(self._sizes.copy().values())

    def allocate(self, size_bytes: int, purpose: str, headroom_bytes: int = 0) -> "Allocation":
        """Reserve `size_bytes`, or raise a `BudgetError` whose message includes `purpose`.

        `headroom_bytes` is the additional memory that the owner needs when it starts to run.
        """
        allocation = Allocation(self, purpose, headroom_bytes)
        try:
            allocation.resize(size_bytes)
        except BaseException:
            allocation.release()
            raise
        return allocation

    def record_size(self, allocation: "Allocation") -> None:
        if allocation.size_bytes:
            self._sizes[id(allocation)] = allocation.size_bytes
        else:
            self._sizes.pop(id(allocation), None)

    def make_error(self, size_bytes: int, purpose: str) -> BudgetError:
        """Return the error for a failure to allocate `size_bytes` more."""
        memory = self.memory
        required_bytes = self.held_bytes + size_bytes
        limit = format_size(memory.max_bytes)
        if required_bytes > memory.max_bytes:
            remedy = memory.describe_remedy(required_bytes + self.worst_case_bytes)
            return RequestTooLargeError(
                f"the request needs {format_size(required_bytes)} including {purpose}, "
                f"but the memory budget leaves {limit} for requests: {remedy}"
            )
        return OverloadedError(
            f"cannot allocate {format_size(size_bytes)} for {purpose}: requests hold "
            f"{format_size(memory.held_bytes)} of at most {limit}; retry later or increase --memory"
        )


class Allocation:
    """A resizable reservation. It ends with `release`, or when it is garbage collected."""

    def __init__(self, account: MemoryAccount, purpose: str, headroom_bytes: int = 0) -> None:
        self.account = account
        self.size_bytes = 0
        self._purpose = purpose
        self._headroom_bytes = round_up(headroom_bytes, MIB)  # Rounded so that few values are registered.
        self._is_headroom_registered = False
        self._is_released = False
        self._lock = threading.RLock()

    def try_resize(self, size_bytes: int, *, is_running: bool = False) -> bool:
        """Resize to `size_bytes` without blocking, and return whether the pool had the capacity.

        Only a request that `is_running` may use the headroom that queued requests need in order to start.
        """
        memory = self.account.memory
        with self._lock:
            if self._is_released:
                return True
            growth_bytes = size_bytes - self.size_bytes
            if growth_bytes <= 0:
                memory.free(-growth_bytes)
            elif not memory.try_allocate(growth_bytes, None if is_running else self._headroom_bytes):
                return False
            if self._headroom_bytes and not self._is_headroom_registered:
                self._is_headroom_registered = True
                memory.register_headroom(self._headroom_bytes)
            self.size_bytes = size_bytes
            self.account.record_size(self)
        return True

    def resize(self, size_bytes: int) -> None:
        """Resize to `size_bytes`, or raise a `BudgetError`.

        It may block until the end of the current step, so the engine thread must not call it.
        """
        for _ in range(_GROWTH_ATTEMPTS):
            if self.try_resize(size_bytes):
                return
            self.account.memory.request_growth()
        if not self.try_resize(size_bytes):
            raise self.make_error(size_bytes + self._headroom_bytes)

    def transfer(self, target: "Allocation", size_bytes: int) -> None:
        """Move up to `size_bytes` to `target`. Unlike freeing and allocating, this cannot fail."""
        with self._lock, target._lock:
            if not target._is_released:
                size_bytes = min(size_bytes, self.size_bytes)
                self.size_bytes -= size_bytes
                target.size_bytes += size_bytes
                self.account.record_size(self)
                target.account.record_size(target)

    def make_error(self, size_bytes: int) -> BudgetError:
        """Return the error for a failure to grow to `size_bytes`."""
        return self.account.make_error(size_bytes - self.size_bytes, self._purpose)

    def release(self) -> None:
        with self._lock:
            if self._is_released:
                return
            self._is_released = True
            self.account.memory.free(self.size_bytes)
            self.size_bytes = 0
            self.account.record_size(self)
            if self._is_headroom_registered:
                self.account.memory.unregister_headroom(self._headroom_bytes)

    close = release
    __del__ = release
