"""Parses safetensors headers, and the generation config beside them."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from overspill.checkpoint.file_selection import GENERATION_CONFIG_FILE, INDEX_FILE, WeightFiles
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
    parse_json,
    read_json,
    translate_read_errors,
)
from overspill.errors import UnsupportedError

MAX_AXES = 8
_LENGTH_PREFIX_BYTES = 8  # A file starts with the size of its JSON header.

_DTYPES_BY_BIT_WIDTH = {
    4: ["F4"],
    6: ["F6_E2M3", "F6_E3M2"],
    8: ["BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2", "F8_E8M0", "F8_E4M3FNUZ", "F8_E5M2FNUZ"],
    16: ["U16", "I16", "F16", "BF16"],
    32: ["U32", "I32", "F32"],
    64: ["U64", "I64", "F64", "C64"],
}
_BIT_WIDTHS = {dtype: bit_width for bit_width, dtypes in _DTYPES_BY_BIT_WIDTH.items() for dtype in dtypes}


def open_safetensors(
    directory: Path, config: Mapping[str, Any], weight_files: WeightFiles, open_file: FileOpener = open_source_file
) -> Checkpoint:
    """Read the header of each of `weight_files`, and check that the headers agree with its `weight_map`."""
    paths = {file_name: directory / file_name for file_name in weight_files.file_names}
    tensors = index_tensors_by_name(
        directory, (tensor for path in paths.values() for tensor in _read_header(path, open_file))
    )
    for tensor_name, file_name in weight_files.weight_map.items():
        if tensor_name not in tensors or tensors[tensor_name].file.path != paths[file_name]:
            reason = f"lacks {tensor_name!r:.100}, which {INDEX_FILE} assigns to it; they do not belong together"
            raise make_checkpoint_error(paths[file_name], reason)
    generation_config_path = directory / GENERATION_CONFIG_FILE
    with translate_read_errors(generation_config_path):
        generation_config = read_json(generation_config_path) if generation_config_path.exists() else {}
    return Checkpoint("safetensors", directory, config, generation_config, tensors)


def _read_header(path: Path, open_file: FileOpener) -> list[Tensor]:
    with open_file(path) as (stream, file):
        if file.size_bytes < _LENGTH_PREFIX_BYTES:
            raise make_truncated_error(file, _LENGTH_PREFIX_BYTES)
        header_bytes = int.from_bytes(stream.read(_LENGTH_PREFIX_BYTES), "little")
        check_limit(path, "bytes of safetensors header", header_bytes, MAX_HEADER_BYTES)
        data_offset = _LENGTH_PREFIX_BYTES + header_bytes
        if data_offset > file.size_bytes:
            raise make_truncated_error(file, data_offset)
        header = parse_json(path, stream.read(header_bytes), require_unique_keys=True)
    header.pop("__metadata__", None)
    tensors = [_parse_tensor(name, entry, file, data_offset) for name, entry in header.items()]
    check_tensor_ranges(file, tensors)
    return tensors


def _parse_tensor(name: str, entry: object, file: SourceFile, data_offset: int) -> Tensor:
    label = f"tensor {name!r:.100}"
    match entry:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [start, end]}:
            is_well_formed = len(shape) <= MAX_AXES and all(map(_is_uint64, (start, end, *shape)))
        case _:
            is_well_formed = False
    if not is_well_formed:
        reason = f"{label} needs a dtype, a shape of up to {MAX_AXES} axes and two offsets"
        raise make_checkpoint_error(file.path, reason)
    if dtype not in _BIT_WIDTHS:
        raise make_checkpoint_error(file.path, f"{label} has the unknown type {dtype!r:.40}", UnsupportedError)
    size_bytes = end - start
    if math.prod(shape) * _BIT_WIDTHS[dtype] != size_bytes * 8:
        raise make_checkpoint_error(file.path, f"{label} has {size_bytes:,} bytes, wrong for {dtype} {shape}")
    return Tensor(name, dtype, tuple(shape), file, data_offset + start, size_bytes)


def _is_uint64(value: object) -> bool:
    return type(value) is int and 0 <= value < 1 << 64
