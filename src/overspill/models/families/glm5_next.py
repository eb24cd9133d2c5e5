"""GLM-5.3-Flash: a hybrid of KDA and sparse attention with a pooled indexer, with mHC and clamped SwiGLU."""

from functools import partial

from overspill.models.config_reader import ConfigReader
from overspill.models.decoder import Decoder
from overspill.models.errors import make_unsupported_variant_error
from overspill.models.families import deepseek_v3, deepseek_v32
from overspill.models.layer_stack import SequentialStack
from overspill.models.layers.decoder_layer import DecoderLayer, TokenMixer
from overspill.models.layers.dsa import DsaAttentionBuilder
from overspill.models.layers.hyper_connections import HyperConnectionStreams, build_hyper_connections
from overspill.models.layers.kda import KimiDeltaAttention
from overspill.models.layers.mlp import enable_swiglu_limits
from overspill.models.mtp import MtpHead, MtpTarget
from overspill.models.weight_index import WeightIndex

# GGUF name -> the published name, and then transformers', which some releases of `save_pretrained` write.
_SAFETENSORS_NAMES = {
    "ssm_conv1d": "self_attn.conv1d",
    "ssm_conv1d_q": "self_attn.q_conv1d",
    "ssm_conv1d_k": "self_attn.k_conv1d",
    "ssm_conv1d_v": "self_attn.v_conv1d",
    "ssm_f_a": ["self_attn.f_a_proj", "self_attn.forget_gate.f_a_proj"],
    "ssm_f_b": ["self_attn.f_b_proj", "self_attn.forget_gate.f_b_proj"],
    "ssm_g_a": "self_attn.g_a_proj",
    "ssm_g_b": "self_attn.g_b_proj",
    "ssm_beta": "self_attn.b_proj",
    "ssm_a": ["self_attn.A_log", "self_attn.forget_gate.A_log"],
    "ssm_dt": ["self_attn.dt", "self_attn.forget_gate.dt"],
    "ssm_norm": "self_attn.o_norm",
}
_GGUF_KEYS = {
    "linear_head_dim": ["kda.head_dim"],
    "linear_lower_bound": ["kda.gate_lower_bound"],
    "linear_num_heads": ["attention.head_count"],
}
# The published config.json nests KDA's settings in `linear_attn_config`, under these keys.
_NESTED_KDA_KEYS = {
    "linear_conv_kernel_dim": "short_conv_kernel_size",
    "linear_head_dim": "head_dim",
    "linear_lower_bound": "gate_lower_bound",
    "linear_num_heads": "num_heads",
}
_DEFAULT_LOWER_BOUND = -5.0


def build_decoder(config: ConfigReader, weights: WeightIndex) -> Decoder:
    config = _configure_model(config, weights)
    streams = HyperConnectionStreams(config, weights, has_learned_head=False)
    build_layer = partial(_build_layer, DsaAttentionBuilder(config, weights, is_pooled=True))
    return Decoder(config, weights, SequentialStack(config, weights, build_layer, streams))


def build_mtp_head(config: ConfigReader, weights: WeightIndex, target: MtpTarget) -> MtpHead:
    """Unlike the model's layers, the head's has a single residual stream."""
    config = _configure_model(config, weights)
    build_layer = partial(deepseek_v32.build_mtp_layer, DsaAttentionBuilder(config, weights, is_pooled=True))
    return MtpHead(config, weights, target, build_layer)


def _configure_model(config: ConfigReader, weights: WeightIndex) -> ConfigReader:
    """Return the view of `config` to build layers from."""
    if config.is_gguf and config.get("linear_attention.head_count") is not None:
        raise make_unsupported_variant_error(config.path, "the GGUF layout of the ds4 engine rather than llama.cpp's")
    config.add_gguf_keys(_GGUF_KEYS)
    weights.add_safetensors_names(_SAFETENSORS_NAMES)
    if not config.is_gguf:
        config.set_defaults(swiglu_limit=10.0, linear_lower_bound=_DEFAULT_LOWER_BOUND)
        config = _flatten_kda_config(config)
    for name in ("mhc", "mla_use_nope", "index_kpool_compress"):
        config.require_value(name, True)
    deepseek_v3.set_glm_defaults(config, routed_scaling_factor=2.5)
    deepseek_v3.configure_model(config, weights)
    config = config.with_overrides({"attention.latent_norm_rms_epsilon": config.get_float("rms_norm_eps")})
    enable_swiglu_limits(config)
    return config


def _flatten_kda_config(config: ConfigReader) -> ConfigReader:
    nested_config = config.get_dict("linear_attn_config")
    overrides = {name: nested_config[key] for name, key in _NESTED_KDA_KEYS.items() if key in nested_config}
    config = config.with_overrides(overrides)
    if nested_config and nested_config.get("safe_gate", True) and config.get("linear_lower_bound") is None:
        return config.with_overrides({"linear_lower_bound": _DEFAULT_LOWER_BOUND})
    return config


def _build_layer(dsa_builder: DsaAttentionBuilder, config: ConfigReader, weights: WeightIndex) -> DecoderLayer:
    token_mixer: TokenMixer
    if weights.has_tensor("ssm_a"):
        token_mixer = KimiDeltaAttention(config, weights)
    else:
        token_mixer = dsa_builder.build_attention(config, weights)
    feed_forward = deepseek_v3.build_feed_forward(config, weights)
    connections = build_hyper_connections(config, weights)
    return DecoderLayer(config, weights, token_mixer, feed_forward, connections=connections)
