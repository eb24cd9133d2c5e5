"""The built-in eviction policies, and loading a policy by name."""

import numpy as np
import pytest

from overspill import Policy
from overspill.errors import InputError
from overspill.eviction.access_stats import AccessStats
from overspill.eviction.policies import DEFAULT_POLICY, POLICIES, create_policy
from overspill.expert_cache.simulator import simulate_miss_rates
from overspill.expert_cache.trace import LayerAccess, RoutingTrace

ALL_KEYS = np.arange(4)
ACCESSES = ([0], [2], [0], [2], [0], [3], [1], [3])  # Gives uses 3, 1, 2, 2 and ages 1.5, 0.5, 2, 0.


class MostRecentPolicy(Policy):
    def __init__(self, ledger, sign=-1):
        super().__init__(ledger)
        self.sign = sign

    def score(self, keys):
        return self.sign * self.ledger.age(keys)


def make_policy(choice, accesses=()):
    """Return a policy that has seen `accesses`. There are two layers of two experts, of 10 and of 20 bytes."""
    policy = create_policy(choice, AccessStats([10, 10, 20, 20], [0, 0, 1, 1]))
    for keys in accesses:
        policy.record_access(np.array(keys))
    return policy


def make_one_layer_trace(steps, expert_count):
    return RoutingTrace([1] * expert_count, [0] * expert_count, [LayerAccess(np.array(keys), None) for keys in steps])


def test_hybrid_scores_uses_over_one_plus_age():
    assert (-make_policy("hybrid", ACCESSES).score(ALL_KEYS)).tolist() == [3 / 2.5, 1 / 1.5, 2 / 3, 2]


def test_weighted_follows_its_formula_and_settings():
    policy = make_policy("weighted:alpha=2, beta=0.5,gamma=0.01,delta=3,window=2,t0=0.5,t1:1=0", ACCESSES)
    window_uses = np.array([1, 1, 0, 2])
    ages = np.array([1.5, 0.5, 2, 0])
    sizes = np.array([10, 10, 20, 20])
    t_values = np.array([0.5, 0.5, 1, 0])
    expected = 2 / (window_uses + 1) + 0.5 * ages + 0.01 * sizes + 3 * t_values
    np.testing.assert_allclose(policy.score(ALL_KEYS), expected)


def test_weighted_discards_the_history_of_a_reset_key():
    policy = make_policy("weighted:beta=0,delta=0,gamma=1,window=2", [[0], [0]])
    policy.reset_key(0)
    policy.ledger.size_bytes[0] = 7
    for keys in ([1], [1], [0]):
        policy.record_access(np.array(keys))
    assert policy.score(ALL_KEYS[:1]).tolist() == [1 / (1 + 1) + 7]


@pytest.mark.parametrize(
    ("choice", "expected_victim"),
    [
        ("LRU", 2),
        ("lfu", 1),
        (MostRecentPolicy, 3),
        (f"{__name__}:MostRecentPolicy", 3),
        (f"{__name__}:MostRecentPolicy:sign=1", 2),
    ],
)
def test_highest_score_is_evicted_first(choice, expected_victim):
    assert make_policy(choice, ACCESSES).select_victims(ALL_KEYS, 1).tolist() == [expected_victim]


@pytest.mark.parametrize("name", POLICIES)
def test_every_policy_adapts_when_the_working_set_changes(name):
    rng = np.random.default_rng(0)
    steps = [offset + np.sort(rng.choice(8, 3, replace=False)) for offset in [0] * 300 + [8] * 900]

    def count_missed_steps(prefix):
        return simulate_miss_rates(make_one_layer_trace(prefix, 16), name, [8])[0] * len(prefix)

    assert count_missed_steps(steps) - count_missed_steps(steps[:-100]) < 1


def test_default_policy_learns_a_cycle_on_which_lru_always_misses():
    trace = make_one_layer_trace([[key] for key in list(range(6)) * 50], 6)
    rates = {name: simulate_miss_rates(trace, name, [4])[0] for name in (DEFAULT_POLICY, "lru", "belady")}
    assert rates["belady"] <= rates[DEFAULT_POLICY] < 0.7
    assert rates["lru"] > 0.99


def test_default_policy_ranks_by_prefill_before_any_decode():
    policy = make_policy(DEFAULT_POLICY)
    policy.record_access(np.array([0, 1]), np.array([0.9, 0.1]))
    assert policy.select_victims(np.array([0, 1]), 2).tolist() == [1, 0]


def test_next_use_scores_do_not_depend_on_batching_of_layers():
    rng = np.random.default_rng(0)
    moe_layers = [0, 1, 2, 4, 5]
    layer_indices = np.repeat(moe_layers, [6, 6, 6, 6, 9])
    all_keys = np.arange(len(layer_indices))
    batched_policy = create_policy("next-use", AccessStats([1] * len(all_keys), layer_indices.tolist()))
    eager_policy = create_policy("next-use", AccessStats([1] * len(all_keys), layer_indices.tolist()))
    for layer_index in moe_layers * 20:
        keys = np.sort(rng.choice(all_keys[layer_indices == layer_index], rng.integers(1, 4), replace=False))
        batched_policy.record_access(keys)
        eager_policy.record_access(keys)
        expected = eager_policy.score(all_keys)  # Scoring processes the pending access at once.
    assert batched_policy.score(all_keys).tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ("fifo", "no policy 'fifo'.*lru"),
        ("fifo:size=1", "no policy 'fifo'"),
        ("lru:window=3", "window"),
        ("weighted:alpah=2", "alpah"),
        ("weighted:alpha", "NAME=NUMBER"),
        ("weighted:alpha=nan", "NAME=NUMBER"),
        ("weighted:window=0", "window"),
        ("weighted:t9=0", "layer 9 has no experts"),
        ("weighted:t0:2=0", "experts 0 to 1"),
        ("weighted:t1-0=0", "backwards"),
        ("absent_module:CustomPolicy", "cannot import"),
        ("os:getcwd", "not a subclass"),
        (3, "cannot create"),
    ],
)
def test_invalid_policy_is_refused_with_its_cause(choice, message):
    with pytest.raises(InputError, match=message):
        make_policy(choice)


def test_nan_score_raises_an_error_that_names_the_policy():
    policy = make_policy(lambda ledger: MostRecentPolicy(ledger, float("nan")))
    with pytest.raises(InputError, match="MostRecentPolicy"):
        policy.select_victims(ALL_KEYS, 1)


def test_clock_follows_the_passes_of_a_loop():
    access_stats = AccessStats([1] * 4, [0, 1, 2, 3], layer_order=[0, 1, 2, 1, 2, 3])
    ticks_until_run = []
    for key in (0, 1, 2, 1, 2, 3):
        access_stats.advance_clock(np.array([key]))
        access_stats.record_use(np.array([key]))
        ticks_until_run.append(access_stats.turns_until(ALL_KEYS).tolist())
    assert ticks_until_run == [[6, 1, 2, 5], [5, 2, 1, 4], [4, 1, 2, 3], [3, 4, 1, 2], [2, 3, 4, 1], [1, 2, 3, 6]]
    assert (access_stats.age(ALL_KEYS) * 6).round().tolist() == [5, 2, 1, 0]


def test_next_use_keeps_an_expert_that_the_next_pass_needs():
    policy = create_policy("next-use", AccessStats([1] * 4, [0, 1, 2, 3], layer_order=[0, 1, 2, 1, 2, 3]))
    for key in [0, 1, 2, 1, 2, 3] * 20 + [0, 1, 2]:
        policy.record_access(np.array([key]))
    assert policy.select_victims(ALL_KEYS, 4).tolist() == [0, 3, 2, 1]


@pytest.mark.parametrize(
    ("layer_indices", "layer_order"),
    [([0, 1, 2], None), ([1, 3], None), ([0, 1, 2], [0, 1, 2, 1, 2])],
    ids=["sequential", "dense layers", "looped"],
)
def test_recording_a_step_equals_recording_its_accesses(layer_indices, layer_order):
    rng = np.random.default_rng(0)
    key_layers = np.repeat(layer_indices, 8).tolist()
    by_step, by_access = (
        create_policy("next-use", AccessStats([1] * len(key_layers), key_layers, 0, layer_order)) for _ in range(2)
    )
    for _ in range(40):
        layers = (layer_order or layer_indices)[: rng.choice([1, 9, 9, 9])]  # Some steps fail after their first layer.
        accesses = [8 * layer_indices.index(layer) + np.sort(rng.choice(8, 3, replace=False)) for layer in layers]
        by_step.record_decode_step(np.concatenate(accesses), list(range(0, 3 * len(accesses) + 1, 3)))
        for keys in accesses:
            by_access.record_access(keys)
        assert by_step.ledger.clock == by_access.ledger.clock
        assert np.array_equal(by_step.ledger.last_use, by_access.ledger.last_use)
        assert np.array_equal(by_step.ledger.uses, by_access.ledger.uses)
        all_keys = np.arange(len(key_layers))
        assert np.array_equal(by_step.score(all_keys), by_access.score(all_keys))
