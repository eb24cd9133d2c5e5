"""Derives an automatic budget from the machine's free memory, and monitors that memory afterwards."""

import math
import time

from overspill import platform
from overspill.sizes import GIB, parse_size

_MAX_MARGIN_BYTES = 4 * GIB


def resolve_memory_budget(memory: str | int | None) -> int:
    """Return the `--memory` option in bytes. The default leaves other programs 20% of free memory, up to 4 GiB."""
    if memory is not None:
        return parse_size(memory, platform.get_total_memory_bytes())
    available_bytes = platform.get_available_memory_bytes()
    margin_bytes = min(available_bytes // 5, _MAX_MARGIN_BYTES)
    return available_bytes - margin_bytes


def compute_min_free_bytes(budget_bytes: int) -> int:
    """Return half of the free memory that `budget_bytes` leaves. Call it before allocating from that budget."""
    return max(platform.get_available_memory_bytes() - budget_bytes, 0) // 2


class FreeMemoryMonitor:
    """Compares the machine's free memory with `min_free_bytes`, below which the caches must shrink."""

    def __init__(self, min_free_bytes: int) -> None:
        self._min_free_bytes = min_free_bytes
        self._last_poll_time = -math.inf

    def get_headroom_bytes(self) -> int:
        """Return how much the process may still grow. A negative value is the amount that it must release."""
        return platform.get_available_memory_bytes() - self._min_free_bytes

    def poll_headroom_bytes(self, interval_s: float) -> int | None:
        """Return `get_headroom_bytes()` at most once per `interval_s`, and otherwise None."""
        current_time = time.monotonic()
        if current_time - self._last_poll_time < interval_s:
            return None
        self._last_poll_time = current_time
        return self.get_headroom_bytes()
