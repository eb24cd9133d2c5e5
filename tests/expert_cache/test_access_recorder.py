"""Draft steps reach the policy as the first accesses of the model's next step."""

import numpy as np
import pytest

from overspill.eviction.access_stats import AccessStats
from overspill.eviction.policies import POLICIES, create_policy
from overspill.expert_cache.access_recorder import AccessRecorder

EXPERTS_PER_LAYER = 8
LAYER_ORDER = [3, 4, 0, 1, 2]


def create_draft_policy(name):
    layer_indices = np.arange(len(LAYER_ORDER)).repeat(EXPERTS_PER_LAYER).tolist()
    return create_policy(name, AccessStats([1] * len(layer_indices), layer_indices, 0, LAYER_ORDER, 3))


@pytest.mark.parametrize("is_leased", [False, True])
@pytest.mark.parametrize("name", POLICIES)
def test_policy_receives_the_union_of_the_draft_steps(name, is_leased):
    rng = np.random.default_rng(0)
    policy = create_draft_policy(name)
    expected_policy = create_draft_policy(name)
    recorder = AccessRecorder(policy)

    def run_step(layer_indices):
        accesses = [np.sort(rng.choice(EXPERTS_PER_LAYER, 2, False)) + EXPERTS_PER_LAYER * i for i in layer_indices]
        if is_leased:
            recorder.record_decode_step(np.concatenate(accesses), list(range(0, 2 * len(accesses) + 1, 2)))
        else:
            for access in accesses:
                recorder.record_access(access, None)
        return accesses

    for step_index in range(30):
        clock = policy.ledger.clock
        recorder.record_access(np.array([3 * EXPERTS_PER_LAYER]), np.ones(1))  # The drafter's prefill.
        draft_steps = [run_step([3, 4]) for _ in range(step_index % 4)]
        assert policy.ledger.clock == clock
        for access in [*map(np.unique, zip(*draft_steps, strict=True)), *run_step([0, 1, 2])]:
            expected_policy.record_access(access)
        assert policy.ledger.clock == expected_policy.ledger.clock == (step_index + 1) * len(LAYER_ORDER) - 1
        np.testing.assert_array_equal(policy.ledger.last_use, expected_policy.ledger.last_use)
        np.testing.assert_array_equal(policy.score_step(), expected_policy.score_step())
