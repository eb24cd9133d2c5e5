"""Runs kernel commands in order on a pool of threads, asynchronously to the thread that submits them.

The queue itself is lock-free compiled code: see `kernels.task_queue` for the layout of a command and of its state.
"""

import contextlib
import ctypes
import struct
import threading
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from overspill import platform
from overspill.backends.cpu.jit.kernel_spec import CpuKernelSpec
from overspill.backends.cpu.kernels import task_queue
from overspill.errors import OverspillError
from overspill.memory.arena import Arena, view_host_memory
from overspill.memory.events import CompletedEvent, Event
from overspill.sizes import round_up

_SUBMIT_KERNEL = CpuKernelSpec.from_function(task_queue.submit_commands)
_RUN_TASKS_KERNEL = CpuKernelSpec.from_function(task_queue.run_tasks)
RUN_INLINE_KERNEL = CpuKernelSpec.from_function(task_queue.run_commands_inline)
QUEUE_KERNELS = (_SUBMIT_KERNEL, _RUN_TASKS_KERNEL, RUN_INLINE_KERNEL)

# How long an idle thread spins before it sleeps: longer than the gaps within a step, but short enough to leave CPU
# time for a virtual disk's I/O.
IDLE_SPIN_COUNT = 5000

_COMMAND = struct.Struct(f"{task_queue.COMMAND_WORDS}q")
_MAX_ARGUMENT_COUNT = task_queue.COMMAND_WORDS - 3
_QUEUE_KERNEL_ARGUMENTS = struct.Struct("qqq")
# Every kernel takes the address of its arguments, a task index, and the address of the running thread's scratch.
KERNEL_TYPE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.c_void_p, ctypes.c_void_p)
_PYTHON_KERNEL_TYPE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)
_UNREACHABLE_TASK_COUNT = 1 << 62
_SCRATCH_ALIGNMENT_BYTES = 4096

type SubmitCommands = Callable[[bytes], Event]


def pack_command(kernel_address: int, task_count: int, may_run_concurrently: bool, *arguments: int) -> bytes:
    """With `may_run_concurrently`, the command's tasks may start before the previous command's have finished."""
    padding = [0] * (_MAX_ARGUMENT_COUNT - len(arguments))
    return _COMMAND.pack(kernel_address, task_count, may_run_concurrently, *arguments, *padding)


def count_tasks(command: bytes) -> int:
    return int(_COMMAND.unpack(command)[task_queue.TASK_COUNT_WORD])


def is_concurrent(command: bytes) -> bool:
    return bool(_COMMAND.unpack(command)[task_queue.BARRIER_WORD])


def get_bytes_address(data: bytes) -> int:
    """The address is valid for as long as `data` is referenced."""
    return ctypes.cast(ctypes.c_char_p(data), ctypes.c_void_p).value or 0


def get_pool_bytes(thread_count: int, scratch_bytes: int) -> int:
    """Return the size of a pool's memory: the queue's state, followed by `scratch_bytes` for each thread."""
    return 8 * task_queue.STATE_WORDS + thread_count * round_up(scratch_bytes, _SCRATCH_ALIGNMENT_BYTES)


class TaskFence(NamedTuple):
    """An `Event` that completes when the pool has finished `task_count` tasks since it started."""

    thread_pool: "ThreadPool"
    task_count: int

    def is_done(self) -> bool:
        return self.thread_pool.queue_state[task_queue.DONE_TASKS] >= self.task_count

    def wait(self) -> None:
        self.thread_pool.wait_for_tasks(self.task_count)


class ThreadPool:
    """Only one thread may submit and wait. It runs tasks while it waits, so `thread_count` includes it."""

    def __init__(
        self,
        kernel_addresses: Mapping[CpuKernelSpec, int],
        arena: Arena,
        thread_count: int,
        scratch_bytes: int,
        idle_spin_count: int,
    ) -> None:
        self._arena = arena
        self._idle_spin_count = idle_spin_count
        self._slab = arena.allocate(get_pool_bytes(thread_count, scratch_bytes))
        self.queue_state = view_host_memory(self._slab.address, 8 * task_queue.RING_START).cast("q")
        self.queue_state[task_queue.YIELD_FUNCTION] = platform.get_yield_function()

        # PYFUNCTYPE keeps the GIL, since submitting takes less time than releasing and reacquiring it.
        self._submit_commands = ctypes.PYFUNCTYPE(None, ctypes.c_char_p)(kernel_addresses[_SUBMIT_KERNEL])
        self._run_tasks = KERNEL_TYPE(kernel_addresses[_RUN_TASKS_KERNEL])
        self._run_commands_inline = KERNEL_TYPE(kernel_addresses[RUN_INLINE_KERNEL])
        self._queued_command_count = 0  # Submitted since the ring buffer was last known to be empty.
        self._finished_task_count = 0

        self._python_kernel = _PYTHON_KERNEL_TYPE(self._run_parallel_work)
        self._parallel_work: Callable[[SubmitCommands], None] | None = None
        self._parallel_errors: list[BaseException] = []

        self._sleep_locks: list[threading.Lock] = []  # Each blocks one sleeping worker until it is released.
        self._is_closed = False
        self._scratch_address, *worker_scratch_addresses = (
            self._slab.address + get_pool_bytes(thread_index, scratch_bytes) for thread_index in range(thread_count)
        )
        self._workers = [
            threading.Thread(target=self._run_worker, name="overspill-worker", args=(address,), daemon=True)
            for address in worker_scratch_addresses
        ]
        for worker in self._workers:
            worker.start()

    def submit(self, commands: bytes) -> TaskFence:
        """Queue concatenated results of `pack_command`. Each command must have at least one task."""
        ring_bytes = _COMMAND.size * task_queue.RING_COMMANDS
        for start in range(0, len(commands), ring_bytes):
            batch = commands[start : start + ring_bytes]
            command_count = len(batch) // _COMMAND.size
            if self._queued_command_count + command_count > task_queue.RING_COMMANDS:
                self.synchronize()
            self._queued_command_count += command_count
            arguments = _QUEUE_KERNEL_ARGUMENTS.pack(self._slab.address, get_bytes_address(batch), command_count)
            self._submit_commands(arguments)
            if self._sleep_locks:
                self._wake_workers()
        return TaskFence(self, self.queue_state[task_queue.SUBMITTED_TASKS])

    def run_parallel(self, work: Callable[[SubmitCommands], None], call_count: int) -> None:
        """After all submitted commands, call `work` `call_count` times on any free threads, and wait for the calls.

        `work` receives a function that runs one command synchronously on the calling thread.
        """
        self._parallel_work = work
        self._parallel_errors = []
        kernel_address = platform.get_function_address(self._python_kernel)
        try:
            self.submit(pack_command(kernel_address, call_count, False)).wait()
        finally:
            self._parallel_work = None
        if self._parallel_errors:
            raise self._parallel_errors[0]

    def synchronize(self, remaining_task_count: int = 0) -> None:
        """Wait for every submitted command, except the last `remaining_task_count` tasks."""
        self.wait_for_tasks(self.queue_state[task_queue.SUBMITTED_TASKS] - remaining_task_count)

    def wait_for_tasks(self, task_count: int) -> None:
        """Run tasks on this thread until the pool has finished `task_count` of them since it started."""
        arguments = _QUEUE_KERNEL_ARGUMENTS.pack(self._slab.address, task_count, IDLE_SPIN_COUNT)
        # Use the kernel's result and not `queue_state`: only its acquire load makes the tasks' writes visible here.
        while task_count > self._finished_task_count and not self._run_tasks(arguments, None, self._scratch_address):
            time.sleep(0)  # Yield, because a worker that has claimed a task may need this core.
        self._finished_task_count = max(self._finished_task_count, task_count)
        if task_count == self.queue_state[task_queue.SUBMITTED_TASKS]:
            self._queued_command_count = 0
        if self.queue_state[task_queue.CANCELLED]:
            raise OverspillError("the model was closed")

    def cancel(self) -> None:
        """Skip all tasks from now on, and make waits raise. Any thread may call it."""
        self.queue_state[task_queue.CANCELLED] = 1

    def close(self) -> None:
        self.cancel()
        self._is_closed = True
        self._wake_workers()
        for worker in self._workers:
            worker.join()
        self._arena.free(self._slab)

    def _run_parallel_work(self, arguments_address: int, task_index: int, scratch_address: int) -> int:
        """The task of `run_parallel`. Exceptions cannot cross compiled code, so they are stored for the submitter."""

        def run_inline(command: bytes) -> Event:
            self._run_commands_inline(struct.pack("qq", get_bytes_address(command), 1), None, scratch_address)
            return CompletedEvent()

        try:
            if work := self._parallel_work:
                work(run_inline)
        except BaseException as error:
            self._parallel_errors.append(error)
        return 0

    def _has_unclaimed_tasks(self) -> bool:
        next_command = self.queue_state[task_queue.TICKET] >> task_queue.TASK_BITS
        return next_command < self.queue_state[task_queue.PUBLISHED_COMMANDS]

    def _wake_workers(self) -> None:
        with contextlib.suppress(IndexError):  # Other threads pop concurrently, so emptiness cannot be tested first.
            while True:
                self._sleep_locks.pop().release()

    def _run_worker(self, scratch_address: int) -> None:
        arguments = _QUEUE_KERNEL_ARGUMENTS.pack(self._slab.address, _UNREACHABLE_TASK_COUNT, self._idle_spin_count)
        sleep_lock = threading.Lock()
        sleep_lock.acquire()
        while not self._is_closed:
            self._run_tasks(arguments, None, scratch_address)
            self._sleep_locks.append(sleep_lock)
            if self._has_unclaimed_tasks() or self._is_closed:  # Checked after the append, so no wake-up is lost.
                self._wake_workers()
            sleep_lock.acquire()
