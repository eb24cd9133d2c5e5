"""The description of a layer that pools groups of consecutive tokens."""

from typing import Any, NamedTuple

from overspill.checkpoint.types import Tensor
from overspill.sizes import FLOAT32_BYTES

SOFTMAX_STATE_ROWS = 3  # An online softmax keeps a weighted sum, the sum of its weights, and its largest logit.


class PoolingSpec(NamedTuple):
    """Pools each group of `group_size` tokens, from position 0, into one vector of `width` values.

    Without `position_bias` the result is the group's mean. With it, the result is the sum of the group's values
    weighted by softmax(gates + position_bias), where each channel has its own softmax.

    With `is_overlapping`, the values, gates and biases have two halves of `width` each. A group's softmax then covers
    the first halves of the previous group's tokens and the second halves of its own.
    """

    cache_index: int  # A recurrent cache, which holds the partial sums of the incomplete group.
    width: int
    group_size: int
    position_bias: Tensor | None = None  # A flattened [position in the group, input channel] vector.
    is_overlapping: bool = False

    def get_kernel_settings(self) -> dict[str, Any]:
        """Return the compile-time settings of either back end's `pool_groups` kernel."""
        return {
            "width": self.width,
            "group_size": self.group_size,
            "is_gated": self.position_bias is not None,
            "is_overlapping": self.is_overlapping,
        }


def get_pooling_state_bytes(input_width: int, *, is_gated: bool) -> int:
    """Return the size of the state, which is float32 [row, input channel]. A mean keeps only its sum."""
    return FLOAT32_BYTES * input_width * (SOFTMAX_STATE_ROWS if is_gated else 1)
