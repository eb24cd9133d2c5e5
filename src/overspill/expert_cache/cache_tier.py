"""Runs accesses on a `SlotCache`: launches resident experts, loads the others, and overlaps the two."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from overspill.array_types import Float64Array, Int64Array
from overspill.backends.expert_lease import LaunchExperts
from overspill.expert_cache.access_recorder import AccessRecorder
from overspill.expert_cache.slot_cache import SlotCache
from overspill.memory.events import Event
from overspill.memory.slot_loader import IoPriority

_MAX_REBALANCE_INTERVAL_STEPS = 16


class PrefetchPlan(NamedTuple):
    predicted: list[int]  # Experts that the next layers will probably use. This access does not evict them.
    to_load: list[int]  # Those of them that are absent and worth loading now, most urgent first.


type PlanPrefetch = Callable[[], PrefetchPlan]


class CacheTier:
    """The cache whose slots kernels read.

    A *lease* keeps a batch of experts in their slots, by reference counts, until the event of its kernels has been
    awaited. What to load and evict is decided on the caller's thread from logical state only, so those decisions never
    depend on timing.
    """

    # Loads in flight during prefill: enough to saturate a disk, and few enough to displace little of the cache.
    max_prefill_loads = 8
    min_batch_size = 1  # Loads to wait for before a launch, if that many are in flight.
    is_demand_paged = True  # The first write to a slot takes page faults, as in host memory.

    def __init__(self, cache: SlotCache) -> None:
        self.cache = cache
        self.recorder = AccessRecorder(cache.policy)
        self._access_stats = cache.access_stats
        self._leases: deque[tuple[Int64Array, Event]] = deque()  # Oldest first.
        self._prefetched_by_layer: dict[int, set[int]] = {}  # Until that layer's next access.
        # Loaded for prefill since the last decode access that had a miss. Prefill evicts these first.
        self._is_prefill_load = np.zeros_like(cache.is_ready)
        self._next_rebalance_clock = self._access_stats.ticks_per_step  # Until then, later layers have no statistics.

    def run_experts(
        self,
        expert_indices: Int64Array,
        launch: LaunchExperts,
        token_fractions: Float64Array | None = None,
        plan_prefetch: PlanPrefetch | None = None,
    ) -> None:
        """Call `launch` on batches of ready experts, until each of `expert_indices` has been in exactly one batch.

        Args:
            token_fractions: For prefill only, the fraction of the chunk's tokens that each expert receives. Prefill
                misses evict each other, so that a prompt does not flush the experts that decode uses.
            plan_prefetch: Returns what to prefetch for the next layers. It is called after the first launch.
        """
        cache = self.cache
        is_ready = cache.is_ready[expert_indices]
        if np.count_nonzero(is_ready) == len(expert_indices) and not plan_prefetch and not self._prefetched_by_layer:
            self._launch_and_lease(expert_indices, launch)
            self._record_access(expert_indices, 0, token_fractions)
            self.release_leases(keep=1)
            return

        # Whether a preloaded expert is ready depends on timing, so that must not affect what happens to absent ones.
        if not cache.slot_table[expert_indices].all():
            self.rebalance_if_due()
            self._finish_preloads(expert_indices)
            is_ready = cache.is_ready[expert_indices]
        unready: list[int] = expert_indices[~is_ready].tolist()
        if len(unready) < len(expert_indices):  # Launch the hits first, so that they compute during all that follows.
            self._launch_and_lease(expert_indices[is_ready], launch)
            self.release_leases(keep=1)
        else:
            self.release_leases()
        loading = deque(index for index in unready if index in cache.pending_loads)
        absent = deque(index for index in unready if index not in cache.pending_loads)
        layer_index = self._access_stats.get_layer_index(expert_indices)
        miss_count = len(absent) + self._resolve_prefetches(expert_indices, layer_index)
        self._record_access(expert_indices, miss_count, token_fractions)
        is_prefill = token_fractions is not None
        if miss_count and not is_prefill:
            self.forget_prefill_loads()
        prefetch_plan = plan_prefetch() if plan_prefetch else PrefetchPlan([], [])
        self._load_and_launch(loading, absent, launch, prefetch_plan, is_prefill)

    def forget_prefill_loads(self) -> None:
        """Let the policy alone rank the experts that prefill has loaded, because decode now competes with them."""
        self._is_prefill_load.fill(False)

    def preload_experts(self, expert_indices: Iterable[int]) -> None:
        """Start background loads of those experts that are absent and fit without eviction."""
        cache = self.cache
        for expert_index in expert_indices:
            if not cache.slot_table[expert_index] and (slot := cache.allocate_slot(expert_index, victims=iter(()))):
                cache.start_load(expert_index, slot, IoPriority.BACKGROUND)

    def pin_experts(self, expert_indices: Int64Array) -> None:
        """Replace the set of pinned experts, and load those that are absent. The caller has checked that they fit."""
        cache = self.cache
        self.release_leases()
        cache.is_pinned[:] = False
        cache.is_pinned[expert_indices] = True
        for expert_index in expert_indices[cache.slot_table[expert_indices] == 0].tolist():
            cache.start_load(expert_index, cache.allocate_slot_or_reclaim(expert_index), IoPriority.BACKGROUND)

    def evict_until_fits(self, free_bytes: int = 0) -> None:
        """Wait for running kernels, then evict until the cache is within its limit and `free_bytes` are free."""
        self.release_leases()
        self.cache.evict_until_fits(free_bytes)

    def release_leases(self, keep: int = 0) -> None:
        """Wait for the kernels of all but the `keep` latest leases, and drop their references."""
        while len(self._leases) > keep:
            expert_indices, event = self._leases.popleft()
            try:
                event.wait()
            finally:
                self.cache.ref_counts[expert_indices] -= 1

    def rebalance_if_due(self) -> bool:
        """Move memory between slot sizes, at intervals that double up to a maximum. Return whether it was due."""
        access_stats = self._access_stats
        if not self.cache.has_several_sizes or access_stats.clock < self._next_rebalance_clock:
            return False
        self.release_leases()
        interval_ticks = min(access_stats.clock, _MAX_REBALANCE_INTERVAL_STEPS * access_stats.ticks_per_step)
        self._next_rebalance_clock = access_stats.clock + interval_ticks
        self.cache.rebalance_slabs()
        return True

    def close(self) -> None:
        """Clear and free all slots. No load or kernel may be running."""
        self.cache.close()

    def _finish_preloads(self, expert_indices: Int64Array) -> None:
        cache = self.cache
        prefetched = cache.mispredicted.union(*self._prefetched_by_layer.values())
        for expert_index in expert_indices.tolist():
            if expert_index in cache.pending_loads and expert_index not in prefetched:
                cache.finish_load(expert_index)

    def _launch_and_lease(self, expert_indices: Int64Array, launch: LaunchExperts) -> None:
        if len(expert_indices):
            self._leases.append((expert_indices, launch(expert_indices)))
            self.cache.ref_counts[expert_indices] += 1

    def _record_access(self, expert_indices: Int64Array, miss_count: int, token_fractions: Float64Array | None) -> None:
        self.cache.counters.hits += len(expert_indices) - miss_count
        self.cache.counters.misses += miss_count
        self.recorder.record_access(expert_indices, token_fractions)

    def _resolve_prefetches(self, expert_indices: Int64Array, layer_index: int) -> int:
        """Return how many of `expert_indices` were prefetched. Suspend the loads of this layer's other prefetches."""
        cache = self.cache
        used = set(expert_indices.tolist())
        prefetched = [index for index in self._prefetched_by_layer.pop(layer_index, ()) if cache.slot_table[index]]
        # An expert that was mispredicted for an earlier step, and is still resident, counts as a prefetch hit too.
        prefetch_hits = used.intersection(prefetched) | (used & cache.mispredicted)
        cache.mispredicted -= prefetch_hits
        for expert_index in sorted(set(prefetched) - used):
            cache.mispredicted.add(expert_index)
            if load := cache.pending_loads.get(expert_index):
                load.suspend()
        cache.counters.prefetch_hits += len(prefetch_hits)
        return len(prefetch_hits)

    def _load_and_launch(
        self,
        loading: deque[int],
        absent: deque[int],
        launch: LaunchExperts,
        prefetch_plan: PrefetchPlan,
        is_prefill: bool,
    ) -> None:
        """Launch experts in the order of their loads. An expert moves from `absent` to `loading` when it gets a slot.

        Each expert in `loading` holds a reference, so that a later miss cannot take its slot. Its lease inherits that.
        """
        cache = self.cache
        for expert_index in loading:
            cache.ref_counts[expert_index] += 1
        try:
            for expert_index in loading:
                cache.pending_loads[expert_index].prioritize()
            self._start_loads(loading, absent, prefetch_plan, is_prefill)
            while loading or absent:
                if absent or not cache.pending_loads[loading[0]].is_done():
                    self.release_leases()  # On the CPU, this thread runs kernel tasks while it waits.
                if absent:
                    self._start_loads(loading, absent, prefetch_plan, is_prefill)
                if not loading:  # No slot is available. First stop protecting predicted experts, then reclaim.
                    if prefetch_plan.predicted:
                        prefetch_plan = PrefetchPlan([], [])
                    else:
                        cache.reclaim_memory(absent[0])
                    continue

                batch = list(islice(loading, self.min_batch_size))
                for expert_index in batch:
                    cache.loader.poll()
                    cache.finish_load(expert_index)
                # Which loads are done depends on timing, so they join the batch only if no eviction remains to decide.
                while not absent and len(batch) < len(loading):
                    expert_index = loading[len(batch)]
                    if not cache.pending_loads[expert_index].is_done():
                        break
                    cache.finish_load(expert_index)
                    batch.append(expert_index)
                batch_indices = np.array(batch)
                self._leases.append((batch_indices, launch(batch_indices)))
                for _ in batch:
                    loading.popleft()
            cache.loader.poll()
        finally:
            for expert_index in loading:
                cache.ref_counts[expert_index] -= 1

    def _start_loads(
        self, loading: deque[int], absent: deque[int], prefetch_plan: PrefetchPlan, is_prefill: bool
    ) -> None:
        """Start loading `absent` experts while slots are available. If none remains, start the prefetches."""
        cache = self.cache
        evict_first = self._is_prefill_load if is_prefill else None
        victims_by_size: dict[int, Iterator[int]] = {}

        def try_start_load(expert_index: int, priority: IoPriority) -> bool:
            slot_bytes = self._access_stats.size_bytes.item(expert_index)
            if slot_bytes not in victims_by_size:
                victims_by_size[slot_bytes] = cache.iterate_victims(slot_bytes, evict_first, prefetch_plan.predicted)
            if is_prefill and self.is_demand_paged and cache.count_free_slots(slot_bytes):
                # A free slot is normally new memory. AIO would take its page faults on this thread, one at a time.
                priority = IoPriority.BACKGROUND
            slot = cache.allocate_slot(expert_index, victims_by_size[slot_bytes])
            if not slot:
                return False
            cache.start_load(expert_index, slot, priority)
            self._is_prefill_load[expert_index] = is_prefill
            return True

        while absent:
            if is_prefill and len(loading) >= self.max_prefill_loads:
                return
            if not try_start_load(absent[0], IoPriority.DEMAND):
                return
            cache.ref_counts[absent[0]] += 1
            loading.append(absent.popleft())
        for expert_index in prefetch_plan.to_load:
            # In a short loop the current layer is predicted too, so a miss above may have loaded this expert.
            if not cache.slot_table[expert_index] and try_start_load(expert_index, IoPriority.PREFETCH):
                layer_index = self._access_stats.layer_indices.item(expert_index)
                self._prefetched_by_layer.setdefault(layer_index, set()).add(expert_index)
                cache.counters.prefetches += 1
