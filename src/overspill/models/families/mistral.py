"""Mistral and Mixtral: Llama with an optional sliding window and, in Mixtral, an MoE."""

from overspill.models.config_reader import ConfigReader
from overspill.models.decoder import Decoder
from overspill.models.families import llama
from overspill.models.weight_index import WeightIndex


def build_decoder(config: ConfigReader, weights: WeightIndex) -> Decoder:
    if config.get("model_type") == "mixtral":
        config.set_defaults(rope_theta=1e6, rms_norm_eps=1e-5)
    elif not config.is_gguf:
        config.set_defaults(sliding_window=4096)
    config.require_value("layer_types", None)
    window_size = None if config.is_gguf else config.get_int("sliding_window", 0, minimum=0)
    return llama.build_decoder(config, weights, window_size)
