"""The GPU's implementation of `Ops`. Each op is a function of a `CudaGraphBuilder`, documented in `backends.ops`."""

from overspill.backends.cuda.ops.attention import CudaAttentionOps
from overspill.backends.cuda.ops.depth_attention import CudaDepthAttentionOps
from overspill.backends.cuda.ops.elementwise import CudaElementwiseOps
from overspill.backends.cuda.ops.gated_residual import CudaGatedResidualOps
from overspill.backends.cuda.ops.hyper_connections import CudaHyperConnectionOps
from overspill.backends.cuda.ops.matmul import CudaMatmulOps
from overspill.backends.cuda.ops.moe import CudaMoeOps
from overspill.backends.cuda.ops.pooling import CudaPoolingOps
from overspill.backends.cuda.ops.recurrence import CudaRecurrenceOps
from overspill.backends.cuda.ops.sparse_attention import CudaSparseAttentionOps
from overspill.backends.cuda.ops.tables import CudaTableOps


class CudaOps(
    CudaElementwiseOps,
    CudaMatmulOps,
    CudaTableOps,
    CudaAttentionOps,
    CudaRecurrenceOps,
    CudaMoeOps,
    CudaSparseAttentionOps,
    CudaPoolingOps,
    CudaGatedResidualOps,
    CudaHyperConnectionOps,
    CudaDepthAttentionOps,
):
    """A builder with the op functions bound as its methods, which is what a model's `forward` receives."""
