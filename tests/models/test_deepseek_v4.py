"""DeepSeek-V4's compression, hash routing and checkpoint layouts. `test_families` runs its tiny variant too."""

import re
import shutil

import gguf
import numpy as np
import pytest
from safetensors.torch import save_file

from overspill import LLM
from overspill.checkpoint.gguf_format import open_gguf
from overspill.errors import CheckpointError, UnsupportedError
from overspill.models.registry import build_model, build_mtp_head
from tests.support import tiny
from tests.support.gguf_editor import copy_gguf
from tests.support.gpu import LOGPROB_TOLERANCE, load_on_gpu, open_decoder
from tests.support.header_model import write_header_model
from tests.support.model_variants import build_variant, rewrite_checkpoint
from tests.support.quantized_checkpoints import SCHEMES
from tests.support.variants.deepseek_v4 import rewrite_as_published

# Small HCA groups, so that a short prompt has several. The last layer routes by hash, after its rows are selected.
SMALL_GROUP_CONFIG = {
    "num_hidden_layers": 2,
    "compress_ratios": [4, 128],
    "compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 8},
    "mlp_layer_types": ["moe", "hash_moe"],
    "sliding_window": 6,
}
FP8_NAME_PATTERN = re.compile(r"(attn\.wkv|w[qo]_[ab]|shared_experts\.w\d)\.weight$")


@pytest.fixture(scope="module")
def model():
    return build_variant("deepseek_v4")


@pytest.fixture(scope="module")
def model_directory(model, tmp_path_factory):
    return tiny.save_safetensors(model, tmp_path_factory.mktemp("deepseek_v4"))


def build_model_with_repeated_experts():
    model = build_variant("deepseek_v4", **SMALL_GROUP_CONFIG)
    token_experts = model.model.layers[-1].mlp.gate.tid2eid
    token_experts[0::2, 2] = token_experts[0::2, 0]
    return model


def generate_greedily(path):
    with LLM(path) as llm:
        return tiny.generate_uncached(llm, tiny.make_prompt(140), temperature=0)


@pytest.mark.usefixtures("small_slabs")
def test_long_context_matches_transformers_and_is_bit_identical_with_offload_and_prefix_reuse(model, model_directory):
    prompt = tiny.make_prompt(380)  # Decoding completes the third HCA group.
    with LLM(model_directory) as llm:
        assert tiny.measure_max_logprob_error(llm, model, prompt) < 0.01
        expected = tiny.generate_uncached(llm, prompt, temperature=0)
    with tiny.load_with_min_memory(model_directory, context=400, prefill_chunk=45, kv_offload="layer") as llm:
        assert tiny.generate_uncached(llm, prompt, temperature=0) == expected
    with LLM(model_directory) as llm:
        llm.generate(prompt[:203], max_tokens=1)  # It ends within a group of each size.
        reply = llm.generate(prompt, max_tokens=12, ignore_eos=True, temperature=0)
        assert reply.cached_tokens > 128
        assert tiny.get_tokens_and_logprobs(reply) == expected


def test_hash_routing_with_repeated_experts_matches_transformers(tmp_path):
    model = build_model_with_repeated_experts()
    with LLM(tiny.save_safetensors(model, tmp_path), prefetch=True) as llm:
        assert tiny.measure_max_logprob_error(llm, model, tiny.make_prompt(70)) < 0.01


@pytest.mark.usefixtures("fast_gpu")
def test_hash_routing_with_repeated_experts_matches_transformers_on_the_gpu(tmp_path):
    model = build_model_with_repeated_experts()
    with load_on_gpu(tiny.save_safetensors(model, tmp_path), context=64) as llm:
        assert tiny.measure_max_logprob_error(llm, model, tiny.make_prompt(15), max_tokens=2) < LOGPROB_TOLERANCE


@pytest.mark.parametrize(
    ("device", "expert_id"), [("cpu", -1), ("cpu", 24), ("cpu", 1 << 32), ("cuda", 24), ("cuda", 1 << 32)]
)
def test_invalid_expert_id_in_the_hash_table_is_an_error(request, tmp_path, device, expert_id):
    if device == "cuda":
        request.getfixturevalue("fast_gpu")
    model = build_variant("deepseek_v4", num_hidden_layers=1)
    model.model.layers[0].mlp.gate.tid2eid[7, 1] = expert_id
    with (
        LLM(tiny.save_safetensors(model, tmp_path), device=device, context=64) as llm,
        pytest.raises(CheckpointError, match="not finite"),
    ):
        llm.generate([7], max_tokens=1)


def test_tensor_names_of_transformers_give_identical_output(model, model_directory, tmp_path):
    tiny.save_safetensors(model, tmp_path)
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    assert generate_greedily(tmp_path) == generate_greedily(model_directory)


def test_published_fp4_layout_is_bit_identical_to_its_gguf(model, convert_to_gguf, tmp_path):
    directory = rewrite_as_published(tiny.save_safetensors(model, tmp_path / "published"))
    assert generate_greedily(directory) == generate_greedily(convert_to_gguf(directory))


def test_fp8_projections_match_their_dequantized_values(model, tmp_path):
    """The experts stay F32 here. Rounding the inputs of FP4 experts would amplify differences in summation order."""
    scheme = SCHEMES["deepseek_v4"]
    fp8_directory = tiny.save_safetensors(model, tmp_path / "fp8")
    float_directory = shutil.copytree(fp8_directory, tmp_path / "float")
    dequantized = {}

    def quantize_projections(tensors):
        for name in sorted(filter(FP8_NAME_PATTERN.search, tensors)):
            stored, dequantized[name] = scheme.quantize(tensors[name])
            tensors |= {name.removesuffix("weight") + suffix: tensor for suffix, tensor in stored.items()}
        return tensors

    rewrite_checkpoint(
        fp8_directory, quantize_projections, lambda config: config | {"quantization_config": scheme.config}
    )
    rewrite_checkpoint(float_directory, lambda tensors: tensors | dequantized)
    assert len(dequantized) == 3 * 8 + 1  # Eight matrices in each layer, and the indexer's queries.
    token_ids, logprobs = generate_greedily(fp8_directory)
    expected_token_ids, expected_logprobs = generate_greedily(float_directory)
    assert token_ids == expected_token_ids
    np.testing.assert_allclose(logprobs, expected_logprobs, atol=1e-3)


def test_early_gguf_with_an_absent_mtp_layer_and_unused_tensors_gives_identical_output(convert_variant, tmp_path):
    source_path = convert_variant("deepseek_v4")
    metadata = {
        "deepseek4.nextn_predict_layers": 1,
        "deepseek4.attention.compress_ratios": [0, 4, 128, 0],
        "deepseek4.swiglu_clamp_shexp": None,
    }
    unused_tensors = dict.fromkeys(
        ["blk.0.exp_probs_b_vl.bias", "dspark.main_norm.weight"], (np.ones(24, np.float32), "F32")
    )
    path = copy_gguf(source_path, tmp_path / "early.gguf", metadata=metadata, tensors=unused_tensors)
    assert generate_greedily(path) == generate_greedily(source_path)
    checkpoint = open_gguf(path)
    assert build_mtp_head(build_model(checkpoint), checkpoint) is None


def test_quantized_position_bias_equals_its_dequantized_values(convert_variant, tmp_path):
    name = "blk.2.attn_compressor_ape.weight"
    values = np.random.default_rng(0).normal(0, 1, (128, 128)).astype(np.float32)
    rounded_values = gguf.dequantize(
        gguf.quantize(values, gguf.GGMLQuantizationType.Q8_0), gguf.GGMLQuantizationType.Q8_0
    )
    source_path = convert_variant("deepseek_v4")
    quantized_path = copy_gguf(source_path, tmp_path / "q8_0.gguf", tensors={name: (values, "Q8_0")})
    float_path = copy_gguf(source_path, tmp_path / "f32.gguf", tensors={name: (rounded_values, "F32")})
    assert generate_greedily(quantized_path) == generate_greedily(float_path)


@pytest.mark.parametrize(
    ("key", "value", "error_type", "message"),
    [
        ("attention.compress_ratios", [0, 4, 2], UnsupportedError, "compress_ratios 2"),
        ("attention.compress_ratios", [0, 4], CheckpointError, "one value per layer"),
        ("attention.compress_ratios", None, CheckpointError, "compress_ratios is missing"),
        ("attention.head_count_kv", 2, UnsupportedError, "head_count_kv 2"),
        ("attention.indexer.top_k", 1 << 29, CheckpointError, "top_k"),
        ("attention.output_group_count", 3, CheckpointError, "3 equal output groups"),
        ("attention.sliding_window", 0, CheckpointError, "sliding_window is 0"),
        ("expert_gating_func", 1, UnsupportedError, "expert_gating_func 1"),
        ("expert_group_count", 4, UnsupportedError, "expert_group_count 4"),
        ("hash_layer_count", 2, CheckpointError, "no tensor blk.1.ffn_gate_tid2eid"),
        ("rope.dimension_count", 96, CheckpointError, "exceeds a head size of 64"),
        ("swiglu_clamp_exp", None, CheckpointError, "swiglu_clamp_exp is missing"),
    ],
)
def test_invalid_or_unsupported_gguf_setting_is_named(convert_variant, tmp_path, key, value, error_type, message):
    path = copy_gguf(convert_variant("deepseek_v4"), tmp_path / "model.gguf", metadata={f"deepseek4.{key}": value})
    with pytest.raises(error_type, match=message):
        open_decoder(path)


def test_v4_1_is_refused_by_name(convert_variant, tmp_path):
    def rename_to_v4_1(name):
        return name.replace("deepseek4", "deepseek41")

    with pytest.raises(UnsupportedError, match="family is 'deepseek41'"):
        open_decoder(copy_gguf(convert_variant("deepseek_v4"), tmp_path / "model.gguf", rename_to_v4_1))


FLASH_COMPRESS_RATIOS = [0, 0, *[4, 128] * 20, 4]
FLASH_METADATA = {
    "block_count": 43,
    "context_length": 1 << 20,
    "embedding_length": 4096,
    "attention.head_count": 64,
    "attention.head_count_kv": 1,
    "attention.key_length": 512,
    "attention.value_length": 512,
    "attention.layer_norm_rms_epsilon": 1e-6,
    "attention.q_lora_rank": 1024,
    "attention.output_group_count": 8,
    "attention.output_lora_rank": 1024,
    "attention.sliding_window": 128,
    "attention.compress_ratios": [*FLASH_COMPRESS_RATIOS, 0],
    "attention.compress_rope_freq_base": 160_000.0,
    "attention.indexer.head_count": 64,
    "attention.indexer.key_length": 128,
    "attention.indexer.top_k": 512,
    "rope.dimension_count": 64,
    "rope.freq_base": 10_000.0,
    "rope.scaling.type": "yarn",
    "rope.scaling.factor": 16.0,
    "rope.scaling.original_context_length": 65_536,
    "rope.scaling.yarn_beta_fast": 32.0,
    "rope.scaling.yarn_beta_slow": 1.0,
    "expert_count": 256,
    "expert_used_count": 6,
    "expert_shared_count": 1,
    "expert_feed_forward_length": 2048,
    "expert_gating_func": 4,
    "expert_weights_scale": 1.5,
    "expert_weights_norm": True,
    "swiglu_clamp_exp": [10.0] * 43,
    "hash_layer_count": 3,
    "nextn_predict_layers": 1,
    "hyper_connection.count": 4,
    "hyper_connection.sinkhorn_iterations": 20,
    "hyper_connection.epsilon": 1e-6,
}
FLASH_VOCAB_SIZE = 129_280


def list_flash_layer_tensors(layer_index, compress_ratio):
    """Return {name: (format, *shape)} for one layer of DeepSeek-V4-Flash."""
    tensors = {
        "attn_norm": ("F32", 4096),
        "attn_sinks": ("F32", 64),
        "attn_q_a": ("Q8_0", 1024, 4096),
        "attn_q_a_norm": ("F32", 1024),
        "attn_q_b": ("Q8_0", 32768, 1024),
        "attn_kv": ("Q8_0", 512, 4096),
        "attn_kv_a_norm": ("F32", 512),
        "attn_output_a": ("Q8_0", 8192, 4096),
        "attn_output_b": ("Q8_0", 4096, 8192),
        "ffn_norm": ("F32", 4096),
        "ffn_gate_inp": ("F16", 256, 4096),
        "ffn_gate_exps": ("IQ2_XXS", 256, 2048, 4096),
        "ffn_up_exps": ("IQ2_XXS", 256, 2048, 4096),
        "ffn_down_exps": ("Q2_K", 256, 4096, 2048),
        "ffn_gate_shexp": ("Q8_0", 2048, 4096),
        "ffn_up_shexp": ("Q8_0", 2048, 4096),
        "ffn_down_shexp": ("Q8_0", 4096, 2048),
    }
    for name in ("hc_attn", "hc_ffn"):
        tensors |= {f"{name}_fn": ("F16", 24, 16384), f"{name}_base": ("F32", 24), f"{name}_scale": ("F32", 3)}
    row_sizes = {"attn_compressor": 512} if compress_ratio else {}
    if compress_ratio == 4:
        row_sizes["indexer_compressor"] = 128
        tensors |= {"indexer.proj": ("F16", 64, 4096), "indexer.attn_q_b": ("F16", 8192, 1024)}
    for name, row_size in row_sizes.items():
        projection_size = 2 * row_size if compress_ratio == 4 else row_size
        tensors[f"{name}_kv"] = ("F16", projection_size, 4096)
        tensors[f"{name}_gate"] = ("F16", projection_size, 4096)
        tensors[f"{name}_ape"] = ("F16", compress_ratio, projection_size)
        tensors[f"{name}_norm"] = ("F32", row_size)
    tensors = {f"{name}.weight": description for name, description in tensors.items()}
    if layer_index < FLASH_METADATA["hash_layer_count"]:
        tensors["ffn_gate_tid2eid.weight"] = ("I32", FLASH_VOCAB_SIZE, 6)
    else:
        tensors["exp_probs_b.bias"] = ("F32", 256)
    return {f"blk.{layer_index}.{name}": description for name, description in tensors.items()}


def write_flash_header(path):
    """Write a sparse GGUF with the sizes of DeepSeek-V4-Flash."""
    tensors = {
        "token_embd.weight": ("F16", FLASH_VOCAB_SIZE, 4096),
        "output.weight": ("Q8_0", FLASH_VOCAB_SIZE, 4096),
        "output_norm.weight": ("F32", 4096),
        "output_hc_fn.weight": ("F16", 4, 16384),
        "output_hc_base.weight": ("F32", 4),
        "output_hc_scale.weight": ("F32", 1),
    }
    for layer_index, compress_ratio in enumerate(FLASH_COMPRESS_RATIOS):
        tensors |= list_flash_layer_tensors(layer_index, compress_ratio)
    return write_header_model(path, "deepseek4", FLASH_METADATA, tensors)


def test_header_with_the_sizes_of_v4_flash_opens(tmp_path):
    decoder, _ = open_decoder(write_flash_header(tmp_path / "flash.gguf"))
    assert [len(experts) for experts in decoder.experts_by_layer] == [256] * 43
    assert decoder.top_k == 6
    growing_bytes = sum(spec.token_bytes for spec in decoder.kv_cache_specs if spec.is_full_attention)
    assert growing_bytes == 21 * (512 + 128) * 2 // 4 + 20 * 512 * 2 // 64  # An HCA block has space for one row.
