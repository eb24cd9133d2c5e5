"""Reduces a step's logits to greedy tokens, which the GPU writes directly to pinned memory."""

import numpy as np

from overspill.backends.cuda.graph_builder import CudaGraphBuilder
from overspill.backends.cuda.kernels import greedy
from overspill.backends.cuda.kernels.kernel_spec import CudaKernelSpec, next_power_of_two
from overspill.backends.cuda.mapped_buffer import MappedBuffer
from overspill.backends.cuda.row_kernel import get_row_stride
from overspill.backends.interface import GreedyToken
from overspill.backends.workspace import Buffer

_MAX_TILE_COLUMNS = 8192
_WARP_COUNT = 16
_TOKEN_DTYPE = np.dtype([("token_id", np.int32), ("logprob", np.float32)])


def add_greedy_launch(builder: CudaGraphBuilder, logits: Buffer) -> MappedBuffer:
    """Return the memory that `read_greedy_tokens` takes."""
    out = builder.get_mapped_buffer("greedy tokens", _TOKEN_DTYPE.itemsize * logits.token_count)
    kernel = CudaKernelSpec.from_function(
        greedy.select_greedy_tokens,
        warp_count=_WARP_COUNT,
        vocab_size=logits.width,
        row_stride=get_row_stride(logits.width),
        tile_columns=min(next_power_of_two(logits.width), _MAX_TILE_COLUMNS),
    )
    builder.add_grid_launch(kernel, (logits.token_count,), logits.address, out.device_address)
    return out


def read_greedy_tokens(buffer: MappedBuffer, row_count: int) -> list[GreedyToken]:
    return list(map(GreedyToken._make, buffer.view_array(_TOKEN_DTYPE, row_count).tolist()))
