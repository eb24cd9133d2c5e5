"""Groups a model's layers by the type of their KV, and finds the block table cells that a position reads or writes."""

from collections.abc import Sequence

import numpy as np

from overspill.backends.specs.kv_cache import BLOCK_TOKENS, KvCacheSpec
from overspill.kv_cache.block_table import BlockTableIndex
from overspill.kv_cache.memory_estimator import count_blocks

FULL_ATTENTION = 0  # The window size of full-attention layers, which here are all those that grow with the context.


class LayerGroups:
    """Attention layers form one group for each window size. Recurrent layers form another."""

    def __init__(self, specs: Sequence[KvCacheSpec]) -> None:
        self.layer_count = len(specs)
        self.recurrent_layers = np.flatnonzero([spec.state_bytes for spec in specs])
        self._attention_layers = np.flatnonzero([not spec.state_bytes for spec in specs])
        window_sizes = np.array([spec.window_size for spec in specs])[self._attention_layers]
        self._layers_by_window_size = {
            size: self._attention_layers[window_sizes == size] for size in set(window_sizes.tolist())
        }
        self.full_attention_layers = self._layers_by_window_size.get(FULL_ATTENTION, self._attention_layers[:0])
        self.offloadable_layers = np.flatnonzero([spec.is_offloadable for spec in specs])
        self.sliding_window_sizes = sorted(self._layers_by_window_size.keys() - {FULL_ATTENTION})
        self.has_full_attention = len(self.full_attention_layers) > 0
        self.has_recurrent_layers = len(self.recurrent_layers) > 0
        # Sliding-window and recurrent layers discard old state, so a sequence can resume only where it was saved.
        self.requires_snapshot = bool(self.sliding_window_sizes) or self.has_recurrent_layers

    def get_block_table_cells(self, row: int, window_size: int = FULL_ATTENTION) -> BlockTableIndex:
        """Return the table cells in `row` of the layers that have `window_size`."""
        layers = self._layers_by_window_size[window_size]
        return BlockTableIndex(np.full(len(layers), row), layers)

    def get_window_rows(self, position: int, window_size: int) -> range:
        """Return the rows of the complete blocks that the token at `position` reads in a sliding-window layer."""
        first_visible_position = max(position - window_size + 1, 0)
        return range(first_visible_position // BLOCK_TOKENS, position // BLOCK_TOKENS)

    def get_written_table_cells(self, positions: range) -> BlockTableIndex:
        """Return the table cells that computing `positions` writes to, in the absence of token eviction."""
        rows = np.arange(positions.start // BLOCK_TOKENS, count_blocks(positions.stop))
        attention_rows = rows.repeat(len(self._attention_layers))
        attention_layers = [self._attention_layers] * len(rows)
        return BlockTableIndex(
            np.concatenate([attention_rows, np.zeros_like(self.recurrent_layers)]),
            np.concatenate([*attention_layers, self.recurrent_layers]),
        )

    def get_snapshot_table_cells(self, position: int) -> BlockTableIndex:
        """Return the table cells that are still mutable at `position`: the partial blocks and the recurrent states."""
        return self.get_written_table_cells(range(position, position))

    def has_snapshot_table_cells(self, position: int) -> bool:
        return position % BLOCK_TOKENS != 0 or self.has_recurrent_layers
