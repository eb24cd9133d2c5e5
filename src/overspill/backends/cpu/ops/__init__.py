"""The CPU's implementation of `Ops`. Each op is a function of a `CpuGraphBuilder`, documented in `backends.ops`."""

from overspill.backends.cpu.ops.attention import CpuAttentionOps
from overspill.backends.cpu.ops.depth_attention import CpuDepthAttentionOps
from overspill.backends.cpu.ops.elementwise import CpuElementwiseOps
from overspill.backends.cpu.ops.gated_residual import CpuGatedResidualOps
from overspill.backends.cpu.ops.hyper_connections import CpuHyperConnectionOps
from overspill.backends.cpu.ops.matmul import CpuMatmulOps
from overspill.backends.cpu.ops.moe import CpuMoeOps
from overspill.backends.cpu.ops.pooling import CpuPoolingOps
from overspill.backends.cpu.ops.recurrence import CpuRecurrenceOps
from overspill.backends.cpu.ops.sparse_attention import CpuSparseAttentionOps
from overspill.backends.cpu.ops.tables import CpuTableOps


class CpuOps(
    CpuElementwiseOps,
    CpuMatmulOps,
    CpuTableOps,
    CpuAttentionOps,
    CpuRecurrenceOps,
    CpuMoeOps,
    CpuSparseAttentionOps,
    CpuPoolingOps,
    CpuGatedResidualOps,
    CpuHyperConnectionOps,
    CpuDepthAttentionOps,
):
    """A builder with the op functions bound as its methods, which is what a model's `forward` receives."""
