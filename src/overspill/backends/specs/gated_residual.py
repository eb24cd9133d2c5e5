"""Descriptions of Qwen4's gated residual streams."""

from typing import Any, NamedTuple

from overspill.checkpoint.types import Tensor

MIN_SIMILARITY = 1e-6  # In `gate_by_similarity`, a smaller nonzero magnitude is raised to this.


class StreamNormSpec(NamedTuple):
    """An RMS norm over each of `stream_count` equal parts of a row. Each stream has its own weights."""

    weight: Tensor  # [stream * hidden_size]
    stream_count: int
    epsilon: float
    weight_offset: float  # Added to each weight.

    @property
    def hidden_size(self) -> int:
        """A multiple of 32."""
        return self.weight.shape[0] // self.stream_count

    def get_kernel_settings(self) -> dict[str, Any]:
        """Return the compile-time settings of either back end's `normalize_streams` kernel."""
        return {
            "stream_count": self.stream_count,
            "hidden_size": self.hidden_size,
            "epsilon": self.epsilon,
            "weight_offset": self.weight_offset,
        }


class GatedResidualSpec(NamedTuple):
    """How a sublayer reads and writes `n` residual streams. With `x = norm(streams)`:

    input = the mean over the streams of x * sigmoid(up @ silu(down @ x / n))
    injection weights = 2 * sigmoid(inject @ x / n)
    """

    norm: StreamNormSpec
    down: Tensor  # [rank, stream * hidden_size]
    up: Tensor  # [stream * hidden_size, rank]
    inject: Tensor | None  # [stream, stream * hidden_size]. None if the streams are only read.

    @property
    def input_matrices(self) -> tuple[Tensor, ...]:
        """The matrices that multiply the normalized streams."""
        return (self.down, self.inject) if self.inject else (self.down,)
