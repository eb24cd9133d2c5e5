"""Measures how fast a GPU copies from pinned RAM, and within its own memory."""

import time
from contextlib import ExitStack
from typing import NamedTuple

from overspill.backends.cuda.allocators import GpuArena
from overspill.memory.arena import MemoryRange
from overspill.sizes import MIB

MAX_PROBE_BYTES = 128 * MIB  # Larger than the caches of a CPU or a GPU.
_REPEAT_COUNT = 3


class GpuBandwidth(NamedTuple):
    link_bytes_per_s: float
    memory_bytes_per_s: float


def measure_bandwidth(gpu_arena: GpuArena, host_range: MemoryRange) -> GpuBandwidth:
    """`host_range` is pinned memory, which is only read. The arena must have some free memory."""
    with ExitStack() as cleanup:
        slab = gpu_arena.allocate(min(2 * host_range.size_bytes, gpu_arena.max_slab_bytes), may_reclaim=False)
        cleanup.callback(gpu_arena.free, slab)
        size_bytes = min(host_range.size_bytes, slab.size_bytes // 2)

        def measure_copy(source_address: int) -> float:
            durations_s = []
            for _ in range(_REPEAT_COUNT):
                start_time = time.perf_counter()
                gpu_arena.copy(slab.address, source_address, size_bytes).wait()
                durations_s.append(time.perf_counter() - start_time)
            return size_bytes / min(durations_s)

        cleanup.callback(setattr, gpu_arena, "uploaded_bytes", gpu_arena.uploaded_bytes)
        # A copy within the GPU both reads and writes its memory.
        return GpuBandwidth(measure_copy(host_range.address), 2 * measure_copy(slab.address + size_bytes))
