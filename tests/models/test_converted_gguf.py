"""Compares GGUF files from llama.cpp's converter, which permutes, fuses and offsets weights, with transformers."""

import numpy as np
import pytest

from overspill import LLM
from overspill.errors import CheckpointError, UnsupportedError
from tests.support import tiny
from tests.support.gguf_editor import copy_gguf
from tests.support.model_variants import VARIANTS, build_variant, save_mxfp4

DUMMY_TENSOR = (np.ones(4), "F32")


@pytest.mark.parametrize("name", VARIANTS)
def test_converted_model_matches_transformers(convert_variant, name):
    prompt = tiny.make_prompt(190, seed=1)  # With seed 0, two of qwen3_moe's experts tie within 1e-5.
    with LLM(convert_variant(name)) as llm:
        assert tiny.measure_max_logprob_error(llm, build_variant(name), prompt) < 0.01


@pytest.mark.usefixtures("small_slabs")
def test_mxfp4_is_bit_identical_from_safetensors_and_gguf(convert_to_gguf, tmp_path):
    directory = tmp_path / "mxfp4"
    reference = save_mxfp4(directory)
    prompt = tiny.make_prompt(90)
    with (
        tiny.load_with_min_memory(directory) as safetensors_llm,
        LLM(convert_to_gguf(directory)) as gguf_llm,
    ):
        expected = tiny.generate_uncached(gguf_llm, prompt, temperature=0)
        assert tiny.generate_uncached(safetensors_llm, prompt, temperature=0) == expected
        # The tolerance is wider because the inputs to quantised weights are rounded to 8 bits.
        assert tiny.measure_max_logprob_error(safetensors_llm, reference, prompt, max_tokens=1) < 0.1


@pytest.mark.parametrize(("format_name", "tolerance"), [("F32", 0.01), ("Q8_0", 0.1)])
def test_early_deepseek_gguf_with_unsplit_kv_b_matches_transformers(convert_variant, tmp_path, format_name, tolerance):
    reference = build_variant("deepseek_v3")
    tensors = {}
    for layer_index, layer in enumerate(reference.model.layers):
        kv_b_weight = layer.self_attn.kv_b_proj.weight.detach().numpy()
        tensors[f"blk.{layer_index}.attn_kv_b.weight"] = (kv_b_weight, format_name)
        tensors[f"blk.{layer_index}.attn_k_b.weight"] = None
        tensors[f"blk.{layer_index}.attn_v_b.weight"] = None
    metadata = {
        "deepseek2.attention.key_length": 128,
        "deepseek2.attention.value_length": 64,
        "deepseek2.attention.key_length_mla": None,
        "deepseek2.attention.value_length_mla": None,
        "deepseek2.attention.head_count_kv": 4,
    }
    path = copy_gguf(convert_variant("deepseek_v3"), tmp_path / "old.gguf", metadata=metadata, tensors=tensors)
    with LLM(path) as llm:
        assert tiny.measure_max_logprob_error(llm, reference, tiny.make_prompt(20), max_tokens=1) < tolerance


def test_ollama_names_for_gpt_oss_give_identical_output(convert_variant, tmp_path):
    ollama_names = {"gpt-oss": "gptoss", "attn_output": "attn_out", "post_attention": "ffn", "sinks.weight": "sinks"}

    def rename_for_ollama(name):
        for standard_name, ollama_name in ollama_names.items():
            name = name.replace(standard_name, ollama_name)
        return name

    source_path = convert_variant("gpt_oss")
    metadata = {"gpt-oss.expert_feed_forward_length": None, "gpt-oss.rope.scaling.type": None}
    blob_path = copy_gguf(source_path, tmp_path / "sha256-0", rename_for_ollama, metadata, {"v.blk.0.w": DUMMY_TENSOR})
    prompt = tiny.make_prompt(90)
    with LLM(blob_path) as ollama_llm, LLM(source_path) as standard_llm:
        expected = tiny.generate_uncached(standard_llm, prompt, temperature=0)
        assert tiny.generate_uncached(ollama_llm, prompt, temperature=0) == expected


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("deepseek_v3", {"metadata": {"deepseek2.expert_gating_func": 1}}, "expert_gating_func 1"),
        ("deepseek_v3", {"tensors": {"blk.1.exp_probs_b.bias": None}}, "DeepSeek-V2"),
        ("gemma4", {"metadata": {"gemma4.attention.shared_kv_layers": 1}}, "shared_kv_layers 1"),
        ("gpt_oss", {"tensors": {"blk.0.ffn_gate_up_exps.weight": DUMMY_TENSOR}}, "Ollama"),
        ("qwen3", {"rename": lambda name: name.replace("qwen3", "kimi-k3")}, "kimi-k3"),
    ],
)
def test_unsupported_variant_error_names_the_feature(convert_variant, tmp_path, name, changes, message):
    path = copy_gguf(convert_variant(name), tmp_path / "model.gguf", **changes)
    with pytest.raises(UnsupportedError, match=message):
        LLM(path)


def test_gemma_without_rope_freqs_is_rejected(convert_variant, tmp_path):
    path = copy_gguf(convert_variant("gemma4"), tmp_path / "model.gguf", tensors={"rope_freqs.weight": None})
    with pytest.raises(CheckpointError, match="rope_freqs"):
        LLM(path)
