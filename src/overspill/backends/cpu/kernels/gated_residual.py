"""Kernels for Qwen4's gated residual streams, which are float32 [token, stream, hidden_size]. A task is one token.

With `quantizes`, a kernel also writes its result to `quantized_out`, as the input of a matmul with quantized weights.
"""

from overspill.backends.cpu.jit.ir_builder import F32, Value, Variable
from overspill.backends.cpu.jit.kernel_spec import TaskBuilder
from overspill.backends.cpu.kernels.activations import sigmoid
from overspill.backends.cpu.kernels.dot_product import get_input_sub_block_bytes, store_inputs
from overspill.backends.specs.gated_residual import MIN_SIMILARITY
from overspill.backends.workspace import ROW_ALIGNMENT, get_row_bytes
from overspill.sizes import FLOAT32_BYTES

_VECTOR_BYTES = FLOAT32_BYTES * ROW_ALIGNMENT


def normalize_streams(
    task: TaskBuilder,
    streams: Value,
    weight: Value,
    out: Value,
    quantized_out: Value,
    *,
    stream_count: int,
    hidden_size: int,
    epsilon: float,
    weight_offset: float,
    quantizes: bool,
) -> None:
    """See `StreamNormSpec`."""
    stream_bytes = get_row_bytes(hidden_size)
    with task.for_range(0, stream_count) as stream:
        start = (task.task_index * stream_count + stream) * stream_bytes
        square_sum = _compute_dot_product(task, streams + start, streams + start, stream_bytes)
        factor = 1.0 / (square_sum / hidden_size + epsilon).call_math("sqrt")
        with task.for_range(0, stream_bytes, _VECTOR_BYTES) as offset:
            weights = _load_vector(weight + stream * stream_bytes + offset) + weight_offset
            result = _load_vector(streams + start + offset) * factor * weights
            (out + start + offset).store(result)
            if quantizes:
                _store_quantized(task, quantized_out, start + offset, result)


def activate_low_rank(
    task: TaskBuilder,
    low_rank: Value,
    quantized_out: Value,
    injection_logits: Value,
    injection_weights: Value,
    *,
    stream_count: int,
    rank: int,
    has_injection: bool,
    quantizes: bool,
) -> None:
    """Apply both activations of `GatedResidualSpec`: to `low_rank` in place, and to `injection_logits`."""
    row_bytes = get_row_bytes(rank)
    with task.for_range(task.task_index * row_bytes, (task.task_index + 1) * row_bytes, _VECTOR_BYTES) as offset:
        values = _load_vector(low_rank + offset) / stream_count
        result = values * sigmoid(task.isa, values)
        (low_rank + offset).store(result)
        if quantizes:
            _store_quantized(task, quantized_out, offset, result)
    if has_injection:  # A row of at most `ROW_ALIGNMENT` streams is one vector.
        row_start = task.task_index * _VECTOR_BYTES
        weights = sigmoid(task.isa, _load_vector(injection_logits + row_start) / stream_count) * 2.0
        is_stream = task.make_lane_indices(ROW_ALIGNMENT) < stream_count
        (injection_weights + row_start).store(is_stream.select(weights, 0.0))


def mix_streams(
    task: TaskBuilder, streams: Value, gates: Value, out: Value, *, stream_count: int, hidden_size: int
) -> None:
    """out[token] = the mean over the streams of `streams * sigmoid(gates)`."""
    stream_bytes = get_row_bytes(hidden_size)
    with task.for_range(0, stream_bytes, _VECTOR_BYTES) as offset:
        total = Variable(task.make_constant(0, F32, ROW_ALIGNMENT))
        with task.for_range(0, stream_count) as stream:
            start = (task.task_index * stream_count + stream) * stream_bytes + offset
            gate = sigmoid(task.isa, _load_vector(gates + start))
            total.value = task.isa.fma(gate, _load_vector(streams + start), total.value)
        (out + task.task_index * stream_bytes + offset).store(total.value * (1 / stream_count))


def inject_into_streams(
    task: TaskBuilder, streams: Value, output: Value, injection_weights: Value, *, stream_count: int, hidden_size: int
) -> None:
    """See `GatedResidualOps.inject_into_streams`."""
    stream_bytes = get_row_bytes(hidden_size)
    with task.for_range(0, stream_count) as stream:
        weight = (injection_weights + task.task_index * get_row_bytes(stream_count) + FLOAT32_BYTES * stream).load(F32)
        with task.for_range(0, stream_bytes, _VECTOR_BYTES) as offset:
            address = streams + (task.task_index * stream_count + stream) * stream_bytes + offset
            addends = _load_vector(output + task.task_index * stream_bytes + offset)
            address.store(task.isa.fma(addends, weight, _load_vector(address)))


def gate_by_similarity(
    task: TaskBuilder, keys: Value, queries: Value, values: Value, *, stream_count: int, hidden_size: int
) -> None:
    """See `GatedResidualOps.gate_by_similarity`."""
    stream_bytes = get_row_bytes(hidden_size)
    with task.for_range(0, stream_count) as stream:
        start = (task.task_index * stream_count + stream) * stream_bytes
        similarity = _compute_dot_product(task, keys + start, queries + start, stream_bytes) * hidden_size**-0.5
        root = similarity.call_math("fabs").max(MIN_SIMILARITY).call_math("sqrt")
        logit = (similarity > 0.0).select(root, (similarity < 0.0).select(root * -1.0, similarity))
        gate = sigmoid(task.isa, logit.splat(ROW_ALIGNMENT))
        with task.for_range(0, stream_bytes, _VECTOR_BYTES) as offset:
            (keys + start + offset).store(gate * _load_vector(values + task.task_index * stream_bytes + offset))


def _compute_dot_product(task: TaskBuilder, left: Value, right: Value, size_bytes: int) -> Value:
    """Products are accumulated in 32 lanes, which are then summed in a fixed tree."""
    sums = Variable(task.make_constant(0, F32, ROW_ALIGNMENT))
    with task.for_range(0, size_bytes, _VECTOR_BYTES) as offset:
        sums.value = task.isa.fma(_load_vector(left + offset), _load_vector(right + offset), sums.value)
    return sums.value.sum()


def _store_quantized(task: TaskBuilder, quantized_out: Value, float_offset: Value, values: Value) -> None:
    """`float_offset` is the byte offset of `values` in their float32 buffer."""
    address = quantized_out + float_offset // _VECTOR_BYTES * get_input_sub_block_bytes(is_quantized=True)
    store_inputs(task.isa, address, values, is_quantized=True)


def _load_vector(address: Value) -> Value:
    return address.load(F32, ROW_ALIGNMENT)
