"""The kernel that pools groups of consecutive tokens. See `PoolingSpec`.

It accumulates one token at a time, so any division of a prompt into chunks gives the same bits. The state is float32
[row, input channel]. Its rows are the incomplete group's weighted sum and, with gates, the sum of the weights and the
largest logit, to which the weights are relative. Zeros are the state of an empty group. With overlapping groups, the
first half of the channels accumulates the next group, and the second half the current one.
"""

from overspill.backends.cpu.jit.ir_builder import F32, I64, Value, Variable
from overspill.backends.cpu.jit.isa import Isa
from overspill.backends.cpu.jit.kernel_spec import TaskBuilder
from overspill.backends.cpu.kernels.recurrence import SEQUENCE_BYTES, if_snapshot, load_sequence
from overspill.backends.specs.pooling import SOFTMAX_STATE_ROWS
from overspill.backends.workspace import ROW_ALIGNMENT

CHANNELS_PER_TASK = ROW_ALIGNMENT
_POSITION_OFFSET = 16  # within an entry of `sequences`


def pool_groups(
    task: TaskBuilder,
    sequences: Value,
    snapshots: Value,
    cache_index: Value,
    values: Value,
    gates: Value,
    position_bias: Value,
    out: Value,
    *,
    width: int,
    group_size: int,
    is_gated: bool,
    is_overlapping: bool,
) -> None:
    """Write the pooled vector of each token's group, as far as that token, to `out`, which is [row, width].

    `values` and `gates` are [row, input channel], and `position_bias` is [group_size, input channel]. The first three
    arguments are those of the kernels in `recurrence`. A task computes `CHANNELS_PER_TASK` channels of one sequence.
    """
    half_count = 2 if is_overlapping else 1
    state_row_count = SOFTMAX_STATE_ROWS if is_gated else 1
    input_row_bytes = 4 * width * half_count
    tasks_per_sequence = width // CHANNELS_PER_TASK
    sequence_index = task.task_index // tasks_per_sequence
    start_row, stop_row, state = load_sequence(sequences, sequence_index, cache_index)
    start_position = (sequences + sequence_index * SEQUENCE_BYTES + _POSITION_OFFSET).load(I64)
    channel_offset = task.task_index % tasks_per_sequence * (4 * CHANNELS_PER_TASK)

    def get_address(array: Value, row: Value | int, half: int) -> Value:
        return array + channel_offset + row * input_row_bytes + 4 * width * half

    def load_channels(array: Value, row: Value | int, half: int) -> Value:
        return get_address(array, row, half).load(F32, CHANNELS_PER_TASK)

    def store_state(target: Value) -> None:
        for half, accumulator in enumerate(accumulators):
            for state_row, variable in enumerate(accumulator):
                get_address(target, state_row, half).store(variable.value)

    accumulators = [  # [half][state row]
        [Variable(load_channels(state, state_row, half)) for state_row in range(state_row_count)]
        for half in range(half_count)
    ]
    current = accumulators[-1]
    with task.for_range(start_row, stop_row) as row:
        index_in_group = (start_position + row - start_row) % group_size
        for half, accumulator in enumerate(accumulators):
            token_values = load_channels(values, row, half)
            if is_gated:
                logits = load_channels(gates, row, half) + load_channels(position_bias, index_in_group, half)
                _update_softmax(task.isa, accumulator, token_values, logits)
            else:
                accumulator[0].value += token_values
        pooled = current[0].value / (current[1].value if is_gated else group_size)
        (out + row * (4 * width) + channel_offset).store(pooled)
        with task.if_then(index_in_group.equals(group_size - 1)):
            for current_variable, next_variable in zip(current, accumulators[0], strict=True):
                current_variable.value = next_variable.value  # Without overlap, these are the same variable.
                next_variable.value = task.make_constant(0, F32, CHANNELS_PER_TASK)
        with if_snapshot(task, snapshots, row, cache_index) as snapshot:
            store_state(snapshot)
    store_state(state)


def _update_softmax(isa: Isa, accumulator: list[Variable], values: Value, logits: Value) -> None:
    """Add a token to an online softmax. One exponential scales either the token or the earlier sums."""
    weighted_sum, weight_sum, max_logit = accumulator
    previous_max = weight_sum.value.equals(0.0).select(logits, max_logit.value)
    is_new_max = logits > previous_max
    ratio = isa.exp((logits - previous_max).call_math("fabs") * -1.0)
    previous_scale = is_new_max.select(ratio, 1.0)
    weight = is_new_max.select(1.0, ratio)
    weighted_sum.value = isa.fma(weighted_sum.value, previous_scale, values * weight)
    weight_sum.value = isa.fma(weight_sum.value, previous_scale, weight)
    max_logit.value = is_new_max.select(logits, previous_max)
