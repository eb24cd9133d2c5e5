"""The decoder layer: a token mixer and a feed-forward network, each with a residual connection."""

from typing import Protocol

from overspill.backends.ops import Ops
from overspill.models.config_reader import ConfigReader
from overspill.models.layers.mlp import GatedMlp
from overspill.models.layers.moe import SparseMoe
from overspill.models.layers.norm import RmsNorm
from overspill.models.layers.residual import PreNormConnection, ResidualConnection
from overspill.models.weight_index import WeightIndex


class TokenMixer(Protocol):
    """The sublayer through which a token sees earlier tokens: attention, or a recurrent layer."""

    def __call__[BufferT](self, ops: Ops[BufferT], hidden_states: BufferT) -> BufferT:
        """Update the layer's KV cache or recurrent state, and return the output before the residual addition.

        `hidden_states` and the output are [tokens, hidden_size].
        """


class DecoderLayer:
    """Applies two sublayers to `hidden_states`, [tokens, streams * hidden_size], each through its connection.

    `SequentialStack` applies them separately, because it selects output rows and predicts routing between them.
    """

    def __init__(
        self,
        config: ConfigReader,
        weights: WeightIndex,
        token_mixer: TokenMixer,
        feed_forward: GatedMlp | SparseMoe,
        residual_scale: float = 1.0,
        *,
        connections: tuple[ResidualConnection, ResidualConnection] | None = None,
    ) -> None:
        """`connections` are those of the two sublayers. They default to `x += residual_scale * sublayer(norm(x))`."""
        self.token_mixer = token_mixer
        self.moe = feed_forward if isinstance(feed_forward, SparseMoe) else None
        self._feed_forward = feed_forward
        self._token_mixer_connection, self._feed_forward_connection = connections or (
            PreNormConnection(RmsNorm(config, weights, "attn_norm"), residual_scale),
            PreNormConnection(RmsNorm(config, weights, "ffn_norm"), residual_scale),
        )

    def apply_token_mixer[BufferT](self, ops: Ops[BufferT], hidden_states: BufferT) -> None:
        """Write the token mixer's output into `hidden_states`."""
        self._token_mixer_connection.apply(ops, hidden_states, lambda inputs: self.token_mixer(ops, inputs))

    def apply_feed_forward[BufferT](self, ops: Ops[BufferT], hidden_states: BufferT) -> None:
        """Write the feed-forward network's output into `hidden_states`."""
        self._feed_forward_connection.apply(ops, hidden_states, lambda inputs: self._feed_forward(ops, inputs))

    def compute_router_input[BufferT](self, ops: Ops[BufferT], hidden_states: BufferT) -> BufferT:
        """Return what this layer's router would read from `hidden_states`, as [tokens, hidden_size]."""
        return self._feed_forward_connection.read(ops, hidden_states)
