"""Multiplies by experts' matrices outside a graph, for a transformers model that computes everything else itself."""

from collections.abc import Iterable

import numpy as np

from overspill.array_types import Int64Array
from overspill.backends.cpu.kernels import matmul as matmul_kernels
from overspill.backends.cpu.ops.matmul import choose_rows_per_task, make_matmul_kernel
from overspill.backends.cpu.runtime import CpuRuntime
from overspill.backends.cpu.thread_pool import pack_command
from overspill.backends.interface import ExpertTables, Float32Array
from overspill.backends.workspace import get_row_bytes
from overspill.checkpoint.types import Tensor
from overspill.sizes import ceil_div


class CpuExpertMatmul(CpuRuntime):
    def __init__(self, expert_tables: ExpertTables, thread_count: int, sample_matrices: Iterable[Tensor]) -> None:
        """`sample_matrices` has one unquantized matrix of each format and shape that will be multiplied."""
        super().__init__(expert_tables, thread_count)
        for matrix in sample_matrices:
            self._kernel_addresses[make_matmul_kernel(matrix, is_routed=True)] = 0
            self._require_scratch(matmul_kernels.get_scratch_bytes(matrix.shape[1]))

    def multiply_experts(
        self,
        sample_matrix: Tensor,
        matrix_index: int,
        expert_indices: Int64Array,
        input_counts: Int64Array,
        inputs: Float32Array,
    ) -> Float32Array:
        """Return `inputs @ matrix.T`, with each expert's matrix applied to its own consecutive rows of `inputs`.

        `matrix_index` is 0, 1 or 2 for gate, up or down, and `sample_matrix` has that matrix's format and shape.
        `expert_indices` is sorted, and `input_counts` has each expert's number of rows.
        """
        row_count, column_count = sample_matrix.shape
        first_expert_index = expert_indices.item(0)
        starts = np.zeros(expert_indices[-1] - first_expert_index + 2, np.int32)
        starts[expert_indices - first_expert_index + 1] = input_counts
        starts.cumsum(out=starts)

        padding = get_row_bytes(column_count) // 4 - column_count
        if padding:
            inputs = np.pad(inputs, ((0, 0), (0, padding)))
        inputs = np.ascontiguousarray(inputs, np.float32)
        outputs = np.empty((len(inputs), get_row_bytes(row_count) // 4), np.float32)

        expert_count = len(expert_indices)
        rows_per_task = choose_rows_per_task(
            row_count, sample_matrix.size_bytes, expert_count, len(inputs) // expert_count, self._thread_count
        )
        command = pack_command(
            self._kernel_addresses[make_matmul_kernel(sample_matrix, is_routed=True)],
            expert_count * ceil_div(row_count, rows_per_task),
            False,
            expert_indices.ctypes.data,
            self._expert_tables.slot_addresses.ctypes.data,
            starts.ctypes.data - starts.itemsize * first_expert_index,  # The kernel indexes it by expert index.
            0,  # A routed matmul takes its token counts from `starts`.
            row_count,
            rows_per_task,
            inputs.ctypes.data,
            outputs.ctypes.data,
            self._expert_tables.matrix_offsets[matrix_index].ctypes.data,
        )
        try:
            self.thread_pool.submit(command).wait()
        except KeyboardInterrupt:
            self.thread_pool.synchronize()  # The arrays must outlive the kernel.
            raise
        return outputs[:, :row_count]
