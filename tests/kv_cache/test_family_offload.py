"""Families with several caches per layer are bit-identical under offload, prefix reuse, preemption and transfer."""

import pytest

from overspill import LLM
from overspill.backends.specs.kv_cache import BLOCK_TOKENS
from overspill.errors import InputError
from overspill.kv_cache.memory_estimator import KvMemoryEstimator
from tests.engine.test_kv_connector import assert_transfer_counts, connect_engines
from tests.support import tiny
from tests.support.gpu import assert_same_output, generate_tokens, load_on_gpu
from tests.support.kv_leaks import assert_no_kv_leaks
from tests.support.model_variants import build_variant
from tests.support.polling import wait_until
from tests.support.tiny import generate_uncached, get_tokens_and_logprobs, make_prompt
from tests.support.variants import deepseek_v4, glm, inkling, qwen4

pytestmark = pytest.mark.usefixtures("small_slabs")
VARIANT_NAMES = [name for module in (qwen4, glm, deepseek_v4, inkling) for name in module.VARIANTS]
CONTEXT_TOKENS = 4096
PROMPT = make_prompt(315)  # Its reply crosses the end of a block, which is also the end of a group of every size.


@pytest.fixture(scope="module", params=VARIANT_NAMES)
def family(request, tmp_path_factory):
    """A variant's directory, and its LLM with all KV in memory."""
    model = build_variant(request.param, max_position_embeddings=CONTEXT_TOKENS)
    directory = tiny.save_safetensors(model, tmp_path_factory.mktemp(request.param))
    with LLM(directory, threads=1, device="cpu") as llm:
        yield directory, llm


def is_sparse(llm):
    return any(spec.selection for spec in llm._kv.pool.specs)


def assert_rows_were_read(llm):
    assert llm.stats()["kv"]["groups_read" if is_sparse(llm) else "bytes_read"] > 0


def assert_matches_reference(reply, reference_llm, prompt):
    assert get_tokens_and_logprobs(reply) == generate_uncached(reference_llm, prompt, len(reply.token_ids))


def generate_two_replies(llm, prompt):
    """Sample as the server does for `n=2`, with seeds 0 and 1."""
    sampling = {"max_tokens": 6, "ignore_eos": True, "temperature": 1, "seed": 0}
    requests = llm.prepare_requests([prompt], sampling, chat=False, count=2)
    llm.submit_requests(requests[:1])
    wait_until(lambda: all(request.has_ended for request in requests))
    return [request.get_reply() for request in requests]


def test_offloaded_batch_forks_and_persisted_prefixes_are_bit_exact(family, cache_dir):
    directory, reference_llm = family
    options = {"cache_dir": cache_dir, "persist": True}
    forked_prompt = make_prompt(202, seed=2)
    prompts = [PROMPT, make_prompt(5), make_prompt(127, seed=1)]
    with LLM(directory, kv_offload=0.75, prefill_chunk=50, **options) as llm:
        replies = generate_tokens(llm, prompts, 12)
        assert_rows_were_read(llm)
        forked_replies = generate_two_replies(llm, forked_prompt)
        second_prompt = [*PROMPT, *replies[0].token_ids, 7]
        second_reply = generate_tokens(llm, second_prompt, 5)
        assert_no_kv_leaks(llm)
    third_prompt = [*second_prompt, *second_reply.token_ids, 8]
    with LLM(directory, kv_offload="layer", **options) as llm:
        third_reply = generate_tokens(llm, third_prompt, 5)
        assert_rows_were_read(llm)

    all_prompts = [*prompts, second_prompt, third_prompt]
    for prompt, reply in zip(all_prompts, [*replies, second_reply, third_reply], strict=True):
        assert_matches_reference(reply, reference_llm, prompt)
    assert second_reply.cached_tokens == len(second_prompt) - 2
    assert third_reply.cached_tokens == len(third_prompt) - 2
    for seed, reply in enumerate(forked_replies):
        expected = generate_uncached(reference_llm, forked_prompt, 6, temperature=1, seed=seed)
        assert get_tokens_and_logprobs(reply) == expected
    assert forked_replies[1].cached_tokens == len(forked_prompt) - 1


@pytest.mark.parametrize("kv_offload", ["auto", "layer"])
def test_preempted_request_is_restored_exactly(family, steps, kv_offload):
    directory, reference_llm = family
    urgent_prompt = make_prompt(70, seed=1)
    streams = []
    with LLM(directory, kv_offload=kv_offload, max_running=1, recovery="swap") as llm:
        steps.callbacks[4] = lambda: streams.append(llm.stream(urgent_prompt, max_tokens=3, priority=-1))
        reply = llm.stream(PROMPT, max_tokens=12, ignore_eos=True).reply()
        streams[0].reply()
        kv_stats = llm.stats()["kv"]
        assert_no_kv_leaks(llm)
    assert_matches_reference(reply, reference_llm, PROMPT)
    assert kv_stats["restored_tokens"] > len(PROMPT)
    assert kv_stats["recomputed_tokens"] == 0


def test_offloaded_kv_is_transferred_exactly_between_engines(family):
    directory, reference_llm = family
    with connect_engines(directory, kv_offload=0.75) as (decoder, _):
        assert_matches_reference(generate_tokens(decoder, PROMPT, 12), reference_llm, PROMPT)
        assert_transfer_counts(decoder, received=1, fallbacks=0)
        assert_rows_were_read(decoder)


@pytest.mark.parametrize("family", ["qwen4_moe"], indirect=True)
def test_long_context_runs_within_kv_memory_that_grows_with_its_index(family):
    directory, reference_llm = family
    prompt = make_prompt(4000)
    estimator = reference_llm._kv._estimator
    sparse_bytes = len(prompt) // BLOCK_TOKENS * estimator.offloadable_block_bytes
    kv_memory_bytes = estimator.estimate_resident_bytes([len(prompt)]) - sparse_bytes // 2
    with LLM(directory, kv_memory=kv_memory_bytes) as llm:
        reply = generate_tokens(llm, prompt, 40)
        kv_stats = llm.stats()["kv"]
        min_bytes = llm._kv._estimator.estimate_min_bytes
        assert min_bytes(CONTEXT_TOKENS) > min_bytes(CONTEXT_TOKENS // 2)
        assert_no_kv_leaks(llm)
    assert_matches_reference(reply, reference_llm, prompt)
    assert kv_stats["groups_read"] > 0
    assert kv_stats["group_hits"] > 0
    assert kv_stats["peak_bytes"] <= kv_memory_bytes


@pytest.mark.parametrize("family", ["qwen4_moe"], indirect=True)
def test_token_eviction_is_refused_for_sparse_attention(family):
    directory, _ = family
    with pytest.raises(InputError, match="--kv-budget cannot evict tokens"):
        LLM(directory, kv_budget=128)


@pytest.mark.usefixtures("fast_gpu")
def test_gpu_reads_selected_rows_from_ram_and_disk(tmp_path, monkeypatch):
    # The first layer's block is offloaded to RAM, and the second's to disk.
    monkeypatch.setattr(KvMemoryEstimator, "count_host_extents", lambda estimator, size_bytes: 1)
    layer_types = ["full_attention", "full_attention"]
    model = build_variant("qwen4", num_hidden_layers=2, layer_types=layer_types, ple_layer_ids=[])
    directory = tiny.save_safetensors(model, tmp_path)
    prompt = make_prompt(67)
    with LLM(directory, device="cpu") as cpu_llm:
        expected = generate_tokens(cpu_llm, prompt, 2)
    with load_on_gpu(directory, kv_offload="layer", context=128, prefill_chunk=64) as llm:
        assert_same_output(generate_tokens(llm, prompt, 2), expected)
        assert 0 < llm.stats()["kv"]["groups_read"] <= 4  # One layer's selection.
