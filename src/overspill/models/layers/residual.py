"""How sublayers read from and write to the hidden states: one residual stream, or several (hyper-connections)."""

from collections.abc import Callable
from typing import Protocol

from overspill.backends.ops import Ops
from overspill.models.layers.norm import RmsNorm


class ResidualConnection(Protocol):
    """Connects one sublayer to `hidden_states`, which are [tokens, streams * hidden_size]."""

    def read[BufferT](self, ops: Ops[BufferT], hidden_states: BufferT, /) -> BufferT:
        """Return the sublayer's normalised input, [tokens, hidden_size]. `hidden_states` do not change."""

    def apply[BufferT](
        self, ops: Ops[BufferT], hidden_states: BufferT, sublayer: Callable[[BufferT], BufferT], /
    ) -> None:
        """Call `sublayer` on what `read` would return, and write its output into `hidden_states`, in place."""


class ResidualStreams(Protocol):
    """The two ends of a model that has several residual streams."""

    stream_count: int

    def expand[BufferT](self, ops: Ops[BufferT], embeddings: BufferT, /) -> BufferT:
        """Map [tokens, hidden_size] to the first layer's hidden states, [tokens, streams * hidden_size]."""

    def collapse[BufferT](self, ops: Ops[BufferT], hidden_states: BufferT, /) -> BufferT:
        """Map the last layer's hidden states, [outputs, streams * hidden_size], to [outputs, hidden_size]."""


class PreNormConnection:
    """Computes `x += scale * sublayer(norm(x))` on a single stream."""

    def __init__(self, norm: RmsNorm, scale: float = 1.0) -> None:
        self._norm = norm
        self._scale = scale

    def read[BufferT](self, ops: Ops[BufferT], hidden_states: BufferT) -> BufferT:
        return self._norm(ops, hidden_states)

    def apply[BufferT](self, ops: Ops[BufferT], hidden_states: BufferT, sublayer: Callable[[BufferT], BufferT]) -> None:
        ops.add(hidden_states, sublayer(self.read(ops, hidden_states)), self._scale)
