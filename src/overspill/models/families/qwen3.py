"""Qwen3 and Qwen3-MoE: attention with per-head QK norms."""

from overspill.models.config_reader import ConfigReader
from overspill.models.decoder import Decoder
from overspill.models.layers.attention import Attention
from overspill.models.layers.decoder_layer import DecoderLayer
from overspill.models.layers.moe import build_feed_forward
from overspill.models.weight_index import WeightIndex


def build_decoder(config: ConfigReader, weights: WeightIndex) -> Decoder:
    config.require_value("use_sliding_window", False)
    return Decoder(config, weights, _build_layer)


def _build_layer(config: ConfigReader, weights: WeightIndex) -> DecoderLayer:
    attention = Attention(config, weights, qk_norm="per_head")
    # GGUF files omit `norm_topk_prob`, which is true in every released model.
    norm_topk_prob = bool(config.get("norm_topk_prob", config.is_gguf))
    return DecoderLayer(config, weights, attention, build_feed_forward(config, weights, norm_topk_prob=norm_topk_prob))
