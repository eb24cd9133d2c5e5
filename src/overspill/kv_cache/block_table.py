"""A sequence's block table, which maps each (logical block, layer) to a block of the pool."""

from typing import NamedTuple

import numpy as np

from overspill.array_types import Int64Array
from overspill.kv_cache.block_pool import NULL_BLOCK_ID, BlockIds, BlockPool, IndexArray
from overspill.kv_cache.memory_estimator import count_blocks


class BlockTableIndex(NamedTuple):
    """A list of cells of a block table, as two arrays of equal length. NumPy accepts it as an index."""

    rows: IndexArray
    layers: IndexArray


class BlockTable:
    """The table owns one reference to each of its blocks.

    Row `r` covers KV indices `r * BLOCK_TOKENS` to `(r + 1) * BLOCK_TOKENS - 1`. A token's KV index equals its
    position, except in a full-attention layer after token eviction. A recurrent layer's state is in row 0. A cell is
    null if its block is not allocated yet, is offloaded, or has left the layer's sliding window.
    """

    def __init__(self, pool: BlockPool, layer_count: int) -> None:
        self._pool = pool
        self.block_ids: BlockIds = np.zeros((0, layer_count), np.intp)  # [row, layer]

    def ensure_capacity(self, token_count: int) -> None:
        """Append null rows until the table covers `token_count` tokens."""
        row_count, layer_count = self.block_ids.shape
        missing_row_count = count_blocks(token_count) - row_count
        if missing_row_count > 0:
            self.block_ids = np.concatenate([self.block_ids, np.zeros((missing_row_count, layer_count), np.intp)])

    def get_addresses(self) -> Int64Array:
        """Return the [row, layer] addresses of the blocks, with 0 for a null table cell."""
        return self._pool.addresses[self.block_ids]

    def get_resident_table_cells(self) -> BlockTableIndex:
        """Return the table cells that are not null."""
        return BlockTableIndex(*self.block_ids.nonzero())

    def select_unwritable(self, table_cells: BlockTableIndex) -> BlockTableIndex:
        """Return those of `table_cells` that are null, or whose block is shared."""
        is_unwritable = self._pool.ref_counts[self.block_ids[table_cells]] != 1
        return BlockTableIndex(table_cells.rows[is_unwritable], table_cells.layers[is_unwritable])

    def allocate_table_cells(self, table_cells: BlockTableIndex) -> BlockIds:
        """Put a new block in each of `table_cells`, which must be null, and return the blocks."""
        block_ids = self._pool.allocate_blocks(table_cells.layers)
        self.block_ids[table_cells] = block_ids
        return block_ids

    def copy_on_write(self, table_cells: BlockTableIndex) -> None:
        """Give each of `table_cells` a private block, which is a copy of its current block if it has one."""
        old_ids = self.block_ids[table_cells]
        new_ids = self._pool.allocate_blocks(table_cells.layers)
        self.block_ids[table_cells] = new_ids
        for new_id, old_id in zip(new_ids.tolist(), old_ids.tolist(), strict=True):
            if old_id != NULL_BLOCK_ID:
                self._pool.copy_block(new_id, old_id)
        self._pool.remove_refs(old_ids)

    def share_blocks(self, table_cells: BlockTableIndex, block_ids: BlockIds) -> None:
        """Point `table_cells`, which must be null, at existing blocks."""
        self._pool.add_refs(block_ids)
        self.block_ids[table_cells] = block_ids

    def free_table_cells(self, table_cells: tuple[IndexArray | slice, IndexArray | int]) -> None:
        """Make `table_cells`, given as (rows, layers), null."""
        self._pool.remove_refs(self.block_ids[table_cells])
        self.block_ids[table_cells] = NULL_BLOCK_ID

    def free_all_table_cells(self) -> None:
        """Make every table cell null, but keep the rows."""
        self._pool.remove_refs(self.block_ids)
        self.block_ids[:] = NULL_BLOCK_ID

    def clear(self) -> None:
        """Free every block and remove every row."""
        self.free_all_table_cells()
        self.block_ids = self.block_ids[:0].copy()
