"""The CPU's op that pools groups of consecutive tokens into one vector."""

from overspill.backends.cpu.graph_builder import CpuGraphBuilder
from overspill.backends.cpu.jit.kernel_spec import CpuKernelSpec
from overspill.backends.cpu.kernels import pooling as kernels
from overspill.backends.cpu.ops.recurrence import get_state_arguments
from overspill.backends.specs.pooling import PoolingSpec
from overspill.backends.workspace import Buffer


def pool_groups(builder: CpuGraphBuilder, spec: PoolingSpec, values: Buffer, gates: Buffer | None) -> Buffer:
    out = builder.allocate_buffer(values.token_count, spec.width)
    builder.add_launch(
        CpuKernelSpec.from_function(kernels.pool_groups, **spec.get_kernel_settings()),
        builder.shape.sequence_count * (spec.width // kernels.CHANNELS_PER_TASK),
        *get_state_arguments(builder, spec.cache_index),
        values.address,
        gates.address if gates else 0,
        builder.get_weight_address(spec.position_bias),
        out.address,
    )
    return out


class CpuPoolingOps(CpuGraphBuilder):
    pool_groups = pool_groups
