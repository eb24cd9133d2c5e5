"""Llama 2 and 3, and models with the same layout. In GGUF, these include Mistral and Mixtral."""

from functools import partial

from overspill.models.config_reader import ConfigReader
from overspill.models.decoder import Decoder
from overspill.models.layers.attention import Attention
from overspill.models.layers.decoder_layer import DecoderLayer
from overspill.models.layers.moe import build_feed_forward
from overspill.models.weight_index import WeightIndex

# llama.cpp's converter omits Mistral 7B v0.1's window. These settings identify it and its fine-tunes: later Mistral
# releases and Llama 3 8B have the same shape but a larger RoPE base, and long-context derivatives scale RoPE.
_MISTRAL_V01_WINDOW_SIZE = 4096
_MISTRAL_V01_CONFIG = {
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "rope_theta": 10_000,
    "num_local_experts": 0,
    "factor": 0,
}


def build_decoder(config: ConfigReader, weights: WeightIndex, window_size: int | None = None) -> Decoder:
    """`window_size` is passed to each layer's `Attention`."""
    if config.is_gguf and all(config.get(name, 0) == value for name, value in _MISTRAL_V01_CONFIG.items()):
        config.set_defaults(sliding_window=_MISTRAL_V01_WINDOW_SIZE)
    return Decoder(config, weights, partial(_build_layer, window_size=window_size))


def _build_layer(config: ConfigReader, weights: WeightIndex, window_size: int | None) -> DecoderLayer:
    # llama.cpp's converter permutes the query and key rows so that RoPE rotates adjacent pairs.
    attention = Attention(config, weights, is_rope_interleaved=config.is_gguf, window_size=window_size)
    return DecoderLayer(config, weights, attention, build_feed_forward(config, weights))
