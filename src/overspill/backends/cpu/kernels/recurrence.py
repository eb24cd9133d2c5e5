"""Kernels for recurrent layers: the short causal convolution and the gated delta rule.

Both run the recurrence one token at a time, so any division of a prompt into chunks gives the same bits. A layer's
state is float32: each convolution's last inputs as [token, channel], and then the delta rule's state matrices as
[strip, key_size, 32], where a strip is 32 consecutive value dimensions of one head.

Both kernels start with these arguments:

    sequences     int64 [sequence, 4]: its first row in the batch, its length, its position, and the address of its
                  block table, whose entry `layer_index` is the address of the layer's state
    snapshots     int64 [row]: 0, or the address of an int64 [layer] table of addresses to which the states are copied
                  after that row
"""

from collections.abc import Iterator
from contextlib import contextmanager

from overspill.backends.cpu.jit.ir_builder import F32, I64, Value, Variable
from overspill.backends.cpu.jit.kernel_spec import TaskBuilder
from overspill.backends.cpu.kernels.activations import sigmoid, softplus
from overspill.backends.workspace import ROW_ALIGNMENT, get_row_bytes
from overspill.sizes import ceil_div

CHANNELS_PER_TASK = 256  # of the convolution
_STRIP_WIDTH = ROW_ALIGNMENT
SEQUENCE_BYTES = 32


def causal_conv1d(
    task: TaskBuilder,
    sequences: Value,
    snapshots: Value,
    layer_index: Value,
    state_offset_bytes: Value,
    x: Value,
    weights: Value,
    dynamic_weights: Value,
    *,
    channel_count: int,
    tap_count: int,
    dilation: int,
    has_activation: bool,
    has_residual: bool,
    residual_scale: float,
    has_lag_major_weights: bool,
    has_dynamic_weights: bool,
    head_count: int,
) -> None:
    """Replace `x`, [row, channel], by its depthwise causal convolution, as `ConvOptions` defines it.

    `dynamic_weights` is [row, head, lag]. Taps are accumulated from the oldest to the newest. A task computes
    `CHANNELS_PER_TASK` channels of one sequence.
    """
    tasks_per_sequence = ceil_div(channel_count, CHANNELS_PER_TASK)
    start_row, stop_row, state = load_sequence(sequences, task.task_index // tasks_per_sequence, layer_index)
    start_channel = task.task_index % tasks_per_sequence * CHANNELS_PER_TASK

    def load_weights(row: Value, channel: Value, tap: int) -> Value:
        lag = tap_count - 1 - tap
        if has_lag_major_weights:
            tap_weights = (weights + 4 * (channel + lag * channel_count)).load(F32, ROW_ALIGNMENT)
        else:
            channel_weights = (weights + 4 * tap_count * channel).load(F32, ROW_ALIGNMENT * tap_count)
            tap_weights = channel_weights.shuffle(range(tap, ROW_ALIGNMENT * tap_count, tap_count))
        if has_dynamic_weights:
            head = channel // (channel_count // head_count)
            row_weights = dynamic_weights + row * get_row_bytes(head_count * tap_count)
            tap_weights += (row_weights + 4 * (head * tap_count + lag)).load(F32)
        return tap_weights

    with (
        task.for_range(start_row, stop_row) as row,
        task.for_range(start_channel, (start_channel + CHANNELS_PER_TASK).min(channel_count), ROW_ALIGNMENT) as channel,
    ):
        history_addresses = [
            state + state_offset_bytes + 4 * (channel + token * channel_count)
            for token in range((tap_count - 1) * dilation)
        ]
        x_address = x + 4 * (row * channel_count + channel)
        inputs = [address.load(F32, ROW_ALIGNMENT) for address in (*history_addresses, x_address)]
        result = task.make_constant(0, F32, ROW_ALIGNMENT)
        for tap, tap_input in enumerate(inputs[::dilation]):
            result = task.isa.fma(tap_input, load_weights(row, channel, tap), result)
        if has_activation:
            result *= sigmoid(task.isa, result)
        if has_residual:
            result = (result + inputs[-1]) * residual_scale
        for address, next_input in zip(history_addresses, inputs[1:], strict=True):
            address.store(next_input)
        x_address.store(result)
        with if_snapshot(task, snapshots, row, layer_index) as snapshot:
            for address, next_input in zip(history_addresses, inputs[1:], strict=True):
                (address - state + snapshot).store(next_input)


def compute_channel_decays(
    task: TaskBuilder,
    row_count: Value,
    rows_per_task: Value,
    dt: Value,
    bias: Value,
    decay_rates: Value,
    *,
    width: int,
    key_size: int,
    has_log_rates: bool,
    has_lower_bound: bool,
    lower_bound: float,
) -> None:
    """Replace `dt`, [row, head, key_size], by the decays of `ChannelDecay`, which all strips of a head then share."""
    isa = task.isa
    with (
        task.for_range(*task.get_task_range(row_count, rows_per_task)) as row,
        task.for_range(0, width // key_size) as head,
    ):
        rate = _load_decay_rate(task, decay_rates, head, has_log_rates)
        with task.for_range(head * key_size, (head + 1) * key_size, ROW_ALIGNMENT) as channel:
            address = dt + 4 * (row * width + channel)
            gate = address.load(F32, ROW_ALIGNMENT) + (bias + 4 * channel).load(F32, ROW_ALIGNMENT)
            if has_lower_bound:
                address.store(isa.exp(sigmoid(isa, gate * (rate * -1.0)) * lower_bound))
            else:
                address.store(isa.exp(softplus(isa, gate) * rate))


def gated_delta_rule(
    task: TaskBuilder,
    sequences: Value,
    snapshots: Value,
    layer_index: Value,
    conv_state_bytes: Value,
    queries: Value,
    keys: Value,
    values: Value,
    dt: Value,
    beta: Value,
    decay_rates: Value,
    *,
    head_count: int,
    key_head_count: int,
    key_size: int,
    value_size: int,
    has_tiled_heads: bool,
    has_log_rates: bool,
    has_channel_decay: bool,
) -> None:
    """For each token and head, with the state matrix S of shape [key_size, value_size]:

        decay = exp(rate * softplus(dt))
        delta = (v - (S.T @ k) * decay) * sigmoid(beta)
        S = S * decay + outer(k, delta)
        v = S.T @ q

    `queries` and `keys` are [row, key head, key_size], `values` is [row, head, value_size] and receives the results,
    `dt` and `beta` are [row, head], and `decay_rates` is [head]. A task computes one strip of one sequence.

    With `has_channel_decay`, `dt` is the output of `compute_channel_decays`, and holds a decay for each row of S.
    """
    isa = task.isa
    strip_count = head_count * value_size // _STRIP_WIDTH
    strip_bytes = 4 * _STRIP_WIDTH * key_size
    start_row, stop_row, state = load_sequence(sequences, task.task_index // strip_count, layer_index)
    strip = task.task_index % strip_count
    head = strip // (value_size // _STRIP_WIDTH)
    strip_state = state + conv_state_bytes + strip * strip_bytes
    key_head = head % key_head_count if has_tiled_heads else head // (head_count // key_head_count)
    rate = _load_decay_rate(task, decay_rates, head, has_log_rates)

    def load_state_row(key_offset: Value) -> Value:
        return (strip_state + _STRIP_WIDTH * key_offset).load(F32, _STRIP_WIDTH)

    with task.for_range(start_row, stop_row) as row:
        query, key = (buffer + (row * key_head_count + key_head) * (4 * key_size) for buffer in (queries, keys))
        head_offset = row * get_row_bytes(head_count) + 4 * head
        if has_channel_decay:
            channel_decays = dt + (row * head_count + head) * (4 * key_size)
        else:
            head_decay = isa.exp(rate * softplus(isa, (dt + head_offset).load(F32)))
        value = values + (row * strip_count + strip) * (4 * _STRIP_WIDTH)
        predicted_value = Variable(task.make_constant(0, F32, _STRIP_WIDTH))
        result = Variable(task.make_constant(0, F32, _STRIP_WIDTH))
        with task.for_range(0, 4 * key_size, 4) as key_offset:
            key_value = (key + key_offset).load(F32)
            if has_channel_decay:
                key_value *= (channel_decays + key_offset).load(F32)
            predicted_value.value = isa.fma(load_state_row(key_offset), key_value, predicted_value.value)
        if not has_channel_decay:
            predicted_value.value *= head_decay
        error = value.load(F32, _STRIP_WIDTH) - predicted_value.value
        delta = error * sigmoid(isa, (beta + head_offset).load(F32))
        with task.for_range(0, 4 * key_size, 4) as key_offset:
            decay = (channel_decays + key_offset).load(F32) if has_channel_decay else head_decay
            state_row = isa.fma(delta, (key + key_offset).load(F32), load_state_row(key_offset) * decay)
            (strip_state + _STRIP_WIDTH * key_offset).store(state_row)
            result.value = isa.fma(state_row, (query + key_offset).load(F32), result.value)
        value.store(result.value)
        with (
            if_snapshot(task, snapshots, row, layer_index) as snapshot,
            task.for_range(0, strip_bytes, 4 * _STRIP_WIDTH) as offset,
        ):
            (strip_state - state + snapshot + offset).store((strip_state + offset).load(F32, _STRIP_WIDTH))


def _load_decay_rate(task: TaskBuilder, decay_rates: Value, head: Value, has_log_rates: bool) -> Value:
    """Return the head's decay rate, which is negative."""
    rate = (decay_rates + 4 * head).load(F32)
    return task.isa.exp(rate) * -1.0 if has_log_rates else rate


def load_sequence(sequences: Value, sequence_index: Value, layer_index: Value) -> tuple[Value, Value, Value]:
    """Return the start and stop of the sequence's rows in the batch, and the address of the layer's state."""
    first_row, length, _, block_table = (
        (sequences + sequence_index * SEQUENCE_BYTES + offset).load(I64) for offset in range(0, SEQUENCE_BYTES, 8)
    )
    return first_row, first_row + length, (block_table + 8 * layer_index).load(I64)


@contextmanager
def if_snapshot(task: TaskBuilder, snapshots: Value, row: Value, layer_index: Value) -> Iterator[Value]:
    """Run the body only if the state is to be copied after `row`. Yield the address of the copy."""
    snapshot_table = (snapshots + 8 * row).load(I64)
    with task.if_then(snapshot_table > 0):
        yield (snapshot_table + 8 * layer_index).load(I64)
