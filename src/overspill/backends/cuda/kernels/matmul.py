"""Kernels that dequantize tiles of a weight matrix: the tensor-core matmul for many tokens, and embedding lookup.

A routed matmul computes a batch of experts in one launch. Each of its token tiles is a row of 64-bit integers:

    word 0        how many of the expert's assignments remain, from this tile on
    word 1        the expert's id
    words 2 to 7  the addresses of the values and the scales of its gate, up and down matrices
    the rest      `TILE_TOKENS` assignments, each as `token * top_k + rank`
"""

import triton.language as tl

from overspill.backends.cuda.kernels.activations import apply_activation
from overspill.backends.cuda.kernels.elementwise import get_tile_indices, store_result
from overspill.backends.cuda.kernels.encoding import get_half_scale_pointer, store_encoded
from overspill.backends.cuda.kernels.kernel_spec import (
    device_function,
    get_aligned_pointer,
    get_float_pointer,
    get_pointer,
    kernel,
    wait_for_previous_kernel,
)
from overspill.backends.workspace import ROW_ALIGNMENT

TILE_HEADER_WORDS = 8
_TILE_HEADER_WORDS = tl.constexpr(TILE_HEADER_WORDS)
_ROW_ALIGNMENT = tl.constexpr(ROW_ALIGNMENT)


@device_function
def load_global_scale(global_scales: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Return the float32 at `index`, or 1 if the address `global_scales` is 0."""
    return tl.load(get_pointer(global_scales, tl.float32) + index, global_scales != 0, 1.0)


@device_function
def _load_weight_tile(
    matrix: tl.tuple,
    rows: tl.tensor,
    first_block: tl.tensor,
    STEP: tl.constexpr,
    READ: tl.constexpr,
    IS_QUANTIZED: tl.constexpr,
    BLOCK_VALUES: tl.constexpr,
    STEP_VALUES: tl.constexpr,
    TILE_BLOCKS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Dequantize the `STEP`th `STEP_VALUES` values of each of `TILE_BLOCKS` blocks, from `first_block` of `rows`.

    Return the float32 weights as [row, column], and their column indices. Weights past the last column are finite.
    """
    values, scales, grids = matrix
    index = tl.arange(0, TILE_BLOCKS * STEP_VALUES)
    columns = (first_block + index // STEP_VALUES) * BLOCK_VALUES + STEP * STEP_VALUES + index % STEP_VALUES
    if IS_QUANTIZED:
        block_in_row = tl.minimum(first_block + tl.arange(0, TILE_BLOCKS), COLUMNS // BLOCK_VALUES - 1)
        blocks = rows[:, None] * (COLUMNS // BLOCK_VALUES) + block_in_row[None, :]
        block_values = READ(values, scales, grids, tl.reshape(blocks, (rows.shape[0] * TILE_BLOCKS,)), STEP)
        weights = tl.reshape(block_values, (rows.shape[0], TILE_BLOCKS * STEP_VALUES))
    else:
        weights = READ(values, scales, rows[:, None], first_block * BLOCK_VALUES, columns[None, :])
    return weights, columns


@kernel
def matmul(
    tile_count: tl.int64,
    tiles: tl.int64,
    token_count: tl.int64,
    column_count: tl.int64,
    inputs: tl.int64,
    grids: tl.int64,
    head_stride: tl.int64,
    weights: tl.int64,
    scales: tl.int64,
    global_scales: tl.int64,
    out: tl.int64,
    row_count: tl.int64,
    residual: tl.int64,
    residual_scale: tl.int64,
    READ: tl.constexpr,
    IS_QUANTIZED: tl.constexpr,
    BLOCK_VALUES: tl.constexpr,
    STEP_VALUES: tl.constexpr,
    TILE_BLOCKS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    ASSIGNMENTS_PER_INPUT: tl.constexpr,
    COLUMNS: tl.constexpr,
    INPUT_ROW_BYTES: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """out[token, head] = weights[head] @ inputs[token, head], with float16 operands and float32 accumulation.

    The grid is (row tiles * `tile_count` token tiles, heads). A plain linear layer has one head.

    inputs          [token, head, COLUMNS] in the "half" encoding
    weights         the address of a [row_count, COLUMNS] matrix for each head, `head_stride` bytes apart
    scales          the address of the separate scales of all heads
    global_scales   the address of float32 [expert id], or 0
    grids           the address of `get_all_grids()`
    residual        see `store_result`

    If `ASSIGNMENTS_PER_INPUT` is not 0, the matmul is routed: `tiles` lists the assignments, `out` has a row for each,
    that many consecutive ones share a row of `inputs`, and `weights` is 0, 1 or 2 for the gate, up or down matrix.
    """
    tile_index = (tl.program_id(0) % tile_count.to(tl.int32)).to(tl.int64)
    row = tl.program_id(0) // tile_count.to(tl.int32) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    head = tl.program_id(1).to(tl.int64)
    lane = tl.arange(0, TILE_TOKENS)
    wait_for_previous_kernel(DEPENDENT_LAUNCH)
    if ASSIGNMENTS_PER_INPUT:
        tile = get_pointer(tiles, tl.int64) + tile_index * (_TILE_HEADER_WORDS + TILE_TOKENS)
        token_mask = lane < tl.load(tile)
        token = tl.load(tile + _TILE_HEADER_WORDS + tl.where(token_mask, lane, 0))
        input_row = token // ASSIGNMENTS_PER_INPUT
        values = tl.load(tile + 2 + 2 * weights)
        scales_address = tl.load(tile + 3 + 2 * weights)
        global_scale = load_global_scale(global_scales, tl.load(tile + 1))
    else:
        token = tile_index * TILE_TOKENS + lane
        token_mask = token < token_count
        input_row = tl.minimum(token, token_count - 1)
        values = weights + head * head_stride
        scales_address = scales.to(tl.int64)
        global_scale = load_global_scale(global_scales, 0)
    matrix = values, (scales_address, head * head_stride), grids.to(tl.int64)
    x = get_aligned_pointer(inputs + 2 * head * COLUMNS, tl.float16) + input_row[None, :] * (INPUT_ROW_BYTES // 2)
    clamped_rows = tl.minimum(row.to(tl.int64), row_count - 1)
    result = tl.full((TILE_ROWS, TILE_TOKENS), 0, tl.float32)
    for first_block in range(0, tl.cdiv(column_count.to(tl.int32), BLOCK_VALUES), TILE_BLOCKS):
        for step in tl.static_range(BLOCK_VALUES // STEP_VALUES):
            tile_weights, columns = _load_weight_tile(
                matrix,
                clamped_rows,
                first_block,
                step,
                READ,
                IS_QUANTIZED,
                BLOCK_VALUES,
                STEP_VALUES,
                TILE_BLOCKS,
                COLUMNS,
            )
            if COLUMNS % (TILE_BLOCKS * BLOCK_VALUES):
                tile_inputs = tl.load(x + columns[:, None], columns[:, None] < COLUMNS, 0)
            else:
                tile_inputs = tl.load(x + columns[:, None])
            result = tl.dot(tile_weights.to(tl.float16), tile_inputs, result)
    result *= tl.load(get_half_scale_pointer(inputs + input_row * INPUT_ROW_BYTES, INPUT_ROW_BYTES))[None, :]
    result *= global_scale
    # Rows of `out` are padded, so storing the padding too is harmless, and allows vector stores.
    out_row_stride = tl.cdiv(row_count.to(tl.int32), _ROW_ALIGNMENT) * _ROW_ALIGNMENT
    index = (token * tl.num_programs(1) + head)[None, :] * out_row_stride + row[:, None]
    store_result(result, out, index, token_mask[None, :] & (row[:, None] < out_row_stride), residual, residual_scale)


@kernel
def encode_inputs(
    row_count: tl.int64,
    tiles: tl.int64,
    x: tl.int64,
    up: tl.int64,
    out: tl.int64,
    topk_indices: tl.int64,
    first_expert_index: tl.int64,
    gate_biases: tl.int64,
    up_biases: tl.int64,
    ENCODING: tl.constexpr,
    ENCODED_ROW_BYTES: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATE_LIMIT: tl.constexpr,
    UP_LIMIT: tl.constexpr,
    COLUMN_STRIDE: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """Encode `x` as a matmul's input, or with an `ACTIVATION`, encode `activation(x + gate_bias) * (up + up_bias)`.

    The grid is tiles of complete rows. `COLUMN_STRIDE` is 2 if gate and up values alternate in one buffer, and
    otherwise 1. With `HAS_BIAS`, a row is an assignment, whose expert is `topk_indices[row]`, and biases are [expert
    id, WIDTH].

    If `TILE_TOKENS` is not 0, only the assignments in the routed `tiles` are encoded, and `row_count` includes those
    tiles' unused lanes.
    """
    row, column = get_tile_indices(TILE_ROWS, TILE_COLUMNS)
    row_mask = row < row_count
    wait_for_previous_kernel(DEPENDENT_LAUNCH)
    if TILE_TOKENS:
        tile = get_pointer(tiles, tl.int64) + row // TILE_TOKENS * (_TILE_HEADER_WORDS + TILE_TOKENS)
        row_mask &= row % TILE_TOKENS < tl.load(tile, row_mask, 0)
        row = tl.load(tile + _TILE_HEADER_WORDS + row % TILE_TOKENS, row_mask, 0)
    mask = row_mask & (column < WIDTH)
    index = row * ROW_STRIDE + column * COLUMN_STRIDE
    values = tl.load(get_float_pointer(x) + index, mask, 0)
    if ACTIVATION != "":
        up_values = tl.load(get_float_pointer(up) + index + (COLUMN_STRIDE - 1), mask, 0)
        if HAS_BIAS:
            expert_id = tl.load(get_pointer(topk_indices, tl.int64) + row, row_mask, 0) - first_expert_index
            bias_index = (expert_id * WIDTH + column) * COLUMN_STRIDE
            values += tl.load(get_float_pointer(gate_biases) + bias_index, mask, 0)
            up_values += tl.load(get_float_pointer(up_biases) + bias_index + (COLUMN_STRIDE - 1), mask, 0)
        values = apply_activation(values, up_values, ACTIVATION, GATE_LIMIT, UP_LIMIT)
    store_encoded(values, out, row, row_mask, ENCODING, ENCODED_ROW_BYTES, WIDTH)


@kernel
def embed_tokens(
    token_count: tl.int64,
    token_ids: tl.int64,
    out: tl.int64,
    grids: tl.int64,
    table: tl.int64,
    scales: tl.int64,
    global_scale: tl.int64,
    READ: tl.constexpr,
    IS_QUANTIZED: tl.constexpr,
    BLOCK_VALUES: tl.constexpr,
    STEP_VALUES: tl.constexpr,
    TILE_BLOCKS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    SCALE: tl.constexpr,
    COLUMNS: tl.constexpr,
    OUT_ROW_STRIDE: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """out[token] = SCALE * table[token_ids[token]]. The grid is (tiles of tokens, tiles of `TILE_BLOCKS` blocks)."""
    token = tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    wait_for_previous_kernel(DEPENDENT_LAUNCH)
    rows = tl.load(get_pointer(token_ids, tl.int32) + token, token < token_count, 0).to(tl.int64)
    matrix = table.to(tl.int64), (scales.to(tl.int64), tl.full((), 0, tl.int64)), grids.to(tl.int64)
    scale = load_global_scale(global_scale, 0) * SCALE
    first_block = tl.program_id(1) * TILE_BLOCKS
    for step in tl.static_range(BLOCK_VALUES // STEP_VALUES):
        weights, columns = _load_weight_tile(
            matrix, rows, first_block, step, READ, IS_QUANTIZED, BLOCK_VALUES, STEP_VALUES, TILE_BLOCKS, COLUMNS
        )
        mask = (token[:, None] < token_count) & (columns[None, :] < COLUMNS)
        tl.store(get_float_pointer(out) + token[:, None] * OUT_ROW_STRIDE + columns[None, :], weights * scale, mask)
