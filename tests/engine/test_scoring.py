"""Prompt log-probabilities, tokenizing, and the options that end a reply."""

import pytest

from overspill import LLM
from overspill.engine import score_cache
from overspill.errors import ContextError, InputError
from tests.support import tiny


def test_scores_match_transformers(granite, moe_directory):
    prompt = tiny.make_prompt(40)
    logprobs = tiny.compute_reference_logprobs(granite, prompt)
    with LLM(moe_directory, device="cpu") as llm:
        assert llm.score(prompt) == pytest.approx(logprobs[range(39), prompt[1:]].tolist(), abs=0.01)
        assert llm.score([prompt[:1], prompt[:3]]) == [[], llm.score(prompt)[:2]]


def test_scores_are_those_of_generation_whatever_is_cached_or_preempted(state_variant, steps):
    directory, reference_llm = state_variant
    prompt = tiny.make_prompt(150)
    expected = reference_llm.generate(prompt, max_tokens=60, ignore_eos=True, top_logprobs=2, cache=False)
    token_ids = prompt + expected.token_ids
    expected_scores = reference_llm.score(token_ids, cache=False)
    assert expected_scores[-60:] == expected.logprobs

    with LLM(directory, device="cpu", prefill_chunk=48, max_running=1) as llm:
        # A higher priority preempts the scoring, and caches a prefix beyond what has been scored.
        streams = []
        steps.callbacks[len(steps) + 1] = lambda: streams.append(llm.stream(token_ids, max_tokens=1, priority=-1))
        assert llm.score(token_ids) == expected_scores
        assert llm.stats()["kv"]["preemptions"] == 1

        llm.generate(prompt[:140], max_tokens=1)
        reply = llm.generate(token_ids, max_tokens=1, scored_tokens=60, top_logprobs=2)
    assert (reply.prompt_logprobs, reply.prompt_top_logprobs) == (expected.logprobs, expected.top_logprobs)
    assert 128 <= reply.cached_tokens < 150


@pytest.mark.parametrize("top_count", [0, 3])
def test_scored_prompts_share_a_prefix_within_a_tenant(reference_llm, top_count):
    def score(token_ids, **sampling):
        reply = reference_llm.generate(token_ids, max_tokens=1, scored_tokens=999, top_logprobs=top_count, **sampling)
        return reply.cached_tokens, (reply.prompt_logprobs, reply.prompt_top_logprobs, reply.logprobs)

    first_prompt = tiny.make_prompt(200, seed=77)
    assert score(first_prompt)[0] == 0
    # A block's last position scores the token after the block, so that token must be shared too.
    for shared_length, expected_cached_count in ((199, 192), (129, 128), (128, 64)):
        prompt = first_prompt[:shared_length] + [0] * 9
        assert score(prompt) == (expected_cached_count, score(prompt, cache=False)[1])
    assert score(first_prompt, tenant="other")[0] == 0


def test_score_cache_evicts_the_end_of_a_prompt_first(monkeypatch):
    monkeypatch.setattr(score_cache, "MAX_SCORE_CACHE_BYTES", 2000)
    cache = score_cache.ScoreCache()
    token_ids = list(range(300))
    logprobs = [-index / 7 for index in range(299)]
    cache.store_scores("", token_ids, score_cache.PromptScores(0, logprobs))
    loaded_scores = score_cache.PromptScores(0)
    cache.load_scores("", token_ids, loaded_scores)
    assert loaded_scores.logprobs == logprobs[:128]


def test_tokenize_gives_the_prompt_that_runs(reference_llm, steps):
    messages = [{"role": "user", "content": "ab <end>"}]
    tools = [{"type": "function", "function": {"name": "f"}}]
    reference_llm.chat(messages, tools=tools, max_tokens=1, cache=False)
    run_ids = [token_id for step in steps for _, token_ids in step for token_id in token_ids]
    assert reference_llm.tokenize(messages, tools=tools) == run_ids
    assert reference_llm.detokenize(reference_llm.tokenize("é<end>" * 500)) == "é<end>" * 500
    assert reference_llm.tokenize("") == []
    with pytest.raises(InputError, match="list of integers"):
        reference_llm.detokenize("text")


@pytest.mark.parametrize(
    ("prompt", "expected_length"), [("x" * 512, "512"), ([1] * 9000, "9000"), ("x" * 9000, "at least 2048")]
)
def test_context_error_gives_the_prompts_length(reference_llm, prompt, expected_length):
    with pytest.raises(ContextError, match=f"prompt of {expected_length} tokens .* context of 512"):
        reference_llm.generate(prompt)


def test_stop_token_ids_end_a_reply_after_min_tokens(reference_llm):
    sampling = {"stop_token_ids": [70], "logit_bias": {70: 100}, "ignore_eos": True}
    reply = reference_llm.generate("a", **sampling)
    assert (reply.token_ids, reply.text, reply.finish_reason) == ([70], "", "stop")
    assert reference_llm.generate("a", min_tokens=3, **sampling).token_ids.index(70) == 3
