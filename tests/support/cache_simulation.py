"""Runs the real expert cache tiers on a simulated disk, devices and kernels, whose timing comes from a seed."""

import random
from collections import Counter
from typing import Literal, NamedTuple

import numpy as np

from overspill.errors import CheckpointError
from overspill.eviction.access_stats import AccessStats
from overspill.eviction.policies import create_policy
from overspill.expert_cache.cache_tier import PrefetchPlan
from overspill.expert_cache.read_scheduler import ReadScheduler
from overspill.expert_cache.tier_factory import TierMemory, create_cache_tier
from overspill.memory.arena import Arena, view_host_memory
from overspill.storage.weight_reader import ReadRequest

PAGE_BYTES = 64  # The simulated arenas' granularity, and the unit of the sizes that `CacheSimulation` takes.
READS_PER_EXPERT = 2

type AccessMode = Literal["direct", "streamed"]  # The last needs `host_pages`.


class CacheEvent(NamedTuple):
    cache_name: Literal["compute", "host"]
    action: Literal["load", "evict"]
    expert_index: int


def make_expert_bytes(expert_index, size_bytes):
    return bytes([expert_index + 1]) * size_bytes


class SimulatedTask:
    """An `Event` for a generator. It advances at random, interleaved with other tasks, or else when it is awaited."""

    def __init__(self, simulation, steps):
        self._simulation = simulation
        self._steps = steps
        self._error = None
        simulation.pending_tasks.append(self)

    def run_step(self):
        try:
            next(self._steps)
        except StopIteration:
            self._simulation.pending_tasks.remove(self)
        except CheckpointError as error:
            self._error = error
            self._simulation.pending_tasks.remove(self)

    def is_done(self):
        self._simulation.advance_tasks()
        return self not in self._simulation.pending_tasks

    def wait(self):
        self._simulation.advance_tasks()
        while self in self._simulation.pending_tasks:
            self.run_step()
        if self._error:
            raise self._error


class SimulatedArena(Arena):
    """Copies are asynchronous. As on a GPU, copies out of the arena finish before the next write to it."""

    granularity_bytes = PAGE_BYTES

    def __init__(self, simulation, capacity_bytes):
        super().__init__(capacity_bytes)
        self._simulation = simulation
        self._slabs = {}  # By address.
        self._outgoing_copies = []

    def copy(self, target_address, source_address, size_bytes):
        def copy_later():
            yield
            view_host_memory(target_address, size_bytes)[:] = view_host_memory(source_address, size_bytes)

        if any(address <= target_address < address + len(slab) for address, slab in self._slabs.items()):
            self._wait_for_outgoing_copies()
            return SimulatedTask(self._simulation, copy_later())
        task = SimulatedTask(self._simulation, copy_later())
        self._outgoing_copies.append(task)
        return task

    def clear(self, address, size_bytes):
        self._wait_for_outgoing_copies()
        super().clear(address, size_bytes)

    def _wait_for_outgoing_copies(self):
        while self._outgoing_copies:
            self._outgoing_copies.pop().wait()

    def _map(self, size_bytes):
        slab = np.zeros(size_bytes, np.uint8)
        self._slabs[slab.ctypes.data] = slab
        return slab.ctypes.data

    def _unmap(self, address):
        assert not self._slabs[address].any(), "a slab was freed without being cleared"
        self._simulation.freed_slabs.append(self._slabs.pop(address))


class CacheSimulation:
    """A cache tier together with its environment. This object is also the tier's `SlotLoader` and `RangeReader`."""

    def __init__(
        self,
        expert_pages_by_layer,
        experts_per_layer,
        compute_pages,
        *,
        host_pages=0,
        policy="next-use",
        timing_seed=0,
        tie_break_seed=0,
    ):
        """With `host_pages`, the tier is a `GpuCacheTier`."""
        self.events = []
        self.disk_reads = []  # The expert index of each read, in order of submission.
        self.unreadable_experts = set()
        self.pending_tasks = []
        self.freed_slabs = []
        self.time_s = 0.0
        self.read_duration_s = random.Random(timing_seed).choice([0.0, 0.0, 0.001]) if timing_seed else 0.0
        self._timing_rng = random.Random(timing_seed)
        self._max_steps_per_advance = self._timing_rng.choice([0, 1, 3, 30])
        self._kernel_counts = Counter()  # Running kernels, by cache and expert index.

        sizes = [pages * PAGE_BYTES for pages in expert_pages_by_layer for _ in range(experts_per_layer)]
        layer_indices = [expert_index // experts_per_layer for expert_index in range(len(sizes))]
        self.access_stats = AccessStats(sizes, layer_indices, tie_break_seed)
        self._read_scheduler = ReadScheduler(self, lambda: self.time_s)

        def create_memory(page_count):
            return TierMemory(SimulatedArena(self, page_count * PAGE_BYTES), np.zeros(len(sizes), np.int64))

        host_memory = create_memory(host_pages) if host_pages else None
        self.tier = create_cache_tier(
            create_policy(policy, self.access_stats), self, create_memory(compute_pages), host_memory
        )
        self.compute_cache = self.tier.cache
        self.host_cache = self.tier.host_tier.cache if host_pages else None
        self.caches = [cache for cache in (self.compute_cache, self.host_cache) if cache]
        for cache, name in zip(self.caches, ("compute", "host"), strict=False):
            self._record_events(cache, name)

    def advance_tasks(self):
        """Run a random number of steps of randomly chosen tasks."""
        for _ in range(self._timing_rng.randint(0, self._max_steps_per_advance)):
            if self.pending_tasks:
                self._timing_rng.choice(self.pending_tasks).run_step()

    def start_load(self, expert_index, slot, priority):
        read_bytes = self.access_stats.size_bytes.item(expert_index) // READS_PER_EXPERT
        offsets = [part * read_bytes for part in range(READS_PER_EXPERT)]
        # A read's `file` is the expert index.
        reads = [ReadRequest(expert_index, offset, read_bytes, slot + offset) for offset in offsets]
        return self._read_scheduler.schedule_load(reads, priority)

    def poll(self):
        self._read_scheduler.poll()

    def submit_reads(self, reads, *, background=False):
        self.disk_reads += [read.file for read in reads]
        return SimulatedTask(self, self._run_reads(reads))

    def run_access(self, experts, *, is_prefill=False, predicted=(), failing_expert=None, mode: AccessMode = "direct"):
        """Run one layer's access, and return the experts on which kernels were launched.

        The absent experts of `predicted` are prefetched. The launch of `failing_expert` raises `InterruptedError`.
        """
        expert_indices = np.array(sorted(experts))
        token_fractions = np.ones(len(expert_indices)) if is_prefill else None
        launched = []

        def launch(batch):
            cache = self.compute_cache
            if failing_expert in batch:
                raise InterruptedError
            launched.extend(batch.tolist())
            self._kernel_counts.update((cache, expert_index) for expert_index in batch.tolist())
            self.assert_consistent()
            return SimulatedTask(self, self._run_kernel(cache, batch.tolist()))

        def plan_prefetch():
            absent = [index for index in predicted if not self.compute_cache.slot_table[index]]
            return PrefetchPlan(list(predicted), absent)

        optional_planner = plan_prefetch if predicted else None
        match mode:
            case "streamed":
                self.tier.stream_experts(expert_indices, launch, token_fractions, prefetch=True)
            case "direct":
                self.tier.run_experts(expert_indices, launch, token_fractions, optional_planner)
        return launched

    def assert_consistent(self):
        """Check the capacities, the bytes of ready slots, and that each slot is free and zero or is assigned once."""
        for cache in self.caches:
            assert cache.arena.allocated_bytes <= cache.arena.capacity_bytes
            all_slots = []
            free_slots = []
            for allocator in cache._allocators.values():
                for slab in allocator.slabs:
                    all_slots += allocator.get_slot_addresses(slab)
                free_slots += allocator.free_list
                assert not any(any(view_host_memory(slot, allocator.slot_bytes)) for slot in allocator.free_list)
            assigned_slots = cache.slot_table[cache.slot_table != 0].tolist()
            assert sorted(all_slots) == sorted(free_slots + assigned_slots)
            for expert_index in np.flatnonzero(cache.is_ready).tolist():
                self._assert_slot_contents(cache, expert_index)
        assert not any(slab.any() for slab in self.freed_slabs), "a slab was written after it was freed"
        self.freed_slabs = self.freed_slabs[-8:]

    def get_resident_experts(self, cache=None):
        return set(np.flatnonzero((cache or self.compute_cache).slot_table).tolist())

    def get_evicted_experts(self):
        """Return the compute cache's victims, in order."""
        return [index for name, action, index in self.events if name == "compute" and action == "evict"]

    def _record_events(self, cache, name):
        """Wrap the methods of `cache` that load and evict, to log each decision and check each victim."""
        assign_slot = cache.assign_slot
        evict = cache._evict

        def log_and_assign_slot(expert_index, slot):
            self.events.append(CacheEvent(name, "load", expert_index))
            assign_slot(expert_index, slot)

        def log_and_evict(expert_index):
            assert not cache.ref_counts[expert_index]
            assert not cache.is_pinned[expert_index]
            assert not self._kernel_counts[cache, expert_index]
            self.events.append(CacheEvent(name, "evict", expert_index))
            return evict(expert_index)

        cache.assign_slot = log_and_assign_slot
        cache._evict = log_and_evict

    def _run_reads(self, reads):
        """Write each read in two parts. A read of an unreadable expert leaves garbage in its slot."""
        for expert_index, _offset, size_bytes, address, *_ in reads:
            self.time_s += self.read_duration_s
            split_offset = self._timing_rng.randrange(size_bytes)
            for start, stop in ((0, split_offset), (split_offset, size_bytes)):
                yield
                view_host_memory(address + start, stop - start)[:] = make_expert_bytes(expert_index, stop - start)
            if expert_index in self.unreadable_experts:
                view_host_memory(address, size_bytes)[:] = b"\xff" * size_bytes
                raise CheckpointError(f"cannot read expert {expert_index}")

    def _run_kernel(self, cache, batch):
        """Check the experts' bytes at two different times."""
        for _ in range(2):
            for expert_index in batch:
                self._assert_slot_contents(cache, expert_index)
            yield
        self._kernel_counts.subtract((cache, expert_index) for expert_index in batch)

    def _assert_slot_contents(self, cache, expert_index):
        size_bytes = self.access_stats.size_bytes.item(expert_index)
        slot = view_host_memory(cache.slot_table.item(expert_index), size_bytes)
        assert slot == make_expert_bytes(expert_index, size_bytes)
