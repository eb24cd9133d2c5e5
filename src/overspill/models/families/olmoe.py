"""OLMoE: QK norms over all heads together, and routing weights that are not renormalised by default."""

from overspill.backends.specs.moe import RouterConfig
from overspill.models.config_reader import ConfigReader
from overspill.models.decoder import Decoder
from overspill.models.layers.attention import Attention
from overspill.models.layers.decoder_layer import DecoderLayer
from overspill.models.layers.moe import SparseMoe, read_moe_sizes
from overspill.models.weight_index import WeightIndex


def build_decoder(config: ConfigReader, weights: WeightIndex) -> Decoder:
    config.set_defaults(rms_norm_eps=1e-5)
    config.require_value("clip_qkv", 0)
    return Decoder(config, weights, _build_layer)


def _build_layer(config: ConfigReader, weights: WeightIndex) -> DecoderLayer:
    attention = Attention(config, weights, qk_norm="all_heads")
    router_config = RouterConfig(read_moe_sizes(config).top_k, renormalize=bool(config.get("norm_topk_prob")))
    return DecoderLayer(config, weights, attention, SparseMoe(config, weights, router_config))
