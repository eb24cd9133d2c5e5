"""Gemma 4: norms before and after each sublayer, an MoE parallel to a dense MLP, and sliding and full attention."""

from typing import Any, override

from overspill.backends.ops import Ops
from overspill.backends.specs.moe import RouterConfig
from overspill.models.config_reader import NO_LAYER, ConfigReader
from overspill.models.decoder import Decoder
from overspill.models.errors import make_invalid_model_error
from overspill.models.layers.attention import Attention
from overspill.models.layers.decoder_layer import DecoderLayer
from overspill.models.layers.mlp import GatedMlp
from overspill.models.layers.moe import SparseMoe, read_moe_sizes
from overspill.models.layers.norm import RmsNorm
from overspill.models.weight_index import WeightIndex

_SAFETENSORS_NAMES = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "layer_output_scale": "layer_scalar",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_gate_up_exps": "experts.gate_up_proj",
    "ffn_down_exps": "experts.down_proj",
    "ffn_gate_exp": "experts.{}.gate_proj",  # Quantised checkpoints store each expert separately.
    "ffn_up_exp": "experts.{}.up_proj",
    "ffn_down_exp": "experts.{}.down_proj",
    "expert_scales": "router.per_expert_scale",
}


def build_decoder(config: ConfigReader, weights: WeightIndex) -> Decoder:
    config.set_defaults(hidden_act="gelu_pytorch_tanh", tie_word_embeddings=True)
    # E2B and E4B need per-layer embeddings and KV sharing between layers, which are not implemented.
    config.require_value("hidden_size_per_layer_input", 0)
    config.require_value("num_kv_shared_layers", 0)
    config.require_value("use_bidirectional_attention", None, "vision")
    weights.add_gguf_aliases("expert_scales", "ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale")
    weights.exclude_gguf_scales("ffn_gate_inp", "ffn_down_exps")  # The router applies both.
    weights.add_safetensors_names(_SAFETENSORS_NAMES)
    return Decoder(config, weights, _Gemma4DecoderLayer, embedding_scale=config.get_int("hidden_size") ** 0.5)


class _Gemma4DecoderLayer(DecoderLayer):
    """Also normalises each sublayer's output. An MoE layer runs its experts in addition to the dense MLP."""

    def __init__(self, config: ConfigReader, weights: WeightIndex) -> None:
        super().__init__(config, weights, _build_attention(config, weights), GatedMlp(config, weights))
        self._post_attention_layernorm = RmsNorm(config, weights, "post_attention_norm")
        self._post_feedforward_layernorm = RmsNorm(config, weights, "post_ffw_norm")
        self._layer_scalar = weights.find_tensor("layer_output_scale", 1)
        if weights.has_tensor("ffn_gate_inp"):
            sizes = read_moe_sizes(config)
            expert_scales = weights.get_tensor("expert_scales", sizes.expert_count)
            self.moe = SparseMoe(config, weights, RouterConfig(sizes.top_k, expert_scales=expert_scales))
            self._router_norm = RmsNorm(config, weights, "ffn_gate_inp.scale", scale=sizes.hidden_size**-0.5)
            self._post_mlp_norm = RmsNorm(config, weights, "post_ffw_norm_1")
            self._pre_moe_norm = RmsNorm(config, weights, "pre_ffw_norm_2")
            self._post_moe_norm = RmsNorm(config, weights, "post_ffw_norm_2")

    @override
    def apply_token_mixer[BufferT](self, ops: Ops[BufferT], hidden_states: BufferT) -> None:
        output = self.token_mixer(ops, self._token_mixer_connection.read(ops, hidden_states))
        ops.add(hidden_states, self._post_attention_layernorm(ops, output), 1.0)

    @override
    def apply_feed_forward[BufferT](self, ops: Ops[BufferT], hidden_states: BufferT) -> None:
        output = self._feed_forward(ops, self._feed_forward_connection.read(ops, hidden_states))
        if self.moe:
            moe_input = self._pre_moe_norm(ops, hidden_states)
            moe_output = self.moe(ops, moe_input, self.compute_router_input(ops, hidden_states))
            output = self._post_mlp_norm(ops, output)
            ops.add(output, self._post_moe_norm(ops, moe_output), 1.0)
        ops.add(hidden_states, self._post_feedforward_layernorm(ops, output), 1.0)
        if self._layer_scalar:
            ops.multiply_scalar(hidden_states, self._layer_scalar)

    @override
    def compute_router_input[BufferT](self, ops: Ops[BufferT], hidden_states: BufferT) -> BufferT:
        return self._router_norm(ops, hidden_states)


def _build_attention(config: ConfigReader, weights: WeightIndex) -> Attention:
    """Sliding and full layers differ in head size, KV head count and RoPE, so each layer overrides those settings."""
    if config.is_gguf:
        is_sliding = config.require_value("attention.sliding_window_pattern", False, True)
        overrides = _read_gguf_sliding_overrides(config) if is_sliding else {}
        if not is_sliding and not weights.for_layer(NO_LAYER).has_tensor("rope_freqs"):
            cause = "it has no tensor rope_freqs.weight, which holds the RoPE scaling of its full-attention layers"
            raise make_invalid_model_error(config.path, cause)
    else:
        layer_type = config.require_value("layer_types", None, "sliding_attention", "full_attention")
        is_sliding = layer_type == "sliding_attention"
        overrides = _read_head_overrides(config, is_sliding) | _read_rope_overrides(config, layer_type)
    return Attention(
        config.with_overrides(overrides),
        weights,
        scale=1.0,
        window_size=config.get_int("sliding_window") if is_sliding else 0,
        qk_norm="per_head",
        has_value_norm=True,
    )


def _read_gguf_sliding_overrides(config: ConfigReader) -> dict[str, Any]:
    """A GGUF's plain keys describe the full-attention layers, and its `_swa` keys the sliding ones."""
    head_size = config.get_int("attention.key_length_swa")
    return {
        "head_dim": head_size,
        "attention.value_length": head_size,
        "rotary_dim": config.get_int("rope.dimension_count_swa", head_size),
        "rope_theta": config.get_float("rope.freq_base_swa", 10_000),
        "rope_type": "none",
        "rope_freqs": False,
    }


def _read_head_overrides(config: ConfigReader, is_sliding: bool) -> dict[str, Any]:
    """Return the layer's head size and KV head count from config.json, where they differ from the top level's."""
    # Later versions of transformers write them as `per_layer_config`, keyed by zero-padded layer index.
    if per_layer_config := config.get_dict("per_layer_config"):
        for key in per_layer_config:
            if key.lstrip("0") == str(config.layer_index).lstrip("0"):  # Not int(key): it may be of any length.
                return config.with_overrides(per_layer_config).get_dict(key)
        return {}
    if is_sliding:
        return {}
    overrides = {"head_dim": config.get("global_head_dim", 512)}
    if config.get("attention_k_eq_v") and config.get("num_global_key_value_heads"):
        overrides["num_key_value_heads"] = config.get_int("num_global_key_value_heads")
    return overrides


def _read_rope_overrides(config: ConfigReader, layer_type: str | None) -> dict[str, Any]:
    """`rope_parameters` has one object per layer type, which `ConfigReader` has moved to the top level."""
    rope_parameters = config.get_dict(layer_type) if layer_type else {}
    if not rope_parameters:
        raise make_invalid_model_error(config.path, f"layer {config.layer_index} has no layer_types or rope_parameters")
    return rope_parameters
