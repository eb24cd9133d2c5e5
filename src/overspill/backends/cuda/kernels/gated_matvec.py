"""The first half of routed experts for a few tokens: both projections and the activation, beside the misses' copies."""

import triton.language as tl

from overspill.backends.cuda.kernels.activations import apply_activation
from overspill.backends.cuda.kernels.admission import run_transfers
from overspill.backends.cuda.kernels.encoding import store_encoded_columns
from overspill.backends.cuda.kernels.kernel_spec import (
    device_function,
    get_float_pointer,
    get_pointer,
    kernel,
    wait_for_previous_kernel,
)
from overspill.backends.cuda.kernels.matmul import load_global_scale
from overspill.backends.cuda.kernels.matvec import dot_rows


@device_function
def _locate_matrix(slot: tl.tensor, offsets: tl.tensor, grids: tl.tensor) -> tl.tuple:
    """Return the `matrix` argument of `dot_rows`. `offsets` points to the offsets of its values and its scales."""
    return slot + tl.load(offsets), (slot + tl.load(offsets + 1), slot * 0), grids.to(tl.int64)


@kernel
def gated_matvec(
    assignment_count: tl.int64,
    column_count: tl.int64,
    float_inputs: tl.int64,
    int8_inputs: tl.int64,
    out: tl.int64,
    grids: tl.int64,
    topk_indices: tl.int64,
    matrix_offsets: tl.int64,
    first_expert_index: tl.int64,
    gate_global_scales: tl.int64,
    up_global_scales: tl.int64,
    gate_biases: tl.int64,
    up_biases: tl.int64,
    slot_addresses: tl.int64,
    transfer_program_count: tl.int64,
    access_plan: tl.int64,
    slot_bytes: tl.int64,
    READ_GATE: tl.constexpr,
    GATE_BLOCK_VALUES: tl.constexpr,
    READ_UP: tl.constexpr,
    UP_BLOCK_VALUES: tl.constexpr,
    IS_INTERLEAVED: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATE_LIMIT: tl.constexpr,
    UP_LIMIT: tl.constexpr,
    TOP_K: tl.constexpr,
    EXPERT_COUNT: tl.constexpr,
    COLUMNS: tl.constexpr,
    FLOAT_ROW_BYTES: tl.constexpr,
    INT8_ROW_BYTES: tl.constexpr,
    OUT_WIDTH: tl.constexpr,
    ENCODING: tl.constexpr,
    ENCODED_ROW_BYTES: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    LANES: tl.constexpr,
    CHUNK_WORDS: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """out[assignment] = activation(gate @ input + gate bias) * (up @ input + up bias), as the down matrix's input.

    The grid is `transfer_program_count` programs that run the transfers of `access_plan`, and then (row tiles *
    assignments). So a launch for the hits overlaps the misses' copies. `TILE_ROWS` is a multiple of 32, so that a
    program can encode its own results. With `IS_INTERLEAVED`, the gate matrix has the up rows at its odd indices.

    The tables and inputs are those of a routed `matvec`. Global scales and biases are indexed by expert id.
    """
    wait_for_previous_kernel(DEPENDENT_LAUNCH)
    program_index = tl.program_id(0) - transfer_program_count.to(tl.int32)
    if program_index < 0:
        run_transfers(access_plan, slot_bytes, transfer_program_count, EXPERT_COUNT, CHUNK_WORDS)
        return
    assignment = (program_index % assignment_count.to(tl.int32)).to(tl.int64)
    first_row = (program_index // assignment_count.to(tl.int32)).to(tl.int64) * TILE_ROWS
    expert_index = tl.load(get_pointer(topk_indices, tl.int64) + assignment)
    slot = tl.load(get_pointer(slot_addresses, tl.int64) + expert_index)
    if slot == 0:
        return

    token = assignment // TOP_K
    inputs = (
        float_inputs + token * FLOAT_ROW_BYTES,
        int8_inputs + token * INT8_ROW_BYTES,
        program_index * 0,
        column_count.to(tl.int32),
    )
    expert_id = expert_index - first_expert_index
    offsets = get_pointer(matrix_offsets, tl.int64) + 6 * expert_index
    gate_matrix = _locate_matrix(slot, offsets, grids)
    gate_scale = load_global_scale(gate_global_scales, expert_id)
    if IS_INTERLEAVED:
        pairs = dot_rows(
            inputs,
            gate_matrix,
            2 * first_row,
            2 * OUT_WIDTH,
            READ_GATE,
            GATE_BLOCK_VALUES,
            2 * TILE_ROWS,
            LANES,
            COLUMNS,
            COLUMNS,
        )
        gate, up = tl.split(tl.reshape(pairs * gate_scale, (TILE_ROWS, 2)))
    else:
        gate = dot_rows(
            inputs, gate_matrix, first_row, OUT_WIDTH, READ_GATE, GATE_BLOCK_VALUES, TILE_ROWS, LANES, COLUMNS, COLUMNS
        )
        gate *= gate_scale
        up_matrix = _locate_matrix(slot, offsets + 2, grids)
        up = dot_rows(
            inputs, up_matrix, first_row, OUT_WIDTH, READ_UP, UP_BLOCK_VALUES, TILE_ROWS, LANES, COLUMNS, COLUMNS
        )
        up *= load_global_scale(up_global_scales, expert_id)
    if HAS_BIAS:
        row = first_row + tl.arange(0, TILE_ROWS)
        bias_index = (expert_id * OUT_WIDTH + row) * (2 if IS_INTERLEAVED else 1)
        gate += tl.load(get_float_pointer(gate_biases) + bias_index, row < OUT_WIDTH, 0)
        up += tl.load(get_float_pointer(up_biases) + bias_index + (1 if IS_INTERLEAVED else 0), row < OUT_WIDTH, 0)
    values = apply_activation(gate, up, ACTIVATION, GATE_LIMIT, UP_LIMIT)[None, :]
    zero = tl.full((1, 1), 0, tl.int64)
    column_range = zero + first_row, zero + OUT_WIDTH
    store_encoded_columns(
        values, out, zero + assignment, zero == 0, column_range, ENCODING, ENCODED_ROW_BYTES, OUT_WIDTH
    )
