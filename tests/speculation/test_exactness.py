"""With a drafter that is randomly right and wrong, every output has the same bits as without, and no block leaks."""

import random

import numpy as np
import pytest

from overspill import LLM
from overspill.backends.cpu.backend import CpuBackend
from overspill.errors import CheckpointError
from tests.kv_cache.test_preemption import estimate_kv_bytes
from tests.support import tiny
from tests.support.gpu import assert_same_output, generate_tokens, load_on_gpu
from tests.support.kv_leaks import assert_no_kv_leaks
from tests.support.model_variants import build_variant, rewrite_checkpoint
from tests.support.speculation import UnreliableDrafter, install_drafter
from tests.support.tiny import make_prompt

pytestmark = pytest.mark.usefixtures("small_slabs")
# Full, window, latent, recurrent, sparse and compressed caches, n-gram tables, and looped layers.
VARIANT_NAMES = ["gpt_oss", "deepseek_v3", "qwen3_5_moe", "qwen4_moe", "glm5_next", "deepseek_v4", "inkling2_loop"]
SCHEMA = {"type": "array", "items": {"enum": ["red", "green"]}, "minItems": 6, "maxItems": 9}
SAMPLINGS = [
    {"temperature": 0},
    {"temperature": 1.2, "top_p": 0.9},
    {"temperature": 0, "repetition_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": 0.2},
    {"temperature": 1, "json_schema": SCHEMA, "ignore_eos": False},
    {"temperature": 1, "stop": ["q", "Z"], "min_tokens": 5, "ignore_eos": False},
]


@pytest.fixture(scope="module", params=VARIANT_NAMES)
def directory(request, tmp_path_factory):
    model = build_variant(request.param, max_position_embeddings=4096)
    return tiny.save_safetensors(model, tmp_path_factory.mktemp(request.param))


def make_cases(rng, count, max_prompt_tokens=200):
    """Return (prompt, sampling options) pairs."""
    cases = []
    for index in range(count):
        sampling = {"max_tokens": rng.randint(30, 80), "seed": index, "ignore_eos": True} | SAMPLINGS[index % 5]
        cases.append((make_prompt(rng.randint(1, max_prompt_tokens), seed=rng.randrange(10**6)), sampling))
    return cases


def describe_reply(reply):
    return reply.token_ids, reply.logprobs, reply.text, reply.finish_reason


def generate_together(llm, cases):
    requests = [request for prompt, options in cases for request in llm.prepare_requests([prompt], options, chat=False)]
    llm.submit_requests(requests)
    return [request.get_reply() for request in requests]


def assert_speculation_is_exact(path, monkeypatch, cases, reference_options=None, **options):
    """Run `cases`, and then each one's continuation, which reuses what the first run has cached. Return the stats."""
    with LLM(path, device="cpu", threads=1, speculative="off", **reference_options or {}) as reference_llm:
        expected = [reference_llm.generate(prompt, **sampling) for prompt, sampling in cases]
        continuations = [
            ([*prompt, *reply.token_ids, 7], sampling | {"max_tokens": 8})
            for (prompt, sampling), reply in zip(cases, expected, strict=True)
        ]
        expected += [reference_llm.generate(prompt, cache=False, **sampling) for prompt, sampling in continuations]
    drafter = install_drafter(monkeypatch, UnreliableDrafter())
    drafter.sequences = [
        prompt + reply.token_ids for (prompt, _), reply in zip(cases + continuations, expected, strict=True)
    ]
    llm = LLM(path, device="cpu", **(reference_options or {}) | options)
    actual = generate_together(llm, cases) + generate_together(llm, continuations)
    stats = llm.stats()
    assert_no_kv_leaks(llm)
    assert list(map(describe_reply, actual)) == list(map(describe_reply, expected))
    assert not drafter.live_sequence_ids
    return stats


def assert_some_drafts_were_accepted(stats):
    assert 0 < stats["speculation"]["accepted_tokens"] < stats["speculation"]["drafted_tokens"]


def test_batches_and_cached_prefixes(directory, monkeypatch):
    stats = assert_speculation_is_exact(directory, monkeypatch, make_cases(random.Random(1), 5), max_running=3)
    assert_some_drafts_were_accepted(stats)
    assert stats["kv"]["cached_tokens"] > 0


def test_offloaded_kv(directory, monkeypatch):
    cases = make_cases(random.Random(2), 2, max_prompt_tokens=400)
    stats = assert_speculation_is_exact(directory, monkeypatch, cases, kv_offload=0.75)
    assert_some_drafts_were_accepted(stats)
    assert stats["kv"]["bytes_read"] > 0


@pytest.mark.parametrize("recovery", ["swap", "recompute"])
def test_preemption(state_variant, monkeypatch, recovery):
    path, reference_llm = state_variant
    cases = [(make_prompt(50 + index, seed=index), {"max_tokens": 110, "ignore_eos": True}) for index in range(4)]
    kv_memory = estimate_kv_bytes(reference_llm, 128, 128, 128)
    options = {"kv_memory": kv_memory, "recovery": recovery, "prefill_chunk": 32, "context": 256}
    stats = assert_speculation_is_exact(path, monkeypatch, cases, **options)
    assert stats["kv"]["preemptions"] > 0
    assert_some_drafts_were_accepted(stats)


@pytest.mark.parametrize("policy", ["snapkv", "window", "tova", "keyformer"])
def test_token_eviction(moe_gguf, monkeypatch, policy):
    cases = make_cases(random.Random(3), 3)
    stats = assert_speculation_is_exact(moe_gguf, monkeypatch, cases, {"kv_budget": 40, "kv_policy": policy})
    assert stats["kv"]["evicted_tokens"] > 0
    if policy != "keyformer":  # It scores every query, so only a reply that ends before an eviction has drafts.
        assert_some_drafts_were_accepted(stats)


@pytest.mark.parametrize("spare_mib", [0, 1])
def test_smallest_budgets(moe_gguf, monkeypatch, spare_mib):
    memory_mib = tiny.get_min_memory_mib(moe_gguf, context=512) + spare_mib
    cases = make_cases(random.Random(4), 5)
    stats = assert_speculation_is_exact(moe_gguf, monkeypatch, cases, memory=f"{memory_mib}MiB", context=512)
    assert stats["experts"]["evictions"] > 50
    assert_some_drafts_were_accepted(stats)


def test_reply_stops_exactly_at_the_end_of_the_context(moe_gguf, monkeypatch):
    drafter = install_drafter(monkeypatch, UnreliableDrafter(error_rate=0))
    prompt = make_prompt(10)
    with LLM(moe_gguf, device="cpu", context=50, speculative="off") as llm:
        expected = llm.generate(prompt, ignore_eos=True)
    drafter.sequences = [prompt + expected.token_ids + [1] * 20]
    with LLM(moe_gguf, device="cpu", context=50) as llm:
        assert describe_reply(llm.generate(prompt, ignore_eos=True)) == describe_reply(expected)
        stats = llm.stats()
    assert stats["speculation"]["accepted_tokens"] == stats["speculation"]["drafted_tokens"] > 20
    assert stats["engine"]["steps"] == 40 - stats["speculation"]["accepted_tokens"]


def test_rejected_draft_with_non_finite_kv_does_not_fail_the_request(tmp_path, monkeypatch):
    path = tiny.save_safetensors(build_variant("mixtral", tie_word_embeddings=False), tmp_path / "model")
    damaged_id = 257

    def damage_embedding(tensors):
        tensors["model.embed_tokens.weight"][damaged_id] = np.nan
        return tensors

    rewrite_checkpoint(path, damage_embedding)
    sampling = {"max_tokens": 20, "temperature": 1, "seed": 0, "suppress_tokens": [damaged_id], "ignore_eos": True}
    prompt = [token_id % damaged_id for token_id in make_prompt(9)]
    with LLM(path, device="cpu", speculative="off") as llm:
        expected = llm.generate(prompt, **sampling)
    drafter = install_drafter(monkeypatch, UnreliableDrafter(error_rate=0))
    drafter.sequences = [prompt + expected.token_ids[:8] + [damaged_id] * 20]
    with LLM(path, device="cpu") as llm:
        assert describe_reply(llm.generate(prompt, **sampling)) == describe_reply(expected)
        assert llm.stats()["kv"]["preemptions"] == 1
        with pytest.raises(CheckpointError, match="not finite"):
            llm.generate(prompt, max_tokens=9, logit_bias={damaged_id: 100})


def test_recurrent_state_copies_are_freed_when_drafts_stop(tmp_path, monkeypatch):
    path = tiny.save_safetensors(build_variant("qwen3_5"), tmp_path / "model")
    block_counts = []
    original_run = CpuBackend.run

    def record_and_run(backend, batch, experts):
        block_counts.append(llm.stats()["kv"]["blocks"])
        requests[0].allows_drafts = len(block_counts) < 5
        return original_run(backend, batch, experts)

    install_drafter(monkeypatch, UnreliableDrafter(error_rate=1))
    monkeypatch.setattr(CpuBackend, "run", record_and_run)
    with LLM(path, device="cpu") as llm:
        requests = llm.prepare_requests([[1]], {"max_tokens": 60, "ignore_eos": True}, chat=False)
        llm.submit_requests(requests)
        requests[0].get_reply()
    assert block_counts[0] == block_counts[-1] < block_counts[10]


@pytest.mark.parametrize("name", ["gpt_oss", "qwen4_moe"])
def test_gpu_verifies_drafts(fast_gpu, tmp_path, monkeypatch, name):
    path = tiny.save_safetensors(build_variant(name), tmp_path / name)
    prompt = make_prompt(3)
    with LLM(path, device="cpu", speculative="off") as llm:
        expected = generate_tokens(llm, prompt, 6)
    drafter = install_drafter(monkeypatch, UnreliableDrafter(error_rate=0), max_draft_count=3)
    drafter.sequences = [
        prompt + expected.token_ids[:2] + [(expected.token_ids[2] + 1) % 256] * 4,
        prompt + expected.token_ids,
    ]
    with load_on_gpu(path) as llm:
        assert_same_output(generate_tokens(llm, prompt, 6), expected)
        assert_some_drafts_were_accepted(llm.stats())


@pytest.mark.slow
def test_gpu_verifies_a_long_draft_with_quantized_weights(fast_gpu, tmp_path, monkeypatch):
    """Such a step rounds its inputs differently than one token does, so the CPU scores whichever tokens it gave."""
    path = tiny.save_gguf(tiny.build_random_model("granitemoe"), tmp_path / "model.gguf", lambda _: "Q8_0")
    prompt = make_prompt(3)
    with LLM(path, device="cpu", speculative="off") as cpu_llm:
        drafter = install_drafter(monkeypatch, UnreliableDrafter(error_rate=0), max_draft_count=15)
        drafter.sequences = [prompt + generate_tokens(cpu_llm, prompt, 20).token_ids]
        with load_on_gpu(path) as llm:
            reply = generate_tokens(llm, prompt, 20)
            assert llm.stats()["speculation"]["accepted_tokens"] > 8
        expected_logprobs = cpu_llm.score(prompt + reply.token_ids, last_tokens=20)
    np.testing.assert_allclose(reply.logprobs, expected_logprobs, atol=0.1)
