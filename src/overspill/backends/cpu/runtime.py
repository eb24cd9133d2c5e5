"""Owns the CPU's compiled kernels, resident weights and thread pool."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from overspill.backends.cpu.graph_builder import CpuGraphResources
from overspill.backends.cpu.jit.compiler import CpuTarget
from overspill.backends.cpu.jit.kernel_cache import KernelLibrary
from overspill.backends.cpu.jit.kernel_spec import CpuKernelSpec
from overspill.backends.cpu.thread_pool import IDLE_SPIN_COUNT, QUEUE_KERNELS, ThreadPool, get_pool_bytes
from overspill.backends.interface import ExpertTables
from overspill.backends.row_tables.table_set import TableSet
from overspill.backends.weight_loader import get_resident_bytes, load_weights
from overspill.checkpoint.types import Tensor
from overspill.memory.arena import Arena
from overspill.sizes import round_up
from overspill.storage.weight_reader import WeightReader


class CpuRuntime:
    """The base of every user of CPU kernels. Its life cycle is: dry runs, `compile_kernels`, `load`, then steps.

    During dry runs the two address tables are defaultdicts, so looking up a kernel or a weight registers it.
    """

    idle_spin_count = IDLE_SPIN_COUNT

    def __init__(self, expert_tables: ExpertTables, thread_count: int) -> None:
        self.tables = TableSet()
        self._expert_tables = expert_tables
        self._thread_count = thread_count
        self._scratch_bytes = 0  # For each thread.
        self._kernel_addresses: dict[CpuKernelSpec, int] = defaultdict(int, dict.fromkeys(QUEUE_KERNELS, 0))
        self._weight_addresses: dict[Tensor, int] = defaultdict(int)

    @property
    def resident_bytes(self) -> int:
        slab_sizes = self._get_weight_bytes(), get_pool_bytes(self._thread_count, self._scratch_bytes)
        return self.tables.host_bytes + sum(round_up(size_bytes, Arena.granularity_bytes) for size_bytes in slab_sizes)

    @property
    def resident_tensors(self) -> list[Tensor]:
        return list(self._weight_addresses)

    def mark_reference_kernels(self) -> None:
        """Make the numerics id cover the kernels that dry runs have listed so far. See `backends.numerics`."""
        self._reference_kernels = list(self._kernel_addresses)

    def get_numerics_id(self) -> str:
        """Valid only after `mark_reference_kernels` and `compile_kernels`."""
        return self._library.get_numerics_id(self._reference_kernels)

    def compile_kernels(self, cache_dir: Path, notify: Callable[[str], None]) -> None:
        self._library = KernelLibrary(self._kernel_addresses, CpuTarget.detect_host(), cache_dir, notify)
        self._kernel_addresses = self._library

    def load(self, arena: Arena, reader: WeightReader, cleanup: ExitStack) -> None:
        """Load the resident weights, open the tables and start the threads. `cleanup` undoes all of it."""
        slab = arena.allocate(self._get_weight_bytes())
        cleanup.callback(arena.free, slab)
        weight_addresses = load_weights(self._weight_addresses, reader, slab.address)
        self.tables.open(arena, reader.open_row_reader, cleanup)
        self.start_threads(arena, weight_addresses, cleanup)

    def start_threads(self, arena: Arena, weight_addresses: dict[Tensor, int], cleanup: ExitStack) -> None:
        """Start the thread pool, with every resident tensor already at its address in `weight_addresses`."""
        self._weight_addresses = weight_addresses
        self.thread_pool = ThreadPool(
            self._kernel_addresses, arena, self._thread_count, self._scratch_bytes, self.idle_spin_count
        )
        cleanup.callback(self.thread_pool.close)

    def cancel(self) -> None:
        self.thread_pool.cancel()

    def _get_graph_resources(self) -> CpuGraphResources:
        return CpuGraphResources(
            get_kernel_address=self._kernel_addresses.__getitem__,
            get_weight_address=self._weight_addresses.__getitem__,
            require_scratch=self._require_scratch,
            expert_tables=self._expert_tables,
            thread_count=self._thread_count,
            tables=self.tables,
        )

    def _require_scratch(self, size_bytes: int) -> None:
        self._scratch_bytes = max(self._scratch_bytes, size_bytes)

    def _get_weight_bytes(self) -> int:
        """The resident size, which is at least 1 since an arena has no empty slabs."""
        return max(sum(map(get_resident_bytes, self._weight_addresses)), 1)
