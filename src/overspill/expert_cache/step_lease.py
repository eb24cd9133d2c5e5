"""Leases the GPU's expert cache, and the one in host memory behind it, to a step that runs as a single CUDA graph.

The step's kernels look experts up in the slot table, and *admit* a miss by copying it from pinned host memory into a
victim's slot. The CPU computes the misses that they cannot reach, and reads those from disk if necessary. The two
devices never use the same host slot: the CPU evicts only experts that the lease declares unreachable for the GPU.
"""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

import numpy as np

from overspill.array_types import BoolArray, Float64Array, Int64Array
from overspill.backends.expert_lease import (
    SWAPPED_FLAG,
    UNREACHABLE_SLOT,
    CpuLease,
    CpuLeaseResult,
    StepLease,
    StepLeaseRequest,
    StepResult,
)
from overspill.errors import OverspillError
from overspill.expert_cache.gpu_tier import GpuCacheTier
from overspill.expert_cache.host_slot_pools import HostSlotPools
from overspill.expert_cache.loader import ExpertLoader
from overspill.expert_cache.trace import LayerAccess, split_accesses

# Background reads that one step waits for. A count, unlike polling, makes the choice of path independent of timing.
_MAX_AWAITED_LOADS = 256
# One step replaces at most these fractions of each cache, and beyond them reuses its own slots. So a short prompt
# cannot flush what decode uses.
_GPU_VICTIM_FRACTION = 1 / 4
_HOST_VICTIM_FRACTION = 1 / 16
_MAX_PROMOTIONS_PER_STEP = 8
_PENDING_CASE, _UNUSED_CASE, _USED_CASE = range(3)  # The rows of `Policy.score_step`.


class StepLeaseManager:
    """Grants and ends step leases. The policy scores all experts once per step, while the previous step runs."""

    def __init__(self, gpu_tier: GpuCacheTier, loader: ExpertLoader) -> None:
        self._gpu_tier = gpu_tier
        self._gpu_cache = gpu_tier.cache
        self._host_cache = gpu_tier.host_tier.cache
        self._access_stats = gpu_tier.cache.access_stats
        self._host_pools = HostSlotPools(gpu_tier.host_tier, loader)
        self._size_masks = self._host_pools.size_masks
        layer_sizes = np.diff(self._access_stats.layer_offsets)
        self._max_layer_size = int(layer_sizes.max())
        # The ranking, which is valid while the clock is `_ranking_clock`.
        self._ranking_clock: int | None = None
        self._scores: Float64Array = np.zeros(0)
        self._used_scores: Float64Array = np.zeros(0)  # After a step that uses the expert.
        self._eviction_order = np.zeros(0, np.int64)  # Of the experts that were on the GPU.
        self._is_used_since_ranking = np.zeros_like(self._gpu_cache.is_ready)
        self._used_experts = np.zeros(0, np.int64)  # Those of the latest leased step.
        self._needs_promotion = np.zeros_like(self._gpu_cache.is_ready)  # Kernels may never reach these.
        self._lease = StepLease(self._gpu_cache.slot_table, None, {}, None)

    def acquire(self, request: StepLeaseRequest, is_draft: bool) -> StepLease | None:
        """See `GpuExpertProvider.lease_step`."""
        gpu_cache = self._gpu_cache
        step_keys = self._access_stats.get_step_keys(is_draft=is_draft)
        self._gpu_tier.wait_for_loads()
        if not gpu_cache.is_ready[step_keys].all():
            if not (request.allows_misses and self._host_pools.has_uniform_layers and self._finish_host_loads()):
                return None
            self._gpu_tier.rebalance_if_due()
            self._upload_between_steps()
        if gpu_cache.is_ready[step_keys].all():
            lease: StepLease | None = StepLease(gpu_cache.slot_table, None, {}, None)
        else:
            # Both rebalancing and uploads can demote an expert to host memory.
            lease = self._create_lease(request, is_draft) if self._finish_host_loads() else None
        self._lease = lease or self._lease
        return lease

    def rank_victims(self) -> None:
        """Rank the experts for the next lease. The back end calls it while the GPU runs the current step."""
        self._rank_experts(_UNUSED_CASE)

    def release(self, result: StepResult, *, is_prefill: bool) -> Iterator[LayerAccess]:
        """Adopt the step's slot tables, report its accesses to the policy, and return those accesses."""
        gpu_cache = self._gpu_cache
        self._adopt_slot_tables(result, is_prefill=is_prefill)
        expert_count = len(gpu_cache.slot_table)
        # One item for each expert of each access, ordered by access and then by expert.
        uses, token_counts = np.unique(result.access_indices * expert_count + result.routed_experts, return_counts=True)
        access_indices, used = np.divmod(uses, expert_count)
        access_bounds = [0, *(np.flatnonzero(np.diff(access_indices, append=-1)) + 1).tolist()]
        self._used_experts = used
        gpu_cache.counters.hits += len(used) - sum(counts.miss_count for counts in result.miss_counts.values())
        if gpu_cache.mispredicted:
            gpu_cache.mispredicted.difference_update(used.tolist())

        if is_prefill:
            token_fractions = token_counts / result.token_counts[access_indices]
            for access in split_accesses(used, access_bounds, token_fractions):
                self._gpu_tier.recorder.record_access(*access)
            return split_accesses(used, access_bounds, token_fractions)
        is_ranking_current = self._ranking_clock == self._access_stats.clock
        self._used_experts = self._gpu_tier.recorder.record_decode_step(used, access_bounds)
        if is_ranking_current and result.miss_counts:  # `rank_victims` has run, or this is a draft step.
            self._scores[self._used_experts] = self._used_scores[self._used_experts]
            self._is_used_since_ranking[self._used_experts] = True
            self._ranking_clock = self._access_stats.clock
        return split_accesses(used, access_bounds)

    def release_cpu_lease(self, result: CpuLeaseResult) -> None:
        self._host_pools.adopt_result(result)

    def _adopt_slot_tables(self, result: StepResult, *, is_prefill: bool) -> None:
        gpu_cache = self._gpu_cache
        host_cache = self._host_cache
        for slot_bytes, counts in result.miss_counts.items():
            gpu_cache.counters.misses += counts.miss_count
            gpu_cache.counters.evictions += counts.admission_count
            gpu_cache.counters.bytes_loaded += slot_bytes * counts.admission_count
            host_cache.counters.hits += counts.miss_count - counts.request_count
            host_cache.counters.bytes_loaded += slot_bytes * counts.swap_count
        if not any(counts.admission_count for counts in result.miss_counts.values()):
            return
        changed = np.flatnonzero(result.slots != gpu_cache.slot_table)
        gpu_cache.reassign_slots(changed, result.slots[changed])
        self._gpu_tier.staging.mark_duplicated(changed, gpu_cache.is_ready[changed])
        if not is_prefill:
            self._gpu_tier.forget_prefill_loads()
        if any(counts.swap_count for counts in result.miss_counts.values()):
            assert self._lease.host_slots is not None
            swapped = np.flatnonzero(result.host_slots != self._lease.host_slots)
            # Swaps only exchange slots, so each new device address was one of these experts' before the step.
            device_slots = self._lease.host_slots[swapped].tolist()
            host_slots = dict(zip(device_slots, host_cache.slot_table[swapped].tolist(), strict=True)) | {0: 0}
            new_device_slots = (result.host_slots[swapped] & ~SWAPPED_FLAG).tolist()
            host_cache.reassign_slots(swapped, np.array([host_slots[slot] for slot in new_device_slots]))

    def _rank_experts(self, case: int) -> None:
        """`case` is the row of `Policy.score_step` that applies at the next lease, except to experts used first."""
        step_scores = self._gpu_cache.policy.score_step()
        self._scores = step_scores[case].copy()
        self._used_scores = step_scores[_USED_CASE]
        resident = np.flatnonzero(self._gpu_cache.is_ready)
        self._eviction_order = self._access_stats.select_highest(resident, self._scores[resident], len(resident))
        self._is_used_since_ranking.fill(False)
        self._ranking_clock = self._access_stats.clock

    def _get_scores(self) -> Float64Array:
        if self._ranking_clock != self._access_stats.clock:
            self._rank_experts(_PENDING_CASE)
        return self._scores

    def _finish_host_loads(self) -> bool:
        """Wait for up to `_MAX_AWAITED_LOADS` loads into host memory, and return whether none is left."""
        for expert_index in list(islice(self._host_cache.pending_loads, _MAX_AWAITED_LOADS)):
            with suppress(OverspillError):  # The expert stays on disk, and fails only a step that routes to it.
                self._host_cache.finish_load(expert_index)
        return not self._host_cache.pending_loads

    def _upload_between_steps(self) -> None:
        """Admit where kernels cannot: into free memory, such as a prompt's workspace, and from unreachable slots."""
        gpu_cache = self._gpu_cache
        host_cache = self._host_cache
        free_counts = {size: count for size in self._size_masks if (count := gpu_cache.count_free_slots(size))}
        if free_counts:
            # The sizes compete for unallocated memory, so their experts are uploaded in one order.
            is_candidate = host_cache.is_ready & np.any([self._size_masks[size] for size in free_counts], axis=0)
            self._gpu_tier.promote_experts(self._select_best(is_candidate, sum(free_counts.values())))
        if self._lease.cpu_lease:
            is_candidate = np.zeros_like(host_cache.is_ready)
            is_candidate[self._used_experts] = True
            is_candidate &= self._needs_promotion & host_cache.is_ready
            if is_candidate.any():
                self._promote_over_victims(self._select_best(is_candidate, _MAX_PROMOTIONS_PER_STEP))

    def _promote_over_victims(self, best_first: list[int]) -> None:
        """Upload those that the policy ranks above the experts that they would evict."""
        gpu_cache = self._gpu_cache
        scores = self._get_scores()
        victim_scores = np.sort(scores[gpu_cache.is_ready & ~gpu_cache.is_pinned])[::-1]
        pairs = zip(best_first, victim_scores, strict=False)
        self._gpu_tier.promote_experts([index for index, score in pairs if scores[index] < score], may_evict=True)

    def _select_best(self, is_candidate: BoolArray, count: int) -> list[int]:
        """Return up to `count` of the candidates that are not on the GPU, the most valuable first."""
        candidates = np.flatnonzero(is_candidate & ~self._gpu_cache.is_ready)
        return list(self._access_stats.select_highest(candidates, -self._get_scores()[candidates], count).tolist())

    def _create_lease(self, request: StepLeaseRequest, is_draft: bool) -> StepLease | None:
        gpu_cache = self._gpu_cache
        host_cache = self._host_cache
        max_access_size = min(request.assignment_count, self._max_layer_size)
        step_keys = self._access_stats.get_step_keys(is_draft=is_draft)
        has_disk_only_experts = not (gpu_cache.is_ready | host_cache.is_ready)[step_keys].all()
        if has_disk_only_experts:
            self._gpu_tier.host_tier.rebalance_if_due()
        host_slots = request.translate(host_cache.slot_table)
        is_unreachable = host_cache.is_ready & (host_slots == 0)
        self._needs_promotion = is_unreachable.copy()
        scores = self._get_scores()
        victims = self._select_gpu_victims(gpu_cache.is_ready & ~gpu_cache.is_pinned, max_access_size)
        cpu_lease = None
        if has_disk_only_experts:
            is_host_victim = self._select_host_victims(scores, victims, max_access_size)
            is_unreachable |= is_host_victim
            if 2 * np.count_nonzero(is_host_victim) > np.count_nonzero(host_cache.is_ready):
                self._needs_promotion |= is_host_victim  # The cache is so small that a use does not end this state.
            host_scores = np.where(gpu_cache.is_ready, np.inf, scores)
            step_scores = np.stack([host_scores, host_scores, self._used_scores])
            cpu_lease = self._host_pools.create_lease(
                step_scores, host_cache.is_ready & ~is_host_victim, max_access_size, is_draft=is_draft
            )
            if cpu_lease is None:
                return None
        elif request.has_cpu_share or is_unreachable.any():
            cpu_lease = CpuLease(None, None)
        return StepLease(
            gpu_cache.slot_table, np.where(is_unreachable, UNREACHABLE_SLOT, host_slots), victims, cpu_lease
        )

    def _select_gpu_victims(self, is_evictable: BoolArray, max_access_size: int) -> dict[int, Int64Array]:
        """Return each slot size's victims in order. Experts that were used or loaded since the ranking go last."""
        ranked = self._eviction_order[(is_evictable & ~self._is_used_since_ranking)[self._eviction_order]]
        is_unranked = is_evictable.copy()
        is_unranked[ranked] = False
        order = np.concatenate([ranked, np.flatnonzero(is_unranked)])
        victims = {}
        for size, mask in self._size_masks.items():
            candidates = order[mask[order]]
            victims[size] = candidates[: max(int(_GPU_VICTIM_FRACTION * len(candidates)), 2 * max_access_size)]
        return victims

    def _select_host_victims(
        self, scores: Float64Array, gpu_victims: dict[int, Int64Array], max_access_size: int
    ) -> BoolArray:
        """Return the experts that the CPU may evict during the step. There are none while enough slots are free.

        Copies of the GPU's experts go first, starting with those that the GPU will keep longest. Copies of its
        victims go last, because both tiers could then drop an expert in one step.
        """
        host_cache = self._host_cache
        is_on_gpu = self._gpu_cache.is_ready
        is_victim = np.zeros_like(is_on_gpu)
        for size, mask in self._size_masks.items():
            is_candidate = host_cache.is_ready & mask
            count = max(int(_HOST_VICTIM_FRACTION * np.count_nonzero(is_candidate)), 2 * max_access_size)
            count -= host_cache.count_free_slots(size) // len(self._size_masks)  # The sizes share unallocated memory.
            is_gpu_victim = np.zeros_like(is_on_gpu)
            is_gpu_victim[gpu_victims[size]] = True
            for group_mask, sign in ((is_on_gpu & ~is_gpu_victim, -1), (~is_on_gpu, 1), (is_gpu_victim, -1)):
                candidates = np.flatnonzero(is_candidate & group_mask)
                if count > 0 and len(candidates):
                    is_victim[self._access_stats.select_highest(candidates, sign * scores[candidates], count)] = True
                    count -= len(candidates)
        return is_victim
