"""Host-driven attention, for chunks that have offloaded blocks, or that score or evict tokens.

The back end breaks its graph at each full-attention layer of such a chunk, and calls `StreamedAttention.run_layer`.
Evicting within a layer, rather than between steps, lets a long prefill chunk read each expert only once.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import cast

import numpy as np

from overspill.array_types import Int64Array
from overspill.backends.interface import AttentionRunner, Float32Array, KvBlockRange, SparseAttentionRunner
from overspill.backends.specs.kv_cache import BLOCK_TOKENS, RowSelection
from overspill.errors import StorageError
from overspill.kv_cache.block_pool import BlockPool, IndexArray
from overspill.kv_cache.memory_estimator import count_blocks
from overspill.kv_cache.offload.read_pipeline import DECRYPT_THREAD_COUNT, ReadAheadPipeline, ReadPlan
from overspill.kv_cache.offload.selected_rows import SelectedRowReader, SparseLayerKv
from overspill.kv_cache.offload.swap_space import SwappedBlockList
from overspill.kv_cache.sequence_state import SequenceKvState
from overspill.kv_cache.token_eviction.evictor import SlotCopies
from overspill.kv_cache.token_eviction.schedule import EvictionSegment
from overspill.memory.arena import MemoryRange
from overspill.memory.events import Event

_MAX_SELECTED_FRACTION = 0.25  # If a chunk's selections add up to more of a sparse layer, streaming it all is faster.

type _BlockKernel = Callable[[AttentionRunner, KvBlockRange], Event]


class StreamedAttention:
    """The full-attention layers of one sequence in one step."""

    def __init__(
        self,
        sequence: SequenceKvState,
        positions: range,
        pool: BlockPool,
        pipeline: ReadAheadPipeline | None,
        row_reader: SelectedRowReader | None,
    ) -> None:
        self._sequence = sequence
        self._pool = pool
        self._pipeline = pipeline
        self._row_reader = row_reader
        self._positions = positions
        if sequence.evictor:
            self._segments = sequence.evictor.schedule.split_into_segments(positions)
        else:
            self._segments = [EvictionSegment(positions, positions.stop, range(0), ends_with_eviction=False)]
        # If this is false, the back end runs attention by itself.
        self.is_required = bool(sequence.offload.layer_blocks) or any(
            segment.scored_positions or segment.ends_with_eviction for segment in self._segments
        )

    def plan_reads(self, layer: int) -> Iterator[SwappedBlockList | None]:
        """Yield what `run_layer` will stream, in order, with a barrier wherever it modifies offloaded blocks."""
        offloaded = self._sequence.offload.layer_blocks.get(layer)
        if offloaded is None or self._get_row_selection(layer):
            return
        for segment in self._segments:
            yield offloaded
            if segment.scored_positions:
                yield offloaded
            if segment.ends_with_eviction:
                yield None

    def run_layer(self, layer: int, runner: AttentionRunner) -> None:
        """Compute one layer's attention. A `StorageError` makes the sequence FAILED, and aborts the whole step."""
        try:
            if selection := self._get_row_selection(layer):
                self._attend_to_selected_rows(layer, selection, cast("SparseAttentionRunner", runner))
            else:
                for segment in self._segments:
                    self._run_segment(layer, segment, runner)
        except StorageError as error:
            self._sequence.mark_failed(error)
            raise

    def _get_row_selection(self, layer: int) -> RowSelection | None:
        """Return the layer's selection if each query reads its own offloaded rows, and None if blocks are streamed."""
        spec = self._pool.specs[layer]
        selection = spec.selection
        if selection is None or layer not in self._sequence.offload.layer_blocks:
            return None
        query_count = len(self._positions)
        selected_bytes = query_count * selection.group_count * selection.group_bytes
        layer_bytes = self._positions.stop * spec.token_bytes
        return selection if query_count == 1 or selected_bytes <= _MAX_SELECTED_FRACTION * layer_bytes else None

    def _attend_to_selected_rows(self, layer: int, selection: RowSelection, runner: SparseAttentionRunner) -> None:
        assert self._row_reader
        offload = self._sequence.offload
        block_addresses = self._pool.addresses[self._sequence.block_table.block_ids[:, layer]]
        first_written_row = self._positions.start // BLOCK_TOKENS
        written_addresses = block_addresses[first_written_row : count_blocks(self._positions.stop)]
        runner.store_kv(self._positions, KvBlockRange(first_written_row, written_addresses))
        layer_kv = SparseLayerKv(
            selection, offload.layer_blocks[layer], offload.group_caches.get(layer), block_addresses
        )
        for position in self._positions:
            self._row_reader.attend_query(position, layer_kv, runner)

    def _run_segment(self, layer: int, segment: EvictionSegment, runner: AttentionRunner) -> None:
        sequence = self._sequence
        offloaded = sequence.offload.layer_blocks.get(layer)
        first_resident_row = offloaded.block_count if offloaded else 0
        resident_ids = sequence.block_table.block_ids[first_resident_row : count_blocks(segment.slot_count), layer]
        resident = KvBlockRange(first_resident_row, self._pool.addresses[resident_ids])
        evictor = sequence.evictor
        eviction_state = evictor.layer_states.get(layer) if evictor else None
        noise = eviction_state.noise if eviction_state and eviction_state.noise.size else None

        runner.store_kv(segment.positions, resident)
        kernel = partial(_attend_blocks, segment.positions, noise)
        event = self._run_on_all_blocks(kernel, segment.positions, offloaded, resident, runner)
        if eviction_state and segment.scored_positions:
            kernel = partial(_score_blocks, segment.scored_positions, noise, eviction_state.attention)
            event = self._run_on_all_blocks(kernel, segment.scored_positions, offloaded, resident, runner)
        if evictor and segment.ends_with_eviction:
            event.wait()
            self._copy_kept_tokens(evictor.evict_tokens(layer, segment), offloaded, resident, runner)

    def _run_on_all_blocks(
        self,
        kernel: _BlockKernel,
        positions: range,
        offloaded: SwappedBlockList | None,
        resident: KvBlockRange,
        runner: AttentionRunner,
    ) -> Event:
        """Run `kernel` on a layer's offloaded blocks and then on its resident ones, and return the last event."""
        if offloaded and self._pipeline:
            stream_blocks = self._pipeline.make_stream_worker(offloaded)

            def work(thread_runner: AttentionRunner) -> None:
                stream_blocks(partial(kernel, thread_runner))

            runner.run_parallel(work, positions, DECRYPT_THREAD_COUNT)
        return kernel(runner, resident)

    def _copy_kept_tokens(
        self, copies: SlotCopies, offloaded: SwappedBlockList | None, resident: KvBlockRange, runner: AttentionRunner
    ) -> None:
        """Perform the copies of an eviction."""
        source_rows = copies.source_slots // BLOCK_TOKENS
        target_rows = copies.target_slots // BLOCK_TOKENS
        first_resident_row = resident.first_index

        # A source slot comes after its target slot, so the source of a resident target is resident too.
        selected = np.flatnonzero(target_rows >= first_resident_row)
        source_addresses = resident.addresses[source_rows[selected] - first_resident_row]
        target_addresses = resident.addresses[target_rows[selected] - first_resident_row]
        runner.copy_tokens(_make_copy_table(copies, selected, source_addresses, target_addresses))
        if not offloaded or not self._pipeline:
            return

        # Each offloaded target block is read, modified and written back.
        target_address, source_buffer_address = self._pipeline.borrow_plaintext_buffers()
        target_block = MemoryRange(target_address, offloaded.block_bytes)
        for target_row in np.unique(target_rows[target_rows < first_resident_row]).tolist():
            offloaded.load_blocks(target_row, [target_block])
            has_this_target = target_rows == target_row
            for source_row in np.unique(source_rows[has_this_target]).tolist():
                if source_row < first_resident_row:
                    source_address = source_buffer_address
                    offloaded.load_blocks(source_row, [MemoryRange(source_address, offloaded.block_bytes)])
                else:
                    source_address = resident.addresses.item(source_row - first_resident_row)
                selected = np.flatnonzero(has_this_target & (source_rows == source_row))
                runner.copy_tokens(_make_copy_table(copies, selected, source_address, target_address)).wait()
            offloaded.store_blocks(target_row, [target_block])
        self._pipeline.resume_read_ahead()


def plan_step_reads(attentions: Sequence[StreamedAttention], layers: Sequence[int]) -> ReadPlan:
    """Yield a step's reads in the order of the forward pass: by layer, and within a layer by chunk."""
    for layer in layers:
        for attention in attentions:
            yield from attention.plan_reads(layer)


def _attend_blocks(
    positions: range, noise: Float32Array | None, runner: AttentionRunner, blocks: KvBlockRange
) -> Event:
    return runner.attend_blocks(positions, noise, blocks)


def _score_blocks(
    positions: range,
    noise: Float32Array | None,
    accumulated_scores: Float32Array,
    runner: AttentionRunner,
    blocks: KvBlockRange,
) -> Event:
    return runner.score_blocks(positions, noise, accumulated_scores, blocks)


def _make_copy_table(
    copies: SlotCopies, selected: IndexArray, source_addresses: Int64Array | int, target_addresses: Int64Array | int
) -> Int64Array:
    """Return the argument of `AttentionRunner.copy_tokens` for the `selected` copies, between the given blocks."""
    source_offsets = copies.source_slots[selected] % BLOCK_TOKENS
    target_offsets = copies.target_slots[selected] % BLOCK_TOKENS
    columns = np.broadcast_arrays(
        copies.heads[selected], source_addresses, target_addresses, source_offsets, target_offsets
    )
    return np.stack(columns, axis=1)
