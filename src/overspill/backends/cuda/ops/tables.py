"""Ops that look up rows of a table."""

from typing import NamedTuple

import numpy as np

from overspill.backends.cuda.graph_builder import CudaGraphBuilder
from overspill.backends.cuda.mapped_buffer import MappedBuffer
from overspill.backends.cuda.ops import matmul
from overspill.backends.cuda.step_context import CudaStepContext
from overspill.backends.cuda.weight_upload import align_device_bytes
from overspill.backends.row_tables.table import RowTable
from overspill.backends.specs.tables import NgramHash
from overspill.backends.workspace import Buffer
from overspill.checkpoint.types import Tensor
from overspill.errors import CheckpointError

_INDEX_BYTES = 4


def embed_from_disk(builder: CudaGraphBuilder, table: Tensor, scale: float) -> Buffer:
    return _look_up_rows(builder, builder.resources.tables.get_table((table,), None), scale)


def embed_ngrams(builder: CudaGraphBuilder, parts: tuple[Tensor, ...], ngram_hash: NgramHash) -> Buffer:
    return _look_up_rows(builder, builder.resources.tables.get_table(parts, ngram_hash), 1.0)


class _CudaRowCopyStep(NamedTuple):
    """The graph break that writes a step's rows to mapped memory. It does not wait for the GPU."""

    table: RowTable
    row_count: int
    rows: MappedBuffer
    row_indices: MappedBuffer
    is_leased: bool

    def run(self, context: CudaStepContext) -> None:
        self.row_indices.view_array(np.int32, self.row_count)[:] = np.arange(self.row_count)
        rows = self.rows.view_array(np.uint8, self.row_count, self.table.row_bytes)
        try:
            self.table.copy_rows(rows)
        except CheckpointError as error:
            if not self.is_leased:
                raise
            rows.fill(0)
            self.table.deferred_error = error  # A leased step must run to its end, or the slot table would be lost.


def _look_up_rows(builder: CudaGraphBuilder, table: RowTable, scale: float) -> Buffer:
    first_part = table.parts[0]
    out = builder.allocate_buffer(builder.shape.token_count, table.rows_per_token * first_part.shape[1])
    row_count = out.token_count * table.rows_per_token
    # The indices follow the rows, so one kernel copies both, and a load past the last row stays within the buffer.
    indices_offset = align_device_bytes(row_count * table.row_bytes)
    size_bytes = indices_offset + _INDEX_BYTES * row_count
    rows = builder.get_mapped_buffer(table, size_bytes)
    row_indices = rows.offset_by(indices_offset)
    builder.add_graph_break(
        _CudaRowCopyStep(table, row_count, rows, row_indices, builder.shape.expert_lookup != "host")
    )
    builder.add_copy(rows.mirror_address, rows.device_address, size_bytes)
    matmul.gather_rows(builder, first_part, out, row_count, row_indices.mirror_address, rows.mirror_address, scale)
    return out


class CudaTableOps(CudaGraphBuilder):
    embed = matmul.embed
    embed_from_disk = embed_from_disk
    embed_ngrams = embed_ngrams
