"""The KV of one sequence: its status, block table, prefix lookup, offload state and token eviction state."""

from collections.abc import Callable, Sequence
from enum import Enum, auto

import numpy as np

from overspill.backends.interface import AttentionRunner, SequenceChunk, StateSnapshot
from overspill.backends.specs.kv_cache import BLOCK_TOKENS
from overspill.errors import StorageError
from overspill.kv_cache.block_pool import NULL_BLOCK_ID, AllocationRequest, BlockIds, BlockPool
from overspill.kv_cache.block_table import BlockTable, BlockTableIndex
from overspill.kv_cache.draft_states import DraftStates, make_state_snapshot
from overspill.kv_cache.layer_groups import LayerGroups
from overspill.kv_cache.memory_estimator import count_blocks
from overspill.kv_cache.offload.state import OffloadState
from overspill.kv_cache.prefix.cache import PrefixEntry
from overspill.kv_cache.prefix.entry_key import PrefixEntryKey
from overspill.kv_cache.prefix.lookup import PrefixLookup
from overspill.kv_cache.sequence_params import SequenceParams
from overspill.kv_cache.token_eviction.evictor import TokenEvictor
from overspill.memory.arena import MemoryRange


class KvStatus(Enum):
    """The state of a sequence's KV. Only `SequenceKvState` assigns it.

    EMPTY -> LOADING_PREFIX -> READY <-> SWAPPED_OUT. Any status can change to FAILED, and `reset` returns to EMPTY.
    """

    EMPTY = auto()  # It has no KV: it is new, or was preempted and left its blocks to the prefix cache.
    LOADING_PREFIX = auto()  # Entries of its cached prefix are not yet attached, or not yet verified.
    READY = auto()  # It can take part in a step. Some of its blocks may be offloaded.
    SWAPPED_OUT = auto()  # It was preempted, and all of its KV is in swap space.
    FAILED = auto()  # Its offloaded KV could not be written or read back.


class SequenceKvState:
    """A step calls `allocate_slots` and `make_chunk` before the forward pass, and `commit_positions` after it."""

    def __init__(
        self,
        pool: BlockPool,
        layer_groups: LayerGroups,
        params: SequenceParams,
        prefix: PrefixLookup,
        evictor: TokenEvictor | None,
    ) -> None:
        self._pool = pool
        self._layer_groups = layer_groups
        self.token_ids = params.token_ids
        self._get_logit_count = params.get_logit_count
        self.block_table = BlockTable(pool, layer_groups.layer_count)
        self.prefix = prefix
        self.offload = OffloadState(pool, layer_groups.layer_count)
        self.evictor = evictor
        self.draft_states = DraftStates(pool, layer_groups.recurrent_layers)
        self.status = KvStatus.EMPTY
        self.error: StorageError | None = None  # The cause, while the status is FAILED.
        self.computed_token_count = 0  # The number of tokens whose KV it has, including any that were evicted.
        self.peak_computed_token_count = 0  # It survives `reset`, so that recomputed tokens can be counted.
        self._snapshot_blocks: dict[int, BlockIds] = {}  # The recurrent states that this step saves, by position.

    # Queries

    def is_lossless_at(self, position: int) -> bool:
        """Return whether no token has been evicted once `position` tokens are computed."""
        return self.evictor is None or position < self.evictor.schedule.first_eviction_position

    def is_restorable_from_prefix_cache(self) -> bool:
        """Return whether blocks alone describe its state, which is false once a token policy has scored a query."""
        return self.evictor is None or self.computed_token_count <= self.evictor.schedule.first_scored_position

    def get_max_reusable_tokens(self) -> int:
        """Return the longest prefix that may come from a cache or another engine. The last token is always computed."""
        token_count = len(self.token_ids) - max(self._get_logit_count(), 1)
        return min(token_count, self.evictor.schedule.first_scored_position) if self.evictor else token_count

    def count_offloadable_blocks(self) -> int:
        """Return how many leading blocks of a full-attention layer are complete and verified."""
        if self.prefix.unverified_entries:
            return 0
        token_count = self.computed_token_count
        if self.evictor:
            token_count = self.evictor.schedule.count_offloadable_slots(token_count)
        return token_count // BLOCK_TOKENS

    def get_next_kv_index(self) -> int:
        """Return the number of tokens that a full-attention layer holds."""
        position = self.computed_token_count
        return self.evictor.schedule.get_kv_index(position) if self.evictor else position

    def count_draft_tokens(self) -> int:
        """Return how many drafts may follow the next token. They stay in its block, so they need no other."""
        position = self.computed_token_count
        draft_count = BLOCK_TOKENS - 1 - max(position % BLOCK_TOKENS, self.get_next_kv_index() % BLOCK_TOKENS)
        return min(draft_count, self.evictor.schedule.count_draft_tokens(position)) if self.evictor else draft_count

    # Status transitions

    def begin_prefix_load(self) -> None:
        """Look up the longest cached prefix. The caller then attaches its entries."""
        self.prefix.pending_keys = self.prefix.find_longest_prefix(self.get_max_reusable_tokens())
        self.status = KvStatus.LOADING_PREFIX

    def attach_entry(self, key: PrefixEntryKey, entry: PrefixEntry) -> None:
        """Share the blocks of a prefix entry, which may still be loading."""
        self.block_table.ensure_capacity(key.end_position)
        self.block_table.share_blocks(key.table_cells, entry.block_ids)
        self.computed_token_count = max(self.computed_token_count, key.end_position)
        self.prefix.record_attached(entry, self.computed_token_count)

    def finish_prefix_load(self) -> None:
        self.status = KvStatus.READY

    def finish_swap_out(self) -> None:
        """Free all memory, whose contents are now in swap space."""
        self.offload.swapped_out_table_cells = self.block_table.get_resident_table_cells()
        self.block_table.free_all_table_cells()
        self.offload.free_group_caches()
        self.draft_states.free_copies()
        if self.evictor:
            self.evictor.free_state()
        self.status = KvStatus.SWAPPED_OUT

    def make_swap_in_request(self) -> AllocationRequest:
        """Describe what `begin_swap_in` allocates."""
        request = self._pool.make_block_request(self.offload.swapped_out_table_cells.layers)
        if self.evictor and not self.is_restorable_from_prefix_cache():
            request += self.evictor.make_state_request(self.computed_token_count)
        return request

    def begin_swap_in(self) -> None:
        """Allocate empty memory with the same layout as before `finish_swap_out`."""
        self.block_table.allocate_table_cells(self.offload.swapped_out_table_cells)
        if self.evictor and not self.is_restorable_from_prefix_cache():
            self.evictor.allocate_state(self.computed_token_count)

    def finish_swap_in(self) -> None:
        self.offload.free_swapped_out_data()
        self.status = KvStatus.READY

    def mark_failed(self, error: StorageError) -> None:
        self.status = KvStatus.FAILED
        self.error = error

    def reset(self) -> None:
        """Free all memory and swap space. The prefix cache keeps its own references to blocks."""
        self.block_table.clear()
        if self.evictor:
            self.evictor.free_state()
        self._free_snapshot_blocks()
        self.draft_states.free_copies()
        self.offload.reset()
        self.prefix.reset()
        self.computed_token_count = 0
        self.status = KvStatus.EMPTY
        self.error = None

    def get_resident_ranges(self) -> list[MemoryRange]:
        """Return all memory that a swap-out must save, in an order that is the same after `begin_swap_in`."""
        table = self.block_table
        ranges = self._pool.get_ranges(table.block_ids[table.get_resident_table_cells()])
        if self.evictor:
            ranges += self.evictor.get_state_ranges(self.computed_token_count)
        return ranges

    # Receiving KV from another engine

    def begin_receive(self, first_block: int) -> None:
        """Free everything except the full-attention blocks before `first_block`."""
        is_freed = np.ones(self.block_table.block_ids.shape, np.bool_)
        is_freed[:first_block, self._layer_groups.full_attention_layers] = False
        self.block_table.free_table_cells(BlockTableIndex(*is_freed.nonzero()))
        self.computed_token_count = first_block * BLOCK_TOKENS

    def allocate_received_blocks(self, key: PrefixEntryKey) -> BlockIds:
        """Allocate the blocks of `key`. No other sequence can see them before `commit_receive`."""
        self.block_table.ensure_capacity(key.end_position)
        block_ids = self.block_table.allocate_table_cells(key.table_cells)
        self.computed_token_count = max(self.computed_token_count, key.end_position)
        return block_ids

    def commit_receive(self, keys: Sequence[PrefixEntryKey], token_count: int) -> None:
        """All of `keys` have arrived. Add those that have not been offloaded meanwhile to the prefix cache."""
        for key in keys:
            block_ids = self.block_table.block_ids[key.table_cells]
            if (block_ids != NULL_BLOCK_ID).all():
                self.prefix.cache_blocks(key, block_ids)
        self.prefix.last_snapshot_position = token_count
        self._set_computed_token_count(token_count)

    # Steps

    def truncate_range(self, positions: range) -> range:
        """Shorten `positions` so that it crosses no position at which token eviction needs a step to end."""
        return self.evictor.schedule.truncate_range(positions) if self.evictor else positions

    def make_step_request(self, positions: range) -> AllocationRequest:
        """Describe what `allocate_slots(positions)` allocates."""
        request = self._pool.make_block_request(self.get_unwritable_table_cells(positions).layers)
        if self.evictor and self.evictor.schedule.has_scored_queries(positions.stop):
            request += self.evictor.make_state_request(self.computed_token_count)
        return request

    def get_unwritable_table_cells(self, positions: range) -> BlockTableIndex:
        """Return the table cells that computing `positions` writes to, and that are null or shared."""
        self.block_table.ensure_capacity(positions.stop)
        table_cells = self._layer_groups.get_written_table_cells(positions)
        if self.evictor and not self.is_lossless_at(positions.stop):
            table_cells = self._adjust_table_cells_for_eviction(table_cells, self.evictor, positions)
        return self.block_table.select_unwritable(table_cells)

    def allocate_slots(self, positions: range) -> None:
        """Give the sequence a private block for every table cell that computing `positions` writes to."""
        table_cells = self.get_unwritable_table_cells(positions)
        if len(table_cells.rows):
            self.block_table.copy_on_write(table_cells)
        if self.evictor:
            self.evictor.prepare_step(positions)

    def find_recurrent_snapshot_positions(self, positions: range) -> list[int]:
        """Return the uncached snapshot positions strictly inside `positions`, latest first.

        A recurrent layer overwrites its state at each token, so the kernel must copy it out at these positions.
        """
        if not self._layer_groups.has_recurrent_layers or not self.is_lossless_at(positions.stop):
            return []
        candidates = self.prefix.get_snapshot_positions(positions.start, positions.stop - 1)
        return [position for position in reversed(candidates) if not self.prefix.has_cached_snapshot(position)]

    def make_chunk(
        self,
        positions: range,
        snapshot_positions: Sequence[int],
        attention_callback: Callable[[int, AttentionRunner], None] | None,
        *,
        is_decode: bool,
    ) -> SequenceChunk:
        """Allocate the recurrent snapshots and describe the step. The engine adds tokens, logit count and phase."""
        snapshots = list(map(self._allocate_snapshot, snapshot_positions))
        if is_decode and len(positions) > 1:
            snapshots = self.draft_states.make_snapshots(positions)
        kv_indices = None
        inverse_temperatures = None
        if self.evictor:
            kv_indices = self.evictor.schedule.get_kv_indices(positions)
            inverse_temperatures = self.evictor.compute_inverse_temperatures(positions)
        return SequenceChunk(
            token_ids=(),
            start_position=positions.start,
            block_addresses=self.block_table.get_addresses(),
            logit_count=0,
            snapshots=snapshots,
            kv_indices=kv_indices,
            inverse_temperatures=inverse_temperatures,
            attention_callback=attention_callback,
        )

    def commit_positions(self, positions: range, *, has_rejected_drafts: bool) -> None:
        """Record that `positions` are computed: cache the blocks that they complete, and free the obsolete ones.

        The attention KV of rejected drafts follows `positions`, where kernels mask it until later tokens overwrite it.
        """
        if has_rejected_drafts:
            self.draft_states.restore_state(self.block_table, len(positions))
        self.draft_states.end_step()
        self._set_computed_token_count(positions.stop)
        if self.is_lossless_at(positions.stop):
            self._cache_completed_blocks(positions)
        elif self.evictor:
            self._free_evicted_blocks(self.evictor, positions)
        self._free_snapshot_blocks()
        groups = self._layer_groups
        for window_size in groups.sliding_window_sizes:
            old_first_row = groups.get_window_rows(positions.start, window_size).start
            new_first_row = groups.get_window_rows(positions.stop, window_size).start
            for row in range(old_first_row, new_first_row):
                self.block_table.free_table_cells(groups.get_block_table_cells(row, window_size))

    def cache_final_snapshot(self) -> None:
        """Cache the current position, before the sequence finishes or is preempted."""
        # Its recompute cost covers every token that was computed here. The snapshots in between each cover few tokens,
        # so the swap cost model may drop them.
        self.prefix.last_snapshot_position = self.prefix.attached_token_count
        if self.is_lossless_at(self.computed_token_count):
            self._cache_snapshot(self.computed_token_count)

    def _set_computed_token_count(self, token_count: int) -> None:
        self.computed_token_count = token_count
        self.peak_computed_token_count = max(self.peak_computed_token_count, token_count)

    def _adjust_table_cells_for_eviction(
        self, table_cells: BlockTableIndex, evictor: TokenEvictor, positions: range
    ) -> BlockTableIndex:
        """Replace the full-attention part of `table_cells`: an eviction can write to any block within the budget."""
        schedule = evictor.schedule
        full_attention_layers = self._layer_groups.full_attention_layers
        peak_slot_count = max(segment.slot_count for segment in schedule.split_into_segments(positions))
        row_count = count_blocks(peak_slot_count)
        rows = np.arange(row_count).repeat(len(full_attention_layers))
        layers = np.tile(full_attention_layers, row_count)

        receives_kept_tokens = rows < count_blocks(schedule.policy.budget)
        receives_new_tokens = rows >= schedule.get_kv_index(self.computed_token_count) // BLOCK_TOKENS
        is_null = self.block_table.block_ids[rows, layers] == NULL_BLOCK_ID
        is_resident = rows >= self.offload.block_counts[layers]  # `StreamedAttention` updates offloaded blocks.
        is_written = is_resident & (receives_kept_tokens | receives_new_tokens | is_null)

        is_other_layer = ~np.isin(table_cells.layers, full_attention_layers)
        return BlockTableIndex(
            np.append(table_cells.rows[is_other_layer], rows[is_written]),
            np.append(table_cells.layers[is_other_layer], layers[is_written]),
        )

    def _free_evicted_blocks(self, evictor: TokenEvictor, positions: range) -> None:
        kept_row_count = count_blocks(evictor.schedule.get_kv_index(positions.stop))
        self.prefix.remove_entries_if_private()
        self.block_table.free_table_cells((slice(kept_row_count, None), self._layer_groups.full_attention_layers))
        for layer in np.flatnonzero(self.offload.block_counts > kept_row_count).tolist():
            self.offload.truncate_layer(layer, kept_row_count)
        evictor.shrink_state(positions)

    def _cache_completed_blocks(self, positions: range) -> None:
        groups = self._layer_groups
        if groups.has_full_attention:
            for row in range(positions.start // BLOCK_TOKENS, positions.stop // BLOCK_TOKENS):
                key = self.prefix.make_block_key(row)
                self.prefix.cache_blocks(key, self.block_table.block_ids[key.table_cells])
        for position in self.prefix.get_snapshot_positions(positions.start, positions.stop):
            has_recurrent_state = position == positions.stop or position in self._snapshot_blocks
            if has_recurrent_state or not groups.has_recurrent_layers:
                self._cache_snapshot(position)

    def _cache_snapshot(self, position: int) -> None:
        """A partial block may also hold tokens after `position`. A sequence that resumes masks and overwrites them."""
        saved_state_ids = self._snapshot_blocks.get(position)
        keys = self.prefix.make_resume_keys(position) if position else []
        for key in keys:
            block_ids = self.block_table.block_ids[key.table_cells]
            if saved_state_ids is not None:
                is_recurrent = np.isin(key.table_cells.layers, self._layer_groups.recurrent_layers)
                if is_recurrent.any():
                    block_ids[is_recurrent] = saved_state_ids
            self.prefix.cache_blocks(key, block_ids)
        self.prefix.last_snapshot_position = position

    def _allocate_snapshot(self, position: int) -> StateSnapshot:
        recurrent_layers = self._layer_groups.recurrent_layers
        block_ids = self._pool.allocate_blocks(recurrent_layers)
        self._snapshot_blocks[position] = block_ids
        return make_state_snapshot(self._pool, position, recurrent_layers, block_ids)

    def _free_snapshot_blocks(self) -> None:
        for block_ids in self._snapshot_blocks.values():
            self._pool.remove_refs(block_ids)
        self._snapshot_blocks.clear()
