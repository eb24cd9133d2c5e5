"""Maps experts to slots in one arena: allocation, loading, eviction, and compaction to stay within a limit."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice

import numpy as np

from overspill.array_types import BoolArray, Int64Array
from overspill.backends.expert_lease import ExpertAdmissionResult
from overspill.errors import BudgetError, OverspillError
from overspill.eviction.policies import Policy
from overspill.expert_cache.stats import SlotCacheStats
from overspill.memory.arena import Arena, MemoryRange
from overspill.memory.slab_allocator import SlabAllocator
from overspill.memory.slot_loader import IoPriority, PendingLoad, SlotLoader

_NO_LIMIT_BYTES = 1 << 62
_VICTIM_BATCH_SIZE = 16  # Victims that one call of the policy selects.
_REBALANCE_THRESHOLD_DIVISOR = 16  # An imbalance below 1/16 of the cache is not worth moving a slab.


@dataclass
class CacheCounters:
    hits: int = 0  # Accessed experts that needed no load.
    misses: int = 0
    prefetches: int = 0
    prefetch_hits: int = 0  # Misses whose load was started by a prefetch.
    evictions: int = 0
    bytes_loaded: int = 0  # Counted when a slot is assigned. A mispredicted prefetch may never be read.
    residence_ticks: int = 0  # The sum, over evicted experts, of the logical time for which they were resident.
    stall_s: float = 0.0


class SlotCache:
    """The experts in one device's memory.

    An expert is *resident* from the moment that it has a slot, and *ready* once `finish_load` has waited for its load.
    A resident expert is evictable unless it is pinned or its `ref_counts` entry is positive. Each slot size has its own
    `SlabAllocator`, and `rebalance_slabs` moves memory between the sizes.

    Arrays are indexed by expert index. Not thread-safe.
    """

    def __init__(
        self,
        arena: Arena,
        policy: Policy,
        loader: SlotLoader,
        slot_table: Int64Array,
        *,
        on_evict: "Callable[[SlotCache, int], None] | None" = None,
        release_reference: Callable[[], bool] | None = None,
        is_duplicated: BoolArray | None = None,
    ) -> None:
        """Create an empty cache. The keyword arguments link it to another tier.

        Args:
            slot_table: All zeros. It receives each resident expert's slot address, and kernels read it.
            on_evict: Called with this cache and the index of a loaded victim, while the victim's slot is still intact.
            release_reference: Drops one reference that another tier holds. Returns False if there is none.
            is_duplicated: Marks the experts that a faster tier also has. Only mispredicted ones are evicted sooner.
        """
        self.arena = arena
        self.policy = policy
        self.loader = loader
        self.slot_table = slot_table
        self.access_stats = policy.ledger
        self.counters = CacheCounters()
        self.limit_bytes = _NO_LIMIT_BYTES  # The arena's free memory limits growth too.
        expert_count = len(slot_table)
        self.ref_counts = np.zeros(expert_count, np.int64)  # Kernels and copies that are using each slot.
        self.is_ready = np.zeros(expert_count, np.bool_)
        self.is_pinned = np.zeros(expert_count, np.bool_)
        self.mispredicted: set[int] = set()  # Prefetched but not used. They are the first victims.
        self.pending_loads: dict[int, PendingLoad] = {}
        self._on_evict = on_evict
        self._release_reference = release_reference
        self._is_duplicated = is_duplicated
        self._load_clocks = np.zeros(expert_count, np.int64)  # The logical time at which each became resident.
        slot_sizes = sorted(set(self.access_stats.size_bytes.tolist()))
        self.has_several_sizes = len(slot_sizes) > 1
        self._allocators = {size: SlabAllocator(arena, size) for size in slot_sizes}
        self._size_masks = {size: self.access_stats.size_bytes == size for size in slot_sizes}

    @property
    def allocated_bytes(self) -> int:
        return sum(allocator.allocated_bytes for allocator in self._allocators.values())

    @property
    def mean_residence_steps(self) -> float:
        """The mean number of steps for which the evicted experts were resident."""
        return self.counters.residence_ticks / max(self.counters.evictions, 1) / self.access_stats.ticks_per_step

    def set_limit(self, limit_bytes: int) -> None:
        """Limit `allocated_bytes`. Nothing is evicted until `evict_until_fits`."""
        self.limit_bytes = limit_bytes

    def get_stats(self) -> SlotCacheStats:
        counters = self.counters
        is_resident = self.slot_table != 0
        resident_bytes = int(self.access_stats.size_bytes[is_resident].sum())
        return SlotCacheStats(
            hits=counters.hits,
            misses=counters.misses,
            prefetches=counters.prefetches,
            prefetch_hits=counters.prefetch_hits,
            evictions=counters.evictions,
            bytes_loaded=counters.bytes_loaded,
            stall_s=counters.stall_s,
            hit_rate=counters.hits / max(counters.hits + counters.misses, 1),
            prefetch_accuracy=counters.prefetch_hits / max(counters.prefetches, 1),
            mean_residence_steps=self.mean_residence_steps,
            resident_count=int(is_resident.sum()),
            pinned_count=int(self.is_pinned.sum()),
            allocated_bytes=self.allocated_bytes,
            occupancy=resident_bytes / max(self.allocated_bytes + self._get_growth_bytes(), 1),
        )

    def iterate_victims(
        self, slot_bytes: int, evict_first: BoolArray | None = None, protected: Iterable[int] = ()
    ) -> Iterator[int]:
        """Yield the evictable experts of size `slot_bytes`, except `protected`, in eviction order.

        The order is: mispredicted experts, duplicated ones, those in `evict_first`, and the rest. The policy ranks each
        of the last three groups lazily. Which experts are evictable is determined at the first `next`.
        """
        is_candidate = self._get_evictable_mask(slot_bytes)
        is_candidate[list(protected)] = False
        for expert_index in sorted(self.mispredicted):
            if is_candidate[expert_index]:
                is_candidate[expert_index] = False
                yield expert_index
        for group_mask in (self._is_duplicated, evict_first, is_candidate):
            if group_mask is None:
                continue
            while len(candidates := (is_candidate & group_mask).nonzero()[0]):
                victims = self.policy.select_victims(candidates, _VICTIM_BATCH_SIZE)
                is_candidate[victims] = False
                yield from victims.tolist()

    def count_free_slots(self, slot_bytes: int) -> int:
        """Return how many more experts of this size fit without eviction, if they get all the unallocated memory."""
        return len(self._allocators[slot_bytes].free_list) + self._get_growth_bytes() // slot_bytes

    def allocate_slot(self, expert_index: int, victims: Iterator[int]) -> int:
        """Return a free slot for the expert, or else the slot of the next of `victims`, or else 0.

        A victim's slot is not cleared, so the caller must overwrite it, normally with `start_load`.
        """
        allocator = self._get_allocator(expert_index)
        if allocator.free_list or self._add_slab(allocator):
            return allocator.free_list.pop()
        victim = next(victims, None)
        return 0 if victim is None else self._evict(victim)

    def allocate_slot_or_reclaim(self, expert_index: int) -> int:
        """Return a slot for the expert, evicting experts of any size if necessary, or raise `BudgetError`."""
        slot_bytes = self.access_stats.size_bytes.item(expert_index)
        while not (slot := self.allocate_slot(expert_index, self.iterate_victims(slot_bytes))):
            self.reclaim_memory(expert_index)
        return slot

    def reclaim_memory(self, expert_index: int) -> None:
        """Make progress after `allocate_slot` has failed for this expert, or raise `BudgetError`.

        It has another tier drop a reference, or else frees slabs until a slot of this size is available. The caller
        then retries.
        """
        if self._release_reference and self._release_reference():
            return
        allocator = self._get_allocator(expert_index)
        if not self._free_slabs_until(lambda: bool(allocator.free_list) or self._add_slab(allocator)):
            raise BudgetError(f"no expert can be evicted to make room for another: raise {self.arena.budget_flag}")

    def start_load(self, expert_index: int, slot: int, priority: IoPriority) -> None:
        """Make the expert resident in `slot`, which is from `allocate_slot`, and start loading it."""
        try:
            self.pending_loads[expert_index] = self.loader.start_load(expert_index, slot, priority)
        except BaseException:
            self._get_allocator(expert_index).free_slot(slot)
            raise
        self.assign_slot(expert_index, slot)

    def assign_slot(self, expert_index: int, slot: int) -> None:
        """Make the expert resident in `slot`. Its load must already be in `pending_loads`."""
        self.slot_table[expert_index] = slot
        self._load_clocks[expert_index] = self.access_stats.clock
        self.counters.bytes_loaded += self.access_stats.size_bytes.item(expert_index)

    def finish_load(self, expert_index: int) -> None:
        """Wait for a resident expert's load, and mark it ready. If that fails, free its slot and raise."""
        start_time = time.perf_counter()
        try:
            if load := self.pending_loads.pop(expert_index, None):
                try:
                    load.wait()
                except OverspillError:  # A background load may have failed long ago, for a cause that has passed.
                    self.loader.start_load(expert_index, self.slot_table.item(expert_index), IoPriority.DEMAND).wait()
            self.is_ready[expert_index] = True
        except BaseException:
            self._get_allocator(expert_index).free_slot(self._unassign_slot(expert_index))
            raise
        finally:
            self.counters.stall_s += time.perf_counter() - start_time

    def reassign_slots(self, expert_indices: Int64Array, slots: Int64Array) -> None:
        """Record that GPU kernels have exchanged these experts' slots among them. A slot of 0 means evicted."""
        evicted = expert_indices[self.is_ready[expert_indices]]
        self.counters.residence_ticks += int((self.access_stats.clock - self._load_clocks[evicted]).sum())
        if self.mispredicted:
            self.mispredicted.difference_update(evicted.tolist())
        self.slot_table[expert_indices] = slots
        self.is_ready[expert_indices] = slots != 0
        self._load_clocks[expert_indices] = self.access_stats.clock

    def list_free_slots(self, max_counts: Mapping[int, int]) -> dict[int, list[int]]:
        """Return the last `max_counts[size]` free slots of each size. The sizes grow in turn, without evicting."""
        growing = [self._allocators[size] for size in max_counts]
        while growing:
            growing = [
                allocator
                for allocator in growing
                if len(allocator.free_list) < max_counts[allocator.slot_bytes] and self._add_slab(allocator)
            ]
        return {size: self._allocators[size].free_list[-count:] if count else [] for size, count in max_counts.items()}

    def remove_free_slots(self, slots_by_size: Mapping[int, list[int]]) -> None:
        """Give the result of `list_free_slots` to kernels, until `adopt_admissions`."""
        for size, slots in slots_by_size.items():
            free_list = self._allocators[size].free_list
            del free_list[len(free_list) - len(slots) :]

    def adopt_admissions(self, result: ExpertAdmissionResult, slot_sizes: Iterable[int]) -> None:
        """Record the loads and evictions that kernels made in `slot_table`, and take back the slots that are free.

        `slot_sizes` has the size of each of the result's pools.
        """
        loaded = result.loaded_experts
        clock = self.access_stats.clock
        self.counters.prefetches += result.prefetch_count
        self.counters.prefetch_hits += result.prefetch_hit_count
        self.counters.evictions += len(result.victims)
        self.counters.bytes_loaded += int(self.access_stats.size_bytes[loaded].sum())
        was_ready = self.is_ready[result.victims]  # The others were loaded in this step.
        self.counters.residence_ticks += int((clock - self._load_clocks[result.victims[was_ready]]).sum())
        self.is_ready[result.victims] = False
        self.is_ready[loaded] = self.slot_table[loaded] != 0
        self._load_clocks[loaded] = clock
        written_slots = set(result.loaded_slots.tolist())
        for size, free_slots in zip(slot_sizes, result.free_slots, strict=True):
            allocator = self._allocators[size]
            for slot in free_slots:
                if slot in written_slots:
                    allocator.free_slot(slot)
                else:
                    allocator.free_list.append(slot)

    def discard_expert(self, expert_index: int) -> None:
        """Free the expert's slot, if it has one, without counting an eviction. No kernel may be using the slot."""
        if self.slot_table[expert_index]:
            if load := self.pending_loads.pop(expert_index, None):
                load.cancel()
            self._get_allocator(expert_index).free_slot(self._unassign_slot(expert_index))

    def evict_until_fits(self, free_bytes: int = 0) -> None:
        """Evict until the cache is within its limit and the arena has `free_bytes` free, or nothing is evictable."""
        self._free_slabs_until(lambda: self.arena.free_bytes >= free_bytes and self.allocated_bytes <= self.limit_bytes)

    def rebalance_slabs(self) -> None:
        """Move memory from the slot sizes that have more than the policy's ranking implies to those that have less."""
        ranked_sizes = self._get_ranked_sizes()
        slab_count = sum(len(allocator.slabs) for allocator in self._allocators.values())
        for _ in range(2 * slab_count):  # Moving a slab takes two iterations: one frees it, and one allocates.
            excess_bytes = self._compute_excess_bytes(ranked_sizes)
            donor, *_others, recipient = excess_bytes
            imbalance_bytes = min(excess_bytes[donor], -excess_bytes[recipient])
            threshold_bytes = self.allocated_bytes // _REBALANCE_THRESHOLD_DIVISOR
            if imbalance_bytes < max(donor.slab_bytes, recipient.slab_bytes, threshold_bytes):
                return
            if not self._add_slab(recipient) and not self._free_one_slab(donor):
                return

    def close(self) -> None:
        """Clear and free every slab. The loader must have stopped."""
        for allocator in self._allocators.values():
            free_slots = set(allocator.free_list)  # These are already zero.
            for slab in allocator.slabs:
                self.arena.free(slab, is_cleared=free_slots.issuperset(allocator.get_slot_addresses(slab)))
        self._allocators.clear()
        self.slot_table[:] = 0

    def _evict(self, expert_index: int) -> int:
        """Return the expert's slot, which the caller must overwrite or free."""
        if load := self.pending_loads.pop(expert_index, None):
            load.cancel()
        elif self._on_evict:
            self._on_evict(self, expert_index)
        self.counters.evictions += 1
        self.counters.residence_ticks += self.access_stats.clock - self._load_clocks.item(expert_index)
        return self._unassign_slot(expert_index)

    def _unassign_slot(self, expert_index: int) -> int:
        slot: int = self.slot_table.item(expert_index)
        self.slot_table[expert_index] = 0
        self.is_ready[expert_index] = False
        self.mispredicted.discard(expert_index)
        return slot

    def _get_evictable_mask(self, slot_bytes: int) -> BoolArray:
        is_unused = (self.slot_table != 0) & (self.ref_counts == 0)
        return np.asarray(is_unused & self._size_masks[slot_bytes] & ~self.is_pinned)

    def _get_allocator(self, expert_index: int) -> SlabAllocator:
        return self._allocators[self.access_stats.size_bytes.item(expert_index)]

    def _get_growth_bytes(self) -> int:
        """Return how much more the cache may allocate from the arena, as a multiple of the arena's granularity."""
        arena = self.arena
        growth_bytes = arena.free_bytes
        # This runs for every miss, so `allocated_bytes` is computed only if the limit can matter.
        if growth_bytes >= arena.granularity_bytes and self.limit_bytes < arena.capacity_bytes:
            growth_bytes = min(growth_bytes, self.limit_bytes - self.allocated_bytes)
        return max(growth_bytes - growth_bytes % arena.granularity_bytes, 0)

    def _add_slab(self, allocator: SlabAllocator) -> bool:
        """Grow `allocator` without evicting, and return whether that was possible."""
        growth_bytes = self._get_growth_bytes()
        if growth_bytes < allocator.slot_bytes:
            return False
        affordable_count = min(growth_bytes, allocator.slab_bytes) // allocator.slot_bytes
        missing_count = int(np.count_nonzero(self._size_masks[allocator.slot_bytes])) - allocator.slot_count
        try:
            allocator.add_slab(max(min(affordable_count, missing_count), 1), may_reclaim=False)
        except BudgetError:
            if not self.arena.is_device_exhausted:
                raise
            return False
        return True

    def _get_ranked_sizes(self) -> Int64Array:
        """Return the slot size of every expert, resident or not, from the most to the least worth caching."""
        eviction_order = self.policy.select_victims(np.flatnonzero(~self.is_pinned), len(self.slot_table))
        ranking = np.append(np.flatnonzero(self.is_pinned), eviction_order[::-1])
        return self.access_stats.size_bytes.take(ranking)

    def _compute_excess_bytes(self, ranked_sizes: Int64Array) -> dict[SlabAllocator, int]:
        """Return what each allocator holds beyond its part of an ideal cache of the current size, largest first."""
        ideal_sizes = ranked_sizes[np.cumsum(ranked_sizes) <= self.allocated_bytes]
        excess_bytes = {
            allocator: allocator.allocated_bytes - int(ideal_sizes[ideal_sizes == size].sum())
            for size, allocator in self._allocators.items()
        }
        return dict(sorted(excess_bytes.items(), key=lambda item: -item[1]))

    def _free_slabs_until(self, is_satisfied: Callable[[], bool]) -> bool:
        """Free slabs, each from the allocator with the most excess that can give one. Return False if none is left."""
        ranked_sizes = None
        while not is_satisfied():
            if ranked_sizes is None:
                ranked_sizes = self._get_ranked_sizes()
            if not any(self._free_one_slab(allocator) for allocator in self._compute_excess_bytes(ranked_sizes)):
                return False
        return True

    def _free_one_slab(self, allocator: SlabAllocator) -> bool:
        """Evict a slab's worth of experts in policy order, and compact the survivors. Return whether it could."""
        evictable_count = np.count_nonzero(self._get_evictable_mask(allocator.slot_bytes))
        for slab in reversed(allocator.slabs):
            eviction_count = max(len(allocator.get_slot_addresses(slab)) - len(allocator.free_list), 0)
            if eviction_count > evictable_count or self.ref_counts[self._find_experts_in(slab)].any():
                continue
            for victim in islice(self.iterate_victims(allocator.slot_bytes), eviction_count):
                allocator.free_slot(self._evict(victim))
            for expert_index in self._find_experts_in(slab):
                with contextlib.suppress(OverspillError):  # A failed load frees its slot, so there is nothing to move.
                    self.finish_load(expert_index)
            allocator.evacuate_slabs([slab], self.slot_table, self._find_experts_in(slab))
            return True
        return False

    def _find_experts_in(self, slab: MemoryRange) -> list[int]:
        is_inside = (self.slot_table >= slab.address) & (self.slot_table < slab.address + slab.size_bytes)
        expert_indices: list[int] = np.flatnonzero(is_inside).tolist()
        return expert_indices
