"""Kernels that read weight matrices: matmuls, the fused gate and up projection of an MLP, and embedding lookup.

`matmul` and `gated_matmul` start with the same six arguments. A task computes `rows_per_task` of the `row_count` matrix
rows, for one expert or, in a dense matmul, for up to `TOKENS_PER_PANEL` of the `token_count` tokens.

With `is_routed`, the matrices belong to experts, the "tokens" are (token, expert) assignments sorted by expert, and
`token_count` is unused. These tables are then read:

    expert_indices   int64 [experts in this launch]   the experts to compute
    slot_addresses   int64 [expert]                   the address of each expert's slot
    expert_starts    int32 [expert + 1]               each expert's range of assignments, from `sort_by_expert`
    a matrix         int64 [expert, 2]                the offsets of its values and scales from the slot's address

Otherwise a matrix argument is the matrix's address, and the address of its `scales` is another argument. The address of
its global scales, float32 [expert], is 0 if it has none. Inputs have the layout of `dot_product.store_inputs`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from overspill.backends.cpu.jit.ir_builder import F32, I32, I64, Value, Variable
from overspill.backends.cpu.jit.kernel_spec import TaskBuilder
from overspill.backends.cpu.kernels.activations import apply_gate
from overspill.backends.cpu.kernels.block_loader import CpuBlockLoader
from overspill.backends.cpu.kernels.dot_product import get_input_sub_block_bytes, store_inputs
from overspill.backends.cpu.kernels.matmul_panel import (
    MAX_FUSED_ROWS,
    MAX_FUSED_TOKENS,
    PANEL_ROWS,
    MatrixPointers,
    PanelMultiplier,
    ScaleSetting,
    count_result_rows,
    get_panel_scratch_bytes,
    get_row_step,
)
from overspill.backends.cpu.kernels.scale_loader import ScaleLoader
from overspill.backends.quantization.block_scales import apply_block_scales
from overspill.backends.quantization.registry import WEIGHT_FORMATS
from overspill.backends.quantization.unpack_primitives import SUB_BLOCK_SIZE, FloatGroup, QuantGroup, SubBlock
from overspill.backends.specs.moe import Activation
from overspill.sizes import ceil_div

TOKENS_PER_PANEL = 192  # multiplied by one unpacked panel: few enough that their inputs stay in the cache
_PANEL_RESULT_BYTES = 4 * PANEL_ROWS  # for one token


def get_scratch_bytes(column_count: int) -> int:
    """Return the thread scratch of any kernel here: the panel buffers, then the gate and up results."""
    return get_panel_scratch_bytes(column_count) + 2 * 4 * max(
        TOKENS_PER_PANEL * PANEL_ROWS, MAX_FUSED_TOKENS * MAX_FUSED_ROWS
    )


class _PanelWork(NamedTuple):
    """One iteration of `_for_each_panel`: a panel or, for a few tokens, many rows, and the tokens to multiply by it."""

    resolve_matrix: Callable[[Value, Value, Value], MatrixPointers]  # from the arguments of a matrix and its scales
    expert_index: Value
    first_row: Value
    remaining_rows: Value  # of this task, from `first_row` on
    result_rows: Value
    first_token: Value
    token_count: Value


@contextmanager
def _for_each_panel(
    task: TaskBuilder,
    expert_indices: Value,
    slot_addresses: Value,
    expert_starts: Value,
    token_count: Value,
    row_count: Value,
    rows_per_task: Value,
    is_routed: bool,
) -> Iterator[_PanelWork]:
    """Emit the loops over this task's batches of tokens and its panels."""
    tasks_per_matrix = (row_count + rows_per_task - 1) // rows_per_task
    batch_index = task.task_index // tasks_per_matrix
    start_row = task.task_index % tasks_per_matrix * rows_per_task
    if is_routed:
        expert_index = (expert_indices + 8 * batch_index).load(I64)
        start_token, stop_token = ((expert_starts + 4 * expert_index + offset).load(I32).to(I64) for offset in (0, 4))
    else:
        expert_index = task.make_constant(0)
        start_token = batch_index * TOKENS_PER_PANEL
        stop_token = (batch_index * TOKENS_PER_PANEL + TOKENS_PER_PANEL).min(token_count)

    def resolve_matrix(matrix: Value, scales: Value, global_scales: Value) -> MatrixPointers:
        global_scale = _load_global_scale(global_scales, expert_index)
        if not is_routed:
            return MatrixPointers(matrix, scales, global_scale)
        slot_address = (slot_addresses + 8 * expert_index).load(I64)
        offsets = matrix + 16 * expert_index
        return MatrixPointers(slot_address + offsets.load(I64), slot_address + (offsets + 8).load(I64), global_scale)

    stop_row = (start_row + rows_per_task).min(row_count)
    with task.for_range(start_token, stop_token, TOKENS_PER_PANEL) as first_token:
        batch_tokens = (stop_token - first_token).min(TOKENS_PER_PANEL)
        with task.for_range(start_row, stop_row, get_row_step(batch_tokens)) as first_row:
            remaining_rows = stop_row - first_row
            result_rows = count_result_rows(batch_tokens, remaining_rows)
            yield _PanelWork(
                resolve_matrix, expert_index, first_row, remaining_rows, result_rows, first_token, batch_tokens
            )


def matmul(
    task: TaskBuilder,
    expert_indices: Value,
    slot_addresses: Value,
    expert_starts: Value,
    token_count: Value,
    row_count: Value,
    rows_per_task: Value,
    inputs: Value,
    out: Value,
    matrix: Value,
    scales: Value,
    global_scales: Value,
    *,
    format_name: str,
    column_count: int,
    column_pitch: int,
    is_routed: bool,
    scale_layout: ScaleSetting = (),
) -> None:
    """out[token] = matrix @ inputs[token]. `out` is float32 [token, row_count], with each row padded."""
    multiplier = PanelMultiplier(task, format_name, column_count, column_pitch, scale_layout)
    out_stride = (row_count + PANEL_ROWS - 1) // PANEL_ROWS * _PANEL_RESULT_BYTES
    with _for_each_panel(
        task, expert_indices, slot_addresses, expert_starts, token_count, row_count, rows_per_task, is_routed
    ) as work:

        def get_input_row(index: Value) -> Value:
            return work.first_token + index

        pointers = work.resolve_matrix(matrix, scales, global_scales)
        results = out + work.first_token * out_stride + 4 * work.first_row
        rows = work.first_row, work.remaining_rows, work.result_rows
        multiplier.multiply_rows(pointers, *rows, inputs, get_input_row, work.token_count, results, out_stride)


def matmul_per_head(
    task: TaskBuilder,
    token_count: Value,
    head_count: Value,
    row_count: Value,
    rows_per_task: Value,
    inputs: Value,
    out: Value,
    matrices: Value,
    scales: Value,
    global_scale: Value,
    head_stride: Value,
    head_offset: Value,
    *,
    format_name: str,
    column_count: int,
    column_pitch: int,
    scale_layout: ScaleSetting,
) -> None:
    """out[token, head] = matrices[head] @ inputs[token, head].

    Each head's matrix is [row_count, column_count], at `head * head_stride + head_offset` bytes from `matrices`. A task
    computes `rows_per_task` rows of one head, for up to `TOKENS_PER_PANEL` tokens.
    """
    multiplier = PanelMultiplier(task, format_name, column_count, column_pitch, scale_layout)
    tasks_per_matrix = (row_count + rows_per_task - 1) // rows_per_task
    start_row = task.task_index % tasks_per_matrix * rows_per_task
    stop_row = (start_row + rows_per_task).min(row_count)
    head = task.task_index // tasks_per_matrix % head_count
    first_token = task.task_index // tasks_per_matrix // head_count * TOKENS_PER_PANEL
    batch_tokens = (token_count - first_token).min(TOKENS_PER_PANEL)
    offset = head * head_stride + head_offset
    matrix = MatrixPointers(matrices + offset, scales, _load_global_scale(global_scale), offset // multiplier.row_bytes)

    def get_input_row(index: Value) -> Value:
        return (first_token + index) * head_count + head

    with task.for_range(start_row, stop_row, get_row_step(batch_tokens)) as first_row:
        results = out + 4 * ((first_token * head_count + head) * row_count + first_row)
        out_stride = 4 * head_count * row_count
        rows = first_row, stop_row - first_row, count_result_rows(batch_tokens, stop_row - first_row)
        multiplier.multiply_rows(matrix, *rows, inputs, get_input_row, batch_tokens, results, out_stride)


def gated_matmul(
    task: TaskBuilder,
    expert_indices: Value,
    slot_addresses: Value,
    expert_starts: Value,
    token_count: Value,
    row_count: Value,
    rows_per_task: Value,
    gate_inputs: Value,
    up_inputs: Value,
    sorted_token_indices: Value,
    out: Value,
    gate: Value,
    up: Value,
    gate_biases: Value,
    up_biases: Value,
    gate_global_scales: Value,
    up_global_scales: Value,
    gate_scales: Value,
    up_scales: Value,
    *,
    gate_format: str,
    up_format: str,
    gate_scale_layout: ScaleSetting,
    up_scale_layout: ScaleSetting,
    column_count: int,
    column_pitch: int,
    is_routed: bool,
    quantizes_output: bool,
    output_column_stride: int,
    is_interleaved: bool,
    has_bias: bool,
    activation: Activation,
) -> None:
    """out[i] = activation(gate @ x + gate_bias) * (up @ x + up_bias), written as the inputs of the down projection.

    `gate_inputs` and `up_inputs` are the same activations, in the encoding that each matrix needs. x is their row `i`,
    or with `is_routed` their row `sorted_token_indices[i]` (int32). Biases are float32 [expert, row_count].

    With `is_interleaved`, `gate` and `up` are one matrix whose rows alternate between the two, as do `gate_biases`.
    """
    # [token, 2, result row]: the gate's and then the up's, or twice as many consecutive rows of an interleaved matrix
    results = task.scratch + get_panel_scratch_bytes(column_count)
    # Equal formats share one copy of the code, in a loop of two iterations.
    loops = [(gate_format, gate_scale_layout, 0, 1), (up_format, up_scale_layout, 1, 2)]
    if (gate_format, gate_scale_layout) == (up_format, up_scale_layout):
        loops = [(gate_format, gate_scale_layout, 0, 2)]
    with _for_each_panel(
        task, expert_indices, slot_addresses, expert_starts, token_count, row_count, rows_per_task, is_routed
    ) as work:

        def get_input_row(index: Value) -> Value:
            if is_routed:
                return (sorted_token_indices + 4 * (work.first_token + index)).load(I32).to(I64)
            return work.first_token + index

        results_stride = 2 * 4 * work.result_rows
        for format_name, scale_layout, start, stop in loops:
            multiplier = PanelMultiplier(task, format_name, column_count, column_pitch, scale_layout)
            with task.for_range(start, stop) as panel_index:
                first_row = work.first_row
                remaining_rows = work.remaining_rows
                if is_interleaved:
                    first_row = 2 * first_row + panel_index * work.result_rows
                    remaining_rows = 2 * remaining_rows - panel_index * work.result_rows
                is_gate = panel_index.equals(0)
                matrix = work.resolve_matrix(
                    is_gate.select(gate, up),
                    is_gate.select(gate_scales, up_scales),
                    is_gate.select(gate_global_scales, up_global_scales),
                )
                multiplier.multiply_rows(
                    matrix,
                    first_row,
                    remaining_rows,
                    work.result_rows,
                    is_gate.select(gate_inputs, up_inputs),
                    get_input_row,
                    work.token_count,
                    results + 4 * panel_index * work.result_rows,
                    results_stride,
                )
        with task.for_range(0, work.token_count) as index, task.for_range(0, work.result_rows, PANEL_ROWS) as row:
            token_results = results + index * results_stride
            projections = _load_gate_and_up(
                token_results, token_results + 4 * work.result_rows, 4 * row, is_interleaved
            )
            bias_offset = 4 * (work.expert_index * row_count + work.first_row + row)
            if has_bias:
                projections += _load_gate_and_up(gate_biases, up_biases, bias_offset, is_interleaved)
            gates, ups = _split_gate_and_up(projections, is_interleaved)
            out_row = work.first_token + index
            sub_blocks_per_row = (row_count + SUB_BLOCK_SIZE - 1) // SUB_BLOCK_SIZE
            sub_block = out_row * sub_blocks_per_row + (work.first_row + row) // SUB_BLOCK_SIZE
            address = out + sub_block * get_input_sub_block_bytes(quantizes_output)
            activations = apply_gate(task.isa, activation, gates, ups)
            store_inputs(task.isa, address, activations, quantizes_output, output_column_stride)


def quantize_inputs(
    task: TaskBuilder, row_count: Value, rows_per_task: Value, x: Value, out: Value, width: Value, *, column_stride: int
) -> None:
    """Quantize `x` to the int8 sub-blocks that a matmul with quantized weights reads (see `dot_product`)."""
    sub_blocks_per_row = (width + SUB_BLOCK_SIZE - 1) // SUB_BLOCK_SIZE
    start_row, stop_row = task.get_task_range(row_count, rows_per_task)
    with task.for_range(start_row * sub_blocks_per_row, stop_row * sub_blocks_per_row) as sub_block:
        values = (x + sub_block * get_input_sub_block_bytes(is_quantized=False)).load(F32, SUB_BLOCK_SIZE)
        target = out + sub_block * get_input_sub_block_bytes(is_quantized=True)
        store_inputs(task.isa, target, values, is_quantized=True, column_stride=column_stride)


def embed_tokens(
    task: TaskBuilder,
    token_count: Value,
    tokens_per_task: Value,
    token_ids: Value,
    out: Value,
    table: Value,
    scales: Value,
    global_scale: Value,
    *,
    format_name: str,
    column_count: int,
    scale_layout: ScaleSetting,
    scale: float,
) -> None:
    """out[token] = scale * table[token_ids[token]]. `token_ids` is int32, and `table` is [vocabulary, column_count]."""
    weight_format = WEIGHT_FORMATS[format_name]
    multiplier = PanelMultiplier(task, format_name, column_count, scale_layout=scale_layout)
    layout = multiplier.scale_layout
    block_count = ceil_div(column_count, weight_format.block_values)
    output_scale = _load_global_scale(global_scale) * scale
    with task.for_range(*task.get_task_range(token_count, tokens_per_task)) as token:
        row_index = (token_ids + 4 * token).load(I32).to(I64)
        row = table + row_index * multiplier.row_bytes
        if column_count % weight_format.block_values:
            row = multiplier.pad_rows(row, task.make_constant(1), task.make_constant(1))
        with task.for_range(0, block_count) as block:

            def load_scale(column: int) -> Value:
                assert layout
                scale_loader = ScaleLoader(task, layout, scales)
                scale_index = scale_loader.get_scale_index(block, weight_format.block_values, column)
                return scale_loader.load_scale([scale_loader.get_row_address(row_index)], scale_index)

            # With a pitch of 0, every lane loads the same row, and only lane 0 is used.
            loader = CpuBlockLoader(task.isa, row + block * weight_format.block_bytes, 0)
            sub_blocks = apply_block_scales(weight_format.unpack_in_order(loader), layout, load_scale)
            values = [value for sub_block in sub_blocks for value in _dequantize_first_lane(sub_block)]
            address = out + (token * block_count + block) * (4 * weight_format.block_values)
            for index, value in enumerate(values):
                (address + index * 4 * (value.lane_count or 1)).store(value * output_scale)


def _load_global_scale(global_scales: Value, index: Value | int = 0) -> Value:
    """Return 1 if the address `global_scales` is 0."""
    task = global_scales.builder
    scale = Variable(task.make_constant(1, F32))
    with task.if_then(global_scales.equals(0) ^ 1):
        scale.value = (global_scales + 4 * index).load(F32)
    return scale.value


def _load_gate_and_up(gates: Value, ups: Value, offset: Value, is_interleaved: bool) -> Value:
    """Load a panel's results or biases, from `offset` bytes into each of two arrays, or into one interleaved array."""
    if is_interleaved:
        return (gates + 2 * offset).load(F32, 2 * PANEL_ROWS)
    return (gates + offset).load(F32, PANEL_ROWS).concat((ups + offset).load(F32, PANEL_ROWS))


def _split_gate_and_up(projections: Value, is_interleaved: bool) -> tuple[Value, Value]:
    if not is_interleaved:
        return projections.split_halves()
    gates = projections.shuffle(range(0, projections.lane_count, 2))
    ups = projections.shuffle(range(1, projections.lane_count, 2))
    return gates, ups


def _dequantize_first_lane(sub_block: SubBlock[Value]) -> list[Value]:
    """Return scalars for a float format, and vectors of four for a quantized one."""
    if not isinstance(sub_block, FloatGroup):
        return [value for group in sub_block for value in _dequantize_group(group)]
    values, scale = sub_block
    return [(value if scale is None else value * scale).extract_lane(0) for value in values]


def _dequantize_group(group: QuantGroup[Value]) -> list[Value]:
    """Return a vector of four floats for each of the group's words."""
    byte_shifts = group.scale.builder.make_lane_indices(4) * 8
    values = []
    for word in group.words:
        quants = ((word.extract_lane(0) >> byte_shifts) & 255).to(F32)
        values.append(quants * group.scale.extract_lane(0) + group.offset.extract_lane(0))
    return values
