"""Granite 3 MoE: Llama's attention and an MoE, with multipliers for embeddings, attention, residuals and logits."""

from overspill.models.config_reader import ConfigReader
from overspill.models.decoder import Decoder
from overspill.models.layers.attention import Attention
from overspill.models.layers.decoder_layer import DecoderLayer
from overspill.models.layers.moe import SparseMoe
from overspill.models.weight_index import WeightIndex

_SAFETENSORS_NAMES = {
    "ffn_gate_inp": "block_sparse_moe.router.layer",
    "ffn_gate_up_exps": "block_sparse_moe.input_linear",
    "ffn_down_exps": "block_sparse_moe.output_linear",
}


def build_decoder(config: ConfigReader, weights: WeightIndex) -> Decoder:
    weights.add_safetensors_names(_SAFETENSORS_NAMES)
    embedding_scale = config.get_float("embedding_multiplier", 1)
    logit_scale = 1 / config.get_float("logits_scaling", 1)
    return Decoder(config, weights, _build_layer, embedding_scale=embedding_scale, logit_scale=logit_scale)


def _build_layer(config: ConfigReader, weights: WeightIndex) -> DecoderLayer:
    # `Attention` reads a GGUF's scale itself, and there the default is head_dim ** -0.5.
    attention_scale = None if config.is_gguf else config.get_float("attention_multiplier", 1)
    attention = Attention(config, weights, is_rope_interleaved=config.is_gguf, scale=attention_scale)
    residual_scale = config.get_float("residual_multiplier", 1)
    return DecoderLayer(config, weights, attention, SparseMoe(config, weights), residual_scale)
