"""A `CpuRuntime` whose kernels admit and read experts themselves, under a `CpuLease`."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import override

from overspill.backends.cpu.admission import CpuAdmissionTables
from overspill.backends.cpu.expert_reader import READER_KERNELS, CpuExpertReader
from overspill.backends.cpu.graph_builder import AdmissionResources, CpuGraphResources, CpuStepGraph
from overspill.backends.cpu.runtime import CpuRuntime
from overspill.backends.expert_lease import CpuLease, CpuLeaseResult
from overspill.backends.interface import ExpertTables
from overspill.checkpoint.types import Tensor
from overspill.memory.arena import Arena


class CpuAdmissionRuntime(CpuRuntime):
    def __init__(self, expert_tables: ExpertTables, thread_count: int) -> None:
        super().__init__(expert_tables, thread_count)
        first_expert_indices = sorted(expert_tables.first_expert_index.values())
        self._admission = CpuAdmissionTables(
            expert_tables.slot_addresses, expert_tables.slot_bytes, first_expert_indices
        )
        self._reader = CpuExpertReader(self._admission, thread_count)

    @override
    def compile_kernels(self, cache_dir: Path, notify: Callable[[str], None]) -> None:
        self._kernel_addresses.update(dict.fromkeys(READER_KERNELS, 0))
        super().compile_kernels(cache_dir, notify)

    @override
    def start_threads(self, arena: Arena, weight_addresses: dict[Tensor, int], cleanup: ExitStack) -> None:
        self._reader.open(self._kernel_addresses)
        super().start_threads(arena, weight_addresses, cleanup)

    @override
    def cancel(self) -> None:
        super().cancel()  # First, so that a step whose waits are aborted always raises.
        self._reader.cancel()

    @override
    def _get_graph_resources(self) -> CpuGraphResources:
        admission = AdmissionResources(self._admission, self._reader.state_address)
        return super()._get_graph_resources()._replace(admission=admission)

    def _begin_lease(self, lease: CpuLease, graph: CpuStepGraph) -> None:
        self._admission.begin_step(lease.admission, len(graph.max_access_sizes), sum(graph.max_access_sizes))
        self._reader.begin_step(lease.reads)

    def _end_lease(self) -> CpuLeaseResult:
        """Every kernel that uses an expert must have finished."""
        admission = self._admission.end_step()
        return CpuLeaseResult(admission, self._reader.end_step(admission))
