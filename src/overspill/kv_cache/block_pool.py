"""Allocates reference-counted KV blocks from an arena.

A block is one layer's KV for `BLOCK_TOKENS` tokens, or one layer's recurrent state. Unlike in vLLM, a block id refers
to a single layer, since layers differ in block size and are offloaded independently. Ids map to addresses through a
table, so compaction can move blocks and return whole slabs to the arena.

Throughout this package, a *layer* is one cache: a column of the block table. A decoder layer may have several.
"""

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from overspill.backends.specs.kv_cache import KvCacheSpec
from overspill.kv_cache.memory_estimator import compute_slab_bytes_for_slots
from overspill.memory.arena import Arena, MemoryRange
from overspill.memory.slab_allocator import SlabAllocator
from overspill.sizes import round_up

type BlockIds = NDArray[np.intp]
type IndexArray = NDArray[np.intp]
# Maps a block size in bytes to a count of blocks, and `_BUFFER_KEY` to a count of bytes. Requests can be added.
type AllocationRequest = Counter[int]

NULL_BLOCK_ID = 0  # Marks an empty cell of a block table. Its address and reference count are always 0.
_BUFFER_KEY = 0


class BlockPool:
    """A new block is all zeros, because a block is cleared when its last reference is removed."""

    def __init__(self, arena: Arena, specs: Sequence[KvCacheSpec], host_arena: Arena | None = None) -> None:
        """Blocks come from `arena`. If that is a GPU's, `host_arena` provides the memory for `allocate_buffer`."""
        self.arena = arena
        self.is_on_gpu = host_arena is not None
        self._host_arena = host_arena or arena
        self.specs = specs  # [layer]
        self.layer_block_bytes = np.array([spec.block_bytes for spec in specs], np.int64)  # [layer]
        self.allocators = {size: SlabAllocator(arena, size) for size in set(self.layer_block_bytes.tolist())}
        self.max_slab_bytes = max(allocator.slab_bytes for allocator in self.allocators.values())
        self.addresses = np.zeros(1, np.int64)  # [block id]
        self.ref_counts = np.zeros(1, np.int64)  # [block id]
        self._block_bytes = np.zeros(1, np.int64)  # [block id]
        self._free_ids: list[int] = []
        self._buffer_bytes = 0
        self.peak_bytes = 0

    @property
    def allocated_bytes(self) -> int:
        """All slabs, including their free blocks, and all buffers."""
        return self._buffer_bytes + sum(allocator.allocated_bytes for allocator in self.allocators.values())

    def make_block_request(self, layers: IndexArray) -> AllocationRequest:
        """Describe what `allocate_blocks(layers)` would allocate."""
        return Counter(self.layer_block_bytes[layers].tolist())

    def make_buffer_request(self, size_bytes: int) -> AllocationRequest:
        """Describe what `allocate_buffer(size_bytes)` would allocate."""
        return Counter({_BUFFER_KEY: round_up(size_bytes, self.arena.granularity_bytes)})

    def compute_bytes_after(self, request: AllocationRequest) -> int:
        """Return what `allocated_bytes` would be after compacting the pool and allocating `request`."""
        block_counts = {
            size: allocator.slot_count - len(allocator.free_list) + request[size]
            for size, allocator in self.allocators.items()
        }
        return compute_slab_bytes_for_slots(block_counts) + self._buffer_bytes + request[_BUFFER_KEY]

    def allocate_buffer(self, size_bytes: int) -> MemoryRange:
        """Allocate host memory that is not a block, but counts against the KV limits."""
        buffer = self._host_arena.allocate(size_bytes)
        self._buffer_bytes += buffer.size_bytes
        self.peak_bytes = max(self.peak_bytes, self.allocated_bytes)
        return buffer

    def free_buffer(self, buffer: MemoryRange) -> None:
        self._host_arena.free(buffer)
        self._buffer_bytes -= buffer.size_bytes

    def allocate_blocks(self, layers: IndexArray) -> BlockIds:
        """Allocate one block, with one reference, for each element of `layers`."""
        for size, count in self.make_block_request(layers).items():
            allocator = self.allocators[size]
            while len(allocator.free_list) < count:
                allocator.add_slab(allocator.slab_bytes // size)
        self.peak_bytes = max(self.peak_bytes, self.allocated_bytes)
        while len(self._free_ids) < len(layers):
            self._double_id_capacity()
        block_ids = np.array([self._free_ids.pop() for _ in layers], np.intp)
        sizes = self.layer_block_bytes[layers]
        self.addresses[block_ids] = [self.allocators[size].free_list.pop() for size in sizes.tolist()]
        self.ref_counts[block_ids] = 1
        self._block_bytes[block_ids] = sizes
        return block_ids

    def add_refs(self, block_ids: BlockIds) -> None:
        """Add a reference to each block. Null ids are ignored, and no other id may occur twice."""
        self.ref_counts[block_ids[block_ids != NULL_BLOCK_ID]] += 1

    def remove_refs(self, block_ids: BlockIds) -> None:
        """Remove a reference from each block, and free those that have none left. Ids are as for `add_refs`."""
        block_ids = block_ids[block_ids != NULL_BLOCK_ID]
        self.ref_counts[block_ids] -= 1
        for block_id in block_ids[self.ref_counts[block_ids] == 0].tolist():
            allocator = self.allocators[self._block_bytes.item(block_id)]
            allocator.free_slot(self.addresses.item(block_id))
            self.addresses[block_id] = 0
            self._free_ids.append(block_id)

    def copy_block(self, target_id: int, source_id: int) -> None:
        size_bytes = self._block_bytes.item(source_id)
        self.arena.copy(self.addresses.item(target_id), self.addresses.item(source_id), size_bytes).wait()

    def get_ranges(self, block_ids: BlockIds) -> list[MemoryRange]:
        """Return the memory of each block. The result is valid until the next `compact`."""
        return list(map(MemoryRange, self.addresses[block_ids].tolist(), self._block_bytes[block_ids].tolist()))

    def compact(self, upcoming_request: AllocationRequest, wait_for_loads: Callable[[BlockIds], None]) -> None:
        """Free as many slabs as possible while keeping enough free blocks for `upcoming_request`.

        `wait_for_loads` is called with the blocks that are about to move, and must wait for any transfer into them.
        It may free blocks, such as those of a load that failed.
        """
        for size, allocator in self.allocators.items():
            surplus_block_count = len(allocator.free_list) - upcoming_request[size]
            surplus_slab_count = surplus_block_count // (allocator.slab_bytes // size)
            if surplus_slab_count <= 0:
                continue
            block_ids = np.flatnonzero((self._block_bytes == size) & (self.addresses != 0))
            slabs = sorted(allocator.slabs)
            slab_addresses = [slab.address for slab in slabs]
            slab_of_block = np.searchsorted(slab_addresses, self.addresses[block_ids], "right") - 1
            occupancy = np.bincount(slab_of_block, minlength=len(slabs))
            emptiest_slabs = np.argsort(occupancy, kind="stable")[:surplus_slab_count]
            moving_ids = block_ids[np.isin(slab_of_block, emptiest_slabs)]
            wait_for_loads(moving_ids)
            moving_ids = moving_ids[self.ref_counts[moving_ids] > 0]
            allocator.evacuate_slabs([slabs[index] for index in emptiest_slabs], self.addresses, moving_ids.tolist())

    def _double_id_capacity(self) -> None:
        capacity = len(self.addresses)
        self.addresses = np.pad(self.addresses, (0, capacity))
        self.ref_counts = np.pad(self.ref_counts, (0, capacity))
        self._block_bytes = np.pad(self._block_bytes, (0, capacity))
        self._free_ids += range(capacity, 2 * capacity)
