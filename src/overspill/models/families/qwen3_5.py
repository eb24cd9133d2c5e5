"""Qwen3.5 and Qwen3.6: a hybrid of Gated DeltaNet layers and attention layers with an output gate."""

from functools import partial

from overspill.models.config_reader import ConfigReader
from overspill.models.decoder import Decoder
from overspill.models.layers.attention import Attention
from overspill.models.layers.decoder_layer import DecoderLayer, TokenMixer
from overspill.models.layers.gated_delta_net import GatedDeltaNet
from overspill.models.layers.moe import build_feed_forward
from overspill.models.mtp import MtpHead, MtpTarget
from overspill.models.weight_index import WeightIndex

DELTA_NET_SAFETENSORS_NAMES = {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_dt": "linear_attn.dt_bias",
    "ssm_a": "linear_attn.A_log",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}


def build_decoder(config: ConfigReader, weights: WeightIndex, *, norm_topk_prob: bool = True) -> Decoder:
    _configure_model(config, weights)
    return Decoder(config, weights, partial(_build_layer, norm_topk_prob=norm_topk_prob))


def build_mtp_head(
    config: ConfigReader, weights: WeightIndex, target: MtpTarget, *, norm_topk_prob: bool = True
) -> MtpHead:
    _configure_model(config, weights)
    return MtpHead(config, weights, target, partial(_build_layer, norm_topk_prob=norm_topk_prob))


def _configure_model(config: ConfigReader, weights: WeightIndex) -> None:
    # Norms multiply by `1 + weight`. llama.cpp's converter adds the 1 to the stored weights.
    config.set_defaults(partial_rotary_factor=0.25, norm_offset=0 if config.is_gguf else 1)
    config.require_value("output_gate_type", "silu", "swish")
    weights.add_gguf_aliases("ffn_norm", "post_attention_norm")
    weights.add_safetensors_names(DELTA_NET_SAFETENSORS_NAMES)


def _build_layer(config: ConfigReader, weights: WeightIndex, norm_topk_prob: bool) -> DecoderLayer:
    token_mixer: TokenMixer
    if weights.has_tensor("ssm_a"):
        token_mixer = GatedDeltaNet(config, weights)
    else:
        token_mixer = Attention(config, weights, qk_norm="per_head", has_output_gate=True)
    feed_forward = build_feed_forward(config, weights, norm_topk_prob=norm_topk_prob)
    return DecoderLayer(config, weights, token_mixer, feed_forward)
