"""Kernels for manifold-constrained hyper-connections, as `HyperConnectionSpec` defines them.

Each starts with the arguments `row_count` and `rows_per_task`, and processes each token independently. `streams` is
[row, stream, width]. A row of `coefficients` has the read, write and mixing parts, in that order.
"""

from collections.abc import Callable
from functools import reduce

from overspill.backends.cpu.jit.ir_builder import F32, Value, Variable
from overspill.backends.cpu.jit.kernel_spec import TaskBuilder
from overspill.backends.cpu.kernels.activations import sigmoid
from overspill.backends.cpu.kernels.elementwise import compute_mean_square
from overspill.backends.workspace import ROW_ALIGNMENT

_READ_PART = 0
_WRITE_PART = 1
_MIXING_PART = 2


def read_streams(
    task: TaskBuilder,
    row_count: Value,
    rows_per_task: Value,
    streams: Value,
    out: Value,
    coefficients: Value,
    coefficients_pitch: Value,
    scales: Value,
    biases: Value,
    *,
    width: int,
    stream_count: int,
    norm_epsilon: float,
    epsilon: float,
    iteration_count: int,
) -> None:
    """Write the weighted sum of the streams to `out`, and replace the write and mixing logits by their weights."""
    isa = task.isa
    with task.for_range(*task.get_task_range(row_count, rows_per_task)) as row:
        row_streams = streams + row * (4 * stream_count * width)
        row_coefficients = coefficients + row * coefficients_pitch
        mean_square = compute_mean_square(task, row_streams, stream_count * width)
        inverse_rms = 1.0 / (mean_square + norm_epsilon).call_math("sqrt")

        def load_logits(part: int, lane_count: int) -> Value:
            part_offset = 4 * part * stream_count
            projections = (row_coefficients + part_offset).load(F32, lane_count) * inverse_rms
            return isa.fma(projections, (scales + 4 * part).load(F32), (biases + part_offset).load(F32, lane_count))

        read_weights = sigmoid(isa, load_logits(_READ_PART, stream_count)) + epsilon
        if iteration_count:
            write_weights = sigmoid(isa, load_logits(_WRITE_PART, stream_count)) * 2.0
            (row_coefficients + 4 * _WRITE_PART * stream_count).store(write_weights)
            mixing_logits = load_logits(_MIXING_PART, stream_count**2)
            mixing_weights = _run_sinkhorn(task, mixing_logits, stream_count, epsilon, iteration_count)
            (row_coefficients + 4 * _MIXING_PART * stream_count).store(mixing_weights)
        with task.for_range(0, 4 * width, 4 * ROW_ALIGNMENT) as offset:
            total = task.make_constant(0, F32, ROW_ALIGNMENT)
            for stream in range(stream_count):
                values = (row_streams + 4 * stream * width + offset).load(F32, ROW_ALIGNMENT)
                total = isa.fma(values, read_weights.extract_lane(stream), total)
            (out + row * (4 * width) + offset).store(total)


def write_streams(
    task: TaskBuilder,
    row_count: Value,
    rows_per_task: Value,
    streams: Value,
    output: Value,
    coefficients: Value,
    coefficients_pitch: Value,
    *,
    width: int,
    stream_count: int,
) -> None:
    """streams[target] = write[target] * output + sum(mixing[source, target] * streams[source]), in source order."""
    lane_count = task.isa.lane_count  # One register for each stream.
    with (
        task.for_range(*task.get_task_range(row_count, rows_per_task)) as row,
        task.for_range(0, 4 * width, 4 * lane_count) as offset,
    ):
        write_weights = coefficients + row * coefficients_pitch + 4 * _WRITE_PART * stream_count
        mixing_weights = coefficients + row * coefficients_pitch + 4 * _MIXING_PART * stream_count
        addresses = [streams + (row * stream_count + stream) * (4 * width) + offset for stream in range(stream_count)]
        sources = [address.load(F32, lane_count) for address in addresses]
        output_values = (output + row * (4 * width) + offset).load(F32, lane_count)
        for target, address in enumerate(addresses):
            total = output_values * (write_weights + 4 * target).load(F32)
            for source, values in enumerate(sources):
                total = task.isa.fma(values, (mixing_weights + 4 * (source * stream_count + target)).load(F32), total)
            address.store(total)


def _run_sinkhorn(task: TaskBuilder, logits: Value, stream_count: int, epsilon: float, iteration_count: int) -> Value:
    """Return the mixing matrix. It and `logits` are each one vector of [source, target]."""
    indices = range(stream_count)

    def reduce_targets(matrix: Value, combine: Callable[[Value, Value], Value]) -> Value:
        lanes_by_target = [
            [source * stream_count + target for source in indices for _ in indices] for target in indices
        ]
        return reduce(combine, map(matrix.shuffle, lanes_by_target))

    def normalize_sources(matrix: Value) -> Value:
        lanes_by_source = [
            [source * stream_count + target for _ in indices for target in indices] for source in indices
        ]
        return matrix / (reduce(Value.__add__, map(matrix.shuffle, lanes_by_source)) + epsilon)

    exponentials = task.isa.exp(logits - reduce_targets(logits, Value.max))
    mixing = Variable(normalize_sources(exponentials / reduce_targets(exponentials, Value.__add__) + epsilon))
    with task.for_range(1, iteration_count):
        mixing.value = normalize_sources(mixing.value / (reduce_targets(mixing.value, Value.__add__) + epsilon))
    return mixing.value
