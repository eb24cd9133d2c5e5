"""Kernels for Qwen4's gated residual streams, which are float32 [token, stream, HIDDEN_SIZE].

The grid is (row tiles, column tiles). Unless `ENCODING` is "float", a kernel also writes its result to `encoded_out` as
the input of the next matmul, for which a tile must hold complete rows.
"""

import triton.language as tl

from overspill.backends.cuda.kernels.activations import sigmoid
from overspill.backends.cuda.kernels.elementwise import get_tile_indices
from overspill.backends.cuda.kernels.encoding import store_encoded
from overspill.backends.cuda.kernels.kernel_spec import (
    device_function,
    get_float_pointer,
    kernel,
    wait_for_previous_kernel,
)
from overspill.backends.specs import gated_residual
from overspill.backends.workspace import ROW_ALIGNMENT

_INJECTION_ROW_STRIDE = tl.constexpr(ROW_ALIGNMENT)  # There are at most this many streams.
_MIN_SIMILARITY = tl.constexpr(gated_residual.MIN_SIMILARITY)


@device_function
def _load_injection(
    output: tl.tensor,
    injection_weights: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    mask: tl.tensor,
    HIDDEN_SIZE: tl.constexpr,
) -> tl.tensor:
    """Return the term that a sublayer's `output` adds to the given rows and columns of the streams."""
    weight_index = row * _INJECTION_ROW_STRIDE + column // HIDDEN_SIZE
    weights = tl.load(get_float_pointer(injection_weights) + weight_index, mask, 0)
    return weights * tl.load(get_float_pointer(output) + row * HIDDEN_SIZE + column % HIDDEN_SIZE, mask, 0)


@kernel
def inject_into_streams(
    token_count: tl.int64,
    streams: tl.int64,
    output: tl.int64,
    injection_weights: tl.int64,
    HIDDEN_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """See `GatedResidualOps.inject_into_streams`. A row is all streams of a token."""
    row, column = get_tile_indices(TILE_ROWS, TILE_COLUMNS)
    mask = (row < token_count) & (column < WIDTH)
    wait_for_previous_kernel(DEPENDENT_LAUNCH)
    pointers = get_float_pointer(streams) + row * WIDTH + column
    injection = _load_injection(output, injection_weights, row, column, mask, HIDDEN_SIZE)
    tl.store(pointers, tl.load(pointers, mask, 0) + injection, mask)


@kernel
def normalize_streams(
    token_count: tl.int64,
    streams: tl.int64,
    output: tl.int64,
    injection_weights: tl.int64,
    weight: tl.int64,
    out: tl.int64,
    encoded_out: tl.int64,
    STREAM_COUNT: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr,
    EPSILON: tl.constexpr,
    WEIGHT_OFFSET: tl.constexpr,
    ENCODING: tl.constexpr,
    ENCODED_ROW_BYTES: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """See `StreamNormSpec`. A row is all streams of a token, and a tile must hold complete rows.

    If the address `output` is not 0, the kernel first does the work of `inject_into_streams`.
    """
    row, column = get_tile_indices(TILE_ROWS, TILE_COLUMNS)
    mask = (row < token_count) & (column < WIDTH)
    wait_for_previous_kernel(DEPENDENT_LAUNCH)
    pointers = get_float_pointer(streams) + row * WIDTH + column
    values = tl.load(pointers, mask, 0)
    if output != 0:
        values += _load_injection(output, injection_weights, row, column, mask, HIDDEN_SIZE)
        tl.debug_barrier()  # `out` may overlap what other threads are still reading.
        tl.store(pointers, values, mask)
    factors = tl.full((TILE_ROWS, TILE_COLUMNS), 0, tl.float32)
    for stream in tl.static_range(STREAM_COUNT):
        is_in_stream = column // HIDDEN_SIZE == stream
        square_sum = tl.sum(tl.where(is_in_stream, values * values, 0), 1, keep_dims=True)
        factors = tl.where(is_in_stream, 1 / tl.sqrt(square_sum / HIDDEN_SIZE + EPSILON), factors)
    values *= factors * (tl.load(get_float_pointer(weight) + column, column < WIDTH, 0) + WEIGHT_OFFSET)
    tl.store(get_float_pointer(out) + row * WIDTH + column, values, mask)
    if ENCODING != "float":
        store_encoded(values, encoded_out, row, row < token_count, ENCODING, ENCODED_ROW_BYTES, WIDTH)


@kernel
def activate_low_rank(
    token_count: tl.int64,
    low_rank: tl.int64,
    injection_logits: tl.int64,
    injection_weights: tl.int64,
    out: tl.int64,
    encoded_out: tl.int64,
    STREAM_COUNT: tl.constexpr,
    HAS_INJECTION: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    ENCODING: tl.constexpr,
    ENCODED_ROW_BYTES: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """Apply both activations of `GatedResidualSpec`: from `low_rank` to `out`, and to `injection_logits`."""
    row, column = get_tile_indices(TILE_ROWS, TILE_COLUMNS)
    mask = (row < token_count) & (column < WIDTH)
    wait_for_previous_kernel(DEPENDENT_LAUNCH)
    values = tl.load(get_float_pointer(low_rank) + row * ROW_STRIDE + column, mask, 0) / STREAM_COUNT
    values *= sigmoid(values)
    tl.store(get_float_pointer(out) + row * ROW_STRIDE + column, values, mask)
    if ENCODING != "float":
        store_encoded(values, encoded_out, row, row < token_count, ENCODING, ENCODED_ROW_BYTES, WIDTH)
    if HAS_INJECTION:
        stream = tl.arange(0, _INJECTION_ROW_STRIDE)[None, :]
        index = row * _INJECTION_ROW_STRIDE + stream
        stream_mask = (row < token_count) & (stream < STREAM_COUNT)
        logits = tl.load(get_float_pointer(injection_logits) + index, stream_mask, 0)
        tl.store(get_float_pointer(injection_weights) + index, 2 * sigmoid(logits / STREAM_COUNT), stream_mask)


@kernel
def mix_streams(
    token_count: tl.int64,
    streams: tl.int64,
    gates: tl.int64,
    out: tl.int64,
    encoded_out: tl.int64,
    STREAM_COUNT: tl.constexpr,
    ENCODING: tl.constexpr,
    ENCODED_ROW_BYTES: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """out[token] = the mean over the streams of `streams * sigmoid(gates)`. `WIDTH` is the hidden size."""
    row, column = get_tile_indices(TILE_ROWS, TILE_COLUMNS)
    mask = (row < token_count) & (column < WIDTH)
    wait_for_previous_kernel(DEPENDENT_LAUNCH)
    total = tl.full((TILE_ROWS, TILE_COLUMNS), 0, tl.float32)
    for stream in tl.static_range(STREAM_COUNT):
        index = (row * STREAM_COUNT + stream) * WIDTH + column
        gate = sigmoid(tl.load(get_float_pointer(gates) + index, mask, 0))
        total += gate * tl.load(get_float_pointer(streams) + index, mask, 0)
    values = total * (1 / STREAM_COUNT)
    tl.store(get_float_pointer(out) + row * WIDTH + column, values, mask)
    if ENCODING != "float":
        store_encoded(values, encoded_out, row, row < token_count, ENCODING, ENCODED_ROW_BYTES, WIDTH)


@kernel
def gate_by_similarity(
    row_count: tl.int64,
    keys: tl.int64,
    queries: tl.int64,
    values: tl.int64,
    STREAM_COUNT: tl.constexpr,
    SCALE: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """See `GatedResidualOps.gate_by_similarity`. A row is one stream, and a tile must hold complete rows."""
    row, column = get_tile_indices(TILE_ROWS, TILE_COLUMNS)
    mask = (row < row_count) & (column < WIDTH)
    wait_for_previous_kernel(DEPENDENT_LAUNCH)
    key_pointers = get_float_pointer(keys) + row * WIDTH + column
    products = tl.load(key_pointers, mask, 0) * tl.load(get_float_pointer(queries) + row * WIDTH + column, mask, 0)
    similarity = tl.sum(products, 1, keep_dims=True) * SCALE
    root = tl.sqrt(tl.maximum(tl.abs(similarity), _MIN_SIMILARITY))
    logit = tl.where(similarity > 0, root, tl.where(similarity < 0, -root, similarity))
    token_values = tl.load(get_float_pointer(values) + row // STREAM_COUNT * WIDTH + column, mask, 0)
    tl.store(key_pointers, sigmoid(logit) * token_values, mask)
