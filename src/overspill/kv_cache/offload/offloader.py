"""Moves the blocks of unfinished sequences to swap space and back, between steps.

*Offloading* moves the first blocks of a running sequence's offloadable layers, which attention then reads in every
step. *Swapping out* moves everything that a preempted sequence has.
"""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator

import numpy as np

from overspill.errors import BudgetError, StorageError
from overspill.kv_cache.block_pool import BlockPool, IndexArray
from overspill.kv_cache.block_table import BlockTableIndex
from overspill.kv_cache.layer_groups import LayerGroups
from overspill.kv_cache.memory_estimator import KvMemoryEstimator
from overspill.kv_cache.offload.read_pipeline import STAGING_BUFFER_COUNT, ReadAheadPipeline
from overspill.kv_cache.offload.selected_rows import SelectedRowReader
from overspill.kv_cache.offload.swap_space import SwappedBlockList, SwapSpace
from overspill.kv_cache.offload.tier import RecordLayout
from overspill.kv_cache.sequence_state import KvStatus, SequenceKvState
from overspill.kv_cache.stats import KvCacheStats
from overspill.memory.arena import MemoryRange

_RELOAD_MARGIN_BLOCKS = 2  # Blocks per layer that stay free, so that reloaded blocks are not offloaded again at once.


class KvOffloader:
    """If a transfer fails, the sequence loses all of its KV and becomes FAILED, except in `swap_out`. No method raises
    `StorageError`.

    Arrays of block counts have one element for each offloadable layer.
    """

    def __init__(
        self,
        pool: BlockPool,
        layer_groups: LayerGroups,
        estimator: KvMemoryEstimator,
        swap_space: SwapSpace,
        counters: KvCacheStats,
    ) -> None:
        self.pipeline: ReadAheadPipeline | None = None  # It exists only while some running sequence needs offload.
        self.row_reader: SelectedRowReader | None = None  # It exists with `pipeline`.
        self._pool = pool
        self._counters = counters
        self._estimator = estimator
        self._swap_space = swap_space
        self._layers = layer_groups.offloadable_layers
        # The block sizes of the layers that grow with the context, but are never offloaded.
        self._packed_sizes = {
            spec.block_bytes for spec in estimator.specs if spec.is_full_attention and not spec.is_offloadable
        }
        self._forced_fractions = estimator.offload_config.layer_fractions[self._layers]
        self._block_bytes = pool.layer_block_bytes[self._layers]
        self._staging_buffer: MemoryRange | None = None
        self._earlier_stall_s = 0.0  # The stall time of pipelines that have been freed.

    @property
    def stall_s(self) -> float:
        """The total time that attention has waited for reads."""
        pipeline = self.pipeline  # The engine's thread may free it meanwhile.
        return self._earlier_stall_s + (pipeline.stall_s if pipeline else 0)

    def allocate_pipeline(self) -> None:
        """Create `pipeline`, `row_reader` and their staging buffers, unless they exist."""
        if self._staging_buffer is None:
            self._staging_buffer = self._pool.allocate_buffer(self._estimator.staging_bytes)
            self.pipeline = ReadAheadPipeline(self._staging_buffer.address, self._swap_space.extent_bytes)
            self.row_reader = SelectedRowReader(
                self._staging_buffer.address + STAGING_BUFFER_COUNT * self._swap_space.extent_bytes,
                self._estimator.row_staging_sizes,
                self._counters,
                is_gpu=self._pool.is_on_gpu,
            )

    def free_pipeline(self) -> None:
        if self._staging_buffer is not None:
            self._pool.free_buffer(self._staging_buffer)
            stall_s = self.stall_s
            self._staging_buffer = None
            self.pipeline = None
            self.row_reader = None
            self._earlier_stall_s = stall_s

    def apply_offload_config(self, sequence: SequenceKvState) -> None:
        """Offload the fraction of each layer that `--kv-offload` requires."""
        if self._estimator.is_offload_forced and sequence.status is not KvStatus.SWAPPED_OUT:
            with _fail_on_storage_error(sequence):
                self._offload_blocks(sequence, self._count_forced_blocks(sequence))

    def offload_to_free_memory(self, sequences: Collection[SequenceKvState], size_bytes: int) -> bool:
        """Offload about `size_bytes` of the sequence that has most to offload. Return False if none has any.

        The layers keep equally many resident blocks, so that every layer's reads overlap with some computation.
        """
        sequence = max(sequences, key=lambda candidate: self._count_movable_blocks(candidate).sum(), default=None)
        if sequence is None:
            return False
        movable_counts = self._count_movable_blocks(sequence)
        if not movable_counts.any():
            return False
        for kept_count in reversed(range(int(movable_counts.max()))):
            moved_counts = (movable_counts - kept_count).clip(0)
            if moved_counts @ self._block_bytes >= size_bytes:
                break
        with _fail_on_storage_error(sequence):
            self._offload_blocks(sequence, self._get_offloaded_counts(sequence) + moved_counts)
        return True

    def select_blocks_to_reload(self, sequence: SequenceKvState, spare_bytes: int | None) -> IndexArray:
        """Return the layer of each offloaded block that should become resident.

        If `spare_bytes` is None, that is all of them. Otherwise it is those that are no longer offloadable, since token
        eviction is about to overwrite them, or as many as fit in `spare_bytes` and `--kv-offload` allows.
        """
        offloaded_counts = self._get_offloaded_counts(sequence)
        if spare_bytes is None:
            return np.repeat(self._layers, offloaded_counts)
        required_counts = offloaded_counts - sequence.count_offloadable_blocks()
        max_optional_count = max(spare_bytes // int(self._block_bytes.sum()) - _RELOAD_MARGIN_BLOCKS, 0)
        optional_counts = (offloaded_counts - self._count_forced_blocks(sequence)).clip(0, max_optional_count)
        return np.repeat(self._layers, np.maximum(required_counts, optional_counts))

    def reload_blocks(self, sequence: SequenceKvState, layers: IndexArray) -> None:
        """For each element of `layers`, make that layer's last offloaded block resident."""
        if sequence.status is KvStatus.FAILED:  # Making space for these blocks can fail the sequence itself.
            return
        with _fail_on_storage_error(sequence):
            for layer, reload_count in Counter(layers.tolist()).items():
                swapped_blocks = sequence.offload.layer_blocks[layer]
                first_row = swapped_blocks.block_count - reload_count
                rows = np.arange(first_row, swapped_blocks.block_count)
                block_ids = sequence.block_table.allocate_table_cells(
                    BlockTableIndex(rows, np.full(reload_count, layer))
                )
                swapped_blocks.load_blocks(first_row, self._pool.get_ranges(block_ids))
                sequence.offload.truncate_layer(layer, first_row)

    def swap_out(self, sequence: SequenceKvState) -> None:
        """Move all of a preempted sequence to swap space. If that fails, it becomes EMPTY and is recomputed later.

        Every offloadable block is offloaded first, so that the sequence can resume in less memory than it had.
        """
        try:
            self._offload_blocks(sequence, np.full(len(self._layers), sequence.count_offloadable_blocks()))
            for layout, ranges in self._group_resident_ranges(sequence).items():
                swapped_data = SwappedBlockList(self._swap_space, layout)
                sequence.offload.swapped_out_data.append(swapped_data)
                swapped_data.store_blocks(0, ranges)
        except (StorageError, BudgetError):  # On a GPU, a write to disk first allocates a host buffer.
            sequence.reset()
        else:
            sequence.finish_swap_out()

    def swap_in(self, sequence: SequenceKvState) -> None:
        """Reverse `swap_out`. The blocks that it offloaded first stay offloaded."""
        with _fail_on_storage_error(sequence):
            sequence.begin_swap_in()
            range_lists = self._group_resident_ranges(sequence).values()
            for swapped_data, ranges in zip(sequence.offload.swapped_out_data, range_lists, strict=True):
                swapped_data.load_blocks(0, ranges)
            sequence.finish_swap_in()

    def _group_resident_ranges(self, sequence: SequenceKvState) -> dict[RecordLayout, list[MemoryRange]]:
        """Return what a swap-out saves, as records. An index's many small blocks are packed, in lists of their own."""
        default_layout = RecordLayout.make_aligned(int(self._block_bytes.max()))
        packed_layouts = {size: RecordLayout.make_packed(size) for size in self._packed_sizes}
        ranges_by_layout: dict[RecordLayout, list[MemoryRange]] = defaultdict(list)
        for part in _split_ranges(sequence.get_resident_ranges(), default_layout.block_bytes):
            ranges_by_layout[packed_layouts.get(part.size_bytes, default_layout)].append(part)
        return ranges_by_layout

    def _get_offloaded_counts(self, sequence: SequenceKvState) -> IndexArray:
        return np.asarray(sequence.offload.block_counts[self._layers])

    def _count_forced_blocks(self, sequence: SequenceKvState) -> IndexArray:
        return np.asarray(self._forced_fractions * sequence.count_offloadable_blocks(), np.intp)

    def _count_movable_blocks(self, sequence: SequenceKvState) -> IndexArray:
        """Return the number of blocks that are offloadable and still resident."""
        return np.maximum(sequence.count_offloadable_blocks() - self._get_offloaded_counts(sequence), 0)

    def _offload_blocks(self, sequence: SequenceKvState, target_counts: IndexArray) -> None:
        """Offload blocks until each layer has at least its `target_counts` in swap space."""
        current_counts = self._get_offloaded_counts(sequence)
        growing = np.flatnonzero(target_counts > current_counts)
        if not len(growing):
            return
        layers = self._layers[growing].tolist()
        first_rows = current_counts[growing].tolist()
        stop_rows = target_counts[growing].tolist()
        sequence.prefix.evict_blocks(range(min(first_rows), max(stop_rows)))
        offload = sequence.offload
        for layer, first_row, stop_row in zip(layers, first_rows, stop_rows, strict=True):
            if layer not in offload.layer_blocks:
                layout = RecordLayout.for_offload(self._estimator.specs[layer])
                offload.layer_blocks[layer] = SwappedBlockList(self._swap_space, layout)
            table_cells = (slice(first_row, stop_row), layer)
            blocks = self._pool.get_ranges(sequence.block_table.block_ids[table_cells])
            offload.layer_blocks[layer].store_blocks(first_row, blocks)
            sequence.block_table.free_table_cells(table_cells)
            offload.block_counts[layer] = stop_row


@contextlib.contextmanager
def _fail_on_storage_error(sequence: SequenceKvState) -> Iterator[None]:
    try:
        yield
    except StorageError as error:
        sequence.reset()
        sequence.mark_failed(error)


def _split_ranges(ranges: list[MemoryRange], max_bytes: int) -> list[MemoryRange]:
    """Split each range into parts of at most `max_bytes`, which is what one swap record holds."""
    return [
        MemoryRange(address + offset, min(max_bytes, size_bytes - offset))
        for address, size_bytes in ranges
        for offset in range(0, size_bytes, max_bytes)
    ]
