"""Ops on the values of one row: norms, gates, sums and reshaping."""

from typing import Protocol

from overspill.backends.specs.moe import GateFunction
from overspill.checkpoint.types import Tensor


class ElementwiseOps[BufferT](Protocol):
    def rms_norm(
        self,
        x: BufferT,
        weight: Tensor | None,
        epsilon: float,
        scale: float = 1.0,
        *,
        size: int = 0,
        offset: float = 0,
    ) -> BufferT:
        """Normalize each row, or each group of `size` values, and multiply by `scale * (weight + offset)`."""

    def add(self, x: BufferT, y: BufferT, scale: float) -> None:
        """x += scale * y"""

    def add_bias(self, x: BufferT, bias: Tensor) -> None:
        """x += bias, in every row."""

    def apply_gate(self, x: BufferT, gate: BufferT, activation: GateFunction, /) -> None:
        """x *= activation(gate), where `gate` has the width of `x` or one value per token."""

    def multiply_scalar(self, x: BufferT, factor: Tensor) -> None:
        """x *= factor, a tensor with one value."""

    def soft_cap(self, x: BufferT, limit: float) -> None:
        """x = limit * tanh(x / limit)"""

    def split_heads(self, x: BufferT, *sizes: int) -> list[BufferT]:
        """Split [token, head, sum(sizes)] along its last axis, into one [token, head, size] buffer for each size.

        Sizes that are not multiples of 32 are allowed, but are copied one value at a time. The parts may share the
        memory of `x`, which must not be used afterwards.
        """

    def concat_heads(self, head_count: int, /, *parts: BufferT) -> BufferT:
        """The inverse of `split_heads`, for sizes that are multiples of 32."""

    def select_output_rows(self, x: BufferT) -> BufferT:
        """Return the rows of the tokens that need logits or hidden states."""

    def layer_norm(self, x: BufferT, weight: Tensor, bias: Tensor, epsilon: float, /) -> None:
        """x = (x - mean(x)) / sqrt(variance(x) + epsilon) * weight + bias. The width is a multiple of 32."""

    def gated_rms_norm(
        self, x: BufferT, weight: Tensor, epsilon: float, gate: BufferT, activation: GateFunction, /
    ) -> BufferT:
        """`rms_norm` over groups of the size of `weight`, which is a multiple of 32, and then `apply_gate`."""
