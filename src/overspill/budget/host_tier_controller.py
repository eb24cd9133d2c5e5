"""The part of `MemoryController` that limits host memory while the model runs on a GPU."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from overspill.budget.expert_memory import ExpertMemoryEstimator
from overspill.budget.host_tier_planner import HostTierPlanner
from overspill.budget.plan import DeviceBudget, HostTierPlan
from overspill.budget.stats import GpuStats, HostKvStats
from overspill.errors import BudgetError
from overspill.expert_cache.manager import ExpertCache
from overspill.kv_cache.limits import HostKvLimits
from overspill.kv_cache.manager import KvCacheManager
from overspill.sizes import format_size

if TYPE_CHECKING:
    from overspill.backends.cuda.allocators import GpuArena, PinnedArena


class GpuResources(NamedTuple):
    """What `MemoryController` needs in addition when the model runs on a GPU."""

    device_name: str
    gpu_arena: "GpuArena"
    host_arena: "PinnedArena"
    host_planner: HostTierPlanner
    notify: Callable[[str], None]


class HostTierController:
    """Applies a `HostTierPlan` to the host arena, and to the caches of experts and KV in it."""

    def __init__(
        self,
        gpu: GpuResources,
        expert_memory: ExpertMemoryEstimator,
        expert_cache: ExpertCache,
        kv_cache: KvCacheManager,
    ) -> None:
        self.planner = gpu.host_planner
        self.notify = gpu.notify
        self._gpu = gpu
        self._expert_memory = expert_memory
        self._expert_cache = expert_cache
        self._kv_cache = kv_cache

    def create_plan(self, budget_bytes: int, extra_reserve_bytes: int) -> HostTierPlan:
        """Raises `BudgetError` if the KV that is offloaded to host memory would not fit."""
        plan = self.planner.create_plan(budget_bytes, extra_reserve_bytes=extra_reserve_bytes)
        if plan.swap_extent_count < self._kv_cache.get_host_usage().swap_extent_count:
            raise BudgetError(f"--memory {format_size(budget_bytes)} is too small for the running requests' KV")
        return plan

    def apply_plan(self, plan: HostTierPlan, gpu_budget: DeviceBudget) -> None:
        """Also preload all experts into host memory, if they fit there but not on the GPU."""
        host_arena = self._gpu.host_arena
        self._kv_cache.set_host_limits(HostKvLimits(plan.prefix_cache_bytes, plan.swap_extent_count))
        self._kv_cache.trim_host()
        host_arena.set_capacity(plan.budget.arena_bytes)
        if host_arena.free_bytes < 0:
            self._expert_cache.evict_host_until_fits()
        host_expert_bytes = min(plan.budget.expert_bytes, self._expert_cache.host_limit_bytes)
        if gpu_budget.expert_bytes < self._expert_memory.total_bytes <= host_expert_bytes:
            self._expert_cache.preload_host_experts()

    def apply_headroom(self, plan: HostTierPlan, headroom_bytes: int) -> None:
        """Limit each cache to its current size plus `headroom_bytes`, which may be negative."""
        expert_cache = self._expert_cache
        limit_bytes = max(expert_cache.host_allocated_bytes + headroom_bytes, self._expert_memory.one_slab_bytes)
        expert_cache.set_limits(host_bytes=limit_bytes)
        if expert_cache.host_allocated_bytes > limit_bytes:
            expert_cache.evict_host_until_fits()
        prefix_bytes = self._kv_cache.get_host_usage().prefix_bytes + headroom_bytes
        prefix_bytes = max(prefix_bytes, self.planner.min_prefix_cache_bytes)
        prefix_bytes = min(prefix_bytes, plan.prefix_cache_bytes)
        self._kv_cache.set_host_limits(HostKvLimits(prefix_bytes, plan.swap_extent_count))

    def get_gpu_stats(self, gpu_budget: DeviceBudget) -> GpuStats:
        gpu = self._gpu
        host_kv = self._kv_cache.get_host_usage()
        return GpuStats(
            budget_bytes=gpu_budget.total_bytes,
            reserve_bytes=gpu_budget.reserve_bytes,
            allocated_bytes=gpu.gpu_arena.allocated_bytes,
            ram=HostKvStats(prefix_cache_bytes=host_kv.prefix_bytes, offloaded_bytes=host_kv.swap_bytes),
            name=gpu.device_name,
            pinned_bytes=gpu.host_arena.pinned_bytes,
            uploaded_bytes=gpu.gpu_arena.uploaded_bytes,
            downloaded_bytes=gpu.gpu_arena.downloaded_bytes,
        )
