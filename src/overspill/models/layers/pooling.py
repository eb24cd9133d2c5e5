"""Pooling of groups of consecutive tokens, which compresses an indexer's keys or a layer's KV."""

from overspill.backends.ops import Ops
from overspill.backends.specs.kv_cache import KvCacheSpec
from overspill.backends.specs.pooling import PoolingSpec, get_pooling_state_bytes
from overspill.checkpoint import Tensor
from overspill.models.config_reader import ConfigReader


class GroupPooling:
    """Pools each group of `group_size` tokens into `width` values. `PoolingSpec` defines the three forms."""

    def __init__(
        self,
        config: ConfigReader,
        width: int,
        group_size: int,
        position_bias: Tensor | None = None,
        *,
        is_overlapping: bool = False,
    ) -> None:
        """`position_bias` is [group_size, input width], or None for the mean. Overlapping groups require it."""
        config.require_aligned_sizes("pooled vectors", width)
        input_width = 2 * width if is_overlapping else width
        state_bytes = get_pooling_state_bytes(input_width, is_gated=position_bias is not None)
        cache_index = config.register_kv_cache(KvCacheSpec.for_recurrent(state_bytes))
        flat_bias = position_bias.flatten() if position_bias else None
        self._spec = PoolingSpec(cache_index, width, group_size, flat_bias, is_overlapping)

    def __call__[BufferT](self, ops: Ops[BufferT], values: BufferT, gates: BufferT | None = None) -> BufferT:
        """Map [tokens, input width] to [tokens, width]. A group's result is the row of its last token."""
        return ops.pool_groups(self._spec, values, gates)
