"""DeepSeek-V4: compressed attention, manifold-constrained hyper-connections, and hash routing in the first layers."""

from functools import partial

from overspill.backends.specs.moe import RouterConfig
from overspill.models.config_reader import ConfigReader
from overspill.models.decoder import Decoder
from overspill.models.errors import make_invalid_model_error
from overspill.models.layer_stack import SequentialStack
from overspill.models.layers.compressed_attention import CompressedAttention, Compression
from overspill.models.layers.decoder_layer import DecoderLayer
from overspill.models.layers.hyper_connections import HyperConnectionStreams, build_hyper_connections
from overspill.models.layers.mlp import enable_swiglu_limits
from overspill.models.layers.moe import SparseMoe, read_moe_sizes, read_unbiased_router
from overspill.models.mtp import MtpHead, MtpTarget
from overspill.models.weight_index import WeightIndex

_CSA_GROUP_SIZE = 4
_HCA_GROUP_SIZE = 128
_CSA_LAYER_TYPE = "compressed_sparse_attention"
_HCA_LAYER_TYPE = "heavily_compressed_attention"
_LAYER_TYPES_BY_RATIO = {0: "sliding_attention", _CSA_GROUP_SIZE: _CSA_LAYER_TYPE, _HCA_GROUP_SIZE: _HCA_LAYER_TYPE}

_GGUF_KEYS = {
    "compress_ratios": ["attention.compress_ratios"],
    "compress_rope_theta": ["attention.compress_rope_freq_base"],
    "index_head_dim": ["attention.indexer.key_length"],
    "index_n_heads": ["attention.indexer.head_count"],
    "index_topk": ["attention.indexer.top_k"],
    "num_hash_layers": ["hash_layer_count"],
    "o_groups": ["attention.output_group_count"],
    "o_lora_rank": ["attention.output_lora_rank"],
    "q_lora_rank": ["attention.q_lora_rank"],
}
# Other families may omit these, but their defaults would give this one wrong results.
_REQUIRED_GGUF_KEYS = ("expert_weights_norm", "expert_weights_scale", "rope.dimension_count", "swiglu_clamp_exp")

# GGUF name -> DeepSeek's name, and then transformers'.
_SAFETENSORS_NAMES = {
    "token_embd": ["embed", "embed_tokens"],
    "output": ["head", "lm_head"],
    "attn_norm": ["attn_norm", "input_layernorm"],
    "attn_q_a": ["attn.wq_a", "self_attn.q_a_proj"],
    "attn_q_a_norm": ["attn.q_norm", "self_attn.q_a_norm"],
    "attn_q_b": ["attn.wq_b", "self_attn.q_b_proj"],
    "attn_kv": ["attn.wkv", "self_attn.kv_proj"],
    "attn_kv_a_norm": ["attn.kv_norm", "self_attn.kv_norm", "attn.norm"],  # `save_pretrained` writes the last.
    "attn_sinks": ["attn.attn_sink", "self_attn.sinks"],
    "attn_output_a": ["attn.wo_a", "self_attn.o_a_proj"],
    "attn_output_b": ["attn.wo_b", "self_attn.o_b_proj"],
    "attn_compressor_kv": ["attn.compressor.wkv", "self_attn.compressor.kv_proj"],
    "attn_compressor_gate": ["attn.compressor.wgate", "self_attn.compressor.gate_proj"],
    "attn_compressor_ape": ["attn.compressor.ape", "self_attn.compressor.position_bias"],
    "attn_compressor_norm": ["attn.compressor.norm", "self_attn.compressor.kv_norm"],
    "indexer.attn_q_b": ["attn.indexer.wq_b", "self_attn.compressor.indexer.q_b_proj"],
    "indexer.proj": ["attn.indexer.weights_proj", "self_attn.compressor.indexer.scorer.weights_proj"],
    "indexer_compressor_kv": ["attn.indexer.compressor.wkv", "self_attn.compressor.indexer.kv_proj"],
    "indexer_compressor_gate": ["attn.indexer.compressor.wgate", "self_attn.compressor.indexer.gate_proj"],
    "indexer_compressor_ape": ["attn.indexer.compressor.ape", "self_attn.compressor.indexer.position_bias"],
    "indexer_compressor_norm": ["attn.indexer.compressor.norm", "self_attn.compressor.indexer.kv_norm"],
    "ffn_norm": ["ffn_norm", "post_attention_layernorm"],
    "ffn_gate_inp": ["ffn.gate.weight", "mlp.gate"],  # `ffn.gate.bias` is the selection bias, not a bias of the logits.
    "ffn_gate_tid2eid": ["ffn.gate.tid2eid", "mlp.gate.tid2eid"],
    "exp_probs_b": ["ffn.gate", "mlp.gate.e_score_correction"],
    "exp_probs_b_vl": ["ffn.gate.bias_vl"],
    "ffn_gate_exp": ["ffn.experts.{}.w1", "mlp.experts.{}.gate_proj"],
    "ffn_up_exp": ["ffn.experts.{}.w3", "mlp.experts.{}.up_proj"],
    "ffn_down_exp": ["ffn.experts.{}.w2", "mlp.experts.{}.down_proj"],
    "ffn_gate_shexp": ["ffn.shared_experts.w1", "mlp.shared_experts.gate_proj"],
    "ffn_up_shexp": ["ffn.shared_experts.w3", "mlp.shared_experts.up_proj"],
    "ffn_down_shexp": ["ffn.shared_experts.w2", "mlp.shared_experts.down_proj"],
}


def build_decoder(config: ConfigReader, weights: WeightIndex) -> Decoder:
    _configure_model(config, weights)
    vocab_size, _ = weights.get_tensor("token_embd", None, config.get_int("hidden_size")).shape
    streams = HyperConnectionStreams(config, weights, has_learned_head=True)
    stack = SequentialStack(config, weights, partial(_build_layer, vocab_size=vocab_size), streams, writes_streams=True)
    return Decoder(config, weights, stack)


def build_mtp_head(config: ConfigReader, weights: WeightIndex, target: MtpTarget) -> MtpHead | None:
    """Return None if the tensors in the position of an MTP layer are DSpark's, or the last layer of an early GGUF."""
    declared_layer_count = config.layer_count
    _configure_model(config, weights)
    head_weights = weights.for_mtp_head()
    if config.layer_count != declared_layer_count or head_weights.has_tensor("main_proj"):
        return None
    if not config.is_gguf:  # transformers' lists omit the MTP layer.
        config = config.with_overrides({"layer_types": _LAYER_TYPES_BY_RATIO[0], "mlp_layer_types": "moe"})
    # llama.cpp's converter stores the head's `output_hc` tensors outside all layers.
    streams = HyperConnectionStreams(config, weights if config.is_gguf else head_weights, has_learned_head=True)
    return MtpHead(config, weights, target, partial(_build_layer, vocab_size=target.model.vocab_size), streams)


def _configure_model(config: ConfigReader, weights: WeightIndex) -> None:
    config.add_gguf_keys(_GGUF_KEYS)
    weights.add_safetensors_names(_SAFETENSORS_NAMES)
    if config.is_gguf:
        _check_required_gguf_keys(config)
        _correct_layer_count(config, weights)
    else:
        config.set_defaults(routed_scaling_factor=1.5, swiglu_limit=10.0, num_hash_layers=3)
        config.require_value("norm_topk_prob", True)  # transformers ignores this setting, and llama.cpp does not.
    enable_swiglu_limits(config)


def _check_required_gguf_keys(config: ConfigReader) -> None:
    for key in _REQUIRED_GGUF_KEYS:
        if config.get(key) is None:
            raise make_invalid_model_error(config.path, f"{key} is missing")


def _correct_layer_count(config: ConfigReader, weights: WeightIndex) -> None:
    """Early GGUFs declare an MTP layer that they neither contain nor include in their block count."""
    first_mtp_layer = weights.for_layer(config.layer_count)
    if first_mtp_layer.has_tensor("attn_norm") and not first_mtp_layer.has_tensor("nextn.eh_proj"):
        config.layer_count += config.mtp_layer_count
        config.mtp_layer_count = 0


def _build_layer(config: ConfigReader, weights: WeightIndex, vocab_size: int) -> DecoderLayer:
    compression = _read_compression(config)
    rope_config = _select_rope_settings(config, is_compressed=compression is not None)
    attention = CompressedAttention(rope_config, weights, compression)
    moe = SparseMoe(config, weights, _read_router(config, weights, vocab_size))
    return DecoderLayer(config, weights, attention, moe, connections=build_hyper_connections(config, weights))


def _read_compression(config: ConfigReader) -> Compression | None:
    """Return None for a layer that has only a sliding window."""
    if config.get("layer_types") is None:
        config.get_int("compress_ratios", minimum=0)  # It is required, so the next line's default never applies.
        layer_type = _LAYER_TYPES_BY_RATIO[config.require_value("compress_ratios", *_LAYER_TYPES_BY_RATIO)]
    else:
        layer_type = config.require_value("layer_types", *_LAYER_TYPES_BY_RATIO.values())
    rates = config.with_overrides(config.get_dict("compress_rates"))
    if layer_type == _CSA_LAYER_TYPE:
        return Compression(rates.get_int("compress_rate_csa", rates.get(layer_type, _CSA_GROUP_SIZE)), is_sparse=True)
    if layer_type == _HCA_LAYER_TYPE:
        return Compression(rates.get_int("compress_rate_hca", rates.get(layer_type, _HCA_GROUP_SIZE)), is_sparse=False)
    return None


def _select_rope_settings(config: ConfigReader, *, is_compressed: bool) -> ConfigReader:
    """Return a view with a layer's RoPE settings. Compressed layers have their own base, and only they are scaled."""
    if config.get_dict("main") and config.get_dict("compress"):  # transformers nests these in `rope_parameters`.
        nested_settings = config.get_dict("compress" if is_compressed else "main")
        return config.with_overrides({"rope_type": nested_settings.get("type"), **nested_settings})

    default_rotary_fraction = config.get_int("qk_rope_head_dim", 64) / config.get_int("head_dim")
    settings: dict[str, object] = {
        "partial_rotary_factor": config.get("partial_rotary_factor", default_rotary_fraction)
    }
    if is_compressed:
        settings["rope_theta"] = config.get_float("compress_rope_theta", 160_000)
        settings["attention_factor"] = config.get("attention_factor", 1.0)  # YaRN changes only the frequencies.
    else:
        settings["rope_type"] = "default"
    return config.with_overrides(settings)


def _read_router(config: ConfigReader, weights: WeightIndex, vocab_size: int) -> RouterConfig:
    sizes = read_moe_sizes(config)
    router = read_unbiased_router(config, "sqrtsoftplus")
    # The vision variant routes image tokens by a bias of their own. The look-up only marks it as used.
    weights.find_tensor("exp_probs_b_vl", sizes.expert_count, suffix="bias" if config.is_gguf else "weight")
    if not _is_hash_layer(config):
        return router._replace(selection_bias=weights.get_tensor("exp_probs_b", sizes.expert_count, suffix="bias"))
    weights.find_tensor("exp_probs_b", sizes.expert_count, suffix="bias")  # That variant has one here too, unused.
    return router._replace(token_experts=weights.get_integer_tensor("ffn_gate_tid2eid", vocab_size, sizes.top_k))


def _is_hash_layer(config: ConfigReader) -> bool:
    if config.get("mlp_layer_types") is None:
        return config.layer_index < config.get_int("num_hash_layers", minimum=0)
    return bool(config.require_value("mlp_layer_types", "moe", "hash_moe") == "hash_moe")
