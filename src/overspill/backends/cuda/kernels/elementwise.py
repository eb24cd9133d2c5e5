"""Kernels that process each row of activations independently: copies, in-place updates and norms.

A row has `WIDTH` values, and a program computes a tile of `TILE_ROWS` by `TILE_COLUMNS`. Unless a kernel says
otherwise, the grid is (row tiles, column tiles).
"""

import triton.language as tl

from overspill.backends.cuda.kernels.activations import apply_gate, apply_soft_cap
from overspill.backends.cuda.kernels.encoding import store_encoded, store_encoded_columns
from overspill.backends.cuda.kernels.kernel_spec import (
    device_function,
    get_float_pointer,
    get_pointer,
    kernel,
    wait_for_previous_kernel,
)
from overspill.backends.workspace import ROW_ALIGNMENT

_ROW_ALIGNMENT = tl.constexpr(ROW_ALIGNMENT)


@device_function
def get_tile_indices(TILE_ROWS: tl.constexpr, TILE_COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return this program's row indices as [TILE_ROWS, 1], and its column indices as [1, TILE_COLUMNS]."""
    row = tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    return row[:, None], (tl.program_id(1) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS))[None, :]


@device_function
def store_result(
    result: tl.tensor, out: tl.tensor, index: tl.tensor, mask: tl.tensor, residual: tl.tensor, scale_bits: tl.tensor
) -> None:
    """Write `result` to `out`. If the address `residual` is not 0, also do `residual += scale * result`.

    `scale_bits` is the scale's float32 bit pattern, since every kernel argument is an integer.
    """
    tl.store(get_float_pointer(out) + index, result, mask)
    if residual != 0:
        scale = scale_bits.to(tl.uint32).to(tl.float32, bitcast=True)
        residual_pointers = get_float_pointer(residual) + index
        tl.store(residual_pointers, tl.load(residual_pointers, mask, 0) + result * scale, mask)


@device_function
def compute_norm_factor(
    values: tl.tensor, EPSILON: tl.constexpr, SCALE: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    return SCALE / tl.sqrt(tl.sum(values * values, 1)[:, None] / WIDTH + EPSILON)


@device_function
def store_normalized(
    values: tl.tensor,
    row: tl.tensor,
    row_mask: tl.tensor,
    addresses: tl.tuple,
    EPSILON: tl.constexpr,
    SCALE: tl.constexpr,
    HAS_WEIGHT: tl.constexpr,
    WEIGHT_OFFSET: tl.constexpr,
    ENCODING: tl.constexpr,
    ENCODED_ROW_BYTES: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Finish `rms_norm` for the complete rows `values`. `addresses` has its `out`, `weight` and `encoded_out`."""
    out, weight, encoded_out = addresses
    column = tl.arange(0, values.shape[1])[None, :]
    weights = tl.load(get_float_pointer(weight) + column, column < WIDTH, 0) + WEIGHT_OFFSET if HAS_WEIGHT else 1.0
    values = values * compute_norm_factor(values, EPSILON, SCALE, WIDTH) * weights
    tl.store(get_float_pointer(out) + row * ROW_STRIDE + column, values, row_mask & (column < WIDTH))
    if ENCODING != "float":
        store_encoded(values, encoded_out, row, row_mask, ENCODING, ENCODED_ROW_BYTES, WIDTH)


@device_function
def _store_head_part(
    tile: tl.tuple,
    target: tl.tensor,
    START: tl.constexpr,
    STOP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    if STOP > START:
        values, row, column, mask = tile
        row_stride = (WIDTH // HEAD_SIZE * (STOP - START) + _ROW_ALIGNMENT - 1) // _ROW_ALIGNMENT * _ROW_ALIGNMENT
        dim = column % HEAD_SIZE
        index = row * row_stride + column // HEAD_SIZE * (STOP - START) + dim - START
        tl.store(get_float_pointer(target) + index, values, mask & (dim >= START) & (dim < STOP))


@kernel
def copy_rows(
    row_count: tl.int64,
    source: tl.int64,
    target: tl.int64,
    indices: tl.int64,
    SOURCE_ROW_STRIDE: tl.constexpr,
    TARGET_ROW_STRIDE: tl.constexpr,
    SOURCE_WIDTH: tl.constexpr,
    IS_GATHER: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """Copy rows of `SOURCE_WIDTH` 32-bit words, and pad them with zeros to `WIDTH`.

    With `IS_GATHER`, target row `i` is source row `indices[i]` (int32).
    """
    wait_for_previous_kernel(DEPENDENT_LAUNCH)
    row, column = get_tile_indices(TILE_ROWS, TILE_COLUMNS)
    source_row = row
    if IS_GATHER:
        source_row = tl.load(get_pointer(indices, tl.int32) + row, row < row_count, 0).to(tl.int64)
    source_pointers = get_float_pointer(source) + source_row * SOURCE_ROW_STRIDE + column
    words = tl.load(source_pointers, (row < row_count) & (column < SOURCE_WIDTH), 0)
    tl.store(get_float_pointer(target) + row * TARGET_ROW_STRIDE + column, words, (row < row_count) & (column < WIDTH))


@kernel
def split_head_parts(
    row_count: tl.int64,
    source: tl.int64,
    target_0: tl.int64,
    target_1: tl.int64,
    target_2: tl.int64,
    HEAD_SIZE: tl.constexpr,
    START_0: tl.constexpr,
    START_1: tl.constexpr,
    START_2: tl.constexpr,
    STOP: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """target_i[row, head] = source[row, head, START_i : the next start, or STOP]. Later parts may be empty."""
    wait_for_previous_kernel(DEPENDENT_LAUNCH)
    row, column = get_tile_indices(TILE_ROWS, TILE_COLUMNS)
    mask = (row < row_count) & (column < WIDTH)
    values = tl.load(get_float_pointer(source) + row * ROW_STRIDE + column, mask, 0)
    tile = values, row, column, mask
    _store_head_part(tile, target_0, START_0, START_1, HEAD_SIZE, WIDTH)
    _store_head_part(tile, target_1, START_1, START_2, HEAD_SIZE, WIDTH)
    _store_head_part(tile, target_2, START_2, STOP, HEAD_SIZE, WIDTH)


@kernel
def update_rows(
    row_count: tl.int64,
    x: tl.int64,
    y: tl.int64,
    int8_out: tl.int64,
    INT8_ROW_BYTES: tl.constexpr,
    OPERATION: tl.constexpr,
    FACTOR: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    Y_ROW_STRIDE: tl.constexpr,
    Y_COLUMN_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """Update `x` in place. A `Y_ROW_STRIDE` or `Y_COLUMN_STRIDE` of 0 broadcasts `y` along that axis. By `OPERATION`:

    "add"             x += FACTOR * y
    "cap"             x = FACTOR * tanh(x / FACTOR)
    a `GateFunction`  x *= function(y)

    Unless `INT8_ROW_BYTES` is 0, the result is also written to `int8_out` as the input of the next matvec.
    """
    wait_for_previous_kernel(DEPENDENT_LAUNCH)
    row, column = get_tile_indices(TILE_ROWS, TILE_COLUMNS)
    mask = (row < row_count) & (column < WIDTH)
    x_pointers = get_float_pointer(x) + row * ROW_STRIDE + column
    x_values = tl.load(x_pointers, mask, 0)
    y_values = tl.load(get_float_pointer(y) + row * Y_ROW_STRIDE + column * Y_COLUMN_STRIDE, mask, 0)
    if OPERATION == "add":
        x_values += y_values * FACTOR
    elif OPERATION == "cap":
        x_values = apply_soft_cap(x_values, FACTOR)
    else:
        x_values = apply_gate(y_values, x_values, OPERATION)
    tl.store(x_pointers, x_values, mask)
    if INT8_ROW_BYTES:
        zero = tl.full((1, 1), 0, tl.int32)
        column_range = zero + tl.program_id(1) * TILE_COLUMNS, zero + WIDTH
        store_encoded_columns(x_values, int8_out, row, row < row_count, column_range, "int8", INT8_ROW_BYTES, WIDTH)


@kernel
def rms_norm(
    row_count: tl.int64,
    x: tl.int64,
    out: tl.int64,
    weight: tl.int64,
    encoded_out: tl.int64,
    EPSILON: tl.constexpr,
    SCALE: tl.constexpr,
    HAS_WEIGHT: tl.constexpr,
    WEIGHT_OFFSET: tl.constexpr,
    ENCODING: tl.constexpr,
    ENCODED_ROW_BYTES: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """out = x * (SCALE / sqrt(mean(x**2) + EPSILON)) * (weight + WEIGHT_OFFSET). A tile must hold complete rows.

    Unless `ENCODING` is "float", the result is also written to `encoded_out` as the input of the next matmul.
    """
    row, column = get_tile_indices(TILE_ROWS, TILE_COLUMNS)
    mask = (row < row_count) & (column < WIDTH)
    wait_for_previous_kernel(DEPENDENT_LAUNCH)
    values = tl.load(get_float_pointer(x) + row * ROW_STRIDE + column, mask, 0)
    addresses = out, weight, encoded_out
    store_normalized(
        values,
        row,
        row < row_count,
        addresses,
        EPSILON,
        SCALE,
        HAS_WEIGHT,
        WEIGHT_OFFSET,
        ENCODING,
        ENCODED_ROW_BYTES,
        ROW_STRIDE,
        WIDTH,
    )


@kernel
def gated_rms_norm(
    row_count: tl.int64,
    x: tl.int64,
    gate: tl.int64,
    weight: tl.int64,
    out: tl.int64,
    int8_out: tl.int64,
    EPSILON: tl.constexpr,
    ACTIVATION: tl.constexpr,
    HEAD_COUNT: tl.constexpr,
    INT8_ROW_BYTES: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """out = x / sqrt(mean(x**2) + EPSILON) * weight * activation(gate). A row is one head, and must be in one tile.

    For `INT8_ROW_BYTES`, see `update_rows`. An encoded row has all the heads of a token.
    """
    row, column = get_tile_indices(TILE_ROWS, TILE_COLUMNS)
    mask = (row < row_count) & (column < WIDTH)
    index = row * WIDTH + column
    wait_for_previous_kernel(DEPENDENT_LAUNCH)
    values = tl.load(get_float_pointer(x) + index, mask, 0)
    values *= compute_norm_factor(values, EPSILON, 1.0, WIDTH)
    values *= tl.load(get_float_pointer(weight) + column, column < WIDTH, 0)
    values = apply_gate(tl.load(get_float_pointer(gate) + index, mask, 0), values, ACTIVATION)
    tl.store(get_float_pointer(out) + index, values, mask)
    if INT8_ROW_BYTES:
        first_column = row % HEAD_COUNT * WIDTH
        column_range = first_column, first_column + WIDTH
        token = row // HEAD_COUNT
        store_encoded_columns(
            values, int8_out, token, row < row_count, column_range, "int8", INT8_ROW_BYTES, HEAD_COUNT * WIDTH
        )


@kernel
def layer_norm(
    row_count: tl.int64,
    x: tl.int64,
    weight: tl.int64,
    bias: tl.int64,
    EPSILON: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """x = (x - mean(x)) / sqrt(variance(x) + EPSILON) * weight + bias. A tile must hold complete, unpadded rows."""
    row, column = get_tile_indices(TILE_ROWS, TILE_COLUMNS)
    mask = (row < row_count) & (column < WIDTH)
    wait_for_previous_kernel(DEPENDENT_LAUNCH)
    x_pointers = get_float_pointer(x) + row * WIDTH + column
    values = tl.load(x_pointers, mask, 0)
    values = tl.where(mask, values - tl.sum(values, 1)[:, None] / WIDTH, 0.0)
    values *= compute_norm_factor(values, EPSILON, 1.0, WIDTH)
    weights = tl.load(get_float_pointer(weight) + column, column < WIDTH, 0)
    biases = tl.load(get_float_pointer(bias) + column, column < WIDTH, 0)
    tl.debug_barrier()  # Another thread may still be reading the value that this one overwrites.
    tl.store(x_pointers, values * weights + biases, mask)
