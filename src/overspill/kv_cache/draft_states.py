"""The copies of a sequence's recurrent states from which it continues when a draft token is rejected."""

import numpy as np

from overspill.backends.interface import StateSnapshot
from overspill.kv_cache.block_pool import AllocationRequest, BlockIds, BlockPool, IndexArray
from overspill.kv_cache.block_table import BlockTable

_MAX_IDLE_STEPS = 32  # A copy that this many consecutive steps have not used is freed.


class DraftStates:
    """A step with `n` drafts saves the states after each of its tokens but the last, in copies 0 to `n - 1`.

    The copies stay allocated between steps, because allocating them can evict experts, and freeing them clears them.
    """

    def __init__(self, pool: BlockPool, recurrent_layers: IndexArray) -> None:
        self._pool = pool
        self._layers = recurrent_layers
        self._copies: list[BlockIds] = []
        self._last_use_steps: list[int] = []  # For each copy. They never increase along the list.
        self._step_index = 0

    def make_request(self, draft_count: int) -> AllocationRequest:
        """Describe what `make_snapshots` allocates for `draft_count` drafts."""
        return self._pool.make_block_request(np.tile(self._layers, max(draft_count - len(self._copies), 0)))

    def make_snapshots(self, positions: range) -> list[StateSnapshot]:
        """Return the copies for the kernels to write. All of `positions` but the first are drafts."""
        snapshots = []
        for index, position in enumerate(positions[1:] if len(self._layers) else ()):
            if index == len(self._copies):
                self._copies.append(self._pool.allocate_blocks(self._layers))
                self._last_use_steps.append(0)
            self._last_use_steps[index] = self._step_index
            snapshots.append(make_state_snapshot(self._pool, position, self._layers, self._copies[index]))
        return snapshots

    def restore_state(self, block_table: BlockTable, valid_token_count: int) -> None:
        """Give `block_table` the states after the step's first `valid_token_count` tokens, in exchange for its own."""
        if len(self._layers):
            final_ids = block_table.block_ids[0, self._layers]
            block_table.block_ids[0, self._layers] = self._copies[valid_token_count - 1]
            self._copies[valid_token_count - 1] = final_ids

    def end_step(self) -> None:
        self._step_index += 1
        while self._copies and self._last_use_steps[-1] < self._step_index - _MAX_IDLE_STEPS:
            self._free_last_copy()

    def free_copies(self) -> bool:
        """Return whether there were any."""
        has_copies = bool(self._copies)
        while self._copies:
            self._free_last_copy()
        return has_copies

    def _free_last_copy(self) -> None:
        self._last_use_steps.pop()
        self._pool.remove_refs(self._copies.pop())


def make_state_snapshot(pool: BlockPool, position: int, layers: IndexArray, block_ids: BlockIds) -> StateSnapshot:
    addresses = np.zeros(len(pool.specs), np.int64)  # [layer]
    addresses[layers] = pool.addresses[block_ids]
    return StateSnapshot(position, addresses)
