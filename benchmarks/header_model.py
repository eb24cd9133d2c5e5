"""Writes GGUF shards with the metadata, tensor names, shapes and formats of a published model, and random weights.

The header is a dump in the format of Strata's qwen4_intake_fixtures: gzipped JSON, with the metadata and the tensor
list of each shard. A dump has the vocabulary's size and special tokens, but not its other tokens.
"""

import gzip
import json
import math
import re
from pathlib import Path
from typing import Any, BinaryIO

import gguf
import numpy as np
from gguf import GGUFValueType
from synthetic import make_random_blocks

_CHUNK_VALUES = 1 << 26
_TABLE_NAMES = ("token_embd.weight", "per_layer_token_embd.weight")
_VOCABULARY_TENSOR_NAMES = ("token_embd.weight", "output.weight")
_MIXER_OUTPUT_GAIN = 0.2  # With more gain, all tokens would route alike.
_NORMAL_TOKEN_TYPE = int(gguf.TokenType.NORMAL)

type Shard = dict[str, Any]


def write_model(
    header_path: Path, vocab_path: Path, directory: Path, layer_count: int | None = None, *, is_sparse: bool = False
) -> Path:
    """Return the first shard's path. Shards that exist in `directory` are kept.

    The GGUF at `vocab_path` supplies the first tokens and the merges. With a `layer_count`, the model keeps that many
    layers and the same fraction of its vocabulary, so that the LM head keeps its share of a step. With `is_sparse`, the
    weights are zeros that take no disk space.
    """
    shards = json.loads(gzip.decompress(header_path.read_bytes()))["files"]
    directory.mkdir(parents=True, exist_ok=True)
    paths = [directory / Path(shard["file"]).name for shard in shards]
    if all(path.exists() for path in paths):
        return paths[0]
    vocabulary = shards[0]["metadata"]["tokenizer.ggml.tokens"]
    for shard in shards:
        metadata = shard["metadata"].items()
        shard["metadata"] = {key: value.get("items") if isinstance(value, dict) else value for key, value in metadata}
    if layer_count:
        vocabulary = _keep_first_layers(shards, layer_count, vocabulary["count"])
    shards[0]["metadata"] |= _build_tokenizer_metadata(vocabulary, vocab_path)
    rng = np.random.default_rng(0)
    for path, shard in zip(paths, shards, strict=True):
        partial_path = path.with_suffix(".partial")
        _write_shard(partial_path, shard, None if is_sparse else rng)
        partial_path.rename(path)
    return paths[0]


def _keep_first_layers(shards: list[Shard], layer_count: int, vocab_size: int) -> dict[str, Any]:
    """Edit `shards` in place, and return the description of the smaller vocabulary."""
    metadata = shards[0]["metadata"]
    architecture = metadata["general.architecture"]
    block_count = metadata[f"{architecture}.block_count"]
    mtp_layer_count = metadata.pop(f"{architecture}.nextn_predict_layers", 0)
    vocab_size = vocab_size * layer_count // (block_count - mtp_layer_count)
    metadata[f"{architecture}.block_count"] = layer_count
    for key, value in metadata.items():
        if isinstance(value, list) and len(value) == block_count:
            metadata[key] = value[:layer_count]
        elif key.endswith("_token_id"):
            metadata[key] = vocab_size - 1

    def is_kept(name: str) -> bool:
        layer_match = re.match(r"blk\.(\d+)\.", name)
        return layer_match is None or int(layer_match[1]) < layer_count

    for shard in shards:
        shard["tensors"] = [tensor for tensor in shard["tensors"] if is_kept(tensor[0])]
        for name, shape, *_ in shard["tensors"]:
            if name in _VOCABULARY_TENSOR_NAMES:
                shape[1] = vocab_size
    for shard in shards:
        shard["metadata"]["split.tensors.count"] = sum(len(other["tensors"]) for other in shards)
    return {"count": vocab_size, "special": []}


def _build_tokenizer_metadata(vocabulary: dict[str, Any], vocab_path: Path) -> dict[str, Any]:
    fields = gguf.GGUFReader(vocab_path).fields
    normal_count = fields["tokenizer.ggml.token_type"].contents().count(_NORMAL_TOKEN_TYPE)
    tokens = fields["tokenizer.ggml.tokens"].contents()[: min(normal_count, vocabulary["count"])]
    known_tokens = set(tokens)
    merges = [
        merge
        for merge in fields["tokenizer.ggml.merges"].contents()
        if known_tokens.issuperset([*merge.split(" "), merge.replace(" ", "")])
    ]
    tokens += [f"<{token_id}>" for token_id in range(len(tokens), vocabulary["count"])]
    token_types = [_NORMAL_TOKEN_TYPE] * len(tokens)
    for token_id, text, token_type in vocabulary["special"]:
        tokens[token_id] = text
        token_types[token_id] = token_type
    return {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.token_type": token_types, "tokenizer.ggml.merges": merges}


def _write_shard(path: Path, shard: Shard, rng: np.random.Generator | None) -> None:
    writer = gguf.GGUFWriter(path, "")
    writer.kv_data[0].clear()  # Only the first shard names the architecture.
    for key, value in shard["metadata"].items():
        if isinstance(value, list) and value:
            item_type = GGUFValueType.get_type(value[0])
            if item_type == GGUFValueType.INT32 and max(value) >= 2**31:
                item_type = GGUFValueType.UINT64
            writer.add_key_value(key, value, GGUFValueType.ARRAY, item_type)
        elif value not in (None, []):
            writer.add_key_value(key, value, GGUFValueType.get_type(value))
    data_bytes = 0
    for name, shape, type_id, _ in shard["tensors"]:
        ggml_type = gguf.GGMLQuantizationType(type_id)
        size_bytes = math.prod(gguf.quant_shape_to_byte_shape(shape[::-1], ggml_type))
        writer.add_tensor_info(name, shape[::-1], np.dtype("f4"), size_bytes, ggml_type)
        data_bytes += writer.ggml_pad(size_bytes, writer.data_alignment)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with path.open("ab") as file:
        if rng is None:
            file.truncate(writer.ggml_pad(file.tell(), writer.data_alignment) + data_bytes)
            return
        for name, shape, type_id, _ in shard["tensors"]:
            file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))
            _write_random_tensor(file, rng, name, shape, gguf.GGMLQuantizationType(type_id))


def _write_random_tensor(
    file: BinaryIO, rng: np.random.Generator, name: str, shape: list[int], ggml_type: gguf.GGMLQuantizationType
) -> None:
    """`shape` is in GGUF's order, with the length of a row first."""
    mean = 0.0
    std = shape[0] ** -0.5
    if "norm" in name:
        mean = 1.0
    elif name.endswith("ssm_a"):
        mean = -1.0  # The decay rate.
    elif name in _TABLE_NAMES:
        std = 1.0
    elif name.endswith(("attn_output.weight", "ssm_out.weight")):
        std *= _MIXER_OUTPUT_GAIN
    total_count = math.prod(shape)
    for first_index in range(0, total_count, _CHUNK_VALUES):
        value_count = min(_CHUNK_VALUES, total_count - first_index)
        if ggml_type.name in ("F32", "F16", "BF16"):
            file.write(gguf.quantize(mean + std * rng.standard_normal(value_count, np.float32), ggml_type).data)
        else:
            file.write(make_random_blocks(rng, ggml_type.name, value_count, std).data)
