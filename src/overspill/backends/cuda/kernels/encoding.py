"""Encodes rows of activations as the inputs of a matmul. There are three encodings.

"float" is unchanged float32, for a matvec with float weights.

"int8" is for a matvec with quantized weights, and rounds as the CPU does. Each sub-block of 32 values has three 16-byte
parts: two of int8 quants, and one of four floats (the scale, the sum of the quants, and the sums of each half). A row
is [sub-block % 8, part, sub-block // 8], so that threads on adjacent 256-value blocks read adjacent addresses.

"half" is for tensor cores. The row is scaled into float16's range, and its last four bytes hold the float32 scale.
"""

from typing import Literal

import triton.language as tl

from overspill.backends.cuda.kernels.kernel_spec import (
    device_function,
    get_aligned_pointer,
    get_float_pointer,
    get_pointer,
)
from overspill.backends.quantization.unpack_primitives import SUB_BLOCK_SIZE
from overspill.backends.workspace import get_row_bytes
from overspill.sizes import ceil_div

type Encoding = Literal["float", "int8", "half"]

_SUB_BLOCK_SIZE = tl.constexpr(SUB_BLOCK_SIZE)
_HALF_TAIL_BYTES = 128  # It holds the scale, and keeps rows aligned to cache lines.
_INT8_BLOCK_BYTES = 8 * 3 * 16  # for 256 values
_ROUNDING_BIAS = tl.constexpr(1.5 * 2**23)  # Adding it leaves the nearest integer in a float's low bits.


def get_encoded_row_bytes(encoding: Encoding, width: int) -> int:
    """Return the bytes from one encoded row to the next.

    It is equal for "int8" and "half", so that a step with more tokens never needs a smaller workspace.
    """
    if encoding == "float":
        return get_row_bytes(width)
    half_bytes = get_row_bytes(width) // 2 + _HALF_TAIL_BYTES
    int8_bytes = ceil_div(width, 8 * SUB_BLOCK_SIZE) * _INT8_BLOCK_BYTES
    return max(half_bytes, int8_bytes)


@device_function
def get_part_offset(sub_block: tl.tensor, part: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Return the offset of a sub-block's part within an "int8" row, in units of 16 bytes."""
    return (sub_block % 8 * 3 + part) * ((WIDTH + 8 * _SUB_BLOCK_SIZE - 1) // (8 * _SUB_BLOCK_SIZE)) + sub_block // 8


@device_function
def get_half_scale_pointer(row_addresses: tl.tensor, ROW_BYTES: tl.constexpr) -> tl.tensor:
    return get_pointer(row_addresses + (ROW_BYTES - 4), tl.float32)


@device_function
def _store_int8(
    values: tl.tensor,
    out: tl.tensor,
    row_offsets: tl.tensor,
    row_mask: tl.tensor,
    column_range: tl.tuple,
    WIDTH: tl.constexpr,
) -> None:
    # [row, sub-block, value]
    sub_blocks = tl.reshape(values, (values.shape[0], values.shape[1] // _SUB_BLOCK_SIZE, _SUB_BLOCK_SIZE))
    first_column, stop_column = column_range
    sub_block = (
        first_column.to(tl.int32)[:, :, None] // _SUB_BLOCK_SIZE + tl.arange(0, sub_blocks.shape[1])[None, :, None]
    )
    lane = tl.arange(0, _SUB_BLOCK_SIZE)[None, None, :]
    # Compared as integers, a NaN is the largest magnitude, so it reaches the result through the scale.
    magnitude_bits = tl.abs(sub_blocks).to(tl.int32, bitcast=True)
    max_magnitude = tl.max(magnitude_bits, 2, keep_dims=True).to(tl.float32, bitcast=True)
    biased = sub_blocks * (127.0 / tl.maximum(max_magnitude, 1e-30)) + _ROUNDING_BIAS
    quants = biased.to(tl.int32, bitcast=True).to(tl.int8)
    low_sum = tl.sum(tl.where(lane < 16, quants.to(tl.int32), 0), 2, keep_dims=True).to(tl.float32)
    total = tl.sum(quants.to(tl.int32), 2, keep_dims=True).to(tl.float32)
    row_offset = row_offsets[:, :, None]
    mask = row_mask[:, :, None] & (sub_block < stop_column[:, :, None] // _SUB_BLOCK_SIZE)
    row_bytes = get_aligned_pointer(out, tl.int8) + row_offset
    tl.store(row_bytes + get_part_offset(sub_block, lane // 16, WIDTH) * 16 + lane % 16, quants, mask)
    float_part = get_float_pointer(out) + row_offset // 4 + get_part_offset(sub_block, 2, WIDTH) * 4
    tl.store(float_part, max_magnitude * (1 / 127), mask)
    tl.store(float_part + 1, total, mask)
    tl.store(float_part + 2, low_sum, mask)
    tl.store(float_part + 3, total - low_sum, mask)


@device_function
def store_encoded_columns(
    values: tl.tensor,
    out: tl.tensor,
    row: tl.tensor,
    row_mask: tl.tensor,
    column_range: tl.tuple,
    ENCODING: tl.constexpr,
    ROW_BYTES: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """As `store_encoded`, for parts of rows, in the "int8" or the "float" encoding.

    `column_range` has the first and the stop column of each row of `values`, as [row, 1]. For "int8" they are multiples
    of 32.
    """
    if ENCODING == "int8":
        _store_int8(values, out, row * ROW_BYTES, row_mask, column_range, WIDTH)
    else:
        column = column_range[0] + tl.arange(0, values.shape[1])[None, :]
        tl.store(
            get_float_pointer(out) + row * (ROW_BYTES // 4) + column, values, row_mask & (column < column_range[1])
        )


@device_function
def store_encoded(
    values: tl.tensor,
    out: tl.tensor,
    row: tl.tensor,
    row_mask: tl.tensor,
    ENCODING: tl.constexpr,
    ROW_BYTES: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Encode `values`, which is [row, column] with complete rows that are 0 past `WIDTH`, into the rows `row` of `out`.

    `row` and `row_mask` are [row, 1].
    """
    if ENCODING == "half":
        column = tl.arange(0, values.shape[1])[None, :]
        scale = tl.maximum(tl.max(tl.abs(values), 1, keep_dims=True), 1e-30) * (1 / 16384)
        halves = get_aligned_pointer(out, tl.float16) + row * (ROW_BYTES // 2) + column
        tl.store(halves, (values * (1 / scale)).to(tl.float16), row_mask & (column < WIDTH))
        tl.store(get_half_scale_pointer(out + row * ROW_BYTES, ROW_BYTES), scale, row_mask)
    else:
        zero = tl.full((1, 1), 0, tl.int32)
        store_encoded_columns(values, out, row, row_mask, (zero, zero + WIDTH), ENCODING, ROW_BYTES, WIDTH)
