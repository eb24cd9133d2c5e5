"""gpt-oss: attention sinks, a sliding window in every other layer, and clamped SwiGLU experts with biases."""

from dataclasses import replace

from overspill.backends.specs.matmul import PACKED_FP4, MlpWeights
from overspill.backends.specs.moe import CLAMP_LIMIT, CLAMP_SLOPE
from overspill.checkpoint import Tensor
from overspill.models.config_reader import ConfigReader
from overspill.models.decoder import Decoder
from overspill.models.errors import make_invalid_model_error, make_unsupported_variant_error
from overspill.models.layers.attention import Attention, read_window_size
from overspill.models.layers.decoder_layer import DecoderLayer
from overspill.models.layers.moe import SparseMoe, read_moe_sizes
from overspill.models.scaled_tensors import add_scales
from overspill.models.weight_index import WeightIndex

_MXFP4_BLOCK_SIZE = 32  # Weights that share one scale.
_MXFP4_BLOCK_BYTES = 16


def build_decoder(config: ConfigReader, weights: WeightIndex) -> Decoder:
    config.set_defaults(rms_norm_eps=1e-5, rope_theta=150_000, sliding_window=128)
    if config.is_gguf or not (config.get_dict("rope_parameters") or config.get_dict("rope_scaling")):
        config.set_defaults(rope_type="yarn", factor=32, original_max_position_embeddings=4096, truncate=False)
    config.require_value("swiglu_limit", CLAMP_LIMIT)
    config.require_value("swiglu_alpha", CLAMP_SLOPE)
    weights.add_gguf_aliases("ffn_norm", "post_attention_norm", "ffn_norm")
    return Decoder(config, weights, _build_layer)


def _build_layer(config: ConfigReader, weights: WeightIndex) -> DecoderLayer:
    match config.require_value("layer_types", None, "sliding_attention", "full_attention"):
        case "sliding_attention":
            window_size = config.get_int("sliding_window")
        case "full_attention":
            window_size = 0
        case _:
            window_size = read_window_size(config, default_period=2)
    attention = Attention(config, weights, window_size=window_size, has_sinks=True)
    return DecoderLayer(config, weights, attention, _build_moe(config, weights))


def _build_moe(config: ConfigReader, weights: WeightIndex) -> SparseMoe:
    hidden_size, intermediate_size, expert_count, _ = read_moe_sizes(config)
    config.require_aligned_sizes("experts", hidden_size, intermediate_size)

    def get_bias(name: str, size: int) -> Tensor:
        return weights.get_tensor(name, expert_count, size, suffix="bias").flatten()

    if config.is_gguf:
        if weights.has_tensor("ffn_gate_up_exps"):
            raise make_unsupported_variant_error(config.path, "the fused experts of Ollama's first release")
        experts = None
        gate_bias = get_bias("ffn_gate_exps", intermediate_size)
        up_bias = get_bias("ffn_up_exps", intermediate_size)
    else:
        # Gate and up rows are interleaved, which `MlpWeights` expresses by having the same tensor for both.
        gate_up_projs = _unstack_experts(config, weights, "ffn_gate_up_exps", 2 * intermediate_size, hidden_size)
        down_projs = _unstack_experts(config, weights, "ffn_down_exps", hidden_size, intermediate_size)
        experts = list(map(MlpWeights, gate_up_projs, gate_up_projs, down_projs))
        gate_bias = get_bias("ffn_gate_up_exps", 2 * intermediate_size)
        up_bias = gate_bias
    biases = MlpWeights(gate_bias, up_bias, get_bias("ffn_down_exps", hidden_size))
    return SparseMoe(config, weights, experts=experts, expert_biases=biases, activation="clamped")


def _unstack_experts(
    config: ConfigReader, weights: WeightIndex, name: str, row_count: int, column_count: int
) -> list[Tensor]:
    """Return a [row_count, column_count] matrix per expert, from MXFP4 blocks and scales or from transposed floats."""
    expert_count = read_moe_sizes(config).expert_count
    shape = (expert_count, row_count, column_count)
    if not weights.has_tensor(name, "blocks"):
        transposed = weights.get_tensor(name, expert_count, column_count, row_count)
        if transposed.is_scaled:
            raise make_unsupported_variant_error(config.path, f"transposed experts with scales in {transposed.name}")
        return replace(transposed, shape=shape, is_transposed=True).unstack()
    block_count = column_count // _MXFP4_BLOCK_SIZE
    blocks = weights.get_tensor(name, expert_count, row_count, block_count, _MXFP4_BLOCK_BYTES, suffix="blocks")
    scales = weights.get_tensor(name, expert_count, row_count, block_count, suffix="scales")
    if blocks.format != "U8" or scales.format != "U8":
        cause = f"{blocks.name} is {blocks.format} and its scales are {scales.format}, but MXFP4 requires U8"
        raise make_invalid_model_error(config.path, cause)
    return add_scales(config.path, replace(blocks, format=PACKED_FP4, shape=shape), scales).unstack()
