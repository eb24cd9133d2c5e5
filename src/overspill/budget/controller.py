"""The only owner of memory limits: applies a `MemoryPlan` to the arenas and caches, and replans when inputs change."""

import contextlib
import gc
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from overspill import platform
from overspill.array_types import Int64Array
from overspill.backends.expert_lease import LOOKAHEAD_LAYERS
from overspill.backends.interface import Backend
from overspill.budget.free_memory import FreeMemoryMonitor
from overspill.budget.host_tier_controller import GpuResources, HostTierController
from overspill.budget.offload_advice import OffloadAdvisor
from overspill.budget.offload_monitor import OffloadMonitor
from overspill.budget.plan import HostTierPlan, MemoryPlan
from overspill.budget.planner import MemoryPlanner
from overspill.budget.remedies import describe_request_remedy, describe_thrashing
from overspill.budget.request_memory import RequestMemoryPool
from overspill.budget.reserve import IDLE_REQUEST_BYTES, REQUEST_BASE_BYTES
from overspill.budget.stats import MemoryStats
from overspill.config.load import LoadOptions
from overspill.errors import BudgetError
from overspill.expert_cache.manager import ExpertCache
from overspill.kv_cache.manager import KvCacheManager
from overspill.memory.arena import Arena
from overspill.sizes import MIB, format_size, round_up

POLL_INTERVAL_S = 1.0  # An idle engine calls `poll` this often. It reads the machine's free memory no more often.
_REQUEST_GRANULARITY_BYTES = 4 * MIB  # Request memory grows and shrinks in multiples of this.
_RECLAIM_INTERVAL_S = 5.0  # Request memory that is unused for this long returns to the caches.
_GPU_OOM_MARGIN_BYTES = 128 * MIB  # Left free for graphs and metadata after the GPU has run out of memory.
_SPARE_WORKSPACE_DIVISOR = 8  # The back end may keep this part of the memory that KV could use, but will not.


class KvDemand(NamedTuple):
    """The requests that a new plan must be able to serve."""

    running_lengths: Sequence[int]  # The tokens for which each running sequence reserves KV.
    longest_request_tokens: int  # The maximum over running and waiting requests, or 0 if there are none.


@dataclass(frozen=True)
class _PlanInputs:
    """The inputs of planning that can change while the engine runs."""

    host_budget_bytes: int
    gpu_budget_bytes: int  # Unused without a GPU.
    pinned_experts: Int64Array  # Pinned by the user.
    update_buffer_bytes: dict[int, int]  # By the index of each expert that is being updated, which is pinned too.
    request_bytes: int = 0  # Lent to the request memory pool.
    external_bytes: int = 0  # From `add_host_reserve`.

    @property
    def extra_reserve_bytes(self) -> int:
        """Host memory that is taken from the arena, beyond the fixed reserve."""
        return sum(self.update_buffer_bytes.values()) + self.request_bytes + self.external_bytes

    def get_all_pinned_experts(self) -> Int64Array:
        return np.union1d(self.pinned_experts, np.array(list(self.update_buffer_bytes), np.int64))


class MemoryController:
    """Sets the capacity of each arena and the limits of each cache.

    Once the engine has started, only the engine thread may call a method that changes state, and only between steps.
    A method that takes a `KvDemand` replans. If the new plan cannot serve that demand, it raises `BudgetError` and the
    current plan stays in force. Returning reserved memory is never refused.
    """

    def __init__(
        self,
        planner: MemoryPlanner,
        plan: MemoryPlan,
        backend: Backend,
        arena: Arena,
        expert_cache: ExpertCache,
        kv_cache: KvCacheManager,
        options: LoadOptions,
        offload_advisor: OffloadAdvisor,
        gpu: GpuResources | None = None,
    ) -> None:
        """`arena` is the compute device's. The caches get their first limits from the first call of `set_pins`."""
        self.plan = plan
        self.max_running = options.max_running
        self.request_memory = RequestMemoryPool(REQUEST_BASE_BYTES, self._describe_request_remedy)
        self._planner = planner
        self._kv_estimator = planner.kv_estimator
        self._backend = backend
        self._arena = arena
        self._expert_cache = expert_cache
        self._kv_cache = kv_cache
        self._offload_monitor = OffloadMonitor(offload_advisor, expert_cache)
        self._host_tier_controller = (
            HostTierController(gpu, planner.expert_memory, expert_cache, kv_cache) if gpu else None
        )
        self._is_prefetch_enabled = options.prefetch
        self._inputs = _PlanInputs(plan.host.total_bytes, plan.compute.total_bytes, np.zeros(0, np.int64), {})
        self._free_memory_monitor: FreeMemoryMonitor | None = None  # Only while the host budget is automatic.
        self._kv_pressure_limit_bytes: int | None = None  # From the monitor, if the compute device is the host.
        self._known_capacity_bytes = plan.compute.arena_bytes  # An arena lowers its capacity if the device is full.
        self._is_replan_pending = False  # Set while `plan` still reserves memory that `_inputs` has released.
        self._previous_step_tokens = 0
        self._last_reclaim_time = time.monotonic()
        self._convert_to_flag_bytes: Callable[[int], int] | None = None

    def set_host_budget(self, budget_bytes: int, demand: KvDemand) -> None:
        """Change `--memory`. The budget no longer follows the machine's free memory afterwards."""
        self.request_memory.reset_demand()
        self._shrink_request_memory(demand.running_lengths)
        self._replan(replace(self._inputs, host_budget_bytes=budget_bytes), demand, stop_monitoring=True)
        self._offload_monitor.reset()

    def set_pins(self, expert_indices: Int64Array, demand: KvDemand) -> None:
        """Keep these experts on the compute device, in place of those that were pinned before."""
        self._replan(replace(self._inputs, pinned_experts=expert_indices), demand)

    def add_host_reserve(self, size_bytes: int, demand: KvDemand) -> None:
        """Take `size_bytes` of host memory from the caches, for the caller to use outside the arena."""
        self._replan(replace(self._inputs, external_bytes=self._inputs.external_bytes + size_bytes), demand)

    def begin_expert_update(self, expert_index: int, size_bytes: int, demand: KvDemand) -> None:
        """Pin an expert, and reserve `size_bytes` of host memory for editing it, until `end_expert_update`."""
        if demand.longest_request_tokens:  # A shorter context would truncate the output of a running request.
            demand = KvDemand(demand.running_lengths, self.plan.context_length)
        buffer_bytes = self._inputs.update_buffer_bytes | {expert_index: size_bytes}
        self._replan(replace(self._inputs, update_buffer_bytes=buffer_bytes), demand)

    def end_expert_update(self, expert_index: int, demand: KvDemand) -> None:
        buffer_bytes = dict(self._inputs.update_buffer_bytes)
        del buffer_bytes[expert_index]
        self._release_reserve(replace(self._inputs, update_buffer_bytes=buffer_bytes), demand)

    def grow_request_memory(self, demand: KvDemand) -> None:
        """Evict experts and cached prefixes to meet the request memory pool's demand, if the context still fits."""
        pool = self.request_memory
        if pool.demand_bytes > pool.capacity_bytes:
            self._restore_request_reserve()
        if pool.demand_bytes <= pool.capacity_bytes:
            return
        target_bytes = round_up(pool.demand_bytes - pool.base_bytes, _REQUEST_GRANULARITY_BYTES)
        growth_bytes = min(target_bytes, pool.max_borrowed_bytes) - pool.borrowed_bytes
        if growth_bytes > 0:
            inputs = replace(self._inputs, request_bytes=self._inputs.request_bytes + growth_bytes)
            with contextlib.suppress(BudgetError):  # Running sequences need the memory, so the request waits or fails.
                self._replan(inputs, KvDemand(demand.running_lengths, self.plan.context_length))
                pool.add_borrowed(growth_bytes)

    def monitor_free_memory(self, min_free_bytes: int) -> None:
        """From now on, shrink the caches in host memory whenever the machine has less than `min_free_bytes` free."""
        self._free_memory_monitor = FreeMemoryMonitor(min_free_bytes)

    def set_flag_converter(self, convert_to_flag_bytes: Callable[[int], int]) -> None:
        """Set the function from this engine's host budget to the `--memory` value that error messages suggest.

        The two differ in a cluster, where `--memory` covers all the processes of a machine.
        """
        self._convert_to_flag_bytes = convert_to_flag_bytes

    def poll(self, running_lengths: Sequence[int]) -> None:
        """React to changes in free memory and in request memory. Call it before each step, and regularly when idle."""
        if self._host_tier_controller:
            if self._arena.capacity_bytes < self._known_capacity_bytes:
                self._recover_from_gpu_oom(self._host_tier_controller.notify, running_lengths)
            self._expert_cache.poll_transfers()
        if time.monotonic() - self._last_reclaim_time >= _RECLAIM_INTERVAL_S:
            self._shrink_request_memory(running_lengths)
        self.grow_request_memory(KvDemand(running_lengths, 0))
        if self._free_memory_monitor:
            headroom_bytes = self._free_memory_monitor.poll_headroom_bytes(POLL_INTERVAL_S)
            if headroom_bytes is not None:
                self._apply_host_headroom(headroom_bytes)
        needs_prefetch = self._is_prefetch_enabled and self._expert_cache.has_disk_only_experts
        self._backend.set_lookahead(LOOKAHEAD_LAYERS if needs_prefetch else 0)

    def compute_reserved_bytes(self, lengths: Iterable[int]) -> int:
        """Return the KV that running sequences of these lengths reserve from `plan.kv_capacity_bytes`."""
        return self._kv_estimator.estimate_reserved_bytes(lengths, self.plan.kv_capacity_bytes)

    def compute_token_budget(self, running_lengths: Sequence[int], *, is_scoring: bool, upcoming_tokens: int) -> int:
        """Return the maximum tokens in the next step, and set the KV cache's limits for that step.

        `is_scoring` means that a request needs logits for every token. `upcoming_tokens` is the length of the first
        waiting request, whose cached prefix may be prefetched, or 0.
        """
        kv_reserved_bytes = self.compute_reserved_bytes(running_lengths)
        step_tokens = self._planner.compute_step_tokens(self.plan, kv_reserved_bytes, is_scoring=is_scoring)
        if self._expert_cache.is_fully_resident:
            step_tokens = min(step_tokens, self._planner.resident_step_tokens)
        limits = self._planner.compute_kv_limits(
            self.plan,
            kv_reserved_bytes,
            step_tokens,
            is_scoring=is_scoring,
            prefetch_bytes=self._kv_estimator.estimate_resident_bytes([upcoming_tokens]) if upcoming_tokens else 0,
            elastic_bytes=self._estimate_elastic_bytes(running_lengths, step_tokens),
        )
        if self._kv_pressure_limit_bytes is not None:  # Memory pressure evicts cached prefixes, never running KV.
            ceiling_bytes = max(self._kv_pressure_limit_bytes, limits.reserved_bytes)
            limits = limits._replace(soft_bytes=min(limits.soft_bytes, ceiling_bytes))
        self._kv_cache.set_limits(limits)
        unused_kv_bytes = limits.hard_bytes - max(limits.soft_bytes, self._kv_cache.allocated_bytes)
        self._backend.set_spare_bytes(max(unused_kv_bytes, 0) // _SPARE_WORKSPACE_DIVISOR)
        if step_tokens < self._previous_step_tokens:  # The new limits may give KV a part of the larger workspace.
            self._backend.release_workspace()
        self._previous_step_tokens = step_tokens
        return step_tokens

    def compute_verified_tokens(self, token_budget: int, max_tokens: int) -> int:
        """Return the size limit, up to `max_tokens`, of a step with drafts. Pass `compute_token_budget`'s result."""
        return self._planner.compute_verified_tokens(self.plan, token_budget, max_tokens)

    def record_decode_step(self, running_lengths: Sequence[int]) -> None:
        """Update the advice. Call it after the expert cache's `end_step`."""
        self._offload_monitor.record_decode_step(self.plan, running_lengths, self._convert_to_flag_bytes)

    def get_stats(self) -> MemoryStats:
        return MemoryStats(
            budget_bytes=self.plan.host.total_bytes,
            reserve_bytes=self.plan.host.reserve_bytes - self.request_memory.released_bytes,
            # Offloaded KV comes first, since it would take the memory that the advice about experts adds.
            advice=self._offload_monitor.advice or describe_thrashing(self._expert_cache, self.plan.host),
            weight_bytes=self.plan.weight_bytes,
            request_memory=self.request_memory.get_stats(),
            gpu=self._host_tier_controller.get_gpu_stats(self.plan.compute) if self._host_tier_controller else None,
        )

    def _replan(self, inputs: _PlanInputs, demand: KvDemand, *, stop_monitoring: bool = False) -> None:
        """Create the plan for `inputs` and apply it to every device."""
        host_tier = None
        if self._host_tier_controller:
            host_tier = self._host_tier_controller.create_plan(inputs.host_budget_bytes, inputs.extra_reserve_bytes)
        pinned_experts = inputs.get_all_pinned_experts()
        try:
            self._set_offload_capacity(host_tier)  # The KV estimates below depend on it.
            kv_reserved_bytes = self._estimate_demand_bytes(demand)
            plan = self._planner.create_plan(
                inputs.gpu_budget_bytes if host_tier else inputs.host_budget_bytes,
                pinned_experts,
                kv_reserved_bytes=kv_reserved_bytes,
                extra_reserve_bytes=0 if host_tier else inputs.extra_reserve_bytes,
                host_tier=host_tier,
            )
            self._shrink_kv_cache(plan, kv_reserved_bytes, demand.running_lengths)
            expert_limit_bytes = plan.compute.arena_bytes
            if self._free_memory_monitor and not host_tier and not stop_monitoring:
                headroom_bytes = self._free_memory_monitor.get_headroom_bytes()
                expert_limit_bytes = self._compute_expert_limit(plan, headroom_bytes)
            self._resize_compute_arena(plan, expert_limit_bytes, pinned_experts)
        except BaseException:
            self._set_offload_capacity(self.plan.host_tier)
            raise

        self.plan = plan
        self._inputs = inputs
        self._is_replan_pending = False
        self._known_capacity_bytes = plan.compute.arena_bytes
        self._kv_cache.set_offload_threshold(plan.kv_capacity_bytes)
        self._update_request_limit()
        if stop_monitoring:
            self._free_memory_monitor = None
            self._kv_pressure_limit_bytes = None
        if self._planner.expert_memory.total_bytes <= min(plan.compute.expert_bytes, expert_limit_bytes):
            self._expert_cache.preload_experts()
        self._release_idle_request_reserve()
        if self._host_tier_controller and host_tier:
            if stop_monitoring:
                self._expert_cache.set_limits(host_bytes=host_tier.budget.arena_bytes)
            self._host_tier_controller.apply_plan(host_tier, plan.compute)

    def _release_reserve(self, inputs: _PlanInputs, demand: KvDemand) -> None:
        """Adopt `inputs`, which reserve less memory than the current ones. If replanning fails, `poll` retries it.

        Between steps, running sequences can exceed `kv_capacity_bytes` until the scheduler preempts one of them. No
        plan may fit that demand, but the current plan remains valid.
        """
        self._inputs = inputs
        self._is_replan_pending = True
        with contextlib.suppress(BudgetError):
            self._replan(inputs, demand)

    def _set_offload_capacity(self, host_tier: HostTierPlan | None) -> None:
        if self._host_tier_controller and host_tier:
            self._kv_estimator.set_offload_capacity(
                self._host_tier_controller.planner.compute_offload_capacity(host_tier)
            )

    def _shrink_kv_cache(self, plan: MemoryPlan, kv_reserved_bytes: int, running_lengths: Sequence[int]) -> None:
        """Release the workspace, and reduce KV at once to what a decode step may hold under `plan`."""
        self._backend.release_workspace()
        has_offloaded_sequences = self._estimate_elastic_bytes(running_lengths, step_tokens=1) > 0
        limits = self._planner.compute_kv_limits(
            plan,
            kv_reserved_bytes,
            step_tokens=1,
            is_scoring=False,
            prefetch_bytes=0,
            elastic_bytes=plan.compute.arena_bytes if has_offloaded_sequences else 0,
        )
        self._kv_cache.set_limits(limits)
        self._kv_cache.trim(immediately=True)

    def _resize_compute_arena(self, plan: MemoryPlan, expert_limit_bytes: int, pinned_experts: Int64Array) -> None:
        """Apply the new capacity and pins, evicting experts as needed. On failure, restore the current capacity."""
        self._restore_request_reserve()
        self._arena.set_capacity(plan.compute.arena_bytes)
        self._expert_cache.set_limits(compute_bytes=expert_limit_bytes)
        try:
            self._expert_cache.pin_experts(pinned_experts)
            self._expert_cache.evict_until_fits()
        except BaseException:
            capacity_bytes = max(self.plan.compute.arena_bytes, self._arena.allocated_bytes)
            self._arena.set_capacity(capacity_bytes)
            self._expert_cache.set_limits(compute_bytes=capacity_bytes)
            raise

    def _recover_from_gpu_oom(self, notify: Callable[[str], None], running_lengths: Sequence[int]) -> None:
        """Replan with the GPU memory that the process holds, after the driver has refused an allocation."""
        self._known_capacity_bytes = self._arena.capacity_bytes
        allocated_bytes = self.plan.compute.reserve_bytes + self._arena.capacity_bytes
        kv_reserved_bytes = self.compute_reserved_bytes(running_lengths)
        min_budget_bytes = self._planner.compute_min_budget(self._inputs.get_all_pinned_experts(), kv_reserved_bytes)
        budget_bytes = min(max(allocated_bytes - _GPU_OOM_MARGIN_BYTES, min_budget_bytes), allocated_bytes)
        notify(f"The GPU ran out of memory: continuing with a budget of {format_size(budget_bytes)}")
        demand = KvDemand(running_lengths, max(running_lengths, default=0))
        with contextlib.suppress(BudgetError):  # The current plan stays, and a step that does not fit reports it.
            self._replan(replace(self._inputs, gpu_budget_bytes=budget_bytes), demand)

    def _apply_host_headroom(self, headroom_bytes: int) -> None:
        """Limit each cache in host memory to its current size plus `headroom_bytes`, which may be negative."""
        if self._host_tier_controller and self.plan.host_tier:
            self._host_tier_controller.apply_headroom(self.plan.host_tier, headroom_bytes)
            return
        self._kv_pressure_limit_bytes = self._kv_cache.allocated_bytes + headroom_bytes
        self._expert_cache.set_limits(compute_bytes=self._compute_expert_limit(self.plan, headroom_bytes))
        self._expert_cache.evict_until_fits()

    def _compute_expert_limit(self, plan: MemoryPlan, headroom_bytes: int) -> int:
        return max(self._expert_cache.host_allocated_bytes + headroom_bytes, plan.min_expert_bytes)

    def _shrink_request_memory(self, running_lengths: Sequence[int]) -> None:
        """Return to the caches the request memory that has not been used since the previous call."""
        self._last_reclaim_time = time.monotonic()
        self._release_idle_request_reserve()
        unused_bytes = self.request_memory.release_unused(_REQUEST_GRANULARITY_BYTES)
        if unused_bytes:
            gc.collect()
            platform.trim_heap()
        if unused_bytes or self._is_replan_pending:
            inputs = replace(self._inputs, request_bytes=self._inputs.request_bytes - unused_bytes)
            self._release_reserve(inputs, KvDemand(running_lengths, 0))

    def _release_idle_request_reserve(self) -> None:
        """Let experts use the idle part of the requests' reserve. No plan needs it, so it can always be returned."""
        if (
            not self._host_tier_controller
            and self._expert_cache.has_disk_only_experts
            and self.request_memory.try_shrink_base(IDLE_REQUEST_BYTES)
        ):
            self._arena.set_capacity(self._arena.capacity_bytes + IDLE_REQUEST_BYTES)

    def _restore_request_reserve(self) -> None:
        if self.request_memory.released_bytes:
            self._arena.set_capacity(self.plan.compute.arena_bytes)
            self._expert_cache.evict_until_fits()
            self.request_memory.restore_base()

    def _update_request_limit(self) -> None:
        """Let requests borrow what one sequence of the full context does not need, so that they never shorten it."""
        inputs = self._inputs
        if self._host_tier_controller:
            min_budget_bytes = self._host_tier_controller.planner.compute_min_budget(inputs.extra_reserve_bytes)
        else:
            context_bytes = self._estimate_sequence_bytes(self.plan.context_length)
            pinned_experts = inputs.get_all_pinned_experts()
            min_budget_bytes = self._planner.compute_min_budget(
                pinned_experts, context_bytes, inputs.extra_reserve_bytes
            )
        lendable_bytes = max(inputs.host_budget_bytes - min_budget_bytes, 0) // MIB * MIB
        self.request_memory.set_limits(max_borrowed_bytes=inputs.request_bytes + lendable_bytes)

    def _estimate_demand_bytes(self, demand: KvDemand) -> int:
        """Return the KV memory for the running sequences together, or for the longest request alone if that is more."""
        running_bytes = self.compute_reserved_bytes(demand.running_lengths)
        if not demand.longest_request_tokens:
            return running_bytes
        return max(running_bytes, self._estimate_sequence_bytes(demand.longest_request_tokens))

    def _estimate_sequence_bytes(self, token_count: int) -> int:
        return self._kv_estimator.estimate_min_bytes(self._kv_estimator.get_max_length(token_count))

    def _estimate_elastic_bytes(self, running_lengths: Sequence[int], step_tokens: int) -> int:
        return self._kv_estimator.estimate_elastic_bytes(running_lengths, self.plan.kv_capacity_bytes, step_tokens)

    def _describe_request_remedy(self, required_bytes: int) -> str:
        missing_bytes = required_bytes - self.request_memory.max_bytes
        return describe_request_remedy(
            self.plan, missing_bytes, self._planner.max_context_length, self._convert_to_flag_bytes
        )
