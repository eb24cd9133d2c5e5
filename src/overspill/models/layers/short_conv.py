"""The short causal convolution with a residual connection that Inkling applies to keys, values and sublayer outputs."""

from overspill.backends.ops import Ops
from overspill.backends.specs.recurrence import MAX_CONV_WINDOW, ConvOptions, get_conv_state_bytes
from overspill.models.config_reader import ConfigReader
from overspill.models.weight_index import WeightIndex


def read_tap_count(config: ConfigReader) -> int:
    return config.get_int("conv_kernel_size", minimum=2, maximum=MAX_CONV_WINDOW)


class ShortConvolution:
    """Computes `(x + conv(x)) / sqrt(terms)`, where `terms` counts x and each static or dynamic tap.

    Attributes:
        state_stop_bytes: The end of this convolution's part of the layer's recurrent state.
    """

    def __init__(
        self,
        config: ConfigReader,
        weights: WeightIndex,
        name: str,
        channel_count: int,
        state_offset_bytes: int,
        *,
        is_dynamic: bool = False,
    ) -> None:
        """`is_dynamic` means that each token adds its own taps to the static ones."""
        tap_count = read_tap_count(config)
        is_lag_major = is_dynamic and not config.is_gguf
        shape = (tap_count, channel_count) if is_lag_major else (channel_count, tap_count)
        self._weights = weights.get_tensor(name, *shape).flatten()
        term_count = 1 + tap_count * (2 if is_dynamic else 1)
        self._options = ConvOptions(
            state_offset_bytes,
            has_activation=False,
            residual_scale=term_count**-0.5,
            has_lag_major_weights=is_lag_major,
        )
        self.state_stop_bytes = state_offset_bytes + get_conv_state_bytes(channel_count, tap_count)

    def __call__[BufferT](
        self, ops: Ops[BufferT], cache_index: int, x: BufferT, dynamic_weights: BufferT | None = None
    ) -> None:
        """Update `x`, [tokens, channel_count], in place. `dynamic_weights` is [tokens, heads * taps]."""
        ops.causal_conv1d(cache_index, x, self._weights, self._options, dynamic_weights)
