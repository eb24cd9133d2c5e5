"""Records CPU kernel launches as packed thread pool commands."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain, groupby
from typing import NamedTuple, override

import numpy as np
from numpy.typing import NDArray

from overspill.backends.batch_metadata import BatchShape
from overspill.backends.cpu.admission import CpuAdmissionTables
from overspill.backends.cpu.jit.kernel_spec import CpuKernelSpec
from overspill.backends.cpu.kernels.elementwise import gather_rows
from overspill.backends.cpu.sparse_attention_runner import SelectionFence
from overspill.backends.cpu.step_context import CpuStepContext
from overspill.backends.cpu.thread_pool import (
    RUN_INLINE_KERNEL,
    count_tasks,
    get_bytes_address,
    is_concurrent,
    pack_command,
)
from overspill.backends.graph_builder import GraphBuilder
from overspill.backends.interface import EvictionConfig, ExpertTables
from overspill.backends.row_tables.table_set import TableSet
from overspill.backends.step_graph import GraphBreak, StepGraph
from overspill.backends.workspace import Buffer
from overspill.checkpoint.types import Tensor
from overspill.sizes import ceil_div

_TOKENS_PER_TASK = 16


@dataclass
class CpuStepGraph(StepGraph[bytes, CpuStepContext]):
    retained: list[object]  # The memory outside the workspace that launches refer to.
    max_access_sizes: list[int]  # For each run of an MoE layer, the most experts that it can use.
    tail_task_count: int  # At least this many of the last tasks come after every expert.


class AdmissionResources(NamedTuple):
    tables: CpuAdmissionTables
    reader_address: int


class CpuGraphResources(NamedTuple):
    """What a graph refers to outside its workspace. In a dry run the functions note each request and return 0."""

    get_kernel_address: Callable[[CpuKernelSpec], int]
    get_weight_address: Callable[[Tensor], int]
    require_scratch: Callable[[int], None]  # Declares that a kernel needs this many bytes of per-thread scratch.
    expert_tables: ExpertTables
    thread_count: int
    tables: TableSet
    admission: AdmissionResources | None = None  # For graphs whose `expert_lookup` is "admission".


class RoutingPrediction(NamedTuple):
    layer_index: int
    address: int  # int64 [token, rank] expert indices
    token_count: int
    top_k: int


class CpuGraphBuilder(GraphBuilder[bytes, bytes, CpuStepContext]):
    def __init__(
        self,
        shape: BatchShape,
        workspace_address: int,
        resources: CpuGraphResources,
        layer_count: int,
        eviction: EvictionConfig | None,
    ) -> None:
        super().__init__(shape, workspace_address, resources.get_weight_address, layer_count, eviction)
        self.resources = resources
        self.pending_prediction: RoutingPrediction | None = None  # For the next `routed_experts`.
        self.selection_fence = SelectionFence()  # Every `select_groups` of a host-driven step advances it.
        self.retained: list[object] = []  # This and the next become fields of the graph.
        self.max_access_sizes: list[int] = []
        self.tail_start = 0  # The index in `pending_launches` that follows the latest launch of admitted experts.

    def add_launch(
        self, kernel: CpuKernelSpec, task_count: int, *arguments: int, may_run_concurrently: bool = False
    ) -> None:
        """With `may_run_concurrently`, the launch does not depend on the previous one."""
        kernel_address = self.resources.get_kernel_address(kernel)  # Even with no tasks, so that a dry run lists it.
        if task_count:
            self.pending_launches.append(pack_command(kernel_address, task_count, may_run_concurrently, *arguments))

    def add_row_launch(
        self,
        kernel: CpuKernelSpec,
        token_count: int,
        *arguments: int,
        rows_per_token: int = 1,
        may_run_concurrently: bool = False,
    ) -> None:
        """Launch a kernel whose first two arguments are its row count and its rows per task."""
        task_count = ceil_div(token_count, _TOKENS_PER_TASK)
        row_count = token_count * rows_per_token
        rows_per_task = _TOKENS_PER_TASK * rows_per_token
        self.add_launch(
            kernel, task_count, row_count, rows_per_task, *arguments, may_run_concurrently=may_run_concurrently
        )

    def attach_to_parallel_launches(self, command: bytes) -> None:
        """Add a concurrent `command` after each launch of several tasks since `tail_start`.

        The first thread to find no task left runs it, while it would otherwise wait for the others.
        """
        self.pending_launches[self.tail_start :] = chain.from_iterable(
            (launch, command) if count_tasks(launch) > 1 else (launch,)
            for launch in self.pending_launches[self.tail_start :]
        )

    def retain_commands(self, commands: list[bytes]) -> int:
        """Return the address of these consecutive commands, for a kernel that runs them itself."""
        table = b"".join(commands)
        self.retained.append(table)
        return get_bytes_address(table)

    def finish_graph(self, logits: Buffer) -> CpuStepGraph:
        self.check_logits(logits)
        tail_task_count = sum(map(count_tasks, self._merge_single_tasks(self.pending_launches[self.tail_start :])))
        self.add_graph_break()
        return CpuStepGraph(
            self.metadata,
            self._segments,
            logits,
            self.workspace_bytes,
            self.retained,
            self.max_access_sizes,
            tail_task_count,
            layer_count=self.layer_count,
            input_hidden_states=self.input_hidden_states,
            output_hidden_states=self.output_hidden_states,
        )

    @override
    def add_graph_break(self, graph_break: GraphBreak[CpuStepContext] | None = None) -> None:
        self.pending_launches = self._merge_single_tasks(self.pending_launches)
        self.tail_start = 0
        super().add_graph_break(graph_break)

    @override
    def _gather_rows(self, x: Buffer, row_indices: NDArray[np.int32]) -> Buffer:
        out = self.allocate_buffer(len(row_indices), x.width)
        kernel = CpuKernelSpec.from_function(gather_rows)
        self.add_row_launch(kernel, out.token_count, x.address, out.address, x.row_bytes, row_indices.ctypes.data)
        return out

    @override
    def _pack_launches(self, launches: list[bytes]) -> bytes:
        return b"".join(launches)

    def _merge_single_tasks(self, launches: list[bytes]) -> list[bytes]:
        """Make one task of each run of single-task launches, which replaces its barriers by one."""
        # A stage is a launch and the following ones that may overlap it.
        stages: list[list[bytes]] = []
        for command in launches:
            if stages and is_concurrent(command):
                stages[-1].append(command)
            else:
                stages.append([command])
        merged = []
        for is_serial, group in groupby(stages, lambda stage: all(count_tasks(command) == 1 for command in stage)):
            commands = list(chain.from_iterable(group))
            if is_serial:
                kernel_address = self.resources.get_kernel_address(RUN_INLINE_KERNEL)
                commands = [pack_command(kernel_address, 1, False, self.retain_commands(commands), len(commands))]
            merged += commands
        return merged
