"""Leases the slots of the expert cache in host memory to the CPU's admission kernel, and adopts what it did."""

import numpy as np

from overspill.array_types import BoolArray, Float64Array
from overspill.backends.expert_lease import AdmissionInputs, CpuLease, CpuLeaseResult, SlotPool
from overspill.errors import CheckpointError
from overspill.expert_cache.cache_tier import CacheTier
from overspill.expert_cache.loader import ExpertLoader

_SLOTS_PER_PREFETCH = 48  # A prefetch occupies its slot early, so a small cache allows few of them.


class HostSlotPools:
    """Each slot size is a pool."""

    def __init__(self, tier: CacheTier, loader: ExpertLoader) -> None:
        self._tier = tier
        self._cache = tier.cache
        self._loader = loader
        access_stats = tier.cache.access_stats
        slot_sizes, self._pool_indices = np.unique(access_stats.size_bytes, return_inverse=True)
        self.size_masks: dict[int, BoolArray] = {size: access_stats.size_bytes == size for size in slot_sizes.tolist()}
        self._leased_sizes: list[int] = []
        layers_by_size = {
            size: set(access_stats.layer_indices[mask].tolist()) for size, mask in self.size_masks.items()
        }
        # By whether a step is the drafter's, and then by slot size: how many accesses it makes.
        self._access_counts = {is_draft: dict.fromkeys(layers_by_size, 0) for is_draft in (False, True)}
        for size, layers in layers_by_size.items():
            for layer_index in filter(layers.__contains__, access_stats.layer_order):
                self._access_counts[layer_index >= access_stats.model_layer_count][size] += 1
        # Kernels take all of a layer's victims from one pool, so a layer must have one slot size.
        self.has_uniform_layers = sum(map(len, layers_by_size.values())) == len(set().union(*layers_by_size.values()))

    def create_lease(
        self, scores: Float64Array, is_protected: BoolArray, max_access_size: int, *, is_draft: bool
    ) -> CpuLease | None:
        """Return None if one layer's experts may not fit in a pool. No load may be pending."""
        reads = self._loader.get_slot_reads()  # It can raise, so it comes before the free slots are taken.
        pools = self._create_pools(is_protected, max_access_size, self._access_counts[is_draft])
        if pools is None:
            return None
        self._leased_sizes = list(self.size_masks)
        tie_breaks = self._cache.access_stats.tie_break
        return CpuLease(AdmissionInputs(scores, tie_breaks, is_protected, self._pool_indices, pools), reads)

    def adopt_result(self, result: CpuLeaseResult) -> None:
        """End any `CpuLease`, and count its hits and misses. Raise if kernels have computed with invalid weights."""
        cache = self._cache
        admission, reads = result
        leased_sizes = self._leased_sizes
        self._leased_sizes = []
        cache.adopt_admissions(admission, leased_sizes)
        cache.counters.stall_s += reads.stall_s
        if len(admission.loaded_experts):
            self._tier.forget_prefill_loads()
            unusable_experts = admission.loaded_experts[reads.unusable_loads]
            try:
                self._loader.record_kernel_reads(admission.loaded_experts, reads.bytes_read)
            except CheckpointError:
                unusable_experts = admission.loaded_experts
                raise
            finally:
                for expert_index in unusable_experts.tolist():
                    cache.discard_expert(expert_index)
        if reads.error:
            raise reads.error
        cache.counters.hits += len(admission.used_experts) - admission.miss_count
        cache.counters.misses += admission.miss_count

    def _create_pools(
        self, is_protected: BoolArray, max_access_size: int, access_counts: dict[int, int]
    ) -> list[SlotPool] | None:
        """Take the free slots that the step can need."""
        cache = self._cache
        is_absent = ~cache.is_ready
        is_evictable = cache.is_ready & ~is_protected
        absent_counts = {size: int(np.count_nonzero(is_absent & mask)) for size, mask in self.size_masks.items()}
        max_prefetch_count = max(int(np.count_nonzero(cache.is_ready)) // _SLOTS_PER_PREFETCH, 1)
        free_slots_by_size = cache.list_free_slots(
            {size: min(count, access_counts[size] * max_access_size) for size, count in absent_counts.items()}
        )
        pools = []
        for size, mask in self.size_masks.items():
            free_slots = free_slots_by_size[size]
            spare_count = len(free_slots) + int(np.count_nonzero(is_evictable & mask)) - max_access_size
            if access_counts[size] and spare_count < 0 and len(free_slots) < absent_counts[size]:
                return None
            pools.append(SlotPool(free_slots, len(free_slots) * size, max(min(spare_count, max_prefetch_count), 0)))
        cache.remove_free_slots(free_slots_by_size)
        return pools
