"""Sparse GGUF files with the published sizes of DeepSeek-V3.2, GLM-5.1, GLM-5.2 and GLM-5.3-Flash open."""

from collections import Counter

import pytest

from overspill.checkpoint.gguf_format import open_gguf
from overspill.models.registry import build_model, build_mtp_head
from tests.support.header_model import write_header_model

DENSE_LAYER_COUNT = 3
COMMON_METADATA = {
    "nextn_predict_layers": 1,
    "leading_dense_block_count": DENSE_LAYER_COUNT,
    "attention.head_count_kv": 1,
    "attention.kv_lora_rank": 512,
    "attention.key_length": 576,
    "attention.value_length": 512,
    "attention.indexer.key_length": 128,
    "attention.indexer.top_k": 2048,
    "rope.dimension_count": 64,
    "expert_count": 256,
    "expert_used_count": 8,
    "expert_shared_count": 1,
    "expert_feed_forward_length": 2048,
    "expert_gating_func": 2,
    "expert_weights_norm": True,
    "expert_weights_scale": 2.5,
}
DEEPSEEK_V32_METADATA = COMMON_METADATA | {
    "block_count": 62,
    "context_length": 163_840,
    "vocab_size": 129_280,
    "embedding_length": 7168,
    "feed_forward_length": 18432,
    "attention.head_count": 128,
    "attention.q_lora_rank": 1536,
    "attention.key_length_mla": 192,
    "attention.value_length_mla": 128,
    "attention.layer_norm_rms_epsilon": 1e-6,
    "attention.indexer.head_count": 64,
    "expert_group_count": 8,
    "expert_group_used_count": 4,
    "rope.freq_base": 1e4,
    "rope.scaling.type": "yarn",
    "rope.scaling.factor": 40.0,
    "rope.scaling.original_context_length": 4096,
    "rope.scaling.yarn_log_multiplier": 0.1,
}
GLM_METADATA = COMMON_METADATA | {
    "context_length": 1 << 20,
    "vocab_size": 154_880,
    "feed_forward_length": 12288,
    "attention.head_count": 64,
    "attention.key_length_mla": 256,
    "attention.value_length_mla": 256,
    "attention.layer_norm_rms_epsilon": 1e-5,
    "attention.indexer.head_count": 32,
    "expert_group_count": 1,
    "expert_group_used_count": 1,
}
# As in early files, the indexer types are not listed, and every layer has an indexer's tensors.
GLM_5_2_METADATA = GLM_METADATA | {
    "block_count": 79,
    "embedding_length": 6144,
    "attention.q_lora_rank": 2048,
    "rope.freq_base": 8e6,
}
GLM_5_1_METADATA = GLM_5_2_METADATA | {"context_length": 202_752, "rope.freq_base": 1e6}
FLASH_METADATA = GLM_METADATA | {
    "block_count": 46,
    "embedding_length": 4096,
    "attention.head_count_kv": [0, 0, 0, 1] * 11 + [0, 1],
    "attention.q_lora_rank": 1536,
    "attention.key_length": 512,
    "attention.layer_norm_epsilon": 1e-6,
    "attention.indexer.kpool": 4,
    "rope.dimension_count": 0,
    "expert_count": 288,
    "ssm.conv_kernel": 4,
    "kda.head_dim": 128,
    "kda.gate_lower_bound": -5.0,
    "hyper_connection.count": 4,
    "hyper_connection.sinkhorn_iterations": 20,
    "hyper_connection.epsilon": 1e-6,
    "swiglu_clamp_exp": [10.0] * 46,
    "swiglu_clamp_shexp": [10.0] * 46,
}


def list_dsa_tensors(metadata):
    """Return {name: (format, *shape)}, like the other `list_` functions."""
    hidden_size = metadata["embedding_length"]
    head_count = metadata["attention.head_count"]
    q_lora_rank = metadata["attention.q_lora_rank"]
    qk_head_dim = metadata["attention.key_length_mla"]
    v_head_dim = metadata["attention.value_length_mla"]
    rope_dim = metadata["rope.dimension_count"]
    index_head_count = metadata["attention.indexer.head_count"]
    tensors = {
        "attn_q_a.weight": ("Q5_K", q_lora_rank, hidden_size),
        "attn_q_a_norm.weight": ("F32", q_lora_rank),
        "attn_q_b.weight": ("Q8_0", head_count * qk_head_dim, q_lora_rank),
        "attn_kv_a_mqa.weight": ("Q8_0", 512 + rope_dim, hidden_size),
        "attn_kv_a_norm.weight": ("F32", 512),
        "attn_k_b.weight": ("Q8_0", head_count, 512, qk_head_dim - rope_dim),
        "attn_v_b.weight": ("Q8_0", head_count, v_head_dim, 512),
        "attn_output.weight": ("Q5_K", hidden_size, head_count * v_head_dim),
        "indexer.attn_q_b.weight": ("Q8_0", index_head_count * 128, q_lora_rank),
        "indexer.attn_k.weight": ("Q8_0", 128, hidden_size),
        "indexer.k_norm.weight": ("F32", 128),
        "indexer.k_norm.bias": ("F32", 128),
        "indexer.proj.weight": ("F32", index_head_count, hidden_size),
    }
    if group_size := metadata.get("attention.indexer.kpool"):
        tensors["indexer_compressor_gate.weight"] = ("Q8_0", 128, hidden_size)
        tensors["indexer_compressor_ape.weight"] = ("F32", group_size, 128)
    return tensors


def list_kda_tensors():
    tensors = {
        "attn_output.weight": ("Q5_K", 4096, 8192),
        "ssm_beta.weight": ("Q8_0", 64, 4096),
        "ssm_a": ("F32", 64),
        "ssm_dt.bias": ("F32", 8192),
        "ssm_norm.weight": ("F32", 128),
    }
    for projection in "qkv":
        tensors[f"attn_{projection}.weight"] = ("Q5_K", 8192, 4096)
        tensors[f"ssm_conv1d_{projection}.weight"] = ("F32", 8192, 1, 4)
    for gate in "fg":
        tensors[f"ssm_{gate}_a.weight"] = ("Q8_0", 128, 4096)
        tensors[f"ssm_{gate}_b.weight"] = ("Q8_0", 8192, 128)
    return tensors


def list_mlp_tensors(name_suffix, hidden_size, intermediate_size, *expert_count):
    return {
        f"ffn_gate{name_suffix}.weight": ("IQ2_XXS", *expert_count, intermediate_size, hidden_size),
        f"ffn_up{name_suffix}.weight": ("IQ2_XXS", *expert_count, intermediate_size, hidden_size),
        f"ffn_down{name_suffix}.weight": ("IQ3_XXS", *expert_count, hidden_size, intermediate_size),
    }


def list_layer_tensors(metadata, layer_index):
    hidden_size = metadata["embedding_length"]
    expert_count = metadata["expert_count"]
    is_flash = "kda.head_dim" in metadata
    is_kda = is_flash and metadata["attention.head_count_kv"][layer_index] == 0
    tensors = list_kda_tensors() if is_kda else list_dsa_tensors(metadata)
    tensors |= dict.fromkeys(["attn_norm.weight", "ffn_norm.weight"], ("F32", hidden_size))
    if layer_index < DENSE_LAYER_COUNT:
        tensors |= list_mlp_tensors("", hidden_size, metadata["feed_forward_length"])
    else:
        tensors["ffn_gate_inp.weight"] = ("F32", expert_count, hidden_size)
        tensors["exp_probs_b.bias"] = ("F32", expert_count)
        tensors |= list_mlp_tensors("_exps", hidden_size, 2048, expert_count)
        tensors |= list_mlp_tensors("_shexp", hidden_size, 2048)
    if layer_index == metadata["block_count"] - 1:
        tensors["nextn.eh_proj.weight"] = ("Q8_0", hidden_size, 2 * hidden_size)
        tensors |= {f"nextn.{name}.weight": ("F32", hidden_size) for name in ("enorm", "hnorm", "shared_head_norm")}
    elif is_flash:
        for name in ("hc_attn", "hc_ffn"):
            tensors[f"{name}_fn.weight"] = ("Q8_0", 24, 4 * hidden_size)
            tensors[f"{name}_base.weight"] = ("F32", 24)
            tensors[f"{name}_scale.weight"] = ("F32", 3)
    return {f"blk.{layer_index}.{name}": description for name, description in tensors.items()}


def list_model_tensors(metadata):
    hidden_size = metadata["embedding_length"]
    tensors = dict.fromkeys(["token_embd.weight", "output.weight"], ("Q4_K", metadata["vocab_size"], hidden_size))
    tensors["output_norm.weight"] = ("F32", hidden_size)
    for layer_index in range(metadata["block_count"]):
        tensors |= list_layer_tensors(metadata, layer_index)
    return tensors


@pytest.mark.parametrize(
    ("architecture", "metadata", "cache_counts"),
    [
        ("deepseek32", DEEPSEEK_V32_METADATA, {"index": 61, "sparse": 61}),
        ("glm-dsa", GLM_5_1_METADATA, {"index": 78, "sparse": 78}),
        ("glm-dsa", GLM_5_2_METADATA, {"index": 21, "sparse": 78}),
        ("glm5-next", FLASH_METADATA, {"index": 11, "sparse": 11, "recurrent": 34 + 11}),
    ],
    ids=["DeepSeek-V3.2", "GLM-5.1", "GLM-5.2", "GLM-5.3-Flash"],
)
def test_header_with_published_sizes_opens(tmp_path, architecture, metadata, cache_counts):
    path = write_header_model(tmp_path / "model.gguf", architecture, metadata, list_model_tensors(metadata))
    checkpoint = open_gguf(path)
    decoder = build_model(checkpoint)
    moe_layer_count = metadata["block_count"] - DENSE_LAYER_COUNT - 1
    expert_counts = [len(experts) for experts in decoder.experts_by_layer]
    assert expert_counts == [0] * DENSE_LAYER_COUNT + [metadata["expert_count"]] * moe_layer_count
    assert Counter(spec.layer_type for spec in decoder.kv_cache_specs) == cache_counts
    head = build_mtp_head(decoder, checkpoint)
    assert [len(experts) for experts in head.experts_by_layer] == [metadata["expert_count"]]
    assert [spec.layer_type for spec in head.kv_cache_specs][-2:] == ["index", "sparse"]
