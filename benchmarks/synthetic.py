"""Writes a GGUF with the shape, vocabulary and Q4_K_M formats of Qwen3-30B-A3B, and random weights.

Its routing is nearly uniform, so a cache gains less than from a real model's frequently used experts.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
from tokenizers.pre_tokenizers import ByteLevel


class ModelShape(NamedTuple):
    layer_count: int = 48
    hidden_size: int = 2048
    head_count: int = 32
    kv_head_count: int = 4
    head_size: int = 128
    expert_count: int = 128
    top_k: int = 8
    intermediate_size: int = 768
    vocab_size: int = 151_936


class _TensorSpec(NamedTuple):
    name: str
    format_name: str
    shape: tuple[int, ...]
    gain: float = 1  # The standard deviation is gain / sqrt(shape[-1]).


QWEN3_30B = ModelShape()
# For each format: the offset of a block's float16 scales (d, and dmin if it has one), and the values with which random
# quants have a standard deviation of 1.
_UNIT_SCALES = {
    "Q4_K": (0, [1 / (63 * 4.6), 7.5 / (63 * 4.6)]),
    "Q5_K": (0, [1 / (63 * 9.2), 15.5 / (63 * 9.2)]),
    "Q6_K": (208, [1 / (74 * 18.5)]),
    "Q8_0": (0, [1 / 74]),
    "IQ4_NL": (0, [1 / 68]),
}


def write_model(path: Path, vocab_path: Path | None, shape: ModelShape = QWEN3_30B) -> None:
    """Copy the tokenizer from the GGUF at `vocab_path`. If that is None, the vocabulary is single bytes."""
    writer = gguf.GGUFWriter(path, "qwen3moe")
    writer.add_block_count(shape.layer_count)
    writer.add_context_length(40_960)
    writer.add_embedding_length(shape.hidden_size)
    writer.add_feed_forward_length(3 * shape.hidden_size)
    writer.add_head_count(shape.head_count)
    writer.add_head_count_kv(shape.kv_head_count)
    writer.add_key_length(shape.head_size)
    writer.add_value_length(shape.head_size)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(1e6)
    writer.add_expert_count(shape.expert_count)
    writer.add_expert_used_count(shape.top_k)
    writer.add_expert_feed_forward_length(shape.intermediate_size)
    writer.add_sampling_temp(0.0)  # Otherwise it would get Qwen3's published temperature, and runs would differ.
    _add_tokenizer(writer, vocab_path, shape.vocab_size)

    specs = list(_iterate_tensor_specs(shape))
    for spec in specs:
        ggml_type = gguf.GGMLQuantizationType[spec.format_name]
        size_bytes = np.prod(gguf.quant_shape_to_byte_shape(spec.shape, ggml_type))
        writer.add_tensor_info(spec.name, spec.shape, np.dtype("f4"), size_bytes, ggml_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    rng = np.random.default_rng(0)
    for spec in specs:
        writer.write_tensor_data(_make_random_tensor(rng, spec))
    writer.close()


def _add_tokenizer(writer: gguf.GGUFWriter, vocab_path: Path | None, vocab_size: int) -> None:
    if vocab_path:
        for key, field in gguf.GGUFReader(vocab_path).fields.items():
            if key.startswith("tokenizer."):
                writer.add_key_value(key, field.contents(), *field.types)
        return
    tokens = [*sorted(ByteLevel.alphabet()), "ab"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens + [f"<{token_id}>" for token_id in range(len(tokens), vocab_size)])
    writer.add_token_merges(["a b"])


def _iterate_tensor_specs(shape: ModelShape) -> Iterator[_TensorSpec]:
    hidden_size = shape.hidden_size
    query_size = shape.head_count * shape.head_size
    kv_size = shape.kv_head_count * shape.head_size
    yield _TensorSpec("token_embd.weight", "Q4_K", (shape.vocab_size, hidden_size), 0.5 * hidden_size**0.5)
    yield _TensorSpec("output_norm.weight", "F32", (hidden_size,))
    yield _TensorSpec("output.weight", "Q6_K", (shape.vocab_size, hidden_size))
    for layer_index in range(shape.layer_count):
        mixed_format = "Q6_K" if _uses_more_bits(layer_index, shape.layer_count) else "Q4_K"
        for name, *fields in (
            ("attn_norm", "F32", (hidden_size,)),
            ("attn_q", "Q4_K", (query_size, hidden_size)),
            ("attn_k", "Q4_K", (kv_size, hidden_size)),
            ("attn_v", mixed_format, (kv_size, hidden_size)),
            ("attn_q_norm", "F32", (shape.head_size,)),
            ("attn_k_norm", "F32", (shape.head_size,)),
            ("attn_output", "Q4_K", (hidden_size, query_size), 0.2),  # With more gain, all tokens would route alike.
            ("ffn_norm", "F32", (hidden_size,)),
            ("ffn_gate_inp", "F32", (shape.expert_count, hidden_size)),
            ("ffn_gate_exps", "Q4_K", (shape.expert_count, shape.intermediate_size, hidden_size)),
            ("ffn_up_exps", "Q4_K", (shape.expert_count, shape.intermediate_size, hidden_size)),
            ("ffn_down_exps", mixed_format, (shape.expert_count, hidden_size, shape.intermediate_size)),
        ):
            yield _TensorSpec(f"blk.{layer_index}.{name}.weight", *fields)


def _uses_more_bits(layer_index: int, layer_count: int) -> bool:
    """Q4_K_M uses Q6_K in the first and last eighth of the layers, and in every third layer between."""
    is_middle = layer_count // 8 <= layer_index < 7 * layer_count // 8
    return not is_middle or (layer_index - layer_count // 8) % 3 == 2


def _make_random_tensor(rng: np.random.Generator, spec: _TensorSpec) -> np.ndarray:
    std = spec.gain * spec.shape[-1] ** -0.5
    if spec.format_name == "F32":
        values = rng.normal(0, std, spec.shape) if len(spec.shape) > 1 else np.ones(spec.shape)
        return values.astype(np.float32)
    return make_random_blocks(rng, spec.format_name, int(np.prod(spec.shape)), std)


def make_random_blocks(rng: np.random.Generator, format_name: str, value_count: int, std: float) -> np.ndarray:
    """Return random quants, with block scales that give a mean of about zero and the standard deviation `std`."""
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[format_name]]
    size_bytes = value_count // block_size * block_bytes
    blocks = rng.bit_generator.random_raw(-(-size_bytes // 8)).view(np.uint8)[:size_bytes].reshape(-1, block_bytes)
    scale_offset, unit_scales = _UNIT_SCALES[format_name]
    scale_bytes = (np.array(unit_scales) * std).astype(np.float16).view(np.uint8)
    blocks[:, scale_offset : scale_offset + len(scale_bytes)] = scale_bytes
    if format_name in ("Q4_K", "Q5_K"):
        blocks[:, 4:16] = 255  # Every sub-block's scale and minimum is 63.
    return blocks
