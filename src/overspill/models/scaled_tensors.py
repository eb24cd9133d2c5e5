"""Joins a stored matrix with the tensors that hold its scales, so that layers see one `Tensor` of the logical shape.

| Checkpoint | Values | `scales` | `global_scales` |
|---|---|---|---|
| GGUF | Any format | `.scale`, by row | `.scale`, by tensor or expert |
| FP8, MXFP8 | F8_E4M3 | `weight_scale_inv`, `weight_scale` or `.scale` | The same, if a matrix has only one |
| MXFP4 | Packed FP4 | `weight_scale` or `.scale`, E8M0 for 32 weights | |
| NVFP4 | Packed FP4 | `weight_scale`, E4M3 for 16 weights | See `_GLOBAL_SCALE_SUFFIXES` |
"""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from overspill.backends.quantization.unpack_primitives import SUB_BLOCK_SIZE
from overspill.backends.specs.matmul import PACKED_FP4
from overspill.checkpoint import Checkpoint, Tensor
from overspill.checkpoint.dtypes import SCALE_BYTES
from overspill.checkpoint.types import RawTensor, Scales
from overspill.models.errors import make_invalid_model_error, make_unsupported_variant_error
from overspill.models.quantization_config import read_fp8_block_shape
from overspill.sizes import ceil_div

# These calibrate FP8 or FP4 activations and KV. Kernels keep those at a higher precision, so they need no calibration.
CALIBRATION_SUFFIXES = (
    ".input_scale",
    "_proj_input_scale",
    ".input_global_scale",
    ".activation_scale",
    "_activation_scale",
    *(f"{module}.{name}_scale" for name in "kv" for module in ("self_attn", f"{name}_proj", f"attn_{name}")),
)
_GLOBAL_SCALE_SUFFIXES = (  # An NVFP4 matrix has exactly one of these sets.
    ("_scale_2",),  # ModelOpt
    ("_global_scale",),  # compressed-tensors
    ("_amax", "_outer_scale_denominator"),  # Inkling
)
_DIVISOR_SUFFIXES = ("_global_scale", "_outer_scale_denominator")
_PACKED_FORMATS = ("U8", "I8")
_FP4_BLOCK_COLUMNS = (16, 32)


class ScaleResolver:
    def __init__(self, checkpoint: Checkpoint, take_tensor: Callable[[str], Tensor | None]) -> None:
        """`take_tensor` returns the tensor of a name, if there is one, and records that it is used."""
        self._path = checkpoint.path
        self._is_gguf = checkpoint.format == "gguf"
        self._block_shape = read_fp8_block_shape(checkpoint.config)
        self._take_tensor = take_tensor

    def attach_scales(self, name: str, tensor: Tensor) -> Tensor:
        """Return `tensor`, which is stored under `name`, with its scales if it has any."""
        if len(tensor.shape) < 2 or not tensor.size_bytes:
            return tensor
        if self._is_gguf:
            scale_tensor = self._take_tensor(name.removesuffix(".weight") + ".scale")
            return add_scales(self._path, tensor, scale_tensor) if scale_tensor else tensor
        if tensor.format == "F8_E4M3":
            return self._attach_fp8_scales(name, tensor)
        if tensor.format in _PACKED_FORMATS:
            return self._attach_fp4_scales(name.removesuffix("_packed"), tensor)
        return tensor

    def _attach_fp8_scales(self, name: str, tensor: Tensor) -> Tensor:
        scale_tensor = self._take_scale_tensor(name)
        if scale_tensor is None and ".shard_" in name:  # The shards of a table share its scale.
            scale_tensor = self._take_scale_tensor(name.partition(".shard_")[0] + ".weight")
        if scale_tensor is None:
            raise make_invalid_model_error(self._path, f"{tensor.name} is F8_E4M3, but has no scales")
        return add_scales(self._path, tensor, scale_tensor, self._block_shape)

    def _attach_fp4_scales(self, name: str, tensor: Tensor) -> Tensor:
        scale_tensor = self._take_scale_tensor(name)
        if scale_tensor is None:
            return tensor
        column_count = 2 * tensor.shape[-1]
        fp4_scale_shapes = [(*tensor.shape[:-1], column_count / size) for size in _FP4_BLOCK_COLUMNS]
        if scale_tensor.shape not in fp4_scale_shapes or column_count % SUB_BLOCK_SIZE:
            feature = f"{tensor.name} as {tensor.format} {tensor.shape} with scales of the shape {scale_tensor.shape}"
            raise make_unsupported_variant_error(self._path, feature)
        matrix = replace(tensor, format=PACKED_FP4, shape=(*tensor.shape[:-1], column_count))
        global_scales = self._take_global_scales(name, matrix)
        if scale_tensor.format == "F8_E4M3" and not global_scales:
            raise make_invalid_model_error(self._path, f"{tensor.name} is NVFP4, but has no global scale")
        scales = _make_block_scales(self._path, matrix, scale_tensor, (1, SUB_BLOCK_SIZE))
        if scale_tensor.format == "U8" and scales.block_columns != SUB_BLOCK_SIZE:  # They could be E4M3 or E8M0.
            feature = f"U8 scales for blocks of {scales.block_columns} in {tensor.name}"
            raise make_unsupported_variant_error(self._path, feature)
        return replace(matrix, scales=scales, global_scales=global_scales)

    def _take_global_scales(self, name: str, matrix: Tensor) -> tuple[Scales, ...]:
        tensors_by_suffix = {
            suffix: tensor
            for suffixes in _GLOBAL_SCALE_SUFFIXES
            for suffix in suffixes
            if (tensor := self._take_tensor(name + suffix))
        }
        if tensors_by_suffix and tuple(tensors_by_suffix) not in _GLOBAL_SCALE_SUFFIXES:
            feature = f"the set of global scales {list(tensors_by_suffix)} of {matrix.name}"
            raise make_unsupported_variant_error(self._path, feature)
        return tuple(
            _make_global_scales(self._path, matrix, tensor, is_divisor=suffix in _DIVISOR_SUFFIXES)
            for suffix, tensor in tensors_by_suffix.items()
        )

    def _take_scale_tensor(self, name: str) -> Tensor | None:
        candidates = f"{name}_scale_inv", f"{name}_scale", name.removesuffix(".weight") + ".scale"
        return next(filter(None, map(self._take_tensor, candidates)), None)


def add_scales(path: Path, matrix: Tensor, scale_tensor: Tensor, block_shape: tuple[int, int] = (1, 1)) -> Tensor:
    """Return `matrix`, which may be a stack, multiplied by `scale_tensor`.

    The shapes determine the block size. If the last blocks are partial they cannot, and it must be `block_shape`.
    """
    if math.prod(scale_tensor.shape) in (1, math.prod(matrix.shape[:-2])):
        return replace(matrix, global_scales=(_make_global_scales(path, matrix, scale_tensor),))
    return replace(matrix, scales=_make_block_scales(path, matrix, scale_tensor, block_shape))


def _make_global_scales(path: Path, matrix: Tensor, scale_tensor: Tensor, *, is_divisor: bool = False) -> Scales:
    row_count = math.prod(matrix.shape[:-1])
    scale_count = math.prod(scale_tensor.shape)
    if not scale_count or row_count % scale_count:
        raise _make_shape_error(path, matrix, scale_tensor)
    tensor = _reshape_scale_tensor(path, scale_tensor, column_count=1)
    return Scales(tensor, row_count // scale_count, matrix.shape[-1], is_divisor=is_divisor)


def _make_block_scales(path: Path, matrix: Tensor, scale_tensor: Tensor, block_shape: tuple[int, int]) -> Scales:
    shape = scale_tensor.shape
    if len(shape) == 2 * len(matrix.shape) and set(shape[1::2]) == {1}:  # ModelOpt's shape for broadcasting.
        shape = shape[::2]
    elif len(shape) == len(matrix.shape) - 1:  # One scale for each row.
        shape = (*shape, 1)
    if len(shape) != len(matrix.shape) or shape[:-2] != matrix.shape[:-2]:
        raise _make_shape_error(path, matrix, scale_tensor)
    block_rows, block_columns = map(_infer_block_size, matrix.shape[-2:], shape[-2:], block_shape)
    if not block_rows or not block_columns:
        raise _make_shape_error(path, matrix, scale_tensor)
    min_block_columns = min(_FP4_BLOCK_COLUMNS) if matrix.format == PACKED_FP4 else SUB_BLOCK_SIZE
    has_partial_columns = shape[-1] > 1 and block_columns % min_block_columns
    has_partial_stacked_rows = len(shape) > 2 and matrix.shape[-2] % block_rows
    if has_partial_columns or has_partial_stacked_rows:
        feature = f"scales for blocks of {block_rows} x {block_columns} in {matrix.name}, of the shape {matrix.shape}"
        raise make_unsupported_variant_error(path, feature)
    return Scales(_reshape_scale_tensor(path, scale_tensor, column_count=shape[-1]), block_rows, block_columns)


def _infer_block_size(size: int, block_count: int, default_block_size: int) -> int:
    """Return the size of each of `block_count` blocks along an axis, or 0 if no size fits."""
    if block_count > 1 and ceil_div(size, default_block_size) == block_count:
        return default_block_size
    return size // block_count if block_count and size % block_count == 0 else 0


def _reshape_scale_tensor(path: Path, tensor: Tensor, column_count: int) -> RawTensor:
    format_name = "F8_E8M0" if tensor.format == "U8" else tensor.format
    if format_name not in SCALE_BYTES:
        raise make_unsupported_variant_error(path, f"scales of the type {tensor.format} in {tensor.name}")
    shape = (math.prod(tensor.shape) // column_count, column_count)
    return RawTensor(tensor.name, format_name, shape, tensor.file, tensor.offset, tensor.size_bytes)


def _make_shape_error(path: Path, matrix: Tensor, scale_tensor: Tensor) -> Exception:
    cause = f"{scale_tensor.name} has shape {scale_tensor.shape}, which does not divide the weights' {matrix.shape}"
    return make_invalid_model_error(path, cause)
