"""A `StepGraph` for the GPU, which must also copy the batch's metadata to where kernels read it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from overspill.backends.batch_metadata import copy_input_hidden_states
from overspill.backends.cpu.graph_builder import CpuStepGraph
from overspill.backends.cuda.admission import AdmissionTables
from overspill.backends.cuda.device import LaunchList, MemcpyKind, StreamKind
from overspill.backends.cuda.mapped_buffer import MappedBuffer
from overspill.backends.cuda.row_kernel import get_row_stride
from overspill.backends.cuda.step_context import CudaStepContext
from overspill.backends.specs.moe import MoeSpec
from overspill.backends.step_graph import StepGraph


@dataclass
class CudaStepGraph(StepGraph[LaunchList, CudaStepContext]):
    mapped_inputs: list[tuple[NDArray[Any], MappedBuffer]]  # The `metadata` arrays that kernels read.
    admission_tables: AdmissionTables | None  # Present if the step runs under a `StepLease`.
    mapped_bytes: int  # How much of `CudaGraphResources.mapped_buffer` the graph uses.
    service_graph: CpuStepGraph | None  # The CPU's launches, if the shape's `expert_lookup` is "service".
    greedy_tokens: MappedBuffer | None  # Present if the shape `is_greedy`.
    moe_specs: list[MoeSpec]  # One for each access.

    @property
    def service_workspace_bytes(self) -> int:
        return self.service_graph.workspace_bytes if self.service_graph else 0

    def write_inputs(self, context: CudaStepContext) -> None:
        tables = []
        for chunk in context.batch:
            tables.append(chunk.block_addresses)
            tables.extend(snapshot.addresses for snapshot in chunk.snapshots)
        addresses = context.runtime.block_table_staging.upload_tables(tables)
        address_by_id = dict(zip(map(id, tables), addresses, strict=True))
        self.metadata.write(context.batch, lambda table: address_by_id[id(table)])
        for array, view in self._input_views:
            view[:] = array
        if self.input_hidden_states.token_count:
            self._upload_hidden_states(context)

    def _upload_hidden_states(self, context: CudaStepContext) -> None:
        target = self.input_hidden_states
        rows = np.empty((target.token_count, get_row_stride(target.width)), np.float32)
        copy_input_hidden_states(context.batch, rows)
        context.runtime.arena.wait_for_memset()
        context.device.copy(StreamKind.COMPUTE, MemcpyKind.H2D, target.address, rows.ctypes.data, rows.nbytes)

    @cached_property
    def _input_views(self) -> list[tuple[NDArray[Any], NDArray[Any]]]:
        """The views are created lazily, because mapped memory does not exist in a dry run."""
        return [(array, buffer.view_array(array.dtype, *array.shape)) for array, buffer in self.mapped_inputs]
