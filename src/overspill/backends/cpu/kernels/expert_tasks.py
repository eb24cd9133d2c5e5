"""Runs one layer's experts as a single launch, in which each task waits only for its own inputs.

An expert's gated matmul needs its gate and up matrices. Its down matmul needs the rest of its slot, and its gated
matmul. Tasks start in order, so one that waits for an earlier one cannot deadlock.
"""

from overspill.backends.cpu.jit.ir_builder import I64, Value, Variable
from overspill.backends.cpu.jit.kernel_spec import TaskBuilder
from overspill.backends.cpu.jit.records import ArrayView, Field, Record
from overspill.backends.cpu.kernels.admission import LoadState
from overspill.backends.cpu.kernels.expert_reads import ExpertReader, ReaderState
from overspill.backends.cpu.kernels.task_queue import COMMAND_BYTES, TASK_COUNT_WORD, call_command, wait_briefly

_MAX_SPIN_COUNT = 1000


class Schedule(Record):
    """It is followed by two arrays with an item for each position: the expert index, and its finished gated tasks."""

    expert_count = Field()
    ready_count = Field()  # The experts before this position need no read.


def schedule_experts(
    task: TaskBuilder, reader_address: Value, active_experts: Value, schedule_address: Value, capacity: Value
) -> None:
    """Order the admitted experts: first the ready ones, and then the others as they will arrive."""
    reader = ExpertReader(task, ReaderState(reader_address))
    schedule = Schedule(schedule_address)
    expert_indices, finished_counts = _get_arrays(schedule, capacity)

    def append_expert(expert_index: Value) -> None:
        expert_indices[schedule.expert_count] = expert_index
        finished_counts[schedule.expert_count] = 0
        schedule.expert_count += 1

    schedule.expert_count = 0
    with task.if_then(reader.state.is_aborted.load_acquire().equals(0)):
        with task.for_range(0, active_experts.load(I64)) as index:
            expert_index = ArrayView(active_experts)[1 + index]
            load_index = reader.admission.load_indices[expert_index]
            is_loading = Variable(load_index >= 0)
            with task.if_then(is_loading.value):
                is_loading.value = reader.is_open(load_index)
            with task.if_then(is_loading.value ^ 1):
                append_expert(expert_index)
        schedule.ready_count = schedule.expert_count
        with reader.for_each_recent_load() as load_index:
            load = reader.get_load(load_index)
            with task.if_then(load.state.equals(LoadState.DEMANDED) & reader.is_open(load_index)):
                append_expert(load.expert_index)


def run_expert_task(
    task: TaskBuilder,
    reader_address: Value,
    schedule_address: Value,
    capacity: Value,
    commands: Value,
    yield_function: Value,
) -> None:
    """`commands` are the gated and the down matmul over the schedule's expert indices, with one expert's task counts.

    The ready experts' gated tasks come first, then their down tasks, and then each other expert's tasks. The launch has
    tasks for `capacity` experts, and those beyond the schedule do nothing.
    """
    reader = ExpertReader(task, ReaderState(reader_address))
    schedule = Schedule(schedule_address)
    expert_indices, finished_counts = _get_arrays(schedule, capacity)
    gated_count, down_count = (ArrayView(commands + offset)[TASK_COUNT_WORD] for offset in (0, COMMAND_BYTES))
    tasks_per_expert = gated_count + down_count
    with task.if_then(task.task_index < schedule.expert_count * tasks_per_expert):
        # The group is all ready experts, or one other expert.
        is_ready = task.task_index < schedule.ready_count * tasks_per_expert
        group_start = is_ready.select(0, task.task_index // tasks_per_expert)
        gated_task_count = is_ready.select(schedule.ready_count, 1) * gated_count
        index_in_group = task.task_index - group_start * tasks_per_expert
        is_down = index_in_group >= gated_task_count
        tasks_per_matrix = is_down.select(down_count, gated_count)
        matmul_task_index = group_start * tasks_per_matrix + index_in_group - is_down.select(gated_task_count, 0)
        position = matmul_task_index // tasks_per_matrix

        reader.poll_if_busy()
        load_index = reader.admission.load_indices[expert_indices[position]]
        with task.if_then(load_index >= 0):
            reader.wait_for_parts(load_index, is_whole=is_down)
        finished_count = finished_counts.get_address(position)

        def is_running() -> Value:
            return reader.state.is_aborted.load_acquire().equals(0)

        spin_count = Variable(task.make_constant(0))
        with task.while_loop(lambda: is_down & (finished_count.load_acquire() < gated_count) & is_running()):
            wait_briefly(task, spin_count, task.make_constant(_MAX_SPIN_COUNT), yield_function)
        with task.if_then(is_running()):
            call_command(task, commands + is_down.select(COMMAND_BYTES, 0), matmul_task_index)
            with task.if_then(is_down ^ 1):
                finished_count.add_atomically(1)
            reader.verify_demanded_parts()


def get_schedule_bytes(capacity: int) -> int:
    return Schedule.dtype.itemsize + 2 * 8 * capacity


def _get_arrays(schedule: Schedule, capacity: Value) -> tuple[ArrayView, ArrayView]:
    expert_indices = schedule.address + Schedule.dtype.itemsize
    return ArrayView(expert_indices), ArrayView(expert_indices + 8 * capacity)
