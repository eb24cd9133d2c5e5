"""Times the expert cache's own work in a decode step, in Python and in the admission kernel, without any reads."""

import struct
import tempfile
import time
from pathlib import Path

import numpy as np
from runner import print_header, print_row

from overspill.backends.cpu.admission import ADMISSION_KERNEL, CpuAdmissionTables
from overspill.backends.cpu.jit.compiler import CpuTarget
from overspill.backends.cpu.jit.kernel_cache import KernelLibrary
from overspill.backends.cpu.thread_pool import KERNEL_TYPE
from overspill.backends.expert_lease import CpuLeaseResult, ReadResult
from overspill.eviction.access_stats import AccessStats
from overspill.eviction.policies import NextUsePolicy
from overspill.expert_cache.cache_tier import CacheTier
from overspill.expert_cache.cpu_lease import CpuLeaseManager
from overspill.expert_cache.slot_cache import SlotCache
from overspill.memory.arena import Arena
from overspill.memory.events import CompletedEvent
from overspill.memory.slot_loader import IoPriority

SLOT_BYTES = 4096
STEP_COUNT = 300
# (layer_count, experts_per_layer, top_k, cached_fraction)
CASES = ((24, 32, 8, 1.0), (24, 32, 8, 0.42), (60, 512, 10, 0.25))
NO_READS = ReadResult(np.zeros(0, np.int64), 0, 0.0, None)


class InstantLoader(CompletedEvent):
    """Serves as the loader and as each of its pending loads, which are always complete."""

    def start_load(self, expert_index: int, slot_address: int, priority: IoPriority) -> "InstantLoader":
        return self

    def get_slot_reads(self) -> None:
        return None

    def record_kernel_reads(self, expert_indices: np.ndarray, size_bytes: int) -> None:
        pass


def measure_cache(
    library: KernelLibrary, layer_count: int, experts_per_layer: int, top_k: int, cached_fraction: float
) -> tuple[float, float, float]:
    """Return a token's milliseconds in Python and in the kernel, and the miss rate, for skewed, noisy routing."""
    rng = np.random.default_rng(0)
    expert_count = layer_count * experts_per_layer
    access_stats = AccessStats([SLOT_BYTES] * expert_count, np.repeat(range(layer_count), experts_per_layer).tolist())
    arena = Arena(int(expert_count * cached_fraction) * SLOT_BYTES)
    cache = SlotCache(arena, NextUsePolicy(access_stats), InstantLoader(), np.zeros(expert_count, np.int64))
    tier = CacheTier(cache)
    tier.preload_experts(rng.permutation(expert_count).tolist())
    lease_manager = CpuLeaseManager(tier, InstantLoader())
    first_indices = np.arange(layer_count) * experts_per_layer
    tables = CpuAdmissionTables(cache.slot_table, [SLOT_BYTES] * expert_count, first_indices.tolist())
    admit_experts = KERNEL_TYPE(library[ADMISSION_KERNEL])

    active = np.full((layer_count, 1 + top_k), top_k)  # A count, and then the expert indices.
    predicted = np.zeros((layer_count, top_k), np.int64)
    layer_addresses = list(map(tables.get_layer_address, first_indices))
    launches = []
    for layer_index in range(layer_count):
        next_index = min(layer_index + 1, layer_count - 1)
        access = layer_addresses[layer_index], active[layer_index].ctypes.data
        prediction = layer_addresses[next_index], predicted[next_index].ctypes.data, next_index - layer_index, top_k
        launches.append(struct.pack("7q", tables.state_address, *access, *prediction))

    popularity = rng.normal(0, 1.2, (layer_count, experts_per_layer))
    durations_s = []
    for _ in range(STEP_COUNT):
        logits = popularity + rng.gumbel(size=popularity.shape)
        active[:, 1:] = np.sort(np.argsort(-logits)[:, :top_k]) + first_indices[:, None]
        predicted[:] = np.argsort(-logits + rng.normal(0, 0.4, logits.shape))[:, :top_k] + first_indices[:, None]
        start_s = time.perf_counter()
        tables.begin_step(lease_manager.acquire(top_k).admission, layer_count, layer_count * top_k)
        kernel_start_s = time.perf_counter()
        for arguments in launches:
            admit_experts(arguments, None, None)
        kernel_s = time.perf_counter() - kernel_start_s
        lease_manager.release(CpuLeaseResult(tables.end_step(), NO_READS))
        durations_s.append((time.perf_counter() - start_s - kernel_s, kernel_s))
    python_ms, kernel_ms = 1e3 * np.mean(durations_s[STEP_COUNT // 2 :], axis=0)
    return python_ms, kernel_ms, 1 - cache.get_stats().hit_rate


def main() -> None:
    Arena.granularity_bytes = SLOT_BYTES
    with tempfile.TemporaryDirectory() as cache_directory:
        library = KernelLibrary([ADMISSION_KERNEL], CpuTarget.detect_host(), Path(cache_directory), lambda _: None)
    print_header("Experts", "Cached", "Misses", "Python, ms per token", "Kernel, ms per token", text_column_count=0)
    for layer_count, experts_per_layer, top_k, cached_fraction in CASES:
        python_ms, kernel_ms, miss_rate = measure_cache(library, layer_count, experts_per_layer, top_k, cached_fraction)
        cells = f"{cached_fraction:.0%}", f"{miss_rate:.0%}", f"{python_ms:.2f}", f"{kernel_ms:.2f}"
        print_row(layer_count * experts_per_layer, *cells)


if __name__ == "__main__":
    main()
