"""DeepSeek-V3.2: DeepSeek-V3 with sparse attention."""

from functools import partial

from overspill.models.config_reader import ConfigReader
from overspill.models.decoder import Decoder
from overspill.models.families import deepseek_v3
from overspill.models.layers.decoder_layer import DecoderLayer
from overspill.models.layers.dsa import DsaAttentionBuilder
from overspill.models.mtp import MtpHead, MtpTarget
from overspill.models.weight_index import WeightIndex


def build_decoder(config: ConfigReader, weights: WeightIndex) -> Decoder:
    deepseek_v3.configure_model(config, weights)
    return Decoder(config, weights, partial(_build_layer, DsaAttentionBuilder(config, weights)))


def build_mtp_head(config: ConfigReader, weights: WeightIndex, target: MtpTarget) -> MtpHead:
    deepseek_v3.configure_model(config, weights)
    return MtpHead(config, weights, target, partial(build_mtp_layer, DsaAttentionBuilder(config, weights)))


def build_mtp_layer(dsa_builder: DsaAttentionBuilder, config: ConfigReader, weights: WeightIndex) -> DecoderLayer:
    attention = dsa_builder.build_mtp_attention(config, weights)
    return DecoderLayer(config, weights, attention, deepseek_v3.build_feed_forward(config, weights))


def _build_layer(dsa_builder: DsaAttentionBuilder, config: ConfigReader, weights: WeightIndex) -> DecoderLayer:
    attention = dsa_builder.build_attention(config, weights)
    return DecoderLayer(config, weights, attention, deepseek_v3.build_feed_forward(config, weights))
