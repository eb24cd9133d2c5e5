"""The expert cache's statistics. Each field of a dataclass is a public key of `LLM.stats()`."""

from dataclasses import dataclass
from typing import NamedTuple

from overspill.stats import counter, gauge


class TierMisses(NamedTuple):
    """The misses of one step that a slower tier served."""

    miss_count: int
    expert_count: int  # The experts that are in that tier, and in no faster one.


@dataclass(kw_only=True)
class SlotCacheStats:
    """One device's cache. The counters are described in `CacheCounters`."""

    hits: int = counter()
    misses: int = counter()
    prefetches: int = counter()
    prefetch_hits: int = counter()
    evictions: int = counter()
    bytes_loaded: int = counter()
    stall_s: float = counter(default=0.0)
    hit_rate: float = gauge(default=0.0)
    prefetch_accuracy: float = gauge(default=0.0)
    mean_residence_steps: float = gauge(default=0.0)
    resident_count: int = gauge("entries")
    pinned_count: int = gauge("pinned")
    allocated_bytes: int = gauge("held_bytes")
    occupancy: float = gauge(default=0.0)  # Resident bytes, divided by the bytes that the cache could use now.


@dataclass(kw_only=True)
class DecodeStats:
    """The accesses of decode steps only."""

    steps: int = counter()
    hits: int = counter()
    misses: int = counter()


@dataclass(kw_only=True)
class ExpertCacheStats(SlotCacheStats):
    """The inherited fields describe the cache on the compute device."""

    bytes_read: int = counter()  # From disk.
    total_bytes: int = gauge()  # The size of all experts, resident or not.
    decode: DecodeStats
    warm: SlotCacheStats | None = None  # The cache in host memory, if the compute device is a GPU.
