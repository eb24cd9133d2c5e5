"""Decode steps that lease the cache, with the compiled kernels on a simulated disk.

`create_steps([2, 2], 8, 12)` has two layers of 8 experts of 2 pages each, and a cache of 12 pages.
"""

import random

import numpy as np
import pytest

from overspill.errors import CheckpointError
from overspill.eviction.policies import Policy
from tests.support.cache_simulation import READS_PER_EXPERT, CacheSimulation
from tests.support.leased_steps import LeasedStepSimulation


def create_steps(*arguments, **options):
    simulation = CacheSimulation(*arguments, **options)
    simulation.advance_tasks = lambda: None  # Reads progress only while a kernel blocks for them.
    return simulation, LeasedStepSimulation(simulation)


def make_fixed_policy(scores):
    class FixedPolicy(Policy):
        def score(self, keys):
            return np.array(scores, float)[keys]

    return FixedPolicy


def test_hits_run_first_and_a_miss_evicts_none_of_them():
    simulation, steps = create_steps([2], 8, 6, policy="lru")
    for experts in ([1], [2], [3], [0, 1, 2]):
        assert steps.run_step([experts])
    assert simulation.get_evicted_experts() == [3]
    hit_matmuls = [("gated", 1), ("gated", 2), ("down", 1), ("down", 2)]
    assert list(dict.fromkeys(steps.matmuls)) == [*hit_matmuls, ("gated", 0), ("down", 0)]


@pytest.mark.parametrize("seed", range(5))
def test_victims_follow_any_float_scores_and_the_tie_break(seed):
    scores = random.Random(seed).choices([np.inf, 1e300, 1 + 1e-15, 1, 0.0, -0.0, -1e-300, -2, -np.inf], k=12)
    simulation, steps = create_steps([2] * 3, 12, 24, policy=make_fixed_policy([-np.inf] * 12 + scores * 2))
    steps.run_step([range(12, 18), range(30, 36)])
    resident = np.array(sorted(simulation.get_resident_experts()))
    expected = simulation.compute_cache.policy.select_victims(resident, 12).tolist()
    steps.run_step([range(12)])
    assert simulation.get_evicted_experts() == expected


def test_custom_policy_evicts_an_expert_that_the_step_has_used_last():
    simulation, steps = create_steps([2, 2], 4, 4, policy=make_fixed_policy([9, 0, 0, 0, 1, 0, 0, 0]))
    steps.run_step([[0], [4]])
    steps.run_step([[0], [5]])
    assert simulation.get_evicted_experts() == [4]
    steps.run_step([[0], [6, 7]])
    assert simulation.get_evicted_experts() == [4, 5, 0]


def test_default_policy_keeps_part_of_a_step_that_exceeds_the_cache():
    simulation, steps = create_steps([2] * 10, 2, 2 * 10)
    for _ in range(30):
        steps.run_step([[2 * layer_index, 2 * layer_index + 1] for layer_index in range(10)])
    assert simulation.compute_cache.get_stats().hit_rate > 0.35


def test_lease_is_refused_if_one_access_may_not_fit_beside_the_pins():
    simulation, steps = create_steps([2], 8, 8)
    assert steps.run_step([range(4)])
    simulation.tier.pin_experts(np.array([7]))
    assert not steps.run_step([range(4)])
    assert steps.run_step([range(3)])
    assert 7 in simulation.get_resident_experts()
    simulation.assert_consistent()


def test_predicted_expert_is_not_evicted():
    simulation, steps = create_steps([2, 2], 8, 6, policy="lru")
    for accesses in ([[8]], [[0]], [[1]]):
        steps.run_step(accesses)
    steps.run_step([[2], [8]], predictions=[[8]])
    assert simulation.get_evicted_experts() == [0]


def test_demand_reads_precede_a_prefetch_which_is_read_once():
    simulation, steps = create_steps([2, 2], 8, 32)
    steps.run_step([[0, 1], [9]], predictions=[[9]])
    assert simulation.disk_reads[::READS_PER_EXPERT] == [0, 1, 9]
    stats = simulation.compute_cache.get_stats()
    assert (stats.misses, stats.prefetches, stats.prefetch_hits) == (3, 1, 1)


@pytest.mark.parametrize("timing_seed", range(10))
def test_miss_takes_the_slot_of_a_misprediction_after_its_reads(timing_seed):
    simulation, steps = create_steps([2, 2], 8, 6, timing_seed=timing_seed)
    steps.run_step([[1]])
    steps.run_step([[0], [10]], predictions=[[9]])
    assert simulation.get_resident_experts() == {0, 1, 10}
    assert simulation.get_evicted_experts() == []
    simulation.assert_consistent()


@pytest.mark.parametrize(("accuracy", "expected_rate"), [(0.9, 1), (0.3, 0)])
def test_only_layers_with_accurate_predictions_are_prefetched(accuracy, expected_rate):
    """Predictions for the last layer are always right."""
    simulation, steps = create_steps([2] * 3, 80, 2 * 8, policy="lru")
    counters = simulation.compute_cache.counters
    for step in range(160):
        if step == 120:
            counters.prefetches = 0
        expert_id = 2 * (step % 40)
        predicted_id = expert_id if step * 3 % 10 < 10 * accuracy else expert_id + 1
        steps.run_step([[0], [80 + expert_id], [160 + expert_id]], [[80 + predicted_id], [160 + expert_id]])
    assert counters.prefetches == 40 + 40 * expected_rate


def test_saturated_disk_reads_a_prefetch_only_when_it_is_demanded():
    simulation, steps = create_steps([2, 2], 8, 32)
    steps._reader._wait_fraction = 1.0
    steps.run_step([[1], [10]], predictions=[[9]])
    assert simulation.disk_reads[::READS_PER_EXPERT] == [1, 10]


def test_read_error_fails_only_a_step_that_uses_the_expert():
    simulation, steps = create_steps([2, 2], 8, 32)
    simulation.unreadable_experts = {9}
    assert steps.run_step([[0], [8]], predictions=[[9]])
    with pytest.raises(CheckpointError, match="expert 9"):
        steps.run_step([[1], [9, 10]], predictions=[[9]])
    simulation.assert_consistent()
    assert 9 not in simulation.get_resident_experts()
    simulation.unreadable_experts = set()
    assert steps.run_step([[1], [9, 10]])
