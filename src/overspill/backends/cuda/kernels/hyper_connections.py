"""Kernels for manifold-constrained hyper-connections, as `HyperConnectionSpec` defines them.

`streams` is [row, STREAM_COUNT, WIDTH]. A row of `coefficients` has the read, write and mixing parts, in that order.
The grid is (row tiles, column tiles).
"""

import triton.language as tl

from overspill.backends.cuda.kernels.activations import sigmoid
from overspill.backends.cuda.kernels.elementwise import get_tile_indices
from overspill.backends.cuda.kernels.kernel_spec import (
    device_function,
    get_float_pointer,
    kernel,
    wait_for_previous_kernel,
)

_READ_PART = tl.constexpr(0)
_WRITE_PART = tl.constexpr(1)
_MIXING_PART = tl.constexpr(2)


@device_function
def _load_logits(
    row_coefficients: tl.tensor, biases: tl.tensor, index: tl.tensor, mask: tl.tensor, factor: tl.tensor
) -> tl.tensor:
    """`mask` has the shape of the result, to which the other tensors broadcast."""
    bias_values = tl.load(get_float_pointer(biases) + index + tl.full(mask.shape, 0, tl.int32), mask, 0)
    return tl.load(row_coefficients + index, mask, 0) * factor + bias_values


@device_function
def _run_sinkhorn(
    logits: tl.tensor, is_entry: tl.tensor, EPSILON: tl.constexpr, ITERATION_COUNT: tl.constexpr
) -> tl.tensor:
    """Return the mixing matrices for `logits`, which are [row, source, target]. They are 0 outside `is_entry`."""
    logits = tl.where(is_entry, logits, -1e30)
    exponentials = tl.exp(logits - tl.max(logits, 2, keep_dims=True))
    mixing = tl.where(is_entry, exponentials / tl.sum(exponentials, 2, keep_dims=True) + EPSILON, 0.0)
    mixing /= tl.sum(mixing, 1, keep_dims=True) + EPSILON
    for _ in range(1, ITERATION_COUNT):
        mixing /= tl.sum(mixing, 2, keep_dims=True) + EPSILON
        mixing /= tl.sum(mixing, 1, keep_dims=True) + EPSILON
    return mixing


@kernel
def read_streams(
    row_count: tl.int64,
    streams: tl.int64,
    out: tl.int64,
    coefficients: tl.int64,
    scales: tl.int64,
    biases: tl.int64,
    STREAM_COUNT: tl.constexpr,
    NORM_EPSILON: tl.constexpr,
    EPSILON: tl.constexpr,
    ITERATION_COUNT: tl.constexpr,
    COEFFICIENTS_STRIDE: tl.constexpr,
    TILE_STREAMS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """Write the weighted sum of the streams to `out`, and replace the write and mixing logits by their weights.

    A tile must hold complete rows of one stream.
    """
    wait_for_previous_kernel(DEPENDENT_LAUNCH)
    row, column = get_tile_indices(TILE_ROWS, TILE_COLUMNS)
    is_row = row < row_count
    mask = is_row & (column < WIDTH)
    first_stream = get_float_pointer(streams) + row * (STREAM_COUNT * WIDTH) + column
    squares = tl.full((TILE_ROWS, TILE_COLUMNS), 0, tl.float32)
    for stream in tl.static_range(STREAM_COUNT):
        values = tl.load(first_stream + stream * WIDTH, mask, 0)
        squares += values * values
    inverse_rms = 1 / tl.sqrt(tl.sum(squares, 1, keep_dims=True) / (STREAM_COUNT * WIDTH) + NORM_EPSILON)  # [row, 1]

    row_coefficients = get_float_pointer(coefficients) + row * COEFFICIENTS_STRIDE
    read_factor = inverse_rms * tl.load(get_float_pointer(scales) + _READ_PART)
    total = tl.full((TILE_ROWS, TILE_COLUMNS), 0, tl.float32)
    for stream in tl.static_range(STREAM_COUNT):
        read_weight = sigmoid(_load_logits(row_coefficients, biases, stream, is_row, read_factor)) + EPSILON
        total += tl.load(first_stream + stream * WIDTH, mask, 0) * read_weight
    tl.store(get_float_pointer(out) + row * WIDTH + column, total, mask)

    if ITERATION_COUNT > 0:
        target = tl.arange(0, TILE_STREAMS)[None, :]
        write_index = _WRITE_PART * STREAM_COUNT + target
        write_mask = is_row & (target < STREAM_COUNT)
        write_factor = inverse_rms * tl.load(get_float_pointer(scales) + _WRITE_PART)
        write_weights = 2 * sigmoid(_load_logits(row_coefficients, biases, write_index, write_mask, write_factor))

        source = tl.arange(0, TILE_STREAMS)[None, :, None]
        mixing_index = (source + _MIXING_PART) * STREAM_COUNT + target[:, None, :]
        mixing_mask = write_mask[:, None, :] & (source < STREAM_COUNT)
        mixing_factor = inverse_rms[:, :, None] * tl.load(get_float_pointer(scales) + _MIXING_PART)
        mixing_logits = _load_logits(row_coefficients[:, :, None], biases, mixing_index, mixing_mask, mixing_factor)
        mixing_weights = _run_sinkhorn(mixing_logits, mixing_mask, EPSILON, ITERATION_COUNT)
        tl.debug_barrier()  # Another thread may still be reading the value that this one overwrites.
        tl.store(row_coefficients + write_index, write_weights, write_mask)
        tl.store(row_coefficients[:, :, None] + mixing_index, mixing_weights, mixing_mask)


@kernel
def write_streams(
    row_count: tl.int64,
    streams: tl.int64,
    output: tl.int64,
    coefficients: tl.int64,
    STREAM_COUNT: tl.constexpr,
    COEFFICIENTS_STRIDE: tl.constexpr,
    TILE_STREAMS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """streams[target] = write[target] * output + sum(mixing[source, target] * streams[source])."""
    wait_for_previous_kernel(DEPENDENT_LAUNCH)
    tile_row, tile_column = get_tile_indices(TILE_ROWS, TILE_COLUMNS)
    # Tensors are [row, target, column].
    row = tile_row[:, None, :]
    column = tile_column[:, None, :]
    target = tl.arange(0, TILE_STREAMS)[None, :, None]
    mask = (row < row_count) & (column < WIDTH)
    is_target = (row < row_count) & (target < STREAM_COUNT)
    weights = get_float_pointer(coefficients) + row * COEFFICIENTS_STRIDE + target
    first_stream = get_float_pointer(streams) + row * (STREAM_COUNT * WIDTH) + column
    output_values = tl.load(get_float_pointer(output) + row * WIDTH + column, mask, 0)
    total = output_values * tl.load(weights + _WRITE_PART * STREAM_COUNT, is_target, 0)
    for source in tl.static_range(STREAM_COUNT):
        mixing_weights = tl.load(weights + (_MIXING_PART + source) * STREAM_COUNT, is_target, 0)
        total += tl.load(first_stream + source * WIDTH, mask, 0) * mixing_weights
    tl.debug_barrier()  # Another thread may still be reading the value that this one overwrites.
    tl.store(first_stream + target * WIDTH, total, mask & is_target)
