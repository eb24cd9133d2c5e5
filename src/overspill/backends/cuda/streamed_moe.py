"""The graph break for a MoE layer in a step without a lease: experts are launched in batches as they reach the GPU."""

from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from overspill.array_types import Int64Array
from overspill.backends.cuda.device import LaunchList, StreamKind
from overspill.backends.cuda.kernels.matmul import TILE_HEADER_WORDS
from overspill.backends.cuda.step_context import CudaStepContext
from overspill.backends.expert_grouping import ExpertGroups
from overspill.backends.interface import ExpertTables
from overspill.backends.specs.moe import MoeSpec
from overspill.memory.events import Event

_CACHED_BATCH_COUNT = 16


class StreamedMoeBuffers(NamedTuple):
    """The host's views of mapped memory."""

    expert_indices: Int64Array  # [token, rank] written by the GPU.
    tiles: Int64Array  # [tile, word] written by the host. See `kernels.matmul` for a routed tile's layout.


class StreamedMoeStep:
    def __init__(
        self,
        moe: MoeSpec,
        expert_tables: ExpertTables,
        view_buffers: Callable[[], StreamedMoeBuffers],
        build_launches: Callable[[int, int], LaunchList],
    ) -> None:
        """`build_launches` takes the index of an expert batch's first tile, and its number of tiles."""
        self._expert_count = len(moe.experts)
        self._first_expert_index = expert_tables.first_expert_index[moe.layer_index]
        self._expert_tables = expert_tables
        self._view_buffers = view_buffers
        self._build_launches = lru_cache(_CACHED_BATCH_COUNT)(build_launches)

    def run(self, context: CudaStepContext) -> None:
        context.device.record_event(StreamKind.COMPUTE).wait()
        groups = ExpertGroups(self._buffers.expert_indices - self._first_expert_index, self._expert_count)
        launched_tile_count = 0

        def launch_experts(expert_indices: Int64Array) -> Event:
            nonlocal launched_tile_count
            tile_count = self._write_tiles(groups, expert_indices, launched_tile_count)
            context.launch(self._build_launches(launched_tile_count, tile_count))
            launched_tile_count += tile_count
            return context.device.record_event(StreamKind.COMPUTE)

        context.experts.run_experts(groups.to_routing(self._first_expert_index), launch_experts)

    @cached_property
    def _buffers(self) -> StreamedMoeBuffers:
        """The views are created lazily, because mapped memory does not exist in a dry run."""
        return self._view_buffers()

    def _write_tiles(self, groups: ExpertGroups, expert_indices: Int64Array, first_tile: int) -> int:
        """Split the assignments of `expert_indices` into tiles, written from `first_tile`, and return their count."""
        tile_tokens = self._buffers.tiles.shape[1] - TILE_HEADER_WORDS
        tiles_per_expert = -(-groups.counts[expert_indices - self._first_expert_index] // tile_tokens)

        # Each of these has one entry per tile.
        tile_expert_indices = expert_indices.repeat(tiles_per_expert)
        tile_expert_ids = tile_expert_indices - self._first_expert_index
        tile_count = len(tile_expert_ids)
        expert_first_tiles = (tiles_per_expert.cumsum() - tiles_per_expert).repeat(tiles_per_expert)
        offsets_in_group = (np.arange(tile_count) - expert_first_tiles) * tile_tokens
        matrix_offsets = self._expert_tables.matrix_offsets[:, tile_expert_indices].swapaxes(0, 1)
        slot_addresses = self._expert_tables.slot_addresses[tile_expert_indices, None]
        sorted_offsets = (groups.starts[tile_expert_ids] + offsets_in_group)[:, None] + np.arange(tile_tokens)

        tiles = self._buffers.tiles[first_tile : first_tile + tile_count]
        tiles[:, 0] = groups.counts[tile_expert_ids] - offsets_in_group  # The assignments left in the group.
        tiles[:, 1] = tile_expert_ids
        tiles[:, 2:TILE_HEADER_WORDS] = slot_addresses + matrix_offsets.reshape(tile_count, -1)
        tiles[:, TILE_HEADER_WORDS:] = groups.order.take(sorted_offsets, mode="clip")  # Kernels mask the excess.
        return tile_count
