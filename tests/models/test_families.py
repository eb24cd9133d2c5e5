"""Compares tiny random models of each family with transformers."""

import re

import numpy as np
import pytest
import torch

from overspill import LLM
from overspill.backends.quantization.registry import WEIGHT_FORMATS
from overspill.errors import CheckpointError, UnsupportedError
from tests.support import tiny
from tests.support.model_variants import VARIANTS, YARN_CONFIG, build_variant, rewrite_checkpoint

LLAMA3_ROPE_CONFIG = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
UNALIGNED_SIZES = {"hidden_size": 36, "intermediate_size": 37, "num_attention_heads": 6, "num_key_value_heads": 2}


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [
        ("granitemoe", {}),
        (
            "granitemoe",
            UNALIGNED_SIZES | {"num_local_experts": 70, "attention_bias": True, "tie_word_embeddings": False},
        ),
        ("llama", {"num_key_value_heads": 4, "head_dim": 80, "tie_word_embeddings": True}),
        ("llama", {"num_attention_heads": 8, "num_key_value_heads": 1, "rope_parameters": LLAMA3_ROPE_CONFIG}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}}),
    ],
)
def test_sharded_safetensors_match_transformers(tmp_path, model_type, overrides):
    model = tiny.build_random_model(model_type, **overrides)
    with LLM(tiny.save_safetensors(model, tmp_path, max_shard_size="1MB")) as llm:
        assert tiny.measure_max_logprob_error(llm, model, tiny.make_prompt(125)) < 0.01


@pytest.mark.usefixtures("small_slabs")
@pytest.mark.parametrize("name", VARIANTS)
def test_family_matches_transformers_and_is_bit_identical_with_most_experts_evicted(tmp_path, name):
    model = build_variant(name)
    prompts = [tiny.make_prompt(length, seed=length) for length in (190, 1, 67)]

    def generate_batch(llm):
        replies = llm.generate(prompts, max_tokens=12, ignore_eos=True)
        return [tiny.get_tokens_and_logprobs(reply) for reply in replies]

    with LLM(tiny.save_safetensors(model, tmp_path), threads=1) as llm:
        assert tiny.measure_max_logprob_error(llm, model, prompts[0]) < 0.01
        expected = [tiny.generate_uncached(llm, prompt) for prompt in prompts]
    with tiny.load_with_min_memory(tmp_path, context=256, prefill_chunk=29) as llm:
        assert generate_batch(llm) == expected
        expert_stats = llm.stats()["experts"]
        assert expert_stats["held_bytes"] <= expert_stats["total_bytes"] / 2
    with LLM(tmp_path, prefill_chunk=50) as llm:
        assert generate_batch(llm) == expected


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("mistral", {"sliding_window": 64}),
        ("qwen3_moe", {"norm_topk_prob": False, "mlp_only_layers": [1]}),
        ("deepseek_v3", {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False}),
        ("deepseek_v3", {"rope_parameters": YARN_CONFIG | {"mscale": 0.7, "mscale_all_dim": 1.3}}),
        ("qwen3_5_moe", {"linear_key_head_dim": 32, "linear_conv_kernel_dim": 3}),
    ],
)
def test_family_with_other_config_matches_transformers(tmp_path, name, overrides):
    model = build_variant(name, **overrides)
    with LLM(tiny.save_safetensors(model, tmp_path)) as llm:
        assert tiny.measure_max_logprob_error(llm, model, tiny.make_prompt(125)) < 0.01


@pytest.mark.parametrize(
    ("name", "outer_model_type", "tensor_prefix", "extra_tensor_names"),
    [
        (
            "qwen3_5_moe",
            "qwen3_5_moe",
            "model.language_model.",
            ["model.visual.blocks.0.norm1.weight", "mtp.fc.weight"],
        ),
        ("gemma4_moe", "gemma4", "model.language_model.", ["model.embed_vision.embedding_projection.weight"]),
        ("mistral", "mistral3", "language_model.model.", ["vision_tower.ln_pre.weight"]),
        ("deepseek_v3", "deepseek_v3", "model.", ["model.layers.3.eh_proj.weight"]),
    ],
)
def test_vision_and_mtp_tensors_are_ignored(tmp_path, name, outer_model_type, tensor_prefix, extra_tensor_names):
    def edit_tensors(tensors):
        prefix_pattern = re.compile(r"^model\.(language_model\.)?")
        renamed = {prefix_pattern.sub(tensor_prefix, tensor_name): tensor for tensor_name, tensor in tensors.items()}
        return renamed | {tensor_name: torch.ones(3) for tensor_name in extra_tensor_names}

    model = build_variant(name)
    tiny.save_safetensors(model, tmp_path)
    rewrite_checkpoint(tmp_path, edit_tensors, lambda config: {"model_type": outer_model_type, "text_config": config})
    with LLM(tmp_path) as llm:
        assert tiny.measure_max_logprob_error(llm, model, tiny.make_prompt(9)) < 0.01


@pytest.mark.parametrize("name", ["granitemoe", "gpt_oss", "glm4_moe_lite"])  # The last two have transposed matrices.
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_matches_transformers(tmp_path, dtype, name):
    model = build_variant(name)
    for weight in model.parameters():
        weight.data = weight.data.to(dtype)
    with LLM(tiny.save_safetensors(model, tmp_path)) as llm:
        assert tiny.measure_max_logprob_error(llm, model.float(), tiny.make_prompt(40)) < 0.01


@pytest.mark.parametrize("model_type", ["granitemoe", "llama"])
def test_sharded_gguf_opened_by_its_second_shard_matches_transformers(tmp_path, model_type):
    model = tiny.build_random_model(model_type, attention_bias=True)
    tiny.save_gguf(model, tmp_path / "model.gguf", split_max_tensors=20)
    second_shard = sorted(tmp_path.iterdir())[1]
    with LLM(second_shard) as llm:
        assert tiny.measure_max_logprob_error(llm, model, tiny.make_prompt(70)) < 0.01


def test_gguf_with_llama3_rope_freqs_matches_transformers(tmp_path):
    model = tiny.build_random_model("llama", rope_parameters=LLAMA3_ROPE_CONFIG)
    unscaled_frequencies = 500.0 ** -(np.arange(8) / 8)
    divisors = (unscaled_frequencies / model.model.rotary_emb.inv_freq.numpy()).astype(np.float32)
    with LLM(tiny.save_gguf(model, tmp_path / "model.gguf", extra={"rope_freqs.weight": divisors})) as llm:
        assert tiny.measure_max_logprob_error(llm, model, tiny.make_prompt(125)) < 0.01


def test_mlx_conversion_of_qwen3_5_is_rejected(tmp_path):
    """MLX adds 1 to the norm weights, which only its transposed convolution weights reveal."""

    def transpose_convolutions(tensors):
        return {name: tensor.mT.contiguous() if "conv1d" in name else tensor for name, tensor in tensors.items()}

    tiny.save_safetensors(build_variant("qwen3_5"), tmp_path)
    rewrite_checkpoint(tmp_path, transpose_convolutions)
    with pytest.raises(CheckpointError, match=r"conv1d\.weight has shape"):
        LLM(tmp_path)


def test_unused_tensor_error_escapes_newlines(tmp_path):
    tiny.save_safetensors(build_variant("qwen3"), tmp_path)
    rewrite_checkpoint(tmp_path, lambda tensors: tensors | {"a\nb": torch.ones(1)})
    with pytest.raises(UnsupportedError, match=r"a\\nb"):
        LLM(tmp_path)


def test_unsupported_quantization_error_names_the_tensor(granite, tmp_path, monkeypatch):
    monkeypatch.delitem(WEIGHT_FORMATS, "TQ2_0")
    path = tiny.save_gguf(granite, tmp_path / "model.gguf", lambda name: "TQ2_0" if "2.ffn_down" in name else "F32")
    with pytest.raises(UnsupportedError, match=r"blk\.2\.ffn_down_exps\.weight is TQ2_0"):
        LLM(path)


@pytest.mark.parametrize("weight_name", ["router", "down_proj", "k_proj"])
def test_nan_weights_raise_instead_of_generating_text(tmp_path, weight_name):
    model = tiny.build_random_model("granitemoe")
    weight = next(weight for name, weight in model.named_parameters() if weight_name in name)
    weight.data.fill_(float("nan"))
    with LLM(tiny.save_safetensors(model, tmp_path)) as llm, pytest.raises(CheckpointError, match="not finite"):
        llm.generate(tiny.make_prompt(9))
