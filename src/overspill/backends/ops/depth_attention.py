"""Ops for attention over earlier layers' outputs. `states` is [token, depth state, width]."""

from typing import Protocol

from overspill.backends.specs.depth_attention import DepthQuery, MessageGate
from overspill.checkpoint.types import Tensor


class DepthAttentionOps[BufferT](Protocol):
    def write_depth_state(self, states: BufferT, state_index: int, x: BufferT, *, accumulate: bool) -> None:
        """Replace one of each token's states by `x`, or with `accumulate`, add `x` to it."""

    def attend_over_depth(
        self, states: BufferT, query: DepthQuery, norm_weight: Tensor, epsilon: float, gate: MessageGate | None = None
    ) -> BufferT:
        """Return the result of `query`, after `gate` and then an RMS norm. `epsilon` is for the gate's norms too."""
