"""The memory limits that the memory controller sets on the KV cache, and the usage that it reads back."""

from typing import NamedTuple


class KvLimits(NamedTuple):
    """Limits on the block pool, which is on the compute device."""

    reserved_bytes: int  # The peak that the running sequences need.
    soft_bytes: int  # Idle prefix entries are evicted down to this, over several steps.
    hard_bytes: int  # Above this, the blocks of running sequences are offloaded.
    unreserved_bytes: int  # The part of `hard_bytes` that is not reserved for running sequences.


class HostKvLimits(NamedTuple):
    """Limits on KV in host memory, when the block pool is on a GPU."""

    prefix_bytes: int  # For prefix entries. It must be enough for the largest entry.
    swap_extent_count: int  # For offloaded blocks.


class HostKvUsage(NamedTuple):
    """The KV that is in host memory, when the block pool is on a GPU."""

    prefix_bytes: int
    swap_extent_count: int
    swap_bytes: int
