"""The operations that a model's `forward` may call.

`forward` computes nothing: it describes one step by calling `Ops`. A back end records the calls as a graph, once for
each batch shape, and replays that graph, so model code does not run for every token.
"""

from contextlib import AbstractContextManager
from typing import Protocol

from overspill.backends.ops.attention import AttentionOps
from overspill.backends.ops.depth_attention import DepthAttentionOps
from overspill.backends.ops.elementwise import ElementwiseOps
from overspill.backends.ops.gated_residual import GatedResidualOps
from overspill.backends.ops.hidden_states import HiddenStateOps
from overspill.backends.ops.hyper_connections import HyperConnectionOps
from overspill.backends.ops.matmul import MatmulOps
from overspill.backends.ops.moe import MoeOps
from overspill.backends.ops.pooling import PoolingOps
from overspill.backends.ops.recurrence import RecurrenceOps
from overspill.backends.ops.sparse_attention import SparseAttentionOps
from overspill.backends.ops.tables import TableOps


class Ops[BufferT](
    ElementwiseOps[BufferT],
    MatmulOps[BufferT],
    TableOps[BufferT],
    AttentionOps[BufferT],
    RecurrenceOps[BufferT],
    MoeOps[BufferT],
    SparseAttentionOps[BufferT],
    PoolingOps[BufferT],
    GatedResidualOps[BufferT],
    HyperConnectionOps[BufferT],
    DepthAttentionOps[BufferT],
    HiddenStateOps[BufferT],
    Protocol,
):
    """`BufferT` is a back end's handle to activations, [token, width]. It is opaque to models.

    An op that returns None works in place on its first buffer, unless its docstring names another.
    Sizes within a row (`size`, `sizes`, and head sizes of `per_head_linear` and recurrent layers) are multiples of 32.
    Add a new op at the end of its group, and a new group last: the numerics id identifies an op by its position.
    """

    lookahead_layers: int  # The number of later layers to call `predict_routing` for, before each `routed_experts`.

    def scope(self) -> AbstractContextManager[None]:
        """Free the buffers that are created inside the context when it exits."""


class ForwardFunction(Protocol):
    """A model's forward pass, which returns the logits."""

    def __call__[BufferT](self, ops: Ops[BufferT], /) -> BufferT: ...
