"""A neural drafter predicts what its network predicts alone, and never changes the model's output."""

import random
import shutil

import numpy as np
import pytest

from overspill import LLM
from overspill.expert_cache.manager import ExpertCache
from overspill.memory.arena import view_host_memory
from overspill.speculation import hidden_states
from overspill.speculation.draft_kv import DraftKvSize
from overspill.speculation.drafter import CONFIDENCE_LEVEL_COUNT, DraftSequence
from overspill.speculation.speculator import Speculator
from tests.support import mtp, tiny
from tests.support.drafters import draft_chains, force_drafts, get_drafter
from tests.support.gpu import (
    assert_same_output,
    assert_slots_are_consistent,
    get_backend,
    load_on_gpu,
    set_expert_tiers,
)
from tests.support.model_variants import build_variant, rewrite_checkpoint
from tests.support.tiny import generate_uncached, make_prompt

pytestmark = pytest.mark.usefixtures("small_slabs")
GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def moe_gguf(tmp_path_factory):
    """With tied embeddings, a random model would repeat its last token whatever its context."""
    model = tiny.build_random_model(
        "granitemoe", tie_word_embeddings=False, embedding_multiplier=1.0, logits_scaling=0.2
    )
    return tiny.save_gguf(model, tmp_path_factory.mktemp("untied") / "model.gguf")


@pytest.fixture(scope="module")
def reference_llm(moe_gguf):
    with LLM(moe_gguf, device="cpu", speculative="off") as llm:
        yield llm


@pytest.fixture(scope="module")
def mtp_directory(tmp_path_factory):
    return mtp.save_safetensors_with_head("qwen3_5_moe", tmp_path_factory.mktemp("mtp"))


def draft_on_engine_thread(llm, token_ids_by_id, count):
    chains = []
    counts = [count] * len(token_ids_by_id)
    llm._engine.call_between_steps(lambda _: chains.extend(draft_chains(get_drafter(llm), token_ids_by_id, counts)))
    return chains


def predict_greedily(llm, token_ids, count):
    return generate_uncached(llm, token_ids, count, temperature=0)[0]


def truncate_context(token_ids, first_position):
    return [token_ids[0], *token_ids[first_position + 1 :]]


def assert_kv_is_erased(drafter):
    assert not any(view_host_memory(*drafter._kv_cache._slab))


def assert_drafts_match_network(target_path, draft_directory, reference_llm):
    """Three sequences advance by accepted drafts, rejections, and gaps in which nothing is drafted."""
    rng = random.Random(0)
    sequences = {index: make_prompt(length, seed=index) for index, length in enumerate([1, 45, 60])}
    with LLM(target_path, device="cpu", draft_model=draft_directory, memory="1GiB") as llm:
        for _ in range(6):
            batch = {index: sequences[index] for index in rng.sample(range(3), rng.randint(1, 3))}
            for token_ids, chain in zip(batch.values(), draft_on_engine_thread(llm, batch, 4), strict=True):
                assert chain == predict_greedily(reference_llm, token_ids, 4)
                token_ids += chain[: rng.randint(0, 4)]
                token_ids += make_prompt(rng.choice([1, 1, 1, 37]), seed=rng.randrange(1000))
        drafter = get_drafter(llm)
        assert any(view_host_memory(*drafter._kv_cache._slab))
        for sequence_id in sequences:
            drafter.remove_sequence(sequence_id)
        assert_kv_is_erased(drafter)


def test_drafts_are_the_greedy_tokens_of_the_draft_model(moe_gguf, state_variant):
    assert_drafts_match_network(moe_gguf, *state_variant)


def test_draft_model_with_pooled_keys_and_row_tables(moe_gguf, tmp_path):
    directory = tiny.save_safetensors(build_variant("qwen4_moe"), tmp_path)
    with LLM(directory, device="cpu", speculative="off") as reference_llm:
        assert_drafts_match_network(moe_gguf, directory, reference_llm)


def test_context_restarts_from_the_first_and_the_last_tokens(moe_gguf, reference_llm):
    token_ids = make_prompt(300)
    with LLM(moe_gguf, device="cpu", draft_model=moe_gguf) as llm:
        # It starts, continues twice, is full, and is too far behind.
        for length, first_position in [(300, 44), (400, 44), (541, 44), (542, 286), (799, 543)]:
            token_ids += make_prompt(length - len(token_ids), seed=length)
            expected = predict_greedily(reference_llm, truncate_context(token_ids, first_position), 3)
            assert draft_on_engine_thread(llm, {0: token_ids}, 3) == [expected]


def test_sequences_share_a_small_kv_cache(moe_gguf, reference_llm, monkeypatch):
    monkeypatch.setattr("overspill.builder.drafter_builder._KV_SIZES", [DraftKvSize(512, 2)])
    sequences = {index: make_prompt(250, seed=index) for index in range(3)}
    with LLM(moe_gguf, device="cpu", draft_model=moe_gguf) as llm:
        # A second sequence starts shorter, a third displaces the idle one, and growth restarts the longer one.
        for first_positions, growth in [({0: 0}, 1), ({0: 0, 1: 123}, 1), ({0: 0, 2: 124}, 60), ({0: 184, 2: 124}, 0)]:
            batch = {index: sequences[index] for index in first_positions}
            contexts = map(truncate_context, batch.values(), first_positions.values())
            expected = [predict_greedily(reference_llm, context, 2) for context in contexts]
            assert draft_on_engine_thread(llm, batch, 2) == expected
            for token_ids in sequences.values():
                token_ids += make_prompt(growth)


def test_confidence_level_grows_with_the_probability(moe_gguf, reference_llm):
    prompts = [make_prompt(5, seed) for seed in range(20)]
    prompts.sort(key=lambda prompt: generate_uncached(reference_llm, prompt, 1, temperature=0)[1])
    with LLM(moe_gguf, device="cpu", draft_model=moe_gguf) as llm:
        tokens = []
        for item in enumerate(prompts):
            sequences = [DraftSequence(*item, [])]
            llm._engine.call_between_steps(
                lambda _, batch=sequences: tokens.extend(get_drafter(llm).draft_tokens(batch))
            )
    levels = [token.confidence_level for token in tokens]
    assert levels == sorted(levels)
    assert 0 <= levels[0] < levels[-1] < CONFIDENCE_LEVEL_COUNT


@pytest.mark.parametrize("spare_mib", [0, 1, 64])
def test_model_accepts_all_its_own_drafts(moe_gguf, reference_llm, monkeypatch, spare_mib):
    force_drafts(monkeypatch)
    prompts = [make_prompt(length, seed=length) for length in (3, 70)]
    with tiny.load_with_min_memory(moe_gguf, spare_mib, device="cpu", draft_model=moe_gguf) as llm:
        for prompt in prompts:
            assert generate_uncached(llm, prompt, 30, temperature=0) == generate_uncached(
                reference_llm, prompt, 30, temperature=0
            )
        stats = llm.stats()["speculation"]
        assert stats["accepted_tokens"] == stats["drafted_tokens"] > 30
        assert_kv_is_erased(get_drafter(llm))


def test_speculator_uses_a_cheap_drafter_that_is_right(moe_gguf, reference_llm, monkeypatch):
    monkeypatch.setattr("overspill.speculation.cost_model.StepCostModel.estimate_draft_s", lambda *_: 1e-4)
    prompts = [make_prompt(length, seed=length) for length in (9, 20, 33)]
    with LLM(moe_gguf, device="cpu", speculative="draft", draft_model=moe_gguf) as llm:
        replies = llm.generate(prompts, max_tokens=40, **GREEDY)
        assert llm.stats()["speculation"]["accepted_tokens"] > 40
    for prompt, reply in zip(prompts, replies, strict=True):
        assert tiny.get_tokens_and_logprobs(reply) == generate_uncached(reference_llm, prompt, 40, temperature=0)


def test_steps_stay_leased_while_the_drafter_has_no_slots(moe_gguf, granite, tmp_path, monkeypatch):
    draft_path = tiny.save_gguf(granite, tmp_path / "draft.gguf", lambda name: "Q8_0")  # Another slot size.
    monkeypatch.setattr(Speculator, "select_drafts", lambda _, sequences, __: [[] for _ in sequences])
    leases = []
    lease_cpu_step = ExpertCache.lease_cpu_step
    monkeypatch.setattr(
        ExpertCache, "lease_cpu_step", lambda *arguments: leases.append(lease_cpu_step(*arguments)) or leases[-1]
    )
    with tiny.load_with_min_memory(moe_gguf, 1, device="cpu", draft_model=draft_path) as llm:
        llm.generate(make_prompt(40), max_tokens=20, **GREEDY)
        cache = llm._experts.compute_cache
        assert cache.counters.evictions > 0
        assert not cache.slot_table[cache.access_stats.get_step_keys(is_draft=True)].any()
    assert len(leases) == 19
    assert None not in leases


def predict_with_reference_head(head, token_ids, first_position, count):
    """Return the draft's log-probabilities, as [draft token, vocabulary]."""
    states = head.compute_model_states(token_ids)
    states = np.concatenate([np.zeros_like(states[:1]), states[:-1]])[first_position:]
    token_ids = token_ids[first_position:]
    rows = []
    for _ in range(count):
        logprobs, head_states = head.compute_outputs(token_ids, states)
        rows.append(logprobs[-1])
        token_ids = [*token_ids, int(logprobs[-1].argmax())]
        states = np.concatenate([states, head_states[-1:]])
    return rows


def assert_mtp_drafts_match_reference(log, name, first_position):
    head = mtp.get_reference_head(name)
    assert sum(len(chain) == 3 for _, chain in log) >= 2
    for token_ids, chain in log:
        rows = predict_with_reference_head(head, token_ids, first_position, len(chain))
        for token_id, logprobs in zip(chain, rows, strict=True):
            assert logprobs[token_id] > logprobs.max() - 0.02
            if token_id != logprobs.argmax():  # After a near tie, the two continue differently.
                break


@pytest.mark.parametrize("name", ["qwen3_5_moe", "qwen4_moe"])
def test_mtp_drafts_match_the_reference_head(tmp_path, monkeypatch, name):
    directory = mtp.save_safetensors_with_head(name, tmp_path)
    prompt = make_prompt(50)
    with LLM(directory, device="cpu", speculative="off") as llm:
        expected = generate_uncached(llm, prompt, 7, temperature=1, seed=0)
    log = force_drafts(monkeypatch)
    with LLM(directory, device="cpu", prefill_chunk=16) as llm:
        assert generate_uncached(llm, prompt, 7, temperature=1, seed=0) == expected
        assert not get_drafter(llm)._hidden_states._rings
    assert_mtp_drafts_match_reference(log, name, first_position=0)


def test_mtp_starts_from_the_tokens_that_have_hidden_states(mtp_directory, monkeypatch):
    monkeypatch.setattr(hidden_states, "RING_TOKENS", 40)
    log = force_drafts(monkeypatch)
    with LLM(mtp_directory, device="cpu") as llm:
        prompt = make_prompt(100)
        reply = llm.generate(prompt, max_tokens=6, **GREEDY)
        assert_mtp_drafts_match_reference(log, "qwen3_5_moe", first_position=100 - 40 + 1)
        log.clear()
        reply = llm.generate([*prompt, *reply.token_ids, *make_prompt(9)], max_tokens=6, **GREEDY)
        assert reply.cached_tokens >= 100
        assert_mtp_drafts_match_reference(log, "qwen3_5_moe", first_position=reply.cached_tokens + 1)


def test_mtp_leaves_a_batch_of_more_sequences_than_it_drafts_for_unchanged(mtp_directory, monkeypatch):
    prompts = [make_prompt(length, seed=length) for length in (1, 40, 130, 7, 300, 20)]
    sampling = {"max_tokens": 16, "temperature": 1, "seed": 1, "ignore_eos": True}
    with LLM(mtp_directory, device="cpu", speculative="off") as llm:
        expected = list(map(tiny.get_tokens_and_logprobs, llm.generate(prompts, **sampling)))
    force_drafts(monkeypatch)
    with tiny.load_with_min_memory(mtp_directory, 32, device="cpu", speculative="mtp", max_running=5) as llm:
        assert list(map(tiny.get_tokens_and_logprobs, llm.generate(prompts, **sampling))) == expected
        assert llm.stats()["speculation"]["drafted_tokens"] > 0


def test_non_finite_draft_logits_draft_nothing(moe_gguf, moe_directory, reference_llm, tmp_path, monkeypatch):
    directory = shutil.copytree(moe_directory, tmp_path / "draft")
    rewrite_checkpoint(directory, lambda tensors: tensors | {"model.norm.weight": tensors["model.norm.weight"] / 0})
    log = force_drafts(monkeypatch)
    with LLM(moe_gguf, device="cpu", draft_model=directory) as llm:
        assert predict_greedily(llm, [1, 2, 3], 8) == predict_greedily(reference_llm, [1, 2, 3], 8)
    assert log
    assert not any(chain for _, chain in log)


def test_unreadable_draft_model_does_not_fail_requests(moe_gguf, reference_llm, tmp_path, monkeypatch, caplog):
    draft_path = shutil.copy(moe_gguf, tmp_path / "draft.gguf")
    force_drafts(monkeypatch)
    with tiny.load_with_min_memory(moe_gguf, device="cpu", draft_model=draft_path) as llm:
        draft_path.write_bytes(b"")
        assert predict_greedily(llm, [1, 2, 3], 8) == predict_greedily(reference_llm, [1, 2, 3], 8)
    assert "The drafter failed" in caplog.text
    assert "draft.gguf changed" in caplog.text


def test_gpu_accepts_its_own_drafts_with_experts_in_every_tier(moe_gguf, reference_llm, fast_gpu, monkeypatch):
    expected = reference_llm.generate([5, 6, 7], max_tokens=5, **GREEDY)
    force_drafts(monkeypatch, draft_count=2)
    with load_on_gpu(moe_gguf, draft_model=moe_gguf) as llm:
        llm._engine.call_between_steps(lambda _: set_expert_tiers(llm, 0.4, 0.5))
        assert_same_output(llm.generate([5, 6, 7], max_tokens=5, **GREEDY), expected)
        stats = llm.stats()["speculation"]
        assert stats["accepted_tokens"] == stats["drafted_tokens"] == 2
        assert get_backend(llm)._drafter.expert_lookup == "service"
        llm._engine.call_between_steps(lambda _: assert_slots_are_consistent(llm))


def test_mtp_on_the_gpu(mtp_directory, fast_gpu, monkeypatch):
    log = force_drafts(monkeypatch)
    with load_on_gpu(mtp_directory, speculative="mtp") as llm:
        llm.generate(make_prompt(3), max_tokens=6, **GREEDY)
        assert get_backend(llm)._model.expert_lookup == get_backend(llm)._drafter.expert_lookup == "resident"
    assert_mtp_drafts_match_reference(log, "qwen3_5_moe", first_position=0)
