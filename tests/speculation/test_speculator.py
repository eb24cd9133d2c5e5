"""The choice of depth, in simulated steps whose durations are those of the cost model."""

import random
from typing import NamedTuple

import pytest

from overspill.expert_cache.stats import TierMisses
from overspill.kv_cache.read_sizes import KvReadSizes
from overspill.speculation.cost_model import ModelWork, StepCalibration, StepCostModel
from overspill.speculation.drafter import MAX_DRAFT_TOKENS, Drafter, DraftToken, DraftWork
from overspill.speculation.speculator import DecodeSequence, Speculator

NO_READS = KvReadSizes(0, 0, 0)
WORK = ModelWork(weight_bytes=10**9, layer_count=40, expert_bytes=10**6, state_bytes=0)
HEAD_WORK = DraftWork(weight_bytes=10**8, layer_count=1)


class RateDrafter(Drafter):
    """Every sequence consists of zeros. Each draft is right with probability `rate`."""

    def __init__(self, rate, work=None, level=5):
        self.rate = rate
        self.work = work or DraftWork()
        self.call_count = 0
        self._level = level
        self._rng = random.Random(0)

    def draft_tokens(self, sequences):
        self.call_count += 1
        return [DraftToken(int(self._rng.random() >= self.rate), self._level) for _ in sequences]

    def remove_sequence(self, sequence_id):
        pass


class Run(NamedTuple):
    speedup: float
    depths: list[int]


def make_cost_model(token_cost, disk_s_per_byte=1e-9):
    """Each further token costs `token_cost` of a step of one."""
    return StepCostModel(StepCalibration([1, 2], [0.03, 0.03 * (1 + token_cost)], 1e-10, disk_s_per_byte, 0), WORK)


def simulate(drafters, cost_model, step_count=600, kv_reads=NO_READS, speculator=None):
    speculator = speculator or Speculator(drafters, cost_model)
    durations_s = cost_model.estimate_durations([kv_reads], MAX_DRAFT_TOKENS)
    token_ids = []
    depths = []
    for _ in range(step_count):
        (drafts,) = speculator.select_drafts([DecodeSequence(0, token_ids, MAX_DRAFT_TOKENS, kv_reads)], 31)
        token_ids += [0] * (1 + [*drafts, 1].index(1))
        depths.append(len(drafts))
    speculator.remove_sequence(0)
    total_s = sum(durations_s[depth] for depth in depths)
    total_s += sum(drafter.call_count * cost_model.estimate_draft_s(drafter.work) for drafter in drafters)
    return Run(len(token_ids) * durations_s[0] / total_s, depths)


def compute_best_speedup(rate, token_cost):
    return max(sum(rate**index for index in range(depth + 1)) / (1 + depth * token_cost) for depth in range(16))


@pytest.mark.parametrize("work", [DraftWork(), HEAD_WORK], ids=["free", "head"])
@pytest.mark.parametrize("token_cost", [0.05, 0.3, 0.6, 0.95])
@pytest.mark.parametrize("rate", [0, 0.3, 0.6, 0.75, 0.95])
def test_speed_is_near_that_of_the_best_fixed_depth_and_never_much_below_no_drafts(rate, token_cost, work):
    cost_model = make_cost_model(token_cost)
    speedup = simulate([RateDrafter(rate, work)], cost_model).speedup
    best_speedup = compute_best_speedup(rate, token_cost + cost_model.estimate_draft_s(work) / 0.03)
    assert speedup >= max(0.97, 0.9 * best_speedup)


def test_expected_misses_lower_the_depth_to_zero():
    cost_model = make_cost_model(0.1, disk_s_per_byte=2e-9)
    assert min(simulate([RateDrafter(0.6)], cost_model).depths) > 0
    cost_model.record_misses(1, TierMisses(0, 0), TierMisses(miss_count=80, expert_count=5000))
    assert set(simulate([RateDrafter(0.6)], cost_model).depths) == {0}
    assert simulate([RateDrafter(0.99)], cost_model).speedup > 1.1


def test_streamed_kv_makes_drafts_pay_and_attention_makes_them_dearer():
    def count_drafts(token_cost, kv_reads):
        return sum(simulate([RateDrafter(0.6)], make_cost_model(token_cost), kv_reads=kv_reads).depths)

    assert count_drafts(0.9, NO_READS) == 0 < count_drafts(0.9, KvReadSizes(0, 0, 10**9))
    assert count_drafts(0.1, KvReadSizes(10**10, 0, 0)) == 0 < count_drafts(0.1, NO_READS)


def test_stopped_drafter_resumes_when_it_becomes_right():
    drafter = RateDrafter(0, HEAD_WORK)
    cost_model = make_cost_model(0.3)
    speculator = Speculator([drafter], cost_model)
    simulate([drafter], cost_model, speculator=speculator)
    assert drafter.call_count < 40
    drafter.rate = 0.9
    assert min(simulate([drafter], cost_model, speculator=speculator).depths[-100:]) > 0


@pytest.mark.parametrize(("free_rate", "uses_head"), [(0.1, True), (1, False)])
def test_head_runs_only_while_it_beats_the_free_drafter(free_rate, uses_head):
    head = RateDrafter(0.8, HEAD_WORK)
    run = simulate([RateDrafter(free_rate), head], make_cost_model(0.1))
    assert run.speedup > 1.6
    assert (head.call_count > 100) == uses_head


def test_drafts_respect_each_sequences_limit_and_the_total():
    speculator = Speculator([RateDrafter(1, level=7)], make_cost_model(0.001))
    sequences = [DecodeSequence(index, [0], limit, NO_READS) for index, limit in enumerate((0, 2, 15, 15))]
    assert list(map(len, speculator.select_drafts(sequences, 10))) == [0, 2, 4, 4]


def test_decisions_are_reproducible():
    first, second = (simulate([RateDrafter(0.7, HEAD_WORK)], make_cost_model(0.2)) for _ in range(2))
    assert first == second
    assert len(set(first.depths)) > 1
