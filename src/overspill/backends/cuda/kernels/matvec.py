"""The matrix-vector kernel, for steps with few tokens. It multiplies quantized weights by int8 inputs with `dp4a`."""

import triton.language as tl

from overspill.backends.cuda.kernels.elementwise import store_result
from overspill.backends.cuda.kernels.encoding import get_part_offset
from overspill.backends.cuda.kernels.kernel_spec import (
    IS_INTERPRETED,
    device_function,
    get_aligned_pointer,
    get_float_pointer,
    get_pointer,
    kernel,
    wait_for_previous_kernel,
)
from overspill.backends.cuda.kernels.matmul import load_global_scale
from overspill.backends.quantization.unpack_primitives import SUB_BLOCK_SIZE
from overspill.backends.workspace import ROW_ALIGNMENT

MAX_MATRICES = 3  # in one launch, such as the query, key and value projections
_SUB_BLOCK_SIZE = tl.constexpr(SUB_BLOCK_SIZE)
_ROW_ALIGNMENT = tl.constexpr(ROW_ALIGNMENT)


@device_function
def _dp4a(weights: tl.tensor, inputs: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Add the dot product of four unsigned bytes of `weights` and four signed bytes of `inputs` to `total`."""
    if IS_INTERPRETED:
        shifts = tl.arange(0, 4)[None, :] * 8
        products = (weights.to(tl.int32)[:, None] >> shifts & 255) * (inputs[:, None] << (24 - shifts) >> 24)
        result = total + tl.sum(products, 1)
    else:
        result = tl.inline_asm_elementwise(
            "dp4a.u32.s32 $0, $1, $2, $3;", "=r,r,r,r", [weights, inputs, total], tl.int32, True, 1
        )
    return result


@device_function
def _load_part(
    input_row: tl.tensor, sub_block: tl.tensor, PART: tl.constexpr, WIDTH: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Load the four words of one part of each lane's sub-block of an "int8" row, with one instruction."""
    words = tl.load(input_row + (get_part_offset(sub_block, PART, WIDTH)[:, None] * 4 + tl.arange(0, 4)[None, :]))
    even_words, odd_words = tl.split(tl.reshape(words, (sub_block.shape[0], 2, 2)))
    word_0, word_2 = tl.split(even_words)
    word_1, word_3 = tl.split(odd_words)
    return word_0, word_1, word_2, word_3


@device_function
def _dot_sub_block(groups: tl.tuple, input_row: tl.tensor, sub_block: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Return input_scale * the sum over groups of (scale * dot(weight quants, input quants) + offset * input sum)."""
    input_quants = _load_part(input_row, sub_block, 0, WIDTH), _load_part(input_row, sub_block, 1, WIDTH)
    scale_and_sums = _load_part(input_row, sub_block, 2, WIDTH)  # the scale, the total, and the sum of each half
    result = tl.full(sub_block.shape, 0, tl.float32)
    for group in tl.static_range(len(groups)):
        words, scale, offset = groups[group]
        dot = tl.full(sub_block.shape, 0, tl.int32)
        for index in tl.static_range(len(words)):
            dot = _dp4a(words[index], input_quants[group + index // 4][index % 4], dot)
        scaled_dot = scale * dot.to(tl.float32)
        input_sum = scale_and_sums[len(groups) + group].to(tl.float32, bitcast=True)
        result += scaled_dot + offset * input_sum
    return result * scale_and_sums[0].to(tl.float32, bitcast=True)


@device_function
def dot_rows(
    inputs: tl.tuple,
    matrix: tl.tuple,
    first_row: tl.tensor,
    row_count: tl.tensor,
    READ: tl.constexpr,
    BLOCK_VALUES: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    LANES: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Return the results of `TILE_ROWS` matrix rows. `BLOCK_VALUES` is 0 for float weights.

    Each row has `LANES // TILE_ROWS` lanes, which take its blocks round-robin and are summed at the end. `column_count`
    equals `COLUMNS`; with a constant bound the loops would be unrolled, which spills registers.
    """
    float_row, int8_row, first_column, column_count = inputs
    values, scales, grids = matrix
    if BLOCK_VALUES:
        lane = tl.arange(0, LANES)
        row = tl.minimum(first_row + lane // (LANES // TILE_ROWS), row_count - 1)
        first_block = row * (COLUMNS // BLOCK_VALUES)
        input_row = get_aligned_pointer(int8_row, tl.int32)
        lane_sums = tl.full((LANES,), 0, tl.float32)
        for start in range(0, column_count // BLOCK_VALUES, LANES // TILE_ROWS):
            block = start + lane % (LANES // TILE_ROWS)
            clamped_block = tl.minimum(block, COLUMNS // BLOCK_VALUES - 1)
            sub_blocks = READ(values, scales, grids, first_block + clamped_block, 0)
            input_block = (first_column // BLOCK_VALUES + clamped_block).to(tl.uint32)
            first_sub_block = input_block * (BLOCK_VALUES // _SUB_BLOCK_SIZE)
            block_sum = tl.full((LANES,), 0, tl.float32)
            for index in tl.static_range(BLOCK_VALUES // _SUB_BLOCK_SIZE):
                block_sum += _dot_sub_block(sub_blocks[index], input_row, first_sub_block + index, WIDTH)
            lane_sums += tl.where(block == clamped_block, block_sum, 0.0)
        result = tl.sum(tl.reshape(lane_sums, (TILE_ROWS, LANES // TILE_ROWS)), 1)
    else:
        rows = tl.minimum(first_row + tl.arange(0, TILE_ROWS), row_count - 1)[:, None]
        x = get_float_pointer(float_row + 4 * first_column)
        products = tl.full((TILE_ROWS, LANES * _SUB_BLOCK_SIZE // TILE_ROWS), 0, tl.float32)
        for start in range(0, column_count, LANES * _SUB_BLOCK_SIZE // TILE_ROWS):
            columns = start + tl.arange(0, LANES * _SUB_BLOCK_SIZE // TILE_ROWS)[None, :]
            products += READ(values, scales, rows, start, columns) * tl.load(x + columns, columns < COLUMNS, 0)
        result = tl.sum(products, 1)
    return result


@device_function
def _compute_row_tile(
    shared_arguments: tl.tuple,
    row_tile: tl.tensor,
    addresses: tl.tuple,
    out: tl.tensor,
    row_count: tl.tensor,
    READ: tl.constexpr,
    BLOCK_VALUES: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    LANES: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    IS_ROUTED: tl.constexpr,
) -> None:
    """Compute and store one tile of rows of one matrix. `shared_arguments` is the same for every matrix."""
    inputs, token, grids, base_address, head_offset, expert_index, matrix_offsets, residual_arguments = shared_arguments
    weights, scales, global_scales = addresses
    residual, residual_scale = residual_arguments
    if IS_ROUTED:
        values = base_address + tl.load(matrix_offsets + 2 * weights)
        scales_address = base_address + tl.load(matrix_offsets + 2 * weights + 1)
    else:
        values = base_address + weights
        scales_address = scales.to(tl.int64)
    global_scale = load_global_scale(global_scales, expert_index)
    first_row = row_tile.to(tl.int64) * TILE_ROWS
    matrix = values, (scales_address, head_offset), grids
    result = dot_rows(inputs, matrix, first_row, row_count, READ, BLOCK_VALUES, TILE_ROWS, LANES, COLUMNS, WIDTH)
    result *= global_scale
    row = first_row + tl.arange(0, TILE_ROWS)
    out_row_stride = (tl.num_programs(1) * row_count + _ROW_ALIGNMENT - 1) // _ROW_ALIGNMENT * _ROW_ALIGNMENT
    index = token * out_row_stride + tl.program_id(1) * row_count + row
    store_result(result, out, index, row < row_count, residual, residual_scale)


@kernel
def matvec(
    token_count: tl.int64,
    column_count: tl.int64,
    float_inputs: tl.int64,
    int8_inputs: tl.int64,
    grids: tl.int64,
    head_stride: tl.int64,
    topk_indices: tl.int64,
    slot_addresses: tl.int64,
    matrix_offsets: tl.int64,
    weights_0: tl.int64,
    scales_0: tl.int64,
    global_scales_0: tl.int64,
    out_0: tl.int64,
    row_count_0: tl.int64,
    weights_1: tl.int64,
    scales_1: tl.int64,
    global_scales_1: tl.int64,
    out_1: tl.int64,
    row_count_1: tl.int64,
    weights_2: tl.int64,
    scales_2: tl.int64,
    global_scales_2: tl.int64,
    out_2: tl.int64,
    row_count_2: tl.int64,
    residual: tl.int64,
    residual_scale: tl.int64,
    READ_0: tl.constexpr,
    BLOCK_VALUES_0: tl.constexpr,
    TILE_ROWS_0: tl.constexpr,
    READ_1: tl.constexpr,
    BLOCK_VALUES_1: tl.constexpr,
    TILE_ROWS_1: tl.constexpr,
    READ_2: tl.constexpr,
    BLOCK_VALUES_2: tl.constexpr,
    TILE_ROWS_2: tl.constexpr,
    LANES: tl.constexpr,
    ASSIGNMENTS_PER_INPUT: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    INT8_ROW_BYTES: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """out_i[token, head] = weights_i[head] @ inputs[token, head], for up to three matrices with `COLUMNS` columns.

    An unused matrix has a `TILE_ROWS_i` of 0. The grid is (row tiles of all matrices * tokens, heads). The programs of
    different tokens are adjacent, so that they share weights in the L2 cache. A plain linear layer has one head.

    float_inputs, int8_inputs   the same [token, WIDTH] activations, for float and for quantized weights
    weights_i                   the address of a matrix for each head, `head_stride` bytes apart
    scales_i                    the address of the separate scales of all heads
    global_scales_i             the address of float32 [expert index], or 0
    grids                       the address of `get_all_grids()`
    residual                    see `store_result`

    If `ASSIGNMENTS_PER_INPUT` is not 0, the launch is routed. A "token" is then an assignment, that many consecutive
    ones share an input row, and `weights_i` is 0, 1 or 2 for the gate, up or down matrix. These int64 tables are read:

    topk_indices     [assignment]: its expert index
    slot_addresses   [expert index]. An expert whose entry is 0 is skipped
    matrix_offsets   [expert index, matrix, 2]: the offsets of the values and the scales from the slot's address
    """
    token = (tl.program_id(0) % token_count.to(tl.int32)).to(tl.int64)
    row_tile = tl.program_id(0) // token_count.to(tl.int32)
    head_offset = tl.program_id(1).to(tl.int64) * head_stride
    wait_for_previous_kernel(DEPENDENT_LAUNCH)
    if ASSIGNMENTS_PER_INPUT:
        expert_index = tl.load(get_pointer(topk_indices, tl.int64) + token)
        base_address = tl.load(get_pointer(slot_addresses, tl.int64) + expert_index)
        if base_address == 0:
            return
        input_row = token // ASSIGNMENTS_PER_INPUT
    else:
        expert_index = tl.full((), 0, tl.int64)
        base_address = head_offset
        input_row = token
    inputs = (
        float_inputs + input_row * ((WIDTH + _ROW_ALIGNMENT - 1) // _ROW_ALIGNMENT * _ROW_ALIGNMENT * 4),
        int8_inputs + input_row * INT8_ROW_BYTES,
        tl.program_id(1) * COLUMNS,
        column_count.to(tl.int32),
    )
    expert_offsets = get_pointer(matrix_offsets, tl.int64) + 6 * expert_index
    shared_arguments = (
        inputs,
        token,
        grids.to(tl.int64),
        base_address,
        head_offset,
        expert_index,
        expert_offsets,
        (residual, residual_scale),
    )
    row_tile_count = tl.cdiv(row_count_0.to(tl.int32), TILE_ROWS_0)
    if row_tile < row_tile_count:
        _compute_row_tile(
            shared_arguments,
            row_tile,
            (weights_0, scales_0, global_scales_0),
            out_0,
            row_count_0,
            READ_0,
            BLOCK_VALUES_0,
            TILE_ROWS_0,
            LANES,
            COLUMNS,
            WIDTH,
            ASSIGNMENTS_PER_INPUT,
        )
        return
    if TILE_ROWS_1:
        row_tile -= row_tile_count
        row_tile_count = tl.cdiv(row_count_1.to(tl.int32), TILE_ROWS_1)
        if row_tile < row_tile_count:
            _compute_row_tile(
                shared_arguments,
                row_tile,
                (weights_1, scales_1, global_scales_1),
                out_1,
                row_count_1,
                READ_1,
                BLOCK_VALUES_1,
                TILE_ROWS_1,
                LANES,
                COLUMNS,
                WIDTH,
                ASSIGNMENTS_PER_INPUT,
            )
        elif TILE_ROWS_2:
            _compute_row_tile(
                shared_arguments,
                row_tile - row_tile_count,
                (weights_2, scales_2, global_scales_2),
                out_2,
                row_count_2,
                READ_2,
                BLOCK_VALUES_2,
                TILE_ROWS_2,
                LANES,
                COLUMNS,
                WIDTH,
                ASSIGNMENTS_PER_INPUT,
            )
