"""Sampling distributions, penalties and the validation of sampling options."""

import numpy as np
import pytest
import torch
import transformers

from overspill.config.load import LoadOptions
from overspill.config.sampling import SamplingParams
from overspill.engine.sampler import Sampler, _select_top_p
from overspill.errors import InputError

LOGITS = np.random.default_rng(0).normal(0, 2, 40).astype(np.float32)
WARPER_CLASSES = {
    "temperature": transformers.TemperatureLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
}


@pytest.mark.parametrize(
    "filters", [{}, {"top_k": 3}, {"top_p": 0.6}, {"min_p": 0.3}, {"top_k": 12, "top_p": 0.8, "min_p": 0.1}], ids=str
)
def test_sampled_distribution_matches_transformers(filters):
    options = {"temperature": 1.7, **filters}
    scores = torch.tensor(LOGITS[None])
    for name, value in options.items():
        scores = WARPER_CLASSES[name](value)(None, scores)
    expected = scores.softmax(-1)[0].numpy()

    sampler = Sampler(SamplingParams(seed=0, **options), [])
    token_ids = [sampler.sample_token(LOGITS).token_id for _ in range(5000)]
    frequencies = np.bincount(token_ids, minlength=len(LOGITS)) / len(token_ids)
    assert not frequencies[expected == 0].any()
    np.testing.assert_allclose(frequencies, expected, atol=0.02)


@pytest.mark.parametrize("seed", range(20))
def test_top_p_selects_the_shortest_prefix_of_the_sorted_weights(seed):
    generator = np.random.default_rng(seed)
    weights = np.exp(-generator.integers(0, 3 + seed, 500)).astype(np.float32)
    top_p = generator.random()
    descending_order = np.argsort(-weights, kind="stable")
    kept_count = weights[descending_order].cumsum(dtype=float).searchsorted(top_p * weights.sum(dtype=float)) + 1
    assert _select_top_p(weights, top_p).tolist() == sorted(descending_order[:kept_count].tolist())


def test_top_p_can_keep_thousands_of_tokens():
    logits = -np.arange(6000, dtype=np.float32) * 1e-6
    sampler = Sampler(SamplingParams(temperature=1, top_p=0.5, seed=0), [])
    assert 2800 < max(sampler.sample_token(logits).token_id for _ in range(200)) < 3000


@pytest.mark.parametrize(
    ("penalty", "expected_ids"),
    [
        ({}, [0, 0, 0, 0, 0]),
        ({"repetition_penalty": 2.0}, [1, 2, 0, 0, 0]),
        ({"presence_penalty": 1.5}, [0, 1, 0, 0, 0]),
        ({"frequency_penalty": 0.7}, [0, 0, 1, 0, 1]),
    ],
)
def test_penalties_change_the_tokens_but_not_the_log_probabilities(penalty, expected_ids):
    logits = np.array([4, 3, 2.1], np.float32)
    logprobs = torch.tensor(logits).log_softmax(0).tolist()
    sampler = Sampler(SamplingParams(top_logprobs=2, **penalty), [0])
    tokens = [sampler.sample_token(logits) for _ in expected_ids]
    assert [token.token_id for token in tokens] == expected_ids
    expected_logprobs = [logprobs[token_id] for token_id in expected_ids]
    assert [token.logprob for token in tokens] == pytest.approx(expected_logprobs, abs=1e-6)
    assert tokens[-1].top_logprobs == pytest.approx({0: logprobs[0], 1: logprobs[1]}, abs=1e-6)


@pytest.mark.parametrize(
    "options", [{"temperature": 1e-40}, {"temperature": 1, "top_p": 0}, {"temperature": 1, "min_p": 1}]
)
def test_extreme_options_are_greedy(options):
    assert Sampler(SamplingParams(**options), []).sample_token(LOGITS).token_id == LOGITS.argmax()


@pytest.mark.parametrize(
    ("options_class", "options"),
    [
        *((SamplingParams, {"temperature": value}) for value in (-1, float("nan"), "1", True)),
        *((SamplingParams, {"max_tokens": value}) for value in (0, 1.5, 10**400)),
        *((SamplingParams, {"stop": value}) for value in ("", [3], 3, ["x"] * 65)),
        (SamplingParams, {"ignore_eos": "no"}),
        (SamplingParams, {"temprature": 1}),
        (LoadOptions, {"threads": 0}),
    ],
)
def test_error_names_the_invalid_option(options_class, options):
    (option_name,) = options
    with pytest.raises(InputError, match=option_name):
        options_class.from_dict(options)
