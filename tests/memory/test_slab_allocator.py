"""Slab compaction."""

import numpy as np
import pytest

from overspill.memory.arena import Arena, view_host_memory
from overspill.memory.slab_allocator import SlabAllocator

SLOTS_PER_SLAB = 4
SLOT_BYTES = Arena.granularity_bytes // SLOTS_PER_SLAB


@pytest.fixture
def arena():
    return Arena(2 * Arena.granularity_bytes)


@pytest.fixture
def allocator(arena):
    return SlabAllocator(arena, SLOT_BYTES)


@pytest.fixture
def addresses(allocator):
    """Two allocated slots in each of two slabs. Slot `index` starts with the byte `index + 1`."""
    slot_addresses = []
    for _ in range(2):
        allocator.add_slab(SLOTS_PER_SLAB)
        slot_addresses += [allocator.free_list.pop(), allocator.free_list.pop()]
    for index, address in enumerate(slot_addresses):
        view_host_memory(address, 1)[0] = index + 1
    return np.array(slot_addresses, np.int64)


def read_first_bytes(addresses):
    return [view_host_memory(int(address), 1)[0] for address in addresses]


def test_evacuate_slabs_moves_the_slots_and_frees_the_slab(arena, allocator, addresses):
    evacuated_slab, remaining_slab = allocator.slabs
    allocator.evacuate_slabs([evacuated_slab], addresses, [0, 1])
    assert read_first_bytes(addresses) == [1, 2, 3, 4]
    assert sorted(addresses) == list(allocator.get_slot_addresses(remaining_slab))
    assert allocator.free_list == []
    assert allocator.slot_count == SLOTS_PER_SLAB
    assert arena.allocated_bytes == allocator.allocated_bytes == remaining_slab.size_bytes


def test_failed_copy_leaves_the_allocator_consistent(arena, allocator, addresses, monkeypatch):
    failing_address = addresses[1]
    original_copy = arena.copy

    def copy_or_fail(target_address, source_address, size_bytes):
        if source_address == failing_address:
            raise KeyboardInterrupt
        return original_copy(target_address, source_address, size_bytes)

    monkeypatch.setattr(arena, "copy", copy_or_fail)
    with pytest.raises(KeyboardInterrupt):
        allocator.evacuate_slabs(allocator.slabs[:1], addresses, [0, 1])
    assert read_first_bytes(addresses) == [1, 2, 3, 4]
    assert read_first_bytes(allocator.free_list) == [0, 0, 0, 0]
    assert len({*addresses.tolist(), *allocator.free_list}) == allocator.slot_count
