"""The lock-free queue through which the threads of a `ThreadPool` share the tasks of kernel launches.

A command is one launch, as `COMMAND_WORDS` 64-bit integers: the kernel's address, its task count, a flag that lets it
overlap the previous command, and the kernel's arguments. One thread appends commands to a ring buffer. Any thread
claims the next task by a compare-and-swap on the ticket, so tasks start in order. A command that may not overlap starts
only when every earlier task has finished.
"""

from overspill.backends.cpu.jit.ir_builder import I8, I64, Value, Variable
from overspill.backends.cpu.jit.kernel_spec import TaskBuilder

COMMAND_WORDS = 24
COMMAND_BYTES = 8 * COMMAND_WORDS
RING_COMMANDS = 2048
TASK_BITS = 20

# Indices of the 64-bit words of the shared state. Words with different writers are two cache lines apart.
TICKET = 0  # the next task to claim, as `command_index << TASK_BITS | task_index`
DONE_TASKS = 16
PUBLISHED_COMMANDS = 32
CANCELLED = 33  # If it is not 0, tasks are counted as done without being run.
YIELD_FUNCTION = 34
SUBMITTED_TASKS = 48
BARRIER_TASKS = 49  # the value of DONE_TASKS that the latest command waits for
RING_START = 64
STATE_WORDS = RING_START + RING_COMMANDS * COMMAND_WORDS

# Indices of a command's words, after the kernel's address.
TASK_COUNT_WORD = 1
BARRIER_WORD = 2  # the overlap flag as submitted; in the ring, the value of DONE_TASKS that the command waits for
_FIRST_ARGUMENT_WORD = 3


def submit_commands(task: TaskBuilder, state: Value, commands: Value, command_count: Value) -> None:
    """Append commands to the ring. The caller must ensure that they overwrite no unfinished command."""
    with task.for_range(0, command_count) as index:
        published_count = _load_acquire(state, PUBLISHED_COMMANDS)
        submitted_tasks = _load_acquire(state, SUBMITTED_TASKS)
        command = _get_command_address(state, published_count)
        command.store((commands + index * COMMAND_BYTES).load(I8, COMMAND_BYTES))
        is_barrier = (command + 8 * BARRIER_WORD).load(I64).equals(0)
        barrier_tasks = is_barrier.select(submitted_tasks, _load_acquire(state, BARRIER_TASKS))
        (command + 8 * BARRIER_WORD).store(barrier_tasks)
        (state + 8 * BARRIER_TASKS).store(barrier_tasks)
        (state + 8 * SUBMITTED_TASKS).store(submitted_tasks + (command + 8 * TASK_COUNT_WORD).load(I64))
        (state + 8 * PUBLISHED_COMMANDS).store_release(published_count + 1)


def run_tasks(task: TaskBuilder, state: Value, target_done_count: Value, max_idle_spins: Value) -> Value:
    """Claim and run tasks until DONE_TASKS reaches `target_done_count`, and return 1.

    Return 0 instead if every task has been claimed, and no other arrives in `max_idle_spins` attempts.
    """
    idle_spins = Variable(task.make_constant(0))

    def should_continue() -> Value:
        has_unclaimed_tasks = _load_acquire(state, TICKET) >> TASK_BITS < _load_acquire(state, PUBLISHED_COMMANDS)
        may_wait = has_unclaimed_tasks | (idle_spins.value < max_idle_spins)
        return (_load_acquire(state, DONE_TASKS) < target_done_count) & may_wait

    with task.while_loop(should_continue):
        ticket = _load_acquire(state, TICKET)
        command_index = ticket >> TASK_BITS
        task_index = ticket % (1 << TASK_BITS)
        command = _get_command_address(state, command_index)
        can_start = Variable(command_index < _load_acquire(state, PUBLISHED_COMMANDS))
        with task.if_then(can_start.value):
            can_start.value = _load_acquire(state, DONE_TASKS) >= _load_acquire(command, BARRIER_WORD)
        with task.if_then(can_start.value ^ 1):
            wait_briefly(task, idle_spins, max_idle_spins, (state + 8 * YIELD_FUNCTION).load(I64))
        with task.if_then(can_start.value):
            has_next_task = task_index + 1 < _load_acquire(command, TASK_COUNT_WORD)
            next_ticket = has_next_task.select(ticket + 1, (command_index + 1) << TASK_BITS)
            with task.if_then((state + 8 * TICKET).compare_and_swap(ticket, next_ticket)):
                with task.if_then(_load_acquire(state, CANCELLED).equals(0)):
                    call_command(task, command, task_index)
                (state + 8 * DONE_TASKS).add_atomically(1)
                idle_spins.value = task.make_constant(0)
    return (_load_acquire(state, DONE_TASKS) >= target_done_count).select(1, 0)


def run_commands_inline(task: TaskBuilder, commands: Value, command_count: Value) -> None:
    """Run all tasks of these consecutive commands on the calling thread."""
    with (
        task.for_range(commands, commands + command_count * COMMAND_BYTES, COMMAND_BYTES) as command,
        task.for_range(0, (command + 8 * TASK_COUNT_WORD).load(I64)) as task_index,
    ):
        call_command(task, command, task_index)


def call_command(task: TaskBuilder, command: Value, task_index: Value) -> None:
    task.call_address(command.load(I64), command + 8 * _FIRST_ARGUMENT_WORD, task_index, task.scratch)


def wait_briefly(task: TaskBuilder, spin_count: Variable, max_spin_count: Value, yield_function: Value) -> None:
    """Emit one iteration of a wait for another thread. A long wait yields, since that thread may need this core."""
    spin_count.value += 1
    task.emit_spin_hint()
    with task.if_then(spin_count.value > max_spin_count):
        task.call_address(yield_function)


def _load_acquire(words: Value, word_index: int) -> Value:
    return (words + 8 * word_index).load_acquire()


def _get_command_address(state: Value, command_index: Value) -> Value:
    return state + 8 * RING_START + command_index % RING_COMMANDS * COMMAND_BYTES
