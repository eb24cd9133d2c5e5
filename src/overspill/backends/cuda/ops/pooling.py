"""The GPU's op that pools groups of consecutive tokens into one vector."""

from overspill.backends.cuda.graph_builder import CudaGraphBuilder
from overspill.backends.cuda.kernels import pooling as kernels
from overspill.backends.cuda.kernels.kernel_spec import CudaKernelSpec
from overspill.backends.cuda.ops.recurrence import get_state_arguments
from overspill.backends.specs.pooling import PoolingSpec
from overspill.backends.workspace import Buffer
from overspill.sizes import ceil_div, round_up

_CHANNELS_PER_PROGRAM = 128
_MIN_SPAN_TOKENS = 32


def pool_groups(builder: CudaGraphBuilder, spec: PoolingSpec, values: Buffer, gates: Buffer | None) -> Buffer:
    out = builder.allocate_buffer(values.token_count, spec.width)
    min_span_groups = 2 if spec.is_overlapping else 1
    span_tokens = max(round_up(_MIN_SPAN_TOKENS, spec.group_size), min_span_groups * spec.group_size)
    kernel = CudaKernelSpec.from_function(
        kernels.pool_groups, **spec.get_kernel_settings(), span_tokens=span_tokens, tile_channels=_CHANNELS_PER_PROGRAM
    )
    sequence_count = builder.shape.sequence_count
    max_chunk_tokens = values.token_count - sequence_count + 1
    builder.add_grid_launch(
        kernel,
        (sequence_count, ceil_div(spec.width, _CHANNELS_PER_PROGRAM), ceil_div(max_chunk_tokens, span_tokens)),
        *get_state_arguments(builder, spec.cache_index),
        values.address,
        gates.address if gates else 0,
        builder.get_weight_address(spec.position_bias),
        out.address,
    )
    return out


class CudaPoolingOps(CudaGraphBuilder):
    pool_groups = pool_groups
