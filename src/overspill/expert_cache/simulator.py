"""Replays a routing trace through eviction policies, for `overspill replay`. Belady's algorithm is the baseline.

Decode steps go through the engine's own admission kernel.
"""

import multiprocessing
import signal
import struct
from collections.abc import Iterator, Sequence
from functools import cache, partial
from itertools import accumulate, groupby
from typing import override

import numpy as np

from overspill import platform
from overspill.array_types import Float64Array, Int64Array
from overspill.backends.cpu.admission import ADMISSION_KERNEL, CpuAdmissionTables
from overspill.backends.cpu.jit.compiler import CpuTarget
from overspill.backends.cpu.jit.kernel_cache import KernelLibrary
from overspill.backends.cpu.thread_pool import KERNEL_TYPE
from overspill.backends.expert_lease import AdmissionInputs, SlotPool
from overspill.eviction.access_stats import AccessStats
from overspill.eviction.policies import Policy, PolicyChoice, create_policy
from overspill.expert_cache.trace import LayerAccess, RoutingTrace
from overspill.paths import get_cache_directory

BELADY = "belady"
_MIN_PARALLEL_ACCESSES = 10_000  # Below this many accesses times capacities, starting processes takes longer.
_SIMULATED_SLOT = 1  # The address of every slot. Only 0 has a meaning.
_NO_PREDICTIONS = (0, 0, 0)  # Their address, token count and top-k.


class BeladyPolicy(Policy):
    """Evicts the expert whose next use is furthest away. If all experts have one size, no policy misses less."""

    def __init__(self, access_stats: AccessStats, accesses: Sequence[LayerAccess]) -> None:
        """`accesses` is the whole trace. Prefill accesses are ignored, because their misses are not counted."""
        super().__init__(access_stats)
        decode_accesses = [access.expert_indices for access in accesses if not access.is_prefill]
        # The index in `decode_accesses` of each expert's next use.
        self._step_scores = np.full((3, len(access_stats.layer_indices)), float(len(decode_accesses)))
        self._next_uses = self._step_scores[0]
        self._next_use_stack = []  # For each access, last first: the index of each of its experts' next use.
        for access_index in reversed(range(len(decode_accesses))):
            expert_indices = decode_accesses[access_index]
            self._next_use_stack.append(self._next_uses[expert_indices])
            self._step_scores[:, expert_indices] = access_index

    @override
    def touch(self, keys: Int64Array) -> None:
        self._step_scores[:, keys] = self._next_use_stack.pop()

    @override
    def score(self, keys: Int64Array) -> Float64Array:
        scores: Float64Array = self._next_uses[keys]
        return scores

    @override
    def score_step(self) -> Float64Array:
        """Return a view that `touch` updates during the step, so that a looped layer's later passes are exact too."""
        return self._step_scores


def compare_policies(
    trace: RoutingTrace, names: Sequence[str], capacities_bytes: Sequence[int]
) -> dict[str, list[float]]:
    """Return each policy's miss rate at each capacity. A long trace is simulated in one process per core."""
    simulate = partial(simulate_miss_rates, trace, capacities_bytes=capacities_bytes)
    core_count = platform.count_usable_cores()
    if len(trace.accesses) * len(capacities_bytes) < _MIN_PARALLEL_ACCESSES or core_count == 1:
        return {name: simulate(name) for name in names}
    _load_kernels()  # So that the workers find them in the cache.
    # The workers ignore Ctrl-C. The parent handles it, and terminates them.
    with multiprocessing.get_context("spawn").Pool(
        min(core_count, len(names)), initializer=signal.signal, initargs=(signal.SIGINT, signal.SIG_IGN)
    ) as pool:
        return dict(zip(names, pool.map(simulate, names, chunksize=1), strict=True))


def simulate_miss_rates(trace: RoutingTrace, choice: PolicyChoice, capacities_bytes: Sequence[int]) -> list[float]:
    """Return the decode miss rate for each capacity, of a cache that starts empty and is shared by all layers.

    Prefill accesses update the policy, and load experts only into free capacity. They never evict, and are excluded
    from the miss rate.
    """
    if choice == BELADY:
        choice = partial(BeladyPolicy, accesses=trace.accesses)
    policy = create_policy(choice, AccessStats(trace.size_bytes, trace.layer_indices, layer_order=trace.layer_order))
    caches = [_SimulatedCache(policy, capacity_bytes) for capacity_bytes in capacities_bytes]
    decode_use_count = 0
    for accesses in _split_steps(trace.accesses, policy.ledger):
        if accesses[0].is_prefill:
            for expert_indices, token_fractions in accesses:
                policy.record_access(expert_indices, token_fractions)
                for simulated_cache in caches:
                    simulated_cache.fill_free_capacity(expert_indices)
            continue
        use_count = sum(len(access.expert_indices) for access in accesses)
        decode_use_count += use_count
        scores = policy.score_step()
        for simulated_cache in caches:
            simulated_cache.begin_step(scores, len(accesses), use_count)
        for expert_indices, _ in accesses:
            active_experts = np.concatenate([[len(expert_indices)], expert_indices])
            for simulated_cache in caches:
                simulated_cache.admit_experts(active_experts)
            policy.record_access(expert_indices)
        for simulated_cache in caches:
            simulated_cache.end_step()
    return [simulated_cache.miss_count / max(decode_use_count, 1) for simulated_cache in caches]


def _split_steps(accesses: Sequence[LayerAccess], access_stats: AccessStats) -> Iterator[list[LayerAccess]]:
    """Group consecutive accesses of one phase, until the logical clock reaches the next step."""
    clocks = accumulate(
        accesses, lambda clock, access: access_stats.find_next_tick(access.expert_indices, clock), initial=-1
    )
    step_indices = [clock // access_stats.ticks_per_step for clock in clocks][1:]
    for _, group in groupby(zip(step_indices, accesses, strict=True), lambda item: (item[0], item[1].is_prefill)):
        yield [access for _, access in group]


@cache
def _load_kernels() -> KernelLibrary:
    return KernelLibrary([ADMISSION_KERNEL], CpuTarget.detect_host(), get_cache_directory(None), lambda message: None)


class _SimulatedCache:
    """Tracks residency only. A policy's state does not depend on residency, so all capacities share one policy.

    All layers are in one pool, whatever the size of their experts.
    """

    def __init__(self, policy: Policy, capacity_bytes: int) -> None:
        access_stats = policy.ledger
        self.miss_count = 0
        self._access_stats = access_stats
        self._sizes = access_stats.size_bytes
        self._free_bytes = capacity_bytes
        self._slot_table = np.zeros_like(self._sizes)
        self._pool_indices = np.zeros_like(self._sizes)
        self._is_pinned = np.zeros(len(self._sizes), np.bool_)
        first_expert_indices = sorted(set(access_stats.layer_offsets))[:-1]
        self._tables = CpuAdmissionTables(self._slot_table, self._sizes.tolist(), first_expert_indices)
        self._layer_addresses = [self._tables.get_layer_address(offset) for offset in access_stats.layer_offsets]
        self._admit_experts = KERNEL_TYPE(_load_kernels()[ADMISSION_KERNEL])

    def fill_free_capacity(self, expert_indices: Int64Array) -> None:
        misses = expert_indices[self._slot_table[expert_indices] == 0]
        misses = misses[self._sizes[misses].cumsum() <= self._free_bytes]
        self._slot_table[misses] = _SIMULATED_SLOT
        self._free_bytes -= int(self._sizes[misses].sum())

    def begin_step(self, scores: Float64Array, access_count: int, use_count: int) -> None:
        pool = SlotPool([_SIMULATED_SLOT] * use_count, self._free_bytes, max_prefetch_count=0)
        inputs = AdmissionInputs(scores, self._access_stats.tie_break, self._is_pinned, self._pool_indices, [pool])
        self._tables.begin_step(inputs, access_count, use_count)

    def admit_experts(self, active_experts: Int64Array) -> None:
        """`active_experts` is a count, followed by that many expert indices."""
        layer_address = self._layer_addresses[self._access_stats.layer_indices.item(active_experts.item(1))]
        arguments = self._tables.state_address, layer_address, active_experts.ctypes.data, layer_address
        self._admit_experts(struct.pack("7q", *arguments, *_NO_PREDICTIONS), None, None)

    def end_step(self) -> None:
        result = self._tables.end_step()
        self.miss_count += result.miss_count
        self._free_bytes += int(self._sizes[result.victims].sum() - self._sizes[result.loaded_experts].sum())
