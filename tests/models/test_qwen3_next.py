"""Qwen3-Next's tensor layouts and published sizes. `test_families` and `test_converted_gguf` also run it."""

from overspill import LLM
from overspill.checkpoint.gguf_format import open_gguf
from overspill.models.registry import build_model
from tests.support import tiny
from tests.support.gguf_editor import copy_gguf
from tests.support.header_model import write_header_model
from tests.support.model_variants import build_variant

PUBLISHED_METADATA = {
    "block_count": 48,
    "context_length": 262144,
    "embedding_length": 2048,
    "feed_forward_length": 5120,
    "attention.head_count": 16,
    "attention.head_count_kv": 2,
    "attention.key_length": 256,
    "attention.value_length": 256,
    "rope.dimension_count": 64,
    "rope.freq_base": 5e6,
    "expert_count": 512,
    "expert_used_count": 10,
    "expert_feed_forward_length": 512,
    "ssm.conv_kernel": 4,
    "ssm.state_size": 128,
    "ssm.group_count": 16,
    "ssm.time_step_rank": 32,
    "ssm.inner_size": 4096,
}
COMMON_TENSORS = {
    "attn_norm.weight": ("F32", 2048),
    "post_attention_norm.weight": ("F32", 2048),
    "ffn_gate_inp.weight": ("F32", 512, 2048),
    "ffn_gate_exps.weight": ("Q4_K", 512, 512, 2048),
    "ffn_up_exps.weight": ("Q4_K", 512, 512, 2048),
    "ffn_down_exps.weight": ("Q6_K", 512, 2048, 512),
    "ffn_gate_inp_shexp.weight": ("BF16", 1, 2048),
    "ffn_gate_shexp.weight": ("Q8_0", 512, 2048),
    "ffn_up_shexp.weight": ("Q8_0", 512, 2048),
    "ffn_down_shexp.weight": ("Q8_0", 2048, 512),
}
DELTA_NET_TENSORS = {
    "attn_qkv.weight": ("Q8_0", 8192, 2048),
    "attn_gate.weight": ("Q8_0", 4096, 2048),
    "ssm_ba.weight": ("Q4_K", 64, 2048),
    "ssm_conv1d.weight": ("F32", 8192, 4),
    "ssm_a": ("F32", 32),
    "ssm_dt.bias": ("F32", 32),
    "ssm_norm.weight": ("F32", 128),
    "ssm_out.weight": ("Q8_0", 2048, 4096),
}
ATTENTION_TENSORS = {
    "attn_q.weight": ("Q8_0", 8192, 2048),
    "attn_k.weight": ("Q8_0", 512, 2048),
    "attn_v.weight": ("Q8_0", 512, 2048),
    "attn_q_norm.weight": ("F32", 256),
    "attn_k_norm.weight": ("F32", 256),
    "attn_output.weight": ("Q8_0", 2048, 4096),
}


def test_early_gguf_with_fused_ssm_in_matches_transformers(convert_variant, tmp_path):
    reference = build_variant("qwen3_next")
    tensors = {}
    for layer_index in (0, 2):
        qkvz_weight = reference.model.layers[layer_index].linear_attn.in_proj_qkvz.weight.detach().numpy()
        tensors[f"blk.{layer_index}.ssm_in.weight"] = (qkvz_weight, "F32")
        tensors[f"blk.{layer_index}.attn_qkv.weight"] = None
        tensors[f"blk.{layer_index}.attn_gate.weight"] = None
    with LLM(copy_gguf(convert_variant("qwen3_next"), tmp_path / "early.gguf", tensors=tensors)) as llm:
        assert tiny.measure_max_logprob_error(llm, reference, tiny.make_prompt(70)) < 0.01


def test_unnormalized_routing_and_a_dense_layer_match_transformers(tmp_path):
    model = build_variant("qwen3_next", norm_topk_prob=False, mlp_only_layers=[1])
    with LLM(tiny.save_safetensors(model, tmp_path)) as llm:
        assert tiny.measure_max_logprob_error(llm, model, tiny.make_prompt(70)) < 0.01


def test_header_with_published_sizes_opens(tmp_path):
    tensors = {
        "token_embd.weight": ("Q4_K", 151936, 2048),
        "output.weight": ("Q6_K", 151936, 2048),
        "output_norm.weight": ("F32", 2048),
    }
    for layer_index in range(48):
        layer_tensors = COMMON_TENSORS | (ATTENTION_TENSORS if layer_index % 4 == 3 else DELTA_NET_TENSORS)
        tensors |= {f"blk.{layer_index}.{name}": entry for name, entry in layer_tensors.items()}
    path = write_header_model(tmp_path / "model.gguf", "qwen3next", PUBLISHED_METADATA, tensors)
    model = build_model(open_gguf(path))
    assert [len(experts) for experts in model.experts_by_layer] == [512] * 48
    assert sum(spec.token_bytes for spec in model.kv_cache_specs) == 12 * 2048
