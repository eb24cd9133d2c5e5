"""One cache tier on a simulated disk.

`CacheSimulation([2, 5], 8, 56)` has two layers of 8 experts, of 2 and of 5 pages each, and a cache of 56 pages.
"""

import numpy as np
import pytest

from overspill.errors import CheckpointError
from tests.support.cache_simulation import PAGE_BYTES, READS_PER_EXPERT, CacheSimulation


def stall_disk(simulation):
    """Make tasks progress only while they are awaited."""
    simulation.advance_tasks = lambda: None


@pytest.mark.parametrize("slot_count", [1, 4])
def test_access_larger_than_the_cache_reads_each_expert_once(slot_count):
    simulation = CacheSimulation([2, 2], 8, 2 * slot_count)
    for experts in (range(4), range(8, 12), range(8)):
        simulation.disk_reads.clear()
        assert sorted(simulation.run_access(experts)) == list(experts)
        assert sorted(simulation.disk_reads)[::READS_PER_EXPERT] == list(experts)


def test_miss_never_evicts_a_hit_of_the_same_access():
    simulation = CacheSimulation([2], 8, 6, policy="lru")
    for experts in ([0], [1], [2], [0, 1, 3]):
        simulation.run_access(experts)
    assert simulation.get_evicted_experts() == [2]


def test_lower_capacity_evicts_in_policy_order_and_keeps_pins():
    simulation = CacheSimulation([2], 8, 16, policy="lru")
    for expert_index in range(8):
        simulation.run_access([expert_index])
    simulation.tier.pin_experts(np.array([0]))
    simulation.compute_cache.arena.set_capacity(11 * PAGE_BYTES)
    simulation.tier.evict_until_fits()
    simulation.assert_consistent()
    assert simulation.get_evicted_experts() == [1, 2, 3]


@pytest.mark.parametrize("page_count", range(20, 56, 5))
def test_lower_capacity_evicts_no_more_than_necessary_with_mixed_sizes(page_count):
    simulation = CacheSimulation([2, 5], 8, 56, policy="lru")
    for expert_index in range(16):
        simulation.run_access([expert_index])
    simulation.compute_cache.arena.set_capacity(page_count * PAGE_BYTES)
    simulation.tier.evict_until_fits()
    resident_bytes = simulation.access_stats.size_bytes[list(simulation.get_resident_experts())].sum()
    assert (page_count - 5) * PAGE_BYTES < resident_bytes <= page_count * PAGE_BYTES


def test_seed_determines_the_order_of_ties():
    def get_eviction_order(seed):
        simulation = CacheSimulation([2], 16, 16, policy="lru", tie_break_seed=seed)
        simulation.run_access(range(8))
        simulation.run_access(range(8, 16))
        return simulation.get_evicted_experts()

    assert get_eviction_order(1) == get_eviction_order(1) != get_eviction_order(2)


def test_memory_moves_to_the_slot_size_that_is_in_use():
    simulation = CacheSimulation([2, 5], 16, 40)
    simulation.run_access(range(16))
    for _ in range(60):
        simulation.run_access([0])
        simulation.run_access(range(16, 22))
    assert simulation.get_resident_experts() >= {0, *range(16, 22)}


def test_prefill_does_not_evict_the_decode_working_set():
    simulation = CacheSimulation([2] * 4, 40, 2 * 40, policy="lru")
    layer_offsets = range(0, 160, 40)
    working_set = set()
    for offset in layer_offsets:
        working_set.update(simulation.run_access(range(offset, offset + 7)))
    for offset in layer_offsets:
        simulation.run_access(range(offset, offset + 40), is_prefill=True)
    assert len(working_set) == 28
    assert simulation.get_resident_experts() >= working_set
    assert len(simulation.disk_reads) == READS_PER_EXPERT * 160


def test_demand_reads_precede_prefetches_and_a_misprediction_is_evicted_first():
    simulation = CacheSimulation([2, 2], 8, 8, policy="lru")
    simulation.run_access([0])
    simulation.run_access([1], predicted=[8, 9])
    assert simulation.disk_reads[:4] == [0, 0, 1, 1]
    assert simulation.get_resident_experts() == {0, 1, 8, 9}
    simulation.run_access([8, 10])
    assert simulation.get_evicted_experts() == [9]
    stats = simulation.compute_cache.get_stats()
    assert stats.misses == 4
    assert stats.prefetch_accuracy == 0.5
    assert stats.mean_residence_steps == 0.5


def test_stalled_disk_receives_only_one_read_of_mispredicted_experts():
    simulation = CacheSimulation([2, 2], 8, 32)
    stall_disk(simulation)
    simulation.run_access([0], predicted=[9, 10, 11])
    simulation.run_access([8])
    assert [expert_index for expert_index in simulation.disk_reads if expert_index > 8] == [9]


def test_saturated_disk_reads_a_prefetch_only_when_it_is_demanded():
    simulation = CacheSimulation([2, 2], 8, 32)
    stall_disk(simulation)
    simulation.read_duration_s = 0.01
    simulation.run_access([0])
    simulation.run_access([1], predicted=[9, 10])
    simulation.run_access([10])
    assert simulation.disk_reads[::READS_PER_EXPERT] == [0, 1, 10]


def test_persistent_read_error_fails_only_the_access_that_needs_the_expert():
    simulation = CacheSimulation([2], 8, 8)
    simulation.unreadable_experts = {1}
    with pytest.raises(CheckpointError, match="expert 1"):
        simulation.run_access([0, 1, 2])
    simulation.assert_consistent()
    assert sorted(simulation.run_access([0, 2])) == [0, 2]
