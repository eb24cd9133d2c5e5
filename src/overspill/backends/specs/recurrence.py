"""Descriptions of recurrent layers."""

from typing import Any, NamedTuple

from overspill.checkpoint.types import Tensor
from overspill.sizes import FLOAT32_BYTES

MAX_CONV_WINDOW = 64  # The most tokens that a convolution may span. Kernels keep them in registers.
_L2_NORM_EPSILON = 1e-6  # Added to the squared length of each query and key.


class ConvOptions(NamedTuple):
    """The variant of a depthwise causal convolution."""

    state_offset_bytes: int = 0  # The start of the convolution's last inputs within the recurrent state.
    dilation: int = 1  # The number of tokens from one tap to the next.
    has_activation: bool = True  # Apply SiLU to the sum of the taps.
    residual_scale: float | None = None  # If set, the output is (input + result) * residual_scale.
    has_lag_major_weights: bool = False  # Weights are [lag, channel], newest first, not [channel, tap], oldest first.

    def get_kernel_settings(self, channel_count: int, weights: Tensor, dynamic_width: int) -> dict[str, Any]:
        """Return the compile-time settings of either back end's `causal_conv1d` kernel."""
        tap_count = weights.shape[0] // channel_count
        return {
            "channel_count": channel_count,
            "tap_count": tap_count,
            "dilation": self.dilation,
            "has_activation": self.has_activation,
            "has_residual": self.residual_scale is not None,
            "residual_scale": self.residual_scale or 0.0,
            "has_lag_major_weights": self.has_lag_major_weights,
            "has_dynamic_weights": dynamic_width > 0,
            "head_count": dynamic_width // tap_count,
        }


DEFAULT_CONV_OPTIONS = ConvOptions()


def get_conv_state_bytes(channel_count: int, tap_count: int, dilation: int = 1) -> int:
    """Return the size of a convolution's last inputs, which are float32 [(tap_count - 1) * dilation, channel]."""
    return (tap_count - 1) * dilation * channel_count * FLOAT32_BYTES


class ChannelDecay(NamedTuple):
    """The forget gate of Kimi Delta Attention (KDA), which has one decay for each key dimension.

    With g = dt + dt_bias, the decay is exp(decay_rate * softplus(g)), or exp(lower_bound * sigmoid(-decay_rate * g)) if
    there is a lower bound.
    """

    lower_bound: float | None  # Of the decay's logarithm.


class L2NormConstants(NamedTuple):
    """The L2 norms of the delta rule's queries and keys, written as scaled RMS norms."""

    epsilon: float
    query_scale: float
    key_scale: float


class DeltaRuleSpec(NamedTuple):
    """One layer's gated delta rule. For each token and head, with state matrix M:

    M *= exp(decay_rate * softplus(dt + dt_bias)); M += k (v - M'k)' sigmoid(beta); output = M'q

    Each key k is first normalised to length 1, and each query q to length key_size ** -0.5.

    `dt` is [token, head]. With `channel_decay` it is [token, head, key_size], and each row of M has its own decay.
    """

    cache_index: int
    decay_rates: Tensor  # [head]
    dt_bias: Tensor  # One row of `dt`.
    has_log_rates: bool  # The decay rate is -exp of the stored value.
    has_tiled_heads: bool  # Value head i uses key head i % key_head_count, not i // (value heads per key head).
    key_size: int
    conv_state_bytes: int  # The size of the convolution's state, which precedes M in the layer's state.
    channel_decay: ChannelDecay | None = None

    @property
    def norm_constants(self) -> L2NormConstants:
        return L2NormConstants(_L2_NORM_EPSILON / self.key_size, 1 / self.key_size, self.key_size**-0.5)

    def get_kernel_settings(self, head_count: int, keys_width: int, values_width: int) -> dict[str, Any]:
        """Return the compile-time settings of either back end's `gated_delta_rule` kernel."""
        return {
            "head_count": head_count,
            "key_head_count": keys_width // self.key_size,
            "key_size": self.key_size,
            "value_size": values_width // head_count,
            "has_tiled_heads": self.has_tiled_heads,
            "has_log_rates": self.has_log_rates,
            "has_channel_decay": self.channel_decay is not None,
        }

    def get_decay_kernel_settings(self, channel_decay: ChannelDecay) -> dict[str, Any]:
        """Return the compile-time settings of either back end's `compute_channel_decays` kernel."""
        return {
            "key_size": self.key_size,
            "has_log_rates": self.has_log_rates,
            "has_lower_bound": channel_decay.lower_bound is not None,
            "lower_bound": channel_decay.lower_bound or 0.0,
        }
