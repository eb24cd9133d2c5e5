"""Ops with a recurrent state."""

from typing import Protocol

from overspill.backends.specs.recurrence import DEFAULT_CONV_OPTIONS, ConvOptions, DeltaRuleSpec
from overspill.checkpoint.types import Tensor


class RecurrenceOps[BufferT](Protocol):
    def causal_conv1d(
        self,
        cache_index: int,
        x: BufferT,
        weights: Tensor,
        /,
        options: ConvOptions = DEFAULT_CONV_OPTIONS,
        dynamic_weights: BufferT | None = None,
    ) -> None:
        """Replace `x` by its depthwise causal convolution. `weights` is flattened, in the layout of `options`.

        `dynamic_weights` is [token, head, lag], where lag 0 is the token itself. It is added to the weights of each
        channel of that head.
        """

    def gated_delta_rule(
        self, spec: DeltaRuleSpec, queries: BufferT, keys: BufferT, values: BufferT, dt: BufferT, beta: BufferT, /
    ) -> None:
        """Run the recurrence of `DeltaRuleSpec`, and overwrite `values` with its output. It may modify `dt`."""
