"""Partitions a checkpoint's files into records: one for each expert, and small ones for all other bytes.

Experts are recognized by tensor name, so an architecture that only transformers can run is packed in the same way.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise

from overspill.checkpoint import SourceFile, Tensor
from overspill.packed_store.manifest import FileRange
from overspill.sizes import MIB

_MAX_DENSE_RECORD_BYTES = 4 * MIB
_LAYER_PREFIX = r"(?P<layer>.*?\.[0-9]+\.)"
# A matrix of one expert, such as `model.layers.3.mlp.experts.7.up_proj.weight`.
_SINGLE_EXPERT_PATTERN = re.compile(
    rf"{_LAYER_PREFIX}(?:(?:.*\.)?experts|ffn_(?:gate|up|down))\.(?P<expert>[0-9]{{1,9}})\."
)
# A tensor whose first axis is the layer's experts, such as `blk.3.ffn_up_exps.weight`.
_STACKED_EXPERTS_PATTERN = re.compile(
    rf"{_LAYER_PREFIX}.*(?:experts|_exps|put_linear|(?:moe|feed_forward)\.(?:gate|up|down)_proj)"
)
_STACKED_ROW_SCALE_PATTERN = re.compile(r"(_exps\.|\.experts\.\w+_)scale(_inv)?$")  # It may be [expert, row].

type _ExpertId = tuple[str, int]  # The layer's name prefix, and the expert's index in the layer.


def group_into_records(files: Sequence[SourceFile], tensors: Sequence[Tensor]) -> list[list[FileRange]]:
    """Return each record's file ranges, with the experts last. Every byte of `files` is in exactly one range."""
    file_indices = {file: index for index, file in enumerate(files)}
    boundaries = [{0, file.size_bytes} for file in files]  # For each file, the offsets at which ranges start or end.
    expert_records: dict[_ExpertId, list[FileRange]] = defaultdict(list)
    for tensor in tensors:
        file_index = file_indices[tensor.file]
        if math.prod(tensor.shape) > 1:  # A scalar, such as a global scale, shares a record with its neighbours.
            boundaries[file_index].add(tensor.offset)
        for expert_id, expert_tensor in _split_by_expert(tensor):
            expert_records[expert_id].append(FileRange(file_index, expert_tensor.offset, expert_tensor.size_bytes))
            boundaries[file_index] |= {expert_tensor.offset, expert_tensor.offset + expert_tensor.size_bytes}

    expert_starts = {
        (file_range.file_index, file_range.offset) for record in expert_records.values() for file_range in record
    }
    dense_records = []
    for file_index, file_boundaries in enumerate(boundaries):
        for start, end in pairwise(sorted(file_boundaries)):
            if (file_index, start) in expert_starts:
                continue
            for offset in range(start, end, _MAX_DENSE_RECORD_BYTES):
                size_bytes = min(_MAX_DENSE_RECORD_BYTES, end - offset)
                dense_records.append([FileRange(file_index, offset, size_bytes)])
    return dense_records + list(expert_records.values())


def _split_by_expert(tensor: Tensor) -> Iterator[tuple[_ExpertId, Tensor]]:
    """Yield each expert's part of `tensor`, or nothing if it holds no expert weights."""
    if not tensor.size_bytes:
        return
    # An expert's block or row scales are in its record. A global scale, which is one value, is a resident weight.
    if match := _SINGLE_EXPERT_PATTERN.match(tensor.name):
        is_scale = tensor.name.endswith(("_scale", "_scale_inv"))
        if math.prod(tensor.shape) > 1 and (is_scale or len(tensor.shape) == 2):
            yield (match["layer"], int(match["expert"])), tensor
    elif match := _STACKED_EXPERTS_PATTERN.match(tensor.name):
        is_row_scale = _STACKED_ROW_SCALE_PATTERN.search(tensor.name) is not None
        if math.prod(tensor.shape[1:]) > 1 and (is_row_scale or len(tensor.shape) > 2):
            for expert_index, expert_tensor in enumerate(tensor.unstack()):
                yield (match["layer"], expert_index), expert_tensor
