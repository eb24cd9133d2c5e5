"""The GPU's tier and the host tier behind it, on simulated devices."""

import numpy as np

from overspill.memory.events import CompletedEvent
from tests.support.cache_simulation import PAGE_BYTES, READS_PER_EXPERT, CacheSimulation


def test_frequently_used_victim_is_demoted_and_a_rarely_used_one_is_dropped():
    simulation = CacheSimulation([2], 16, 4, host_pages=4, policy="lru")
    simulation.tier.staging.demotion_threshold = 3
    for expert_index in (0, 0, 0, 1, 2, 3, 4):
        simulation.run_access([expert_index])
    assert 0 in simulation.get_resident_experts(simulation.host_cache) - simulation.get_resident_experts()
    simulation.disk_reads.clear()
    simulation.run_access([0])
    simulation.run_access([1])
    assert simulation.disk_reads == [1, 1]
    assert simulation.host_cache.get_stats().hits == 1


def test_demotion_threshold_rises_without_host_hits_and_falls_with_them():
    simulation = CacheSimulation([2], 200, 40, host_pages=16, policy="lru")
    for expert_index in list(range(200)) * 2:
        simulation.run_access([expert_index])
    assert simulation.tier.staging.demotion_threshold == 2
    for expert_index in list(range(24)) * 20:
        simulation.run_access([expert_index])
    assert simulation.tier.staging.demotion_threshold == 1
    assert simulation.host_cache.counters.hits > 200


def test_promotion_fills_free_slots_and_evicts_only_on_request():
    simulation = CacheSimulation([2], 16, 4, host_pages=32, policy="lru")
    simulation.tier.host_tier.run_experts(np.arange(4), lambda batch: CompletedEvent())
    simulation.tier.host_tier.release_leases()
    simulation.tier.promote_experts([9, 0, 1, 2])  # Host memory lacks the first.
    assert simulation.get_resident_experts() == {0, 1}
    simulation.run_access([1])
    simulation.tier.promote_experts([2], may_evict=True)
    assert simulation.get_resident_experts() == {1, 2}
    assert len(simulation.disk_reads) == 4 * READS_PER_EXPERT
    simulation.assert_consistent()


def test_prefill_displaces_only_staging_slots_of_a_full_host_cache():
    simulation = CacheSimulation([2], 99, 8, host_pages=60, policy="lfu")
    simulation.run_access(range(4))
    host_experts = range(4, 34)
    for expert_index in [*host_experts] * 2:
        simulation.tier.host_tier.run_experts(np.array([expert_index]), lambda batch: CompletedEvent())
    simulation.tier.host_tier.release_leases()
    assert simulation.get_resident_experts(simulation.host_cache) == set(host_experts)  # Duplicates were dropped.
    simulation.run_access(range(99), is_prefill=True, mode="streamed")
    survivors = simulation.get_resident_experts(simulation.host_cache) & set(host_experts)
    assert len(survivors) >= 30 - 4 - 4  # Four slots for uploads in flight, and four for demoted experts.


def test_waiting_for_loads_ignores_failed_preloads_and_discards_mispredictions():
    simulation = CacheSimulation([2] * 4, 4, 64, host_pages=64, timing_seed=2)
    simulation.unreadable_experts = {3}
    simulation.tier.preload_experts([2, 3])
    simulation.tier.wait_for_loads()
    assert simulation.get_resident_experts() == {2}

    simulation.unreadable_experts = set()
    simulation.run_access(range(4), is_prefill=True, mode="streamed")
    simulation.run_access([4], is_prefill=True, mode="streamed")
    assert simulation.compute_cache.mispredicted == {5, 6, 7}
    simulation.tier.wait_for_loads()
    assert simulation.get_resident_experts().isdisjoint({5, 6, 7})


def test_each_cache_reports_its_own_stats():
    simulation = CacheSimulation([2], 16, 4, host_pages=32, policy="lru")
    for expert_index in (0, 1, 0, 2, 1):
        simulation.run_access([expert_index])
    names = ("hit_rate", "evictions", "occupancy", "mean_residence_steps", "bytes_loaded")
    gpu_stats = simulation.compute_cache.get_stats()
    host_stats = simulation.host_cache.get_stats()
    assert [getattr(gpu_stats, name) for name in names] == [1 / 5, 2, 1, (2 + 4) / 2, 4 * 2 * PAGE_BYTES]
    assert [getattr(host_stats, name) for name in names] == [1 / 4, 0, 3 / 16, 0, 3 * 2 * PAGE_BYTES]
