"""The GPU's cache tier, backed by a tier in host memory."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import override

import numpy as np

from overspill.array_types import Float64Array, Int64Array
from overspill.backends.expert_lease import LaunchExperts
from overspill.errors import OverspillError
from overspill.expert_cache.cache_tier import CacheTier, PrefetchPlan
from overspill.expert_cache.host_staging import HostStagingCache
from overspill.expert_cache.slot_cache import SlotCache
from overspill.memory.slot_loader import IoPriority

_DENSE_ACCESS_FRACTION = 0.6  # An access to this fraction of a layer's experts predicts one to most of the next's.


class GpuCacheTier(CacheTier):
    """Supplies the experts of a step that has no `StepLease`, and moves experts between steps."""

    # One expert's tiles leave most of a GPU idle, and its launches take longer than its copy.
    is_demand_paged = False
    max_prefill_loads = 48
    min_batch_size = 16

    def __init__(self, gpu_cache: SlotCache, staging: HostStagingCache) -> None:
        """`staging` is the loader of `gpu_cache`."""
        super().__init__(gpu_cache)
        self.staging = staging
        self.host_tier = CacheTier(staging.host_cache)

    def stream_experts(
        self, expert_indices: Int64Array, launch: LaunchExperts, token_fractions: Float64Array | None, *, prefetch: bool
    ) -> None:
        """Run the whole access on the GPU. With `prefetch`, a dense access also starts uploading the next layer."""
        slot_table = self.cache.slot_table
        self.staging.is_prefill = token_fractions is not None
        self._finish_loads(expert_indices[slot_table[expert_indices] != 0])
        predicted = self._predict_next_layer(expert_indices) if prefetch else []

        def plan_prefetch() -> PrefetchPlan:
            return PrefetchPlan(predicted, [index for index in predicted if not slot_table[index]])

        self.run_experts(expert_indices, launch, token_fractions, plan_prefetch)

    @override
    def close(self) -> None:
        try:
            self.host_tier.close()
        finally:
            super().close()

    def wait_for_loads(self) -> None:
        """End all leases and GPU loads, so that no kernel or copy is using a GPU slot."""
        self.release_leases()
        for expert_index in list(self.cache.pending_loads):
            self._finish_or_discard_load(expert_index)

    def promote_experts(self, expert_indices: Iterable[int], *, may_evict: bool = False) -> None:
        """Upload these absent experts from host memory as far as there are slots, and wait for the copies."""
        cache = self.cache
        host_cache = self.host_tier.cache
        self.staging.is_prefill = False
        victims_by_size: dict[int, Iterator[int]] = {}
        for expert_index in expert_indices:
            if not host_cache.is_ready[expert_index]:  # An earlier victim was demoted into its slot.
                continue
            slot_bytes = self._access_stats.size_bytes.item(expert_index)
            victims = victims_by_size.setdefault(
                slot_bytes, cache.iterate_victims(slot_bytes) if may_evict else iter(())
            )
            host_cache.ref_counts[expert_index] += 1  # Keeps the victim from being demoted into this expert's slot.
            try:
                slot = cache.allocate_slot(expert_index, victims)
            finally:
                host_cache.ref_counts[expert_index] -= 1
            if slot:
                cache.start_load(expert_index, slot, IoPriority.DEMAND)
                self._is_prefill_load[expert_index] = False
                host_cache.counters.hits -= 1  # Staging has counted a hit, but this is no access.
        self.wait_for_loads()

    def evict_host_until_fits(self, free_bytes: int = 0) -> None:
        """`evict_until_fits` for the host tier. It first finishes all uploads, because they reference host slots."""
        while self.staging.release_oldest():
            pass
        self.host_tier.evict_until_fits(free_bytes)

    def _predict_next_layer(self, expert_indices: Int64Array) -> list[int]:
        """Return all experts of the next layer if this access is dense, and otherwise none."""
        access_stats = self._access_stats
        tick = access_stats.find_next_tick(expert_indices, access_stats.clock) % access_stats.ticks_per_step
        # The last layer is not prefetched, since in most models only the tokens that need logits pass through it.
        if tick + 2 >= access_stats.ticks_per_step:
            return []
        experts, next_experts = map(access_stats.get_layer_keys, access_stats.layer_order[tick : tick + 2])
        if len(expert_indices) < _DENSE_ACCESS_FRACTION * len(experts):
            return []
        return list(next_experts)

    def _finish_loads(self, resident_experts: Int64Array) -> None:
        unready = resident_experts[~self.cache.is_ready[resident_experts]].tolist()
        for expert_index in unready:
            self.cache.pending_loads[expert_index].prioritize()
        for expert_index in unready:
            self.staging.poll()
            self.cache.finish_load(expert_index)

    def _finish_or_discard_load(self, expert_index: int) -> None:
        if expert_index in self.cache.mispredicted:
            self.cache.discard_expert(expert_index)
        else:
            with suppress(OverspillError):  # If a token is routed to the expert, the host tier reports the error.
                self._finish_loads(np.array([expert_index]))
