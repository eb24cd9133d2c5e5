"""Whole models on the GPU, with experts on the GPU, in RAM and on disk."""

import json
from functools import partial

import pytest

from overspill import LLM
from overspill.backends.cuda import row_kernel, tiling
from overspill.backends.cuda.device import StreamKind
from overspill.backends.cuda.interpreter_device import InterpreterDevice
from overspill.backends.cuda.ops import attention
from overspill.builder.engine_builder import GpuEngineBuilder
from overspill.config.load import LoadOptions
from overspill.sizes import GIB, MIB
from tests.support import model_variants, tiny
from tests.support.gpu import (
    LOGPROB_TOLERANCE,
    assert_same_output,
    generate_tokens,
    get_backend,
    limit_gpu_experts,
    load_on_gpu,
    open_decoder,
    set_expert_tiers,
)

pytestmark = pytest.mark.usefixtures("fast_gpu")
LAYER_COUNT = tiny.BASE_CONFIG["num_hidden_layers"]
# Read at import, before `fast_gpu` changes them.
DEFAULT_TILE_SETTINGS = [
    (module, name, getattr(module, name))
    for module, name in (
        (tiling, "LANES"),
        (attention, "SPLIT_COUNT"),
        (attention, "SMALL_BATCH_TILE_QUERIES"),
        (attention, "MERGE_TILE_VALUES"),
        (row_kernel, "TILE_VALUES"),
    )
]


def assert_matches_transformers(llm, reference_model, prompt_length, max_tokens, seed=0):
    prompt = tiny.make_prompt(prompt_length, seed)
    assert tiny.measure_max_logprob_error(llm, reference_model, prompt, max_tokens) < LOGPROB_TOLERANCE


@pytest.mark.parametrize("variant", model_variants.VARIANTS)
def test_every_family_matches_transformers_at_every_cache_size(variant, tmp_path, steps):
    """Prefill and the first decode step use three tiers, the second RAM and the GPU, and the third only the GPU."""
    model = model_variants.build_variant(variant)
    # The longer prompt exceeds these variants' sliding windows, and the extent of Inkling's position bias.
    prompt_length = 74 if variant in ("gpt_oss", "gemma4", "inkling2") else 34
    with load_on_gpu(tiny.save_safetensors(model, tmp_path), context=128) as llm:
        for step_index, tiers in ((0, (0.25, 0.5, 3)), (2, (0.25, 1)), (3, (1, 1))):
            steps.callbacks[step_index] = partial(set_expert_tiers, llm, *tiers)
        for spec in llm._kv.pool.specs:
            if spec.selection:  # The indexer must reject several groups, in prefill too.
                group_count = prompt_length * spec.token_bytes // spec.selection.group_bytes
                assert group_count >= spec.selection.group_count + 2
        # With seed 0, two of DeepSeek-V4's index scores differ by 8e-4, which float16 operands can reorder.
        assert_matches_transformers(llm, model, prompt_length, max_tokens=4, seed=int(variant == "deepseek_v4"))
        assert get_backend(llm)._model.expert_lookup == ("resident" if llm.expert_layers() else "host")


@pytest.mark.parametrize("variant", ["qwen4_moe", "glm_moe_dsa", "glm5_next", "deepseek_v4", "inkling2_loop"])
def test_reduced_model_of_the_self_test_has_every_kernel_and_a_plan(variant, tmp_path):
    model, weight_source = open_decoder(tiny.save_safetensors(model_variants.build_variant(variant), tmp_path))
    options = LoadOptions(context=128, prefill_chunk=128, max_running=1, disk=0)

    def list_kernel_names(decoder):
        builder = GpuEngineBuilder(decoder, weight_source, options, 4 * GIB, InterpreterDevice(), GIB)
        builder.create_plan()
        return {kernel.function.__name__ for kernel in builder.cuda.kernels}

    assert list_kernel_names(model.build_reduced_model(256)) == list_kernel_names(model)


@pytest.mark.parametrize(("head_size", "expected_tile_queries"), [(32, 32), (64, 64)])
def test_narrow_heads_avoid_hoppers_warp_group_instructions(head_size, expected_tile_queries, tmp_path):
    """Only a real GPU shows their wrong results, in the test of every family."""
    model = model_variants.build_variant("qwen3", head_dim=head_size)
    decoder, weight_source = open_decoder(tiny.save_safetensors(model, tmp_path))
    options = LoadOptions(context=128, prefill_chunk=128, max_running=1, disk=0)
    kernels = GpuEngineBuilder(decoder, weight_source, options, 4 * GIB, InterpreterDevice(), GIB).cuda.kernels
    attention_kernels = [kernel for kernel in kernels if kernel.function.__name__ == "paged_attention"]
    prefill_kernels = [kernel for kernel in attention_kernels if kernel.get_setting("split_count") == 1]
    assert {kernel.get_setting("tile_queries") for kernel in prefill_kernels} == {expected_tile_queries}


def test_gpt_oss_with_mxfp4_experts_matches_transformers(tmp_path):
    model = model_variants.save_mxfp4(tmp_path)
    with load_on_gpu(tmp_path) as llm:
        assert_matches_transformers(llm, model, prompt_length=34, max_tokens=2)


def test_experts_at_unaligned_file_offsets(granite, tmp_path):
    path = tiny.save_safetensors(granite, tmp_path) / "model.safetensors"
    contents = path.read_bytes()
    header_stop = 8 + int.from_bytes(contents[:8], "little")
    padded_header = contents[8:header_stop] + b" "
    path.write_bytes(len(padded_header).to_bytes(8, "little") + padded_header + contents[header_stop:])
    with load_on_gpu(tmp_path) as llm:
        assert_matches_transformers(llm, granite, prompt_length=34, max_tokens=2)


def test_default_tile_sizes_match_transformers(granite, moe_directory, monkeypatch):
    for module, name, value in DEFAULT_TILE_SETTINGS:
        monkeypatch.setattr(module, name, value)
    with load_on_gpu(moe_directory) as llm:
        assert_matches_transformers(llm, granite, prompt_length=66, max_tokens=2)


@pytest.mark.parametrize(
    "eager_streams",
    [set(), {StreamKind.UPLOAD}, {StreamKind.COMPUTE, StreamKind.DOWNLOAD}],
    ids=["all delayed", "uploads first", "kernels first"],
)
def test_three_tiers_match_the_cpu_in_any_stream_order(moe_gguf, reference_llm, gpu, eager_streams):
    prompt = tiny.make_prompt(40)
    if gpu:
        gpu.eager_streams = eager_streams
    with load_on_gpu(moe_gguf, gpu_kib=1000, ram_kib=400, context=64) as llm:
        # The second limit demotes experts that the host tier has dropped, and the CPU then computes them.
        for expert_count, token_ids in ((14, prompt), (4, prompt[:2])):
            limit_gpu_experts(llm, expert_count)
            actual = generate_tokens(llm, token_ids, 5)
            expected = generate_tokens(reference_llm, token_ids, 5, cache=False)
            assert_same_output(actual, expected, tolerance=0.1)  # The CPU rounds activations to 8 bits.
        stats = llm.stats()
    for tier_stats in (stats["experts"], stats["experts"]["warm"]):
        assert tier_stats["hits"] > 0
        assert tier_stats["evictions"] > 0
    assert stats["gpu"]["bytes_down"] > 0
    if gpu:
        arena_bytes = stats["gpu"]["budget_bytes"] - 640 * MIB  # The rest is reserved for the CUDA context.
        staging_buffer_bytes = 3 * 8 * MIB
        assert gpu.peak_bytes <= arena_bytes + staging_buffer_bytes


def test_prefill_prefetches_whole_layers_of_experts(tmp_path):
    model = model_variants.build_variant("granitemoe", num_hidden_layers=5)
    with load_on_gpu(tiny.save_safetensors(model, tmp_path), gpu_kib=5000, context=128) as llm:
        assert_matches_transformers(llm, model, prompt_length=60, max_tokens=1)
        stats = llm.stats()["experts"]
    assert stats["prefetches"] == 3 * tiny.GRANITE_CONFIG["num_local_experts"]
    assert stats["evictions"] > 0
    assert stats["prefetch_hits"] > 30


def test_batched_requests_match_the_cpu(moe_directory):
    prompts = [tiny.make_prompt(length, seed=length) for length in (1, 9, 36)]
    with (
        load_on_gpu(moe_directory, gpu_kib=1000, max_running=3, context=64) as llm,
        LLM(moe_directory, device="cpu") as cpu_llm,
    ):
        for actual, expected in zip(generate_tokens(llm, prompts), generate_tokens(cpu_llm, prompts), strict=True):
            assert_same_output(actual, expected)


def test_pinned_experts_stay_on_the_gpu_when_the_ram_budget_shrinks(moe_directory):
    def has_all_experts_in_ram(llm):
        return all(all(layer["in_memory"]) for layer in llm.expert_layers())

    with load_on_gpu(moe_directory, gpu_kib=0, ram_kib=0, context=64) as llm:
        min_memory_bytes = llm.stats()["budget_bytes"]
    with load_on_gpu(moe_directory, gpu_kib=0, ram_kib=20000, context=64, pin="1:0-3") as llm:
        expected = generate_tokens(llm, tiny.make_prompt(5))
        assert has_all_experts_in_ram(llm)
        llm.set_memory(min_memory_bytes)
        assert not has_all_experts_in_ram(llm)
        assert_same_output(generate_tokens(llm, tiny.make_prompt(5), cache=False), expected)
        assert llm.expert_layers()[1]["on_gpu"][:4] == [1] * 4
        assert json.dumps(llm.stats())
