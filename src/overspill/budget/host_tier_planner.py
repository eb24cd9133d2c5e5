"""Divides `--memory` when the model runs on a GPU, and host memory is the tier between the GPU and the disk."""

from collections.abc import Callable

from overspill.backends.specs.kv_cache import BLOCK_TOKENS
from overspill.budget.expert_memory import ExpertMemoryEstimator
from overspill.budget.plan import DeviceBudget, HostTierPlan
from overspill.budget.planner import PREFILL_CHUNK_SIZES
from overspill.budget.reserve import DeviceReserve, make_budget_error
from overspill.kv_cache.memory_estimator import KvMemoryEstimator
from overspill.memory.arena import Arena
from overspill.sizes import MIB, round_up

_MIN_PREFIX_CACHE_FRACTION = 0.1  # The prefix cache gets this fraction of the arena, even if that evicts experts.


class HostTierPlanner:
    """Offloaded KV may take half of the host arena, because every step reads it. All else must fit in the other half.

    Experts use whatever memory KV does not.
    """

    def __init__(
        self,
        reserve: DeviceReserve,
        expert_memory: ExpertMemoryEstimator,
        kv_estimator: KvMemoryEstimator,
        compute_backend_bytes: Callable[[int], int],
        max_running: int,
        disk_offload_bytes: int,
    ) -> None:
        """`compute_backend_bytes(logit_rows)` is the host memory that the GPU back end needs for a step.

        `disk_offload_bytes` is the disk space for offloaded KV.
        """
        self._reserve = reserve
        self._expert_memory = expert_memory
        self._kv_estimator = kv_estimator
        self._compute_backend_bytes = compute_backend_bytes
        self._disk_offload_bytes = disk_offload_bytes
        self._backend_bytes = compute_backend_bytes(max_running)
        # The prefix cache must hold one page, because pages pass through it between the GPU and the disk.
        self.min_prefix_cache_bytes = kv_estimator.estimate_resident_bytes([BLOCK_TOKENS])
        kv_staging_bytes = kv_estimator.staging_bytes + round_up(kv_estimator.extent_bytes, Arena.granularity_bytes)
        eviction_state_bytes = (max_running + 1) * kv_estimator.estimate_eviction_state_bytes(0)
        self._required_bytes = (
            self._backend_bytes
            + expert_memory.one_slab_bytes
            + self.min_prefix_cache_bytes
            + kv_staging_bytes
            + eviction_state_bytes
        )

    def compute_min_budget(self, extra_reserve_bytes: int = 0) -> int:
        """Return the smallest budget, in whole MiB, that `create_plan` accepts."""
        min_arena_bytes = max(2 * self._required_bytes, self._reserve.min_arena_bytes)
        return round_up(self._reserve.reserve_bytes + extra_reserve_bytes + min_arena_bytes, MIB)

    def create_plan(
        self, budget_bytes: int, *, extra_reserve_bytes: int = 0, is_automatic: bool = False
    ) -> HostTierPlan:
        """Divide `budget_bytes` of host memory, or raise `BudgetError` with the smallest budget that works."""
        min_budget_bytes = self.compute_min_budget(extra_reserve_bytes)
        if budget_bytes < min_budget_bytes:
            raise make_budget_error(
                self._reserve.flag, budget_bytes, min_budget_bytes, ["a GPU's libraries"], is_automatic=is_automatic
            )
        reserve_bytes = self._reserve.reserve_bytes + extra_reserve_bytes
        arena_bytes = budget_bytes - reserve_bytes

        # Of the optional memory in the half that offloaded KV cannot take, the prefix cache gets at most 3/4 and
        # logits at most 1/8.
        optional_bytes = arena_bytes // 2 - self._required_bytes
        surplus_bytes = arena_bytes - self._required_bytes - self._expert_memory.total_bytes
        preferred_prefix_bytes = max(surplus_bytes, int(arena_bytes * _MIN_PREFIX_CACHE_FRACTION))
        extra_prefix_bytes = min(preferred_prefix_bytes, optional_bytes * 3 // 4)
        return HostTierPlan(
            budget=DeviceBudget(budget_bytes, reserve_bytes, expert_bytes=arena_bytes - self._backend_bytes),
            prefix_cache_bytes=self.min_prefix_cache_bytes + extra_prefix_bytes,
            swap_extent_count=self._kv_estimator.count_host_extents(arena_bytes // 2),
            max_logit_rows=self._find_max_logit_rows(self._backend_bytes + optional_bytes // 8),
        )

    def compute_offload_capacity(self, plan: HostTierPlan) -> int:
        """Return the bytes that offloaded KV may occupy under `plan`, in host memory and on disk together."""
        return self._disk_offload_bytes + plan.swap_extent_count * self._kv_estimator.extent_bytes

    def _find_max_logit_rows(self, max_backend_bytes: int) -> int:
        for row_count in PREFILL_CHUNK_SIZES:
            if self._compute_backend_bytes(row_count) <= max_backend_bytes:
                return row_count
        return 0
