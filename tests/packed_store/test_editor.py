"""`LLM.update_expert`, and its effect on the caches and the running requests of every reader."""

import copy

import numpy as np
import pytest

import overspill
from overspill import LLM
from overspill.errors import BudgetError, InputError, UnsupportedError
from overspill.packed_store import editor
from overspill.sizes import MIB
from tests.support import model_variants, tiny
from tests.support.gpu import assert_same_output, generate_tokens, load_on_gpu

PROMPT = tiny.make_prompt(70)
EXPERTS_PER_LAYER = 12
SCALED_LAYER_INDEX = 1
SCALE = -2.0


def scale_layer(llm):
    for expert_index in range(EXPERTS_PER_LAYER):
        with llm.update_expert(SCALED_LAYER_INDEX, expert_index) as weights:
            weights.down *= SCALE


@pytest.fixture(scope="module")
def scaled_llm(granite, tmp_path_factory):
    """An ordinary checkpoint with the weights that `scale_layer` produces."""
    model = copy.deepcopy(granite)
    model.model.layers[SCALED_LAYER_INDEX].block_sparse_moe.experts.down_proj.data *= SCALE
    with LLM(tiny.save_safetensors(model, tmp_path_factory.mktemp("scaled"))) as llm:
        yield llm


def test_update_reaches_every_reader_and_invalidates_cached_kv(store, store_options, scaled_llm, moe_directory):
    original_checkpoint = (moe_directory / "model.safetensors").read_bytes()
    with LLM(store, **store_options) as writer, LLM(store, pin="1:3", **store_options) as reader:
        old_reply = generate_tokens(reader, PROMPT)
        assert generate_tokens(reader, PROMPT).cached_tokens > 0
        scale_layer(writer)
        for llm in (writer, reader):
            new_reply = generate_tokens(llm, PROMPT)
            assert tiny.get_tokens_and_logprobs(new_reply) == tiny.generate_uncached(scaled_llm, PROMPT, 3)
            assert new_reply.logprobs != old_reply.logprobs
            assert new_reply.cached_tokens == 0
        assert generate_tokens(reader, PROMPT).cached_tokens > 0
        assert reader.expert_layers()[1]["in_memory"][3]
        with reader.update_expert(1, 0) as weights:
            assert weights.version == 2
    assert (moe_directory / "model.safetensors").read_bytes() == original_checkpoint


def test_update_invalidates_cached_scores(store, store_options, scaled_llm):
    with LLM(store, **store_options) as llm:
        old_scores = llm.score(PROMPT)
        scale_layer(llm)
        assert llm.score(PROMPT) == scaled_llm.score(PROMPT) != old_scores


def test_update_invalidates_persisted_kv(store, store_options):
    def has_persisted_hit():
        with LLM(store, persist=True, **store_options) as llm:
            return generate_tokens(llm, PROMPT).cached_tokens > 0

    assert not has_persisted_hit()
    assert has_persisted_hit()
    with LLM(store, persist=True, **store_options) as llm:
        scale_layer(llm)
    assert not has_persisted_hit()
    assert has_persisted_hit()


@pytest.mark.usefixtures("small_slabs")
def test_request_is_recomputed_if_the_old_version_is_overwritten_during_a_step(store, store_options, scaled_llm, steps):
    max_tokens = 12
    with (
        LLM(store, **store_options) as writer,
        tiny.load_with_min_memory(store, context=128, **store_options) as reader,
    ):
        # The callback runs after its step has checked for new versions.
        steps.callbacks[len(steps) + 6] = lambda: scale_layer(writer)
        reply = generate_tokens(reader, PROMPT, max_tokens)
        recomputed_token_count = reader.stats()["kv"]["recomputed_tokens"]
    old_token_count = recomputed_token_count - len(PROMPT) + 1  # Generated with the old weights.
    assert 0 < old_token_count < 8
    expected_token_ids, expected_logprobs = tiny.generate_uncached(
        scaled_llm, PROMPT + reply.token_ids[:old_token_count], max_tokens - old_token_count
    )
    assert reply.token_ids[old_token_count:] == expected_token_ids
    assert reply.logprobs[old_token_count:] == expected_logprobs


def test_frequent_updates_do_not_starve_a_long_prefill(store, store_options, steps):
    def update_and_reschedule():
        with writer.update_expert(0, 0):
            steps.callbacks[len(steps) + 1] = update_and_reschedule

    with LLM(store, **store_options) as writer, LLM(store, prefill_chunk=16, **store_options) as reader:
        expected_output = tiny.generate_uncached(reader, PROMPT, 2)
        steps.callbacks[len(steps)] = update_and_reschedule
        assert tiny.generate_uncached(reader, PROMPT, 2) == expected_output
        assert reader.stats()["kv"]["recomputed_tokens"] > 0
        steps.callbacks.clear()


@pytest.mark.usefixtures("fast_gpu")
def test_update_invalidates_the_gpu_tier_and_the_host_tier(moe_directory, tmp_path, scaled_llm):
    prompt = PROMPT[:5]
    overspill.pack(moe_directory, tmp_path)
    with load_on_gpu(tmp_path, 2500, context=64) as llm:
        generate_tokens(llm, prompt)
        scale_layer(llm)
        assert_same_output(generate_tokens(llm, prompt), generate_tokens(scaled_llm, prompt))


@pytest.mark.usefixtures("small_slabs")
def test_update_pins_its_expert_and_takes_its_memory_from_the_budget(store, store_options, monkeypatch):
    with tiny.load_with_min_memory(store, context=128, **store_options) as llm:
        with pytest.raises(BudgetError, match="smallest that works"), llm.update_expert(0, 0):
            pass
        monkeypatch.setattr(editor, "_IO_BUFFER_BYTES", 0)
        llm.set_memory(llm.stats()["budget_bytes"] + MIB)
        expected_output = tiny.generate_uncached(llm, PROMPT)
        arena = llm._experts.compute_cache.arena
        original_capacity_bytes = arena.capacity_bytes
        with llm.update_expert(0, 5) as weights:
            weights.gate[:] = 0
            assert tiny.generate_uncached(llm, PROMPT) == expected_output
            assert llm.expert_layers()[0]["in_memory"][5] == 1
            assert arena.capacity_bytes < original_capacity_bytes
        assert llm.stats()["experts"]["pinned"] == 0
        assert arena.capacity_bytes == original_capacity_bytes
        assert np.isnan(weights.up).all()


def test_exception_or_invalid_weights_leave_the_old_version(store, store_options):
    def modify_and_raise(weights):
        weights.up += 1
        raise KeyError("the caller's error")

    with LLM(store, **store_options) as llm:
        expected_output = tiny.generate_uncached(llm, PROMPT)
        edits_by_message = {
            "the caller's error": modify_and_raise,
            "not all finite": lambda weights: weights.gate.fill(np.nan),
            "has the shape": lambda weights: setattr(weights, "down", weights.down.T),
            "already being updated": lambda weights: llm.update_expert(0, 1).__enter__(),
        }
        for expected_message, edit in edits_by_message.items():
            with pytest.raises((KeyError, InputError), match=expected_message), llm.update_expert(0, 1) as weights:
                edit(weights)
        with pytest.raises(InputError, match="experts 0 to 11"), llm.update_expert(0, EXPERTS_PER_LAYER):
            pass
        assert tiny.generate_uncached(llm, PROMPT) == expected_output
        with llm.update_expert(0, 1) as weights:
            assert weights.version == 1


def test_matrices_can_be_swapped_by_assignment(store, store_options):
    with LLM(store, **store_options) as llm:
        with llm.update_expert(0, 1) as weights:
            gate = weights.gate
            expected_up = gate.copy()
            weights.gate = weights.up
            weights.up = gate
        with llm.update_expert(0, 1) as weights:
            np.testing.assert_array_equal(weights.up, expected_up)


def test_only_float_experts_of_a_store_can_be_updated(moe_gguf, reference_llm, tmp_path):
    with pytest.raises(UnsupportedError, match="never written"), reference_llm.update_expert(0, 0):
        pass
    overspill.pack(moe_gguf, tmp_path)
    with LLM(tmp_path) as llm, pytest.raises(UnsupportedError, match="only floats"), llm.update_expert(0, 0):
        pass


def test_interleaved_and_transposed_experts_have_the_standard_layout(tmp_path):
    model = model_variants.build_variant("gpt_oss")
    overspill.pack(tiny.save_safetensors(model, tmp_path / "model"), tmp_path / "store")
    experts = model.model.layers[0].mlp.experts
    with LLM(tmp_path / "store") as llm, llm.update_expert(0, 2) as weights:
        np.testing.assert_array_equal(weights.up, experts.gate_up_proj.data[2].T[1::2])
        np.testing.assert_array_equal(weights.down, experts.down_proj.data[2].T)
