"""Runs the compiled admission, read and expert task kernels on a `CacheSimulation`'s disk and memory."""

import ctypes
import struct
from functools import cache

import numpy as np

from overspill import platform
from overspill.backends.cpu.admission import ADMISSION_KERNEL, CpuAdmissionTables
from overspill.backends.cpu.expert_reader import READER_KERNELS, CpuExpertReader
from overspill.backends.cpu.jit.compiler import CpuTarget
from overspill.backends.cpu.jit.kernel_cache import KernelLibrary
from overspill.backends.cpu.jit.kernel_spec import CpuKernelSpec
from overspill.backends.cpu.kernels import expert_tasks
from overspill.backends.cpu.thread_pool import KERNEL_TYPE, get_bytes_address, pack_command
from overspill.backends.expert_lease import CpuLeaseResult, SlotReads
from overspill.errors import CheckpointError
from overspill.expert_cache.cpu_lease import CpuLeaseManager
from overspill.memory.arena import view_host_memory
from overspill.paths import get_cache_directory
from overspill.storage.threaded_aio import ThreadedAio
from tests.support.cache_simulation import READS_PER_EXPERT, CacheEvent, SimulatedTask, make_expert_bytes

SCHEDULE_KERNEL = CpuKernelSpec.from_function(expert_tasks.schedule_experts)
TASK_KERNEL = CpuKernelSpec.from_function(expert_tasks.run_expert_task)
GATED_TASK_COUNT = 2
DOWN_TASK_COUNT = 3
_MATMUL_TYPE = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)


@cache
def load_kernels():
    kernels = [ADMISSION_KERNEL, SCHEDULE_KERNEL, TASK_KERNEL, *READER_KERNELS]
    return KernelLibrary(kernels, CpuTarget.detect_host(), get_cache_directory(None), lambda message: None)


def call_kernel(kernel, *arguments, task_index=0):
    KERNEL_TYPE(load_kernels()[kernel])(struct.pack(f"{len(arguments)}q", *arguments), task_index, None)


class SimulatedAio(ThreadedAio):
    """A read's descriptor is its expert index. Reads advance at random in a poll, and one ends in a wait."""

    def __init__(self, simulation):
        super().__init__(executor=self, read_into=None)
        self._simulation = simulation
        self._tasks = []

    def submit(self, task):
        request_id, expert_index, address, size_bytes, offset = task.args

        def read():
            try:
                yield from self._simulation._run_reads([(expert_index, offset, size_bytes, address)])
            except CheckpointError:
                self._events.put((request_id, 0))
            else:
                self._events.put((request_id, size_bytes))

        self._simulation.disk_reads.append(expert_index)
        self._tasks.append(SimulatedTask(self._simulation, read()))

    def _get_event(self, event_address, timeout_address):
        self._simulation.advance_tasks()
        while any(view_host_memory(timeout_address, 16)) and self._events.empty() and self._tasks:
            self._tasks.pop(self._simulation._timing_rng.randrange(len(self._tasks))).wait()
        return super()._get_event(event_address, timeout_address)


class LeasedStepSimulation:
    """Plays the back end, on one thread. It is also the lease manager's `ExpertLoader`."""

    def __init__(self, simulation):
        self.matmuls = []  # The ("gated" or "down", expert index) of each task of the latest step, in order.
        self._simulation = simulation
        self._cache = simulation.compute_cache
        self._access_stats = simulation.access_stats
        self._slot_bytes = self._access_stats.size_bytes.tolist()
        self._tables = CpuAdmissionTables(
            self._cache.slot_table, self._slot_bytes, self._access_stats.layer_offsets[:-1]
        )
        self._reader = CpuExpertReader(self._tables, thread_count=1)
        self._reader.open(load_kernels())
        self._lease_manager = CpuLeaseManager(simulation.tier, self)
        self._aio = SimulatedAio(simulation)
        self._invalid_slots = []  # Exceptions cannot cross compiled code.

    def get_slot_reads(self):
        """The first of an expert's two parts stands for its gate and up matrices."""
        parts = [
            [(expert_index, offset, part_bytes, offset) for offset in (0, part_bytes)]
            for expert_index, slot_bytes in enumerate(self._slot_bytes)
            for part_bytes in [slot_bytes // READS_PER_EXPERT]
        ]
        part_counts = np.array([(1, READS_PER_EXPERT)] * len(parts))
        return SlotReads(np.array(parts), part_counts, self._aio.calls, False, False, self._fail_part)

    def record_kernel_reads(self, expert_indices, size_bytes):
        pass

    def run_step(self, accesses, predictions=()):
        """Return False if the cache refuses the lease. `predictions[i]` has expert indices for access `i + 1`."""
        sizes = [len(experts) for experts in (*accesses, *predictions)]
        lease = self._lease_manager.acquire(max(sizes))
        if lease is None:
            return False
        self.matmuls = []
        self._tables.begin_step(lease.admission, len(accesses), sum(sizes))
        self._reader.begin_step(lease.reads)
        for index, experts in enumerate(accesses):
            self._run_access(sorted(experts), predictions[index] if index < len(predictions) else [])
        result = self._tables.end_step()
        self._simulation.events += [CacheEvent("compute", "evict", index) for index in result.victims.tolist()]
        self._simulation.events += [CacheEvent("compute", "load", index) for index in result.loaded_experts.tolist()]
        assert not self._cache.is_pinned[result.victims].any()
        assert self._invalid_slots == []
        self._lease_manager.release(CpuLeaseResult(result, self._reader.end_step(result)))
        expected_matmuls = ["gated"] * GATED_TASK_COUNT + ["down"] * DOWN_TASK_COUNT
        for expert_index in set().union(*accesses):
            assert [name for name, index in self.matmuls if index == expert_index] == expected_matmuls
        return True

    def _run_access(self, experts, predicted):
        active_experts = np.array([len(experts), *experts])
        predictions = np.array(predicted, np.int64)
        layer_address, predicted_layer_address = map(self._get_layer_address, (experts, predicted or experts))
        prediction_arguments = predicted_layer_address, predictions.ctypes.data, 1, len(predictions)
        active_address = active_experts.ctypes.data
        call_kernel(ADMISSION_KERNEL, self._tables.state_address, layer_address, active_address, *prediction_arguments)

        capacity = len(experts) + 1  # The launch has tasks for more experts than are used.
        schedule = np.zeros(expert_tasks.get_schedule_bytes(capacity) // 8, np.int64)
        scheduled_experts = schedule[expert_tasks.Schedule.dtype.itemsize // 8 :]
        call_kernel(SCHEDULE_KERNEL, self._reader.state_address, active_address, schedule.ctypes.data, capacity)
        gated = _MATMUL_TYPE(lambda _, task, __: self._check_slot("gated", scheduled_experts[task // GATED_TASK_COUNT]))
        down = _MATMUL_TYPE(lambda _, task, __: self._check_slot("down", scheduled_experts[task // DOWN_TASK_COUNT]))
        commands = pack_command(platform.get_function_address(gated), GATED_TASK_COUNT, False)
        commands += pack_command(platform.get_function_address(down), DOWN_TASK_COUNT, False)
        arguments = self._reader.state_address, schedule.ctypes.data, capacity, get_bytes_address(commands)
        for task_index in range(capacity * (GATED_TASK_COUNT + DOWN_TASK_COUNT)):
            call_kernel(TASK_KERNEL, *arguments, platform.get_yield_function(), task_index=task_index)

    def _get_layer_address(self, experts):
        layer_index = self._access_stats.layer_indices[experts[0]]
        return self._tables.get_layer_address(self._access_stats.layer_offsets[layer_index])

    def _check_slot(self, matmul_name, expert_index):
        expert_index = int(expert_index)
        self.matmuls.append((matmul_name, expert_index))
        size_bytes = self._slot_bytes[expert_index] // (READS_PER_EXPERT if matmul_name == "gated" else 1)
        slot = self._cache.slot_table.item(expert_index)
        if not slot or view_host_memory(slot, size_bytes) != make_expert_bytes(expert_index, size_bytes):
            self._invalid_slots.append((matmul_name, expert_index))
        return 0

    def _fail_part(self, expert_index, slot, part_index, byte_count):
        raise CheckpointError(f"cannot read expert {expert_index}")
