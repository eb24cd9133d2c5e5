"""Loads resident weights (those that every token reads) into host memory, in the form that kernels read."""

import ctypes
import math
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from overspill.backends.matrix_scales import GlobalScaleVector, gather_global_scales, read_scale_values
from overspill.backends.quantization.host_dequantizer import dequantize_rows
from overspill.backends.quantization.registry import WEIGHT_FORMATS, get_weight_format, is_float_vector
from overspill.backends.specs.matmul import HeadMatrices
from overspill.backends.workspace import get_row_bytes
from overspill.checkpoint.dtypes import FLOAT_DTYPES, convert_to_float32
from overspill.checkpoint.types import Tensor
from overspill.memory.arena import view_host_memory
from overspill.platform import DIRECT_IO_ALIGNMENT
from overspill.sizes import FLOAT32_BYTES, ceil_div, round_up
from overspill.storage.weight_reader import WeightReader, get_aligned_read_bytes

_DEQUANTIZE_BATCH_VALUES = 1 << 18  # Bounds the size of temporary arrays.


@dataclass(frozen=True)
class DequantizedTensor(Tensor):
    """A quantized matrix that is converted to F16 when it loads, because kernels multiply by its transpose.

    Quantization blocks run along rows, and kernels need them along the dimension that they sum over.
    """

    source: Tensor = field(kw_only=True)  # The same matrix, with its scales.

    def to_loaded_tensor(self) -> Tensor:
        return Tensor(self.name, "F16", self.shape, self.file, self.offset, 2 * math.prod(self.shape))


def is_quantized(matrix: Tensor) -> bool:
    return get_weight_format(matrix).is_quantized


def is_converted(tensor: Tensor) -> bool:
    """Whether loading changes the tensor's bytes. Vectors become padded float32 rows."""
    return is_float_vector(tensor) or isinstance(tensor, DequantizedTensor)


def get_column_pitch(matrix: Tensor) -> int:
    """Return the bytes between columns of a column-major matrix, or 0 for a row-major one."""
    return WEIGHT_FORMATS[matrix.format].get_row_bytes(matrix.shape[0]) if matrix.is_transposed else 0


def get_loaded_bytes(tensor: Tensor) -> int:
    """Return the size of the tensor as kernels read it."""
    if is_float_vector(tensor):
        return get_row_bytes(tensor.shape[0])
    if isinstance(tensor, DequantizedTensor):
        return tensor.to_loaded_tensor().size_bytes
    return tensor.size_bytes


def get_resident_bytes(tensor: Tensor) -> int:
    """Return the host memory that `load_weights` uses for the tensor: its aligned read, or its converted form."""
    read_bytes = get_aligned_read_bytes(tensor.size_bytes)
    return max(read_bytes, round_up(get_loaded_bytes(tensor), DIRECT_IO_ALIGNMENT))


def resolve_head_matrices(matrices: HeadMatrices) -> tuple[Tensor, Tensor]:
    """Return the tensor to load, and a description of it after loading."""
    tensor = matrices.tensor
    get_weight_format(tensor)  # Raises for an unsupported format.
    if not matrices.is_transposed or (tensor.format in FLOAT_DTYPES and not tensor.is_scaled):
        return tensor, tensor
    dequantized = DequantizedTensor(
        tensor.name, tensor.format, tensor.shape, tensor.file, tensor.offset, tensor.size_bytes, source=tensor
    )
    return dequantized, dequantized.to_loaded_tensor()


def load_weights(tensors: Collection[Tensor], reader: WeightReader, address: int) -> dict[Tensor, int]:
    """Load `tensors` into consecutive regions of `get_resident_bytes` from `address`, and return their addresses."""
    region_starts: dict[Tensor, int] = {}
    for tensor in tensors:
        region_starts[tensor] = address
        address += get_resident_bytes(tensor)
    reader.load_tensors(
        {tensor: start for tensor, start in region_starts.items() if not isinstance(tensor, GlobalScaleVector)}
    )

    addresses = {}
    for tensor, region_start in region_starts.items():
        data_address = region_start + tensor.offset % DIRECT_IO_ALIGNMENT  # Direct reads start at an aligned offset.
        if isinstance(tensor, GlobalScaleVector):
            _store_vector(tensor.read_values(reader), region_start)
        elif is_float_vector(tensor):
            _convert_vector(tensor, data_address, region_start)
        elif isinstance(tensor, DequantizedTensor):
            _dequantize_matrix(tensor, data_address, region_start, reader)
        addresses[tensor] = region_start if is_converted(tensor) else data_address
    return addresses


def view_loaded_vector(vector: Tensor, address: int) -> NDArray[np.float32]:
    """Return the values of a one-dimensional tensor that `load_weights` put at `address`."""
    return np.frombuffer(view_host_memory(address, FLOAT32_BYTES * vector.shape[0]), np.float32)


def _convert_vector(vector: Tensor, source_address: int, target_address: int) -> None:
    stored = view_host_memory(source_address, vector.size_bytes)
    if vector.format in FLOAT_DTYPES:
        values = np.empty(vector.shape, np.float32)
        convert_to_float32(stored, vector.format, values)
    else:
        values = dequantize_rows(np.frombuffer(stored, np.uint8)[None], vector.format)[0]
    _store_vector(values, target_address)


def _store_vector(values: NDArray[np.float32], address: int) -> None:
    padded_row = values.tobytes().ljust(get_row_bytes(len(values)), b"\0")
    view_host_memory(address, len(padded_row))[:] = padded_row


def _dequantize_matrix(
    matrix: DequantizedTensor, source_address: int, target_address: int, reader: WeightReader
) -> None:
    """Both addresses are in one region, so the source first moves to its end, ahead of the rows that are written."""
    row_count, column_count = matrix.shape
    moved_address = target_address + get_resident_bytes(matrix) - matrix.size_bytes
    ctypes.memmove(moved_address, source_address, matrix.size_bytes)
    source = np.frombuffer(view_host_memory(moved_address, matrix.size_bytes), np.uint8).reshape(row_count, -1)
    target = np.frombuffer(view_host_memory(target_address, get_loaded_bytes(matrix)), np.float16).reshape(matrix.shape)
    scales = matrix.source.scales
    scale_values = read_scale_values(scales, reader) if scales else np.empty(0, np.float32)
    global_scales = gather_global_scales([matrix.source])
    global_scale = global_scales.read_values(reader)[0] if global_scales else np.float32(1)
    batch_rows = ceil_div(_DEQUANTIZE_BATCH_VALUES, column_count)
    for first_row in range(0, row_count, batch_rows):
        rows = slice(first_row, first_row + batch_rows)
        values = dequantize_rows(source[rows], matrix.format)
        if scales:
            row_blocks = (scales.first_row + first_row + np.arange(len(values))) // scales.block_rows
            values *= scale_values[row_blocks][:, np.arange(column_count) // scales.block_columns]
        target[rows] = values * global_scale
