"""The relative position bias of `PositionBias`, which `paged_attention` computes for each block that it reaches.

That needs the biases of a block's 64 keys as one vector, so `reverse_table` first copies the table to the workspace.
The copy is float32 [rank, extent + 2 * BLOCK_TOKENS], in descending order of distance, with BLOCK_TOKENS zeros at each
end of a row.
"""

from overspill.backends.cpu.jit.ir_builder import F32, Value, Variable
from overspill.backends.cpu.jit.kernel_spec import TaskBuilder
from overspill.backends.specs.kv_cache import BLOCK_TOKENS


def get_reversed_row_bytes(extent: int) -> int:
    return 4 * (extent + 2 * BLOCK_TOKENS)


def reverse_table(
    task: TaskBuilder, table: Value, out: Value, *, extent: int, rank_stride: int, distance_stride: int
) -> None:
    """Write one row of the reversed table in each task. The strides of `table` count values."""
    source = table + task.task_index * (4 * rank_stride)
    row = out + task.task_index * get_reversed_row_bytes(extent)
    zeros = task.make_constant(0, F32, BLOCK_TOKENS)
    row.store(zeros)
    (row + 4 * (BLOCK_TOKENS + extent)).store(zeros)
    with task.for_range(0, extent) as distance:
        (row + _get_distance_offset(distance, extent)).store((source + distance * (4 * distance_stride)).load(F32))


def add_position_bias(
    task: TaskBuilder,
    logit_row: Value,
    first_distance: Value,
    coefficients: Value,
    reversed_table: Value,
    rank: int,
    extent: int,
) -> None:
    """Add the biases to one query's logits for a block, whose first key is `first_distance` tokens before the query.

    `coefficients` is the query's float32 [rank]. The terms are accumulated in order.
    """
    with task.if_then((first_distance >= 0) & (first_distance < extent + BLOCK_TOKENS - 1)):
        first_biases = reversed_table + _get_distance_offset(first_distance, extent)
        logits = Variable(logit_row.load(F32, BLOCK_TOKENS))
        with task.for_range(0, rank) as index:
            biases = (first_biases + index * get_reversed_row_bytes(extent)).load(F32, BLOCK_TOKENS)
            logits.value = task.isa.fma(biases, (coefficients + 4 * index).load(F32), logits.value)
        logit_row.store(logits.value)


def _get_distance_offset(distance: Value, extent: int) -> Value:
    """Return the byte offset of a distance's value in a reversed row."""
    return 4 * (BLOCK_TOKENS + extent - 1 - distance)
