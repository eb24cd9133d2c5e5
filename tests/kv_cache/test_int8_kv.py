"""int8 KV is close to float16, has its own pages, and gives the same bits in every tier and batch."""

import numpy as np
import pytest

from overspill import LLM
from overspill.builder.model_loader import plan_model
from overspill.errors import InputError
from tests.engine.test_kv_connector import assert_transfer_counts, connect_engines
from tests.support import tiny
from tests.support.gpu import generate_tokens
from tests.support.kv_leaks import assert_no_kv_leaks
from tests.support.model_variants import build_variant
from tests.support.speculation import UnreliableDrafter, install_drafter
from tests.support.tiny import generate_uncached, get_tokens_and_logprobs, make_prompt

pytestmark = pytest.mark.usefixtures("small_slabs")
INT8 = {"kv_dtype": "int8", "device": "cpu"}
PROMPT = make_prompt(315)  # Its reply crosses the end of a block.
INT8_CACHE_TYPES = {
    "gpt_oss": {"full", "window"},
    "deepseek_v3": {"latent"},
    "qwen4_moe": {"sparse"},
    "deepseek_v32": {"sparse"},
    "inkling2_loop": {"full", "window"},
}


@pytest.fixture(scope="module", params=INT8_CACHE_TYPES)
def family(request, tmp_path_factory):
    """A variant's directory, and its reply to `PROMPT` without drafts and with all KV in memory."""
    directory = tiny.save_safetensors(build_variant(request.param), tmp_path_factory.mktemp(request.param))
    with LLM(directory, threads=1, speculative="off", **INT8) as llm:
        int8_types = {spec.layer_type for spec in llm._kv.pool.specs if spec.kv_dtype == "int8"}
        assert int8_types == INT8_CACHE_TYPES[request.param]
        return directory, generate_uncached(llm, PROMPT)


def test_offload_batches_drafts_and_persisted_pages_are_bit_exact(family, cache_dir, monkeypatch):
    directory, expected = family
    install_drafter(monkeypatch, UnreliableDrafter()).sequences.append(PROMPT + expected[0])
    options = {"cache_dir": cache_dir, "persist": True, "speculative": "ngram", **INT8}
    with LLM(directory, kv_offload=0.75, prefill_chunk=50, threads=2, **options) as llm:
        reply, _ = generate_tokens(llm, [PROMPT, make_prompt(70, seed=1)], 12)
        stats = llm.stats()
        assert_no_kv_leaks(llm)
    assert get_tokens_and_logprobs(reply) == expected
    assert stats["kv"]["bytes_read"] > 0
    assert 0 < stats["speculation"]["accepted_tokens"] < stats["speculation"]["drafted_tokens"]
    with LLM(directory, **options) as llm:
        reply = generate_tokens(llm, PROMPT, 12)
    assert get_tokens_and_logprobs(reply) == expected
    assert reply.cached_tokens >= 256


@pytest.mark.parametrize("family", ["gpt_oss", "qwen4_moe"], indirect=True)
def test_swap_and_transfer_between_engines_are_bit_exact(family, steps):
    directory, expected = family
    streams = []
    with LLM(directory, kv_offload="layer", max_running=1, recovery="swap", **INT8) as llm:
        steps.callbacks[len(steps) + 4] = lambda: streams.append(llm.stream([1, 2], max_tokens=3, priority=-1))
        assert get_tokens_and_logprobs(generate_tokens(llm, PROMPT, 12)) == expected
        streams[0].reply()
        assert llm.stats()["kv"]["restored_tokens"] > len(PROMPT)
    with connect_engines(directory, **INT8) as (decoder, _):
        assert get_tokens_and_logprobs(generate_tokens(decoder, PROMPT, 12)) == expected
        assert_transfer_counts(decoder, received=1, fallbacks=0)


@pytest.mark.parametrize(
    ("family", "policy"),
    [("gpt_oss", "h2o"), ("gpt_oss", "window"), ("deepseek_v3", "window")],
    indirect=["family"],
    ids=str,
)
def test_token_eviction_is_bit_exact_and_close_to_float16(family, policy):
    directory, _ = family

    def score_prompt(**options):
        with LLM(directory, kv_budget=128, kv_policy=policy, **INT8 | options) as llm:
            reply = generate_tokens(llm, PROMPT, 6)
            assert llm.stats()["kv"]["evicted_tokens"] > 0
        return get_tokens_and_logprobs(reply)

    token_ids, logprobs = score_prompt()
    assert score_prompt(kv_offload="layer", prefill_chunk=50, threads=1) == (token_ids, logprobs)
    float16_token_ids, float16_logprobs = score_prompt(kv_dtype="f16")
    assert token_ids == float16_token_ids
    assert 0 < np.abs(np.subtract(logprobs, float16_logprobs)).max() < 0.1


def test_pages_and_workers_of_another_dtype_do_not_match(long_model, cache_dir):
    cached_token_counts = []
    compatibility_ids = []
    for kv_dtype in ("f16", "int8", "f16", "int8"):
        with LLM(long_model, cache_dir=cache_dir, persist=True, kv_dtype=kv_dtype) as llm:
            cached_token_counts.append(generate_tokens(llm, PROMPT, 1).cached_tokens)
            compatibility_ids.append(llm._compute_kv_compatibility_id())
    assert [count > 0 for count in cached_token_counts] == [False, False, True, True]
    assert len(set(compatibility_ids)) == 2


def test_plan_counts_elements_and_scales(long_model):
    """There are three layers, each with two KV heads of 16 dimensions."""
    assert plan_model(long_model, **INT8)["kv_bytes_per_token"] == 3 * 2 * (2 * 16 + 2 * 4)


def test_unknown_dtype_and_model_without_int8_caches_are_refused(long_model, tmp_path):
    with pytest.raises(InputError, match="kv_dtype must be f16 or int8, not 'q8_0'"):
        LLM(long_model, kv_dtype="q8_0")
    with pytest.raises(InputError, match="--kv-dtype int8 applies to none of this model's KV caches"):
        LLM(tiny.save_safetensors(build_variant("deepseek_v4"), tmp_path), **INT8)
