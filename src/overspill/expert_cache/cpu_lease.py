"""Leases the whole expert cache in host memory to one decode step, which then runs without Python."""

from contextlib import suppress

from overspill.array_types import Float64Array
from overspill.backends.expert_lease import CpuLease, CpuLeaseResult
from overspill.errors import OverspillError
from overspill.expert_cache.cache_tier import CacheTier
from overspill.expert_cache.host_slot_pools import HostSlotPools
from overspill.expert_cache.loader import ExpertLoader


class CpuLeaseManager:
    """Grants and ends leases."""

    def __init__(self, tier: CacheTier, loader: ExpertLoader) -> None:
        self._tier = tier
        self._cache = tier.cache
        self._pools = HostSlotPools(tier, loader)
        self._scores: Float64Array | None = None
        self._scores_clock = 0

    def acquire(self, max_access_size: int, *, is_draft: bool = False) -> CpuLease | None:
        """See `CpuExpertProvider.lease_cpu_step`."""
        cache = self._cache
        self._tier.release_leases()
        if not self._finish_background_loads():
            return None
        if cache.is_ready[cache.access_stats.get_step_keys(is_draft=is_draft)].all():
            return CpuLease(None, None)
        if not self._pools.has_uniform_layers:
            return None
        self._tier.rebalance_if_due()
        return self._pools.create_lease(self._get_scores(), cache.is_pinned, max_access_size, is_draft=is_draft)

    def release(self, result: CpuLeaseResult, *, is_draft: bool = False) -> None:
        """Adopt the step's admissions, and report its accesses to the policy."""
        self._pools.adopt_result(result)
        admission = result.admission
        self._tier.recorder.record_decode_step(admission.used_experts, admission.access_bounds)
        if admission.free_slots:  # The lease had pools, so the next one probably needs scores too.
            scores = self._get_scores()  # Other threads are finishing this step.
            if is_draft:  # The policy learns of these uses only with the model's next step.
                scores[:, admission.used_experts] = scores[-1, admission.used_experts]

    def _get_scores(self) -> Float64Array:
        clock = self._cache.access_stats.clock
        if self._scores is None or self._scores_clock != clock:
            self._scores = self._cache.policy.score_step()
            self._scores_clock = clock
        return self._scores

    def _finish_background_loads(self) -> bool:
        """Return whether none is left. While all experts are being preloaded, steps do not wait for unused ones.

        The choice of path then depends on timing, but no decision does, since nothing is loaded or evicted.
        """
        cache = self._cache
        is_preloading = bool(cache.pending_loads) and bool(cache.slot_table.all())
        for expert_index, load in list(cache.pending_loads.items()):
            if is_preloading and not load.is_done():
                return False
            with suppress(OverspillError):  # The expert stays on disk, and fails only a step that routes to it.
                cache.finish_load(expert_index)
        return True
