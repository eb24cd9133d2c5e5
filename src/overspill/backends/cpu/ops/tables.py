"""Ops that look up rows of a table."""

import numpy as np

from overspill.backends.cpu.graph_builder import CpuGraphBuilder
from overspill.backends.cpu.ops import matmul
from overspill.backends.cpu.step_context import CpuStepContext
from overspill.backends.row_tables.table import RowTable
from overspill.backends.specs.tables import NgramHash
from overspill.backends.workspace import Buffer
from overspill.checkpoint.types import Tensor
from overspill.memory.arena import view_host_memory


def embed_from_disk(builder: CpuGraphBuilder, table: Tensor, scale: float) -> Buffer:
    return _look_up_rows(builder, builder.resources.tables.get_table((table,), None), scale)


def embed_ngrams(builder: CpuGraphBuilder, parts: tuple[Tensor, ...], ngram_hash: NgramHash) -> Buffer:
    return _look_up_rows(builder, builder.resources.tables.get_table(parts, ngram_hash), 1.0)


class _CpuRowCopyStep:
    """The graph break that copies a step's rows to the workspace."""

    def __init__(self, table: RowTable, row_count: int, address: int) -> None:
        self.row_indices = np.arange(row_count, dtype=np.int32)  # The kernel reads the copies in order.
        self._table = table
        self._address = address

    def run(self, context: CpuStepContext) -> None:
        context.thread_pool.synchronize()  # Earlier kernels may use the same memory. The reads proceed meanwhile.
        memory = view_host_memory(self._address, len(self.row_indices) * self._table.row_bytes)
        self._table.copy_rows(np.frombuffer(memory, np.uint8).reshape(-1, self._table.row_bytes))


def _look_up_rows(builder: CpuGraphBuilder, table: RowTable, scale: float) -> Buffer:
    first_part = table.parts[0]
    out = builder.allocate_buffer(builder.shape.token_count, table.rows_per_token * first_part.shape[1])
    row_count = out.token_count * table.rows_per_token
    with builder.scope():
        rows_address = builder.allocate(row_count * table.row_bytes)
        step = _CpuRowCopyStep(table, row_count, rows_address)
        builder.add_graph_break(step)
        matmul.gather_rows(builder, first_part, out, row_count, step.row_indices.ctypes.data, rows_address, scale)
    return out


class CpuTableOps(CpuGraphBuilder):
    embed = matmul.embed
    embed_from_disk = embed_from_disk
    embed_ngrams = embed_ngrams
