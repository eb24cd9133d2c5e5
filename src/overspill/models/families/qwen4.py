"""Qwen4 and Qwen3.8-Flash-Next: Gated DeltaNet and sparse attention on gated residual streams, with n-gram tables."""

from typing import override

from overspill.backends.ops import Ops
from overspill.models.config_reader import ConfigReader
from overspill.models.decoder import Decoder
from overspill.models.errors import make_unsupported_variant_error
from overspill.models.families.qwen3_5 import DELTA_NET_SAFETENSORS_NAMES
from overspill.models.layer_stack import SequentialStack
from overspill.models.layers.decoder_layer import DecoderLayer, TokenMixer
from overspill.models.layers.gated_delta_net import GatedDeltaNet
from overspill.models.layers.gated_residual import GatedResidual, GatedStreams
from overspill.models.layers.moe import build_feed_forward
from overspill.models.layers.ngram_embedding import NgramEmbedding
from overspill.models.layers.qsa import IndexerWeights, QwenSparseAttention
from overspill.models.mtp import MtpHead, MtpTarget
from overspill.models.weight_index import WeightIndex

_GGUF_KEYS = {
    "hc_count": ["hyper_connection.count"],
    "hc_lowrank": ["hyper_connection.low_rank"],
    "heads_per_ngram": ["ple.heads_per_ngram"],
    "indexer_budget": ["attention.indexer.top_k"],
    "indexer_compress_ratio": ["attention.compress_ratios"],
    "indexer_head_dim": ["attention.indexer.key_length"],
    "indexer_n_heads": ["attention.indexer.head_count"],
    "ngram_size": ["ple.ngram_size"],
    "ple_conv_kernel_size": ["ple.conv_kernel"],
}
# The defaults of transformers. The indexer's differ between the three model types, so they are required.
_CONFIG_JSON_DEFAULTS = {
    "hc_count": 4,
    "hc_lowrank": 320,
    "heads_per_ngram": 8,
    "ngram_size": 3,
    "ngram_vocab_size_base": 20_000_000,
    "ple_conv_kernel_size": 4,
    "seed": 1234,
    "split_ngram_parts": 512,
}
_PUBLISHED_COMPRESS_RATIO = 4  # Of Qwen4 and of Flash-Next.
_CONNECTION_MODULES = {
    "hc_attn": "attn_hyper_connection",
    "hc_ffn": "mlp_hyper_connection",
    "output_hc": "hyper_connection_mixer",
    "nextn.hc_head": "hyper_connection_mixer",
}
_CONNECTION_TENSORS = {
    "norm": "hc_norm",
    "down": "input_mix_weight_down",
    "up": "input_mix_weight_up",
    "inject": "block_inject_weight",
}
_SAFETENSORS_NAMES = {
    **DELTA_NET_SAFETENSORS_NAMES,
    **{
        f"{gguf_module}_{gguf_tensor}": f"{module}.{tensor}"
        for gguf_module, module in _CONNECTION_MODULES.items()
        for gguf_tensor, tensor in _CONNECTION_TENSORS.items()
    },
    "indexer.qk_proj": "self_attn.indexer.index_qk_proj",
    "indexer.q_norm": "self_attn.indexer.q_layernorm",
    "indexer.k_norm": "self_attn.indexer.k_layernorm",
    "ple_key": "ple.key_proj",
    "ple_value": "ple.value_proj",
    "ple_norm_key": "ple.norm_key",
    "ple_norm_query": "ple.norm_query",
    "ple_norm_conv": "ple.norm_conv",
    "ple_conv1d": "ple.conv1d",
}


def build_decoder(config: ConfigReader, weights: WeightIndex) -> Decoder:
    _configure_model(config, weights)
    stack = SequentialStack(config, weights, _Qwen4DecoderLayer, GatedStreams(config, weights), writes_streams=True)
    return Decoder(config, weights, stack, has_output_norm=False)


def build_mtp_head(config: ConfigReader, weights: WeightIndex, target: MtpTarget) -> MtpHead:
    _configure_model(config, weights)
    streams = GatedStreams(config, weights.for_mtp_head(), "nextn.hc_head")
    return MtpHead(config, weights, target, _Qwen4DecoderLayer, streams, has_joint_stream_norm=True)


def _configure_model(config: ConfigReader, weights: WeightIndex) -> None:
    config.add_gguf_keys(_GGUF_KEYS)
    weights.add_safetensors_names(_SAFETENSORS_NAMES)
    if config.is_gguf:
        config.set_defaults(output_gate_type="sigmoid")
    else:  # Norms multiply by `1 + weight`. llama.cpp's converter adds the 1 to the stored weights.
        config.set_defaults(norm_offset=1, **_CONFIG_JSON_DEFAULTS)


class _Qwen4DecoderLayer(DecoderLayer):
    """One layer of a model first adds n-gram embeddings to the residual streams."""

    def __init__(self, config: ConfigReader, weights: WeightIndex) -> None:
        feed_forward = build_feed_forward(config, weights, norm_topk_prob=bool(config.get("norm_topk_prob", True)))
        connections = GatedResidual(config, weights, "hc_attn"), GatedResidual(config, weights, "hc_ffn")
        super().__init__(config, weights, _build_token_mixer(config, weights), feed_forward, connections=connections)
        self._ngram_embedding = NgramEmbedding(config, weights) if _has_ngram_embedding(config) else None

    @override
    def apply_token_mixer[BufferT](self, ops: Ops[BufferT], hidden_states: BufferT) -> None:
        if self._ngram_embedding:
            with ops.scope():
                self._ngram_embedding.add_to_streams(ops, hidden_states)
        super().apply_token_mixer(ops, hidden_states)


def _build_token_mixer(config: ConfigReader, weights: WeightIndex) -> TokenMixer:
    if weights.has_tensor("ssm_a"):
        gate_type = config.require_value("output_gate_type", "silu", "swish", "sigmoid")
        return GatedDeltaNet(config, weights, "sigmoid" if gate_type == "sigmoid" else "silu")
    # llama.cpp's converter wrote 0 for every layer type other than `full_attention`, which transformers renames.
    # llama.cpp runs those files with dense attention, which differs from the model beyond `indexer_budget` tokens.
    if config.is_gguf and not config.get("indexer_compress_ratio"):
        config = config.with_overrides({"indexer_compress_ratio": _PUBLISHED_COMPRESS_RATIO})
    return QwenSparseAttention(config, weights, IndexerWeights(config, weights))


def _has_ngram_embedding(config: ConfigReader) -> bool:
    key, first_id = ("ple.layers", 0) if config.is_gguf else ("ple_layer_ids", 1)
    layer_ids = set(config.get_int_list(key, [], minimum=first_id, maximum=first_id + config.layer_count - 1))
    if len(layer_ids) > 1:
        raise make_unsupported_variant_error(config.path, f"{len(layer_ids)} layers with n-gram embeddings")
    return first_id + config.layer_index in layer_ids
