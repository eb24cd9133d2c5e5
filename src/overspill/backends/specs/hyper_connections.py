"""The description of a manifold-constrained hyper-connection (mHC)."""

from typing import Any, NamedTuple

from overspill.checkpoint.types import Tensor


class HyperConnectionSpec(NamedTuple):
    """How each token's coefficients follow from a linear projection of its n residual streams.

    The projection has n read logits, n write logits, and [n source, n target] mixing logits. Each logit is divided by
    the RMS of all streams, multiplied by its part's entry of `scales`, and added to its entry of `biases`. Then:

        read = sigmoid(logits) + epsilon
        write = 2 * sigmoid(logits)
        mixing = softmax(logits, over targets) + epsilon, made doubly stochastic by Sinkhorn's iteration

    That iteration divides by `epsilon` plus the sums over sources, and then over targets and sources in turn.
    """

    stream_count: int
    scales: Tensor  # [part]
    biases: Tensor  # [logit]
    norm_epsilon: float
    epsilon: float
    iteration_count: int  # Sinkhorn's divisions by the sums over sources. With 0, only the read weights are computed.

    def get_kernel_settings(self) -> dict[str, Any]:
        """Return the compile-time settings that both back ends' `read_streams` kernels have."""
        return {
            "stream_count": self.stream_count,
            "norm_epsilon": self.norm_epsilon,
            "epsilon": self.epsilon,
            "iteration_count": self.iteration_count,
        }
