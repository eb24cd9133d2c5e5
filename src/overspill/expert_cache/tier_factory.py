"""Connects slot caches, tiers and arenas, for the CPU or for a GPU."""

from typing import NamedTuple

from overspill.array_types import Int64Array
from overspill.eviction.policies import Policy
from overspill.expert_cache.cache_tier import CacheTier
from overspill.expert_cache.gpu_tier import GpuCacheTier
from overspill.expert_cache.host_staging import HostStagingCache
from overspill.expert_cache.slot_cache import SlotCache
from overspill.memory.arena import Arena
from overspill.memory.slot_loader import SlotLoader


class TierMemory(NamedTuple):
    arena: Arena
    slot_table: Int64Array  # Each expert's address in `arena`, or 0. The back end owns it, and its kernels read it.


def create_cache_tier(
    policy: Policy, disk_loader: SlotLoader, compute: TierMemory, host: TierMemory | None = None
) -> CacheTier:
    """Return the compute device's tier. With `host`, it is a `GpuCacheTier` that is backed by host memory.

    Experts use the memory that nothing else needs, so each arena evicts them when another allocation does not fit.
    """
    if host is None:
        tier = CacheTier(SlotCache(compute.arena, policy, disk_loader, compute.slot_table))
    else:
        staging = HostStagingCache(compute.arena, host.arena, policy, disk_loader, host.slot_table)
        gpu_cache = SlotCache(compute.arena, policy, staging, compute.slot_table, on_evict=staging.demote_victim)
        tier = GpuCacheTier(gpu_cache, staging)
        host.arena.set_reclaim_callback(tier.evict_host_until_fits)
    compute.arena.set_reclaim_callback(tier.evict_until_fits)
    return tier
