"""The trace simulator behind `overspill replay`."""

import functools
import itertools
import json
import random

import pytest

from overspill.eviction.policies import POLICIES
from overspill.expert_cache import simulator
from overspill.expert_cache.simulator import compare_policies, simulate_miss_rates
from overspill.expert_cache.trace import read_trace
from tests.support.cache_simulation import CacheSimulation
from tests.support.leased_steps import LeasedStepSimulation


def make_trace(directory, steps, **first_line_fields):
    """Write and read a decode trace. Each of `steps` has a list of expert ids per layer."""
    records = [{"layers": layers} for layers in steps]
    records[0] |= first_line_fields
    path = directory / "trace"
    path.write_text("\n".join(map(json.dumps, records)))
    return read_trace(path)


def make_random_steps(seed, *, step_count, layer_count, expert_count, top_k):
    rng = random.Random(seed)
    return [[rng.sample(range(expert_count), top_k) for _ in range(layer_count)] for _ in range(step_count)]


def test_worker_processes_give_the_same_rates_as_one_process(tmp_path, monkeypatch):
    trace = make_trace(tmp_path, make_random_steps(0, step_count=30, layer_count=3, expert_count=8, top_k=2))
    names = ["lru", "next-use", "belady"]
    monkeypatch.setattr(simulator, "_MIN_PARALLEL_ACCESSES", 0)
    expected = {name: simulate_miss_rates(trace, name, [5, 12]) for name in names}
    assert compare_policies(trace, names, [5, 12]) == expected


@pytest.mark.parametrize("seed", range(5))
def test_belady_matches_exhaustive_search(tmp_path, seed):
    steps = make_random_steps(seed, step_count=8, layer_count=2, expert_count=4, top_k=2)
    trace = make_trace(tmp_path, steps, experts=[4, 4])

    @functools.cache
    def count_min_misses(position, resident):
        """A cache of 4 holds the access's 2 experts, and any 2 others."""
        if position == len(trace.accesses):
            return 0
        used = frozenset(trace.accesses[position].expert_indices.tolist())
        others = resident - used
        choices = itertools.combinations(others, min(len(others), 2))
        return len(used - resident) + min(count_min_misses(position + 1, used.union(kept)) for kept in choices)

    assert simulate_miss_rates(trace, "belady", [4]) == [count_min_misses(0, frozenset()) / 32]


@pytest.mark.parametrize("policy", POLICIES)
def test_simulator_misses_exactly_as_the_engine_does(tmp_path, policy):
    trace = make_trace(tmp_path, make_random_steps(0, step_count=40, layer_count=3, expert_count=10, top_k=3))
    simulation = CacheSimulation([2] * 3, 10, 2 * 12, policy=policy)
    leased_steps = LeasedStepSimulation(simulation)
    for accesses in itertools.batched(trace.accesses, 3):
        assert leased_steps.run_step([access.expert_indices.tolist() for access in accesses])
    assert simulate_miss_rates(trace, policy, [12, 30]) == [simulation.compute_cache.counters.misses / 360, 30 / 360]


def test_belady_is_exact_for_a_looped_layer(tmp_path):
    steps = make_random_steps(0, step_count=20, layer_count=3, expert_count=8, top_k=2)
    one_access_per_step = [[expert_ids] for layers in steps for expert_ids in layers]
    expected = simulate_miss_rates(make_trace(tmp_path, one_access_per_step), "belady", [3, 5])
    assert simulate_miss_rates(make_trace(tmp_path, steps, order=[0, 0, 0]), "belady", [3, 5]) == expected


def test_prefill_fills_free_memory_but_is_not_counted_or_used_by_belady(tmp_path):
    steps = [("prefill", [0, 1, 2]), ("decode", [3]), ("prefill", [0]), ("decode", [1])]
    path = tmp_path / "trace"
    path.write_text("\n".join(json.dumps({"layers": [expert_ids], "phase": phase}) for phase, expert_ids in steps))
    assert simulate_miss_rates(read_trace(path), "belady", [2]) == [0.5]


def test_capacity_is_in_bytes_when_the_trace_has_sizes(tmp_path):
    trace = make_trace(tmp_path, [[[0], [], [0]]] * 5, sizes=[1, 0, 10])
    assert simulate_miss_rates(trace, "lru", [5, 10, 11]) == [1.0, 1.0, 0.2]
