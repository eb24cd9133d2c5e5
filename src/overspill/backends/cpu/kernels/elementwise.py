"""Kernels that process each row of activations independently: norms, gates, copies and RoPE.

Each starts with the arguments `row_count` and `rows_per_task`. A row is a token's activations, or one head of them.
`row_bytes` includes the row's padding, which every kernel leaves as zeros.
"""

from overspill.backends.cpu.jit.ir_builder import F32, I32, I64, Value, Variable
from overspill.backends.cpu.jit.kernel_spec import TaskBuilder
from overspill.backends.cpu.kernels.activations import apply_gate, apply_soft_cap
from overspill.backends.cpu.kernels.dot_product import get_input_sub_block_bytes
from overspill.backends.specs.moe import GateFunction
from overspill.backends.workspace import ROW_ALIGNMENT, get_row_bytes
from overspill.sizes import ceil_div

_VECTOR_BYTES = 4 * ROW_ALIGNMENT  # A loop iteration processes `ROW_ALIGNMENT` floats, whatever the ISA's width.


def get_quantized_row_bytes(width: int) -> int:
    return ceil_div(width, ROW_ALIGNMENT) * get_input_sub_block_bytes(is_quantized=True)


def compute_mean_square(task: TaskBuilder, row: Value, width: int) -> Value:
    """Return the mean square of the values at `row`. They are accumulated in 32 lanes, then summed in a fixed tree."""
    square_sums = Variable(task.make_constant(0, F32, ROW_ALIGNMENT))
    with task.for_range(0, get_row_bytes(width), _VECTOR_BYTES) as offset:
        values = _load_vector(row + offset)
        square_sums.value = task.isa.fma(values, values, square_sums.value)
    return square_sums.value.sum() / width


def rms_norm(
    task: TaskBuilder,
    row_count: Value,
    rows_per_task: Value,
    x: Value,
    out: Value,
    weight: Value,
    *,
    width: int,
    epsilon: float,
    scale: float,
    has_weight: bool,
    weight_offset: float,
) -> None:
    """out = x * (scale / sqrt(mean(x**2) + epsilon)) * (weight + weight_offset)."""
    row_bytes = get_row_bytes(width)
    with task.for_range(*task.get_task_range(row_count, rows_per_task)) as row:
        factor = scale / (compute_mean_square(task, x + row * row_bytes, width) + epsilon).call_math("sqrt")
        with task.for_range(0, row_bytes, _VECTOR_BYTES) as offset:
            result = _load_vector(x + row * row_bytes + offset) * factor
            target = out + row * row_bytes + offset
            if has_weight:
                result *= _load_vector(weight + offset) + weight_offset
            target.store(result)


def layer_norm(
    task: TaskBuilder,
    row_count: Value,
    rows_per_task: Value,
    x: Value,
    weight: Value,
    bias: Value,
    *,
    width: int,
    epsilon: float,
) -> None:
    """x = (x - mean(x)) / sqrt(variance(x) + epsilon) * weight + bias. Rows have no padding."""
    row_bytes = get_row_bytes(width)
    with task.for_range(*task.get_task_range(row_count, rows_per_task)) as row:
        row_start = x + row * row_bytes
        sums = Variable(task.make_constant(0, F32, ROW_ALIGNMENT))
        with task.for_range(row_start, row_start + row_bytes, _VECTOR_BYTES) as address:
            sums.value += _load_vector(address)
        mean = sums.value.sum() / width
        with task.for_range(row_start, row_start + row_bytes, _VECTOR_BYTES) as address:
            address.store(_load_vector(address) - mean)
        factor = 1.0 / (compute_mean_square(task, row_start, width) + epsilon).call_math("sqrt")
        with task.for_range(0, row_bytes, _VECTOR_BYTES) as offset:
            normalized = _load_vector(row_start + offset) * factor
            result = task.isa.fma(normalized, _load_vector(weight + offset), _load_vector(bias + offset))
            (row_start + offset).store(result)


def add_scaled(
    task: TaskBuilder,
    row_count: Value,
    rows_per_task: Value,
    x: Value,
    y: Value,
    row_bytes: Value,
    y_stride: Value,
    *,
    scale: float,
) -> None:
    """x += scale * y. A `y_stride` of 0 adds the same row of `y` to every row."""
    with (
        task.for_range(*task.get_task_range(row_count, rows_per_task)) as row,
        task.for_range(0, row_bytes, _VECTOR_BYTES) as offset,
    ):
        address = x + row * row_bytes + offset
        addends = _load_vector(y + row * y_stride + offset)
        address.store(task.isa.fma(addends, scale, _load_vector(address)))


def gate_rows(
    task: TaskBuilder,
    row_count: Value,
    rows_per_task: Value,
    x: Value,
    gates: Value,
    row_bytes: Value,
    gates_stride: Value,
    *,
    activation: GateFunction,
    is_scalar_gate: bool,
) -> None:
    """x *= activation(gates). With `is_scalar_gate`, each row of `gates` is one value."""
    with (
        task.for_range(*task.get_task_range(row_count, rows_per_task)) as row,
        task.for_range(0, row_bytes, _VECTOR_BYTES) as offset,
    ):
        address = x + row * row_bytes + offset
        gate_row = gates + row * gates_stride
        gate = gate_row.load(F32) if is_scalar_gate else _load_vector(gate_row + offset)
        address.store(apply_gate(task.isa, activation, gate, _load_vector(address)))


def soft_cap(
    task: TaskBuilder, row_count: Value, rows_per_task: Value, x: Value, row_bytes: Value, *, limit: float
) -> None:
    """x = limit * tanh(x / limit)."""
    start_row, stop_row = task.get_task_range(row_count, rows_per_task)
    with task.for_range(x + start_row * row_bytes, x + stop_row * row_bytes, _VECTOR_BYTES) as address:
        address.store(apply_soft_cap(task.isa, _load_vector(address), limit))


def copy_rows(
    task: TaskBuilder,
    row_count: Value,
    rows_per_task: Value,
    x: Value,
    x_stride: Value,
    out: Value,
    out_stride: Value,
    row_bytes: Value,
) -> None:
    """Copy `row_bytes` of each row between two strided buffers."""
    with (
        task.for_range(*task.get_task_range(row_count, rows_per_task)) as row,
        task.for_range(0, row_bytes, _VECTOR_BYTES) as offset,
    ):
        (out + row * out_stride + offset).store(_load_vector(x + row * x_stride + offset))


def copy_unaligned_head_part(
    task: TaskBuilder,
    row_count: Value,
    rows_per_task: Value,
    x: Value,
    out: Value,
    *,
    head_count: int,
    head_size: int,
    part_start: int,
    part_size: int,
) -> None:
    """out[row, head] = x[row, head, part_start : part_start + part_size], one value at a time."""
    out_row_bytes = get_row_bytes(head_count * part_size)
    with task.for_range(*task.get_task_range(row_count, rows_per_task)) as row:
        x_row = x + row * get_row_bytes(head_count * head_size)
        out_row = out + row * out_row_bytes
        (out_row + (out_row_bytes - _VECTOR_BYTES)).store(task.make_constant(0, F32, ROW_ALIGNMENT))  # The padding.
        with task.for_range(0, head_count * part_size) as column:
            x_column = column // part_size * head_size + column % part_size + part_start
            (out_row + 4 * column).store((x_row + 4 * x_column).load(F32))


def gather_rows(
    task: TaskBuilder, row_count: Value, rows_per_task: Value, x: Value, out: Value, row_bytes: Value, indices: Value
) -> None:
    """out[row] = x[indices[row]]. `indices` is int32."""
    with (
        task.for_range(*task.get_task_range(row_count, rows_per_task)) as row,
        task.for_range(0, row_bytes, _VECTOR_BYTES) as offset,
    ):
        target = out + row * row_bytes + offset
        source_row = (indices + 4 * row).load(I32).to(I64)
        target.store(_load_vector(x + source_row * row_bytes + offset))


def apply_rope(
    task: TaskBuilder,
    row_count: Value,
    rows_per_task: Value,
    x: Value,
    head_count: Value,
    cos_sin: Value,
    *,
    head_size: int,
    rope_dim: int,
    is_interleaved: bool,
) -> None:
    """Rotate the first `rope_dim` values of each head of `x`, which is [token, head, head_size], in place.

    `cos_sin` is float32 [token, 2, rope_dim / 2]: a token's cosines, then its sines.
    """
    row_bytes = (head_count * head_size + ROW_ALIGNMENT - 1) // ROW_ALIGNMENT * _VECTOR_BYTES
    with task.for_range(*task.get_task_range(row_count, rows_per_task)) as row, task.for_range(0, head_count) as head:
        head_address = x + row * row_bytes + head * (4 * head_size)
        rotate_head(head_address, cos_sin + row * (4 * rope_dim), rope_dim, is_interleaved)


def rotate_head(address: Value, cos_sin: Value, rope_dim: int, is_interleaved: bool) -> None:
    """Rotate `rope_dim` floats in place.

    A pair is two adjacent values if `is_interleaved` (GPT-J style), and otherwise one from each half (NeoX style).
    """
    lanes = list(range(rope_dim))
    lane_order = lanes[::2] + lanes[1::2] if is_interleaved else lanes
    cosines, sines = cos_sin.load(F32, rope_dim).split_halves()
    first, second = address.load(F32, rope_dim).shuffle(lane_order).split_halves()
    rotated = (first * cosines - second * sines).concat(second * cosines + first * sines)
    address.store(rotated.shuffle([lane_order.index(lane) for lane in lanes]))


def _load_vector(address: Value) -> Value:
    return address.load(F32, ROW_ALIGNMENT)
