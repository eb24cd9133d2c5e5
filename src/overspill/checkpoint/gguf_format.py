"""Parses GGUF headers (versions 2 and 3, little-endian), of a single file or of a set of shards."""

import math
import struct
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from overspill.checkpoint.file_selection import GGUF_MAGIC, list_shard_names
from overspill.checkpoint.types import Checkpoint, SourceFile, Tensor
from overspill.checkpoint.validation import (
    MAX_HEADER_BYTES,
    FileOpener,
    check_limit,
    check_tensor_ranges,
    index_tensors_by_name,
    make_checkpoint_error,
    make_truncated_error,
    open_source_file,
)
from overspill.errors import UnsupportedError
from overspill.sizes import round_up

# Limits for one file.
MAX_KEYS = 1 << 16
MAX_TENSORS = 1 << 17
MAX_ARRAY_ITEMS = 1 << 22  # In all arrays together.
MAX_NESTING = 4
MAX_AXES = 4

_SUPPORTED_VERSIONS = (2, 3)
_BIG_ENDIAN_VERSIONS = (2 << 24, 3 << 24)  # As read in little-endian order.
_DEFAULT_ALIGNMENT = 32

# Metadata value types.
_STRING_TYPE = 8
_ARRAY_TYPE = 9
_SCALAR_STRUCT_CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}

_SPLIT_KEYS = ("split.no", "split.count", "split.tensors.count")  # The fields of `_SplitInfo`.
_SAMPLING_KEYS = {  # The GGUF key for each key of generation_config.json.
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
    "suppress_tokens": "tokenizer.ggml.suppress_tokens",
}


class _TensorType(NamedTuple):
    name: str
    block_values: int
    block_bytes: int


_RECENT_TENSOR_TYPES = {  # By type id. These are newer than the `gguf` package's table.
    42: _TensorType("Q2_0", 64, 18),
    43: _TensorType("F8_E4M3", 1, 1),
    143: _TensorType("PTQ1_0", 128, 28),
}


class _Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: list[Tensor]


class _SplitInfo(NamedTuple):
    shard_index: int
    shard_count: int
    total_tensor_count: int


def open_gguf(path: Path, open_file: FileOpener = open_source_file) -> Checkpoint:
    """Read the model that `path` belongs to. It may be any of the model's shards."""
    header = _read_header(path, open_file)
    if _get_split_info(path, header).shard_count > 1:
        path, header = _merge_shards(path, header, open_file)
    metadata = header.metadata
    generation_config = {name: metadata[key] for name, key in _SAMPLING_KEYS.items() if key in metadata}
    return Checkpoint("gguf", path, metadata, generation_config, index_tensors_by_name(path, header.tensors))


def _merge_shards(path: Path, header: _Header, open_file: FileOpener) -> tuple[Path, _Header]:
    """Given one shard's `header`, return the first shard's path, and its metadata with the tensors of all shards."""
    _, shard_count, total_tensor_count = _get_split_info(path, header)
    shard_paths = [path.with_name(name) for name in list_shard_names(path.name)]
    if len(shard_paths) != shard_count or path not in shard_paths:
        reason = f"is one of {shard_count} shards, so they need names like model-00001-of-{shard_count:05}.gguf"
        raise make_checkpoint_error(path, reason)
    metadata: dict[str, Any] = {}
    tensors: list[Tensor] = []
    for shard_index, shard_path in enumerate(shard_paths):
        shard_header = header if shard_path == path else _read_header(shard_path, open_file)
        if _get_split_info(shard_path, shard_header) != (shard_index, shard_count, total_tensor_count):
            reason = f"is not shard {shard_index + 1} of {shard_count} of one model; they do not belong together"
            raise make_checkpoint_error(shard_path, reason)
        if shard_index == 0:
            metadata = shard_header.metadata
        tensors += shard_header.tensors
    if len(tensors) != total_tensor_count:
        reason = f"the shards hold {len(tensors)} tensors, not {total_tensor_count}; they do not belong together"
        raise make_checkpoint_error(shard_paths[0], reason)
    return shard_paths[0], _Header(metadata, tensors)


def _get_split_info(path: Path, header: _Header) -> _SplitInfo:
    values = [header.metadata.get(key, 0) for key in _SPLIT_KEYS]
    if any(type(value) is not int for value in values):
        raise make_checkpoint_error(path, f"{', '.join(_SPLIT_KEYS)} must be integers")
    return _SplitInfo(*values)


def _read_header(path: Path, open_file: FileOpener) -> _Header:
    """Read one file's header. The offsets of its tensors are from the start of the file."""
    with open_file(path) as (stream, file):
        parser = _HeaderParser(stream, file)
        metadata, tensors = parser.read_header()
    alignment = metadata.get("general.alignment", _DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise make_checkpoint_error(path, f"general.alignment is {alignment!r:.40}, not a power of two")
    for tensor in tensors:
        if tensor.offset % alignment:
            reason = f"tensor {tensor.name!r:.100} is not aligned to {alignment} bytes; it is damaged"
            raise make_checkpoint_error(path, reason)
    data_offset = round_up(parser.position, alignment)
    tensors = [replace(tensor, offset=data_offset + tensor.offset) for tensor in tensors]
    check_tensor_ranges(file, tensors)
    return _Header(metadata, tensors)


@cache
def _get_tensor_types() -> dict[int, _TensorType]:
    from gguf.constants import GGML_QUANT_SIZES  # Only GGUF models pay for this import.

    known_types = {int(ggml_type): _TensorType(ggml_type.name, *sizes) for ggml_type, sizes in GGML_QUANT_SIZES.items()}
    return known_types | _RECENT_TENSOR_TYPES


class _HeaderParser:
    """Reads a header's fields in order. Every length is checked before it sizes an allocation."""

    def __init__(self, stream: BinaryIO, file: SourceFile) -> None:
        self.position = 0
        self._stream = stream
        self._file = file
        self._path = file.path
        self._array_item_count = 0

    def read_header(self) -> _Header:
        """Read the whole header. The offsets of its tensors are from the start of the data section."""
        if self._read_bytes(len(GGUF_MAGIC)) != GGUF_MAGIC:
            reason = "is not a GGUF file; give a GGUF file, or a directory of safetensors"
            raise make_checkpoint_error(self._path, reason)
        version, tensor_count, key_count = self._read_struct("IQQ")
        if version not in _SUPPORTED_VERSIONS:
            variant = "big-endian" if version in _BIG_ENDIAN_VERSIONS else f"version {version}"
            reason = f"is {variant} GGUF; only little-endian versions 2 and 3 are supported"
            raise make_checkpoint_error(self._path, reason, UnsupportedError)
        check_limit(self._path, "tensors", tensor_count, MAX_TENSORS)
        check_limit(self._path, "metadata keys", key_count, MAX_KEYS)
        metadata = self._read_metadata(key_count)
        is_rotated = any(key.startswith("prism.hadamard.") for key in metadata)
        return _Header(metadata, [self._read_tensor_info(is_rotated) for _ in range(tensor_count)])

    def _read_metadata(self, key_count: int) -> dict[str, Any]:
        metadata: dict[str, Any] = {}
        for _ in range(key_count):
            (key,) = self._read_strings(1)
            if key in metadata:
                raise make_checkpoint_error(self._path, f"metadata key {key!r:.100} appears twice")
            (value_type,) = self._read_struct("I")
            (metadata[key],) = self._read_values(value_type, count=1, depth=0)
        return metadata

    def _read_tensor_info(self, is_rotated: bool) -> Tensor:
        (name,) = self._read_strings(1)
        (axis_count,) = self._read_struct("I")
        check_limit(self._path, "axes for a tensor", axis_count, MAX_AXES)
        *reversed_shape, type_id, offset = self._read_struct(f"{axis_count}QIQ")  # GGUF lists the innermost axis first.
        tensor_type = _get_tensor_types().get(type_id)
        if tensor_type is None:
            reason = f"tensor {name!r:.100} has the unknown type {type_id}"
            if is_rotated:
                reason += ", and Hadamard-rotated weights are not supported"
            raise make_checkpoint_error(self._path, reason, UnsupportedError)
        shape = tuple(reversed(reversed_shape))
        row_length = shape[-1] if shape else 1
        if row_length % tensor_type.block_values:
            reason = f"tensor {name!r:.100} has the shape {shape}, whose rows are not whole {tensor_type.name} blocks"
            raise make_checkpoint_error(self._path, reason)
        size_bytes = math.prod(shape) // tensor_type.block_values * tensor_type.block_bytes
        return Tensor(name, tensor_type.name, shape, self._file, offset, size_bytes)

    def _read_values(self, value_type: int, count: int, depth: int) -> list[Any]:
        if value_type == _STRING_TYPE:
            return self._read_strings(count)
        if value_type == _ARRAY_TYPE:
            return [self._read_array(depth + 1) for _ in range(count)]
        if value_type not in _SCALAR_STRUCT_CODES:
            reason = f"has metadata of the unknown type {value_type}; it is probably damaged"
            raise make_checkpoint_error(self._path, reason)
        return list(self._read_struct(f"{count}{_SCALAR_STRUCT_CODES[value_type]}"))

    def _read_array(self, depth: int) -> list[Any]:
        value_type, count = self._read_struct("IQ")
        self._array_item_count += count
        check_limit(self._path, "array items", self._array_item_count, MAX_ARRAY_ITEMS)
        check_limit(self._path, "levels of nested arrays", depth, MAX_NESTING)
        return self._read_values(value_type, count, depth)

    def _read_strings(self, count: int) -> list[str]:
        """A vocabulary has about 500,000 strings, so this loop avoids the calls of `_read_bytes`."""
        read = self._stream.read
        max_position = min(MAX_HEADER_BYTES, self._file.size_bytes)
        position = self.position
        strings = []
        for _ in range(count):
            size_field = read(8)
            size_bytes = int.from_bytes(size_field, "little")
            position += 8 + size_bytes
            if position > max_position:
                break
            data = read(size_bytes)
            if len(size_field) < 8 or len(data) < size_bytes:
                break
            strings.append(data.decode("utf-8", "replace"))  # Some published tokens are not valid UTF-8.
        self._advance_position(position - self.position)
        if len(strings) < count:
            raise make_truncated_error(self._file, position)
        return strings

    def _read_struct(self, codes: str) -> tuple[Any, ...]:
        struct_format = f"<{codes}"
        return struct.unpack(struct_format, self._read_bytes(struct.calcsize(struct_format)))

    def _read_bytes(self, size_bytes: int) -> bytes:
        self._advance_position(size_bytes)
        data = self._stream.read(size_bytes)
        if len(data) < size_bytes:
            raise make_truncated_error(self._file, self.position)
        return data

    def _advance_position(self, size_bytes: int) -> None:
        self.position += size_bytes
        check_limit(self._path, "bytes of GGUF header", self.position, MAX_HEADER_BYTES)
        if self.position > self._file.size_bytes:
            raise make_truncated_error(self._file, self.position)
