"""Ops that multiply by weight matrices."""

from typing import Protocol

from overspill.backends.specs.matmul import HeadMatrices, MlpWeights
from overspill.backends.specs.moe import Activation
from overspill.checkpoint.types import Tensor


class MatmulOps[BufferT](Protocol):
    def linear(self, x: BufferT, *matrices: Tensor) -> list[BufferT]:
        """Return `x @ matrix.T` for each matrix."""

    def per_head_linear(self, x: BufferT, matrices: HeadMatrices, /) -> BufferT:
        """Multiply each head of `x` by that head's matrix."""

    def mlp(self, x: BufferT, weights: MlpWeights, activation: Activation) -> BufferT:
        """Return the gated MLP of `MlpWeights`."""
