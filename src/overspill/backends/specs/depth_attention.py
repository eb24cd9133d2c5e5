"""Descriptions of attention over depth, which replaces the residual stream by a weighted mean of earlier outputs."""

from typing import NamedTuple

from overspill.checkpoint.types import Tensor

STATE_NORM_EPSILON = 1e-6


class DepthQuery(NamedTuple):
    """A learned query over some of a token's depth states, each of which is the sum of a block of layers' outputs.

    The states are RMS-normalized without a weight, and are then both the keys and the values. Logits are divided by
    `sqrt(width)`.
    """

    weight: Tensor  # [width]
    state_indices: range


class MessageGate(NamedTuple):
    """Mixes a message from a loop's previous pass into a sublayer's input x. With unweighted RMS norms:

    z = down @ concat(norm(x), norm(message));  x = (1 - tanh(forget @ z)) * x + tanh(gain @ z) * message
    """

    query: DepthQuery  # Its result is the message.
    down: Tensor  # [rank, 2 * width]
    forget: Tensor  # [width, rank]
    gain: Tensor  # [width, rank]
