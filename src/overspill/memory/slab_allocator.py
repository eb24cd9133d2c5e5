"""Allocates fixed-size slots from an arena's slabs, and compacts them so that slabs can be freed."""

from collections.abc import Iterable, Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from overspill.memory.arena import Arena, MemoryRange
from overspill.sizes import MIB, ceil_div, round_up

_ACCEPTABLE_WASTE_FRACTION = 0.01  # The unusable end of a slab, after its last slot.
_MAX_SLAB_GRANULARITY_MULTIPLE = 32 * MIB // Arena.granularity_bytes


@cache
def choose_slab_bytes(slot_bytes: int, granularity_bytes: int) -> int:
    """Return the smallest slab size with acceptable waste or, if there is none, the size with the least waste."""

    def get_waste_fraction(slab_bytes: int) -> float:
        return max(slab_bytes % slot_bytes / slab_bytes, _ACCEPTABLE_WASTE_FRACTION)

    min_bytes = round_up(slot_bytes, granularity_bytes)
    max_bytes = max(min_bytes, _MAX_SLAB_GRANULARITY_MULTIPLE * granularity_bytes)
    return min(range(min_bytes, max_bytes + 1, granularity_bytes), key=get_waste_fraction)


def compute_total_slab_bytes(slot_bytes: int, slot_count: int, granularity_bytes: int) -> int:
    """Return the total size of the slabs that `slot_count` slots need."""
    slab_bytes = choose_slab_bytes(slot_bytes, granularity_bytes)
    slots_per_slab = slab_bytes // slot_bytes
    return ceil_div(slot_count, slots_per_slab) * slab_bytes


class SlabAllocator:
    """The slots of one size class. A slot is identified by its address, and is allocated by `free_list.pop()`.

    Invariant: every free slot is zeroed, so a slab with no allocated slot needs no clearing when it is freed.
    """

    def __init__(self, arena: Arena, slot_bytes: int) -> None:
        self.slot_bytes = slot_bytes
        self.slab_bytes = choose_slab_bytes(slot_bytes, arena.granularity_bytes)  # The preferred slab size.
        self.slabs: list[MemoryRange] = []
        self.free_list: list[int] = []
        self.slot_count = 0  # Allocated and free slots.
        self.allocated_bytes = 0  # The total size of `slabs`.
        self._arena = arena

    def get_slot_addresses(self, slab: MemoryRange) -> range:
        return range(slab.address, slab.address + slab.size_bytes - self.slot_bytes + 1, self.slot_bytes)

    def add_slab(self, min_slot_count: int, *, may_reclaim: bool = True) -> None:
        """Allocate one slab from the arena, and add its slots to `free_list`."""
        slab = self._arena.allocate(min_slot_count * self.slot_bytes, may_reclaim=may_reclaim)
        slot_addresses = self.get_slot_addresses(slab)
        self.slabs.append(slab)
        self.allocated_bytes += slab.size_bytes
        self.free_list += reversed(slot_addresses)
        self.slot_count += len(slot_addresses)

    def free_slot(self, address: int) -> None:
        """Zero the slot at `address`, and add it to `free_list`."""
        self._arena.clear(address, self.slot_bytes)
        self.free_list.append(address)

    def free_slabs(self, *slabs: MemoryRange) -> None:
        """Return `slabs`, which must have no allocated slot, to the arena."""
        removed_slots = self._collect_slot_addresses(slabs)
        self.free_list = [address for address in self.free_list if address not in removed_slots]
        self.slot_count -= len(removed_slots)
        for slab in slabs:
            self.slabs.remove(slab)
            self.allocated_bytes -= slab.size_bytes
            self._arena.free(slab, is_cleared=True)

    def evacuate_slabs(
        self, slabs: Sequence[MemoryRange], addresses: NDArray[np.int64], indices: Iterable[int]
    ) -> None:
        """Move the allocated slots of `slabs` to the lowest free slots of other slabs, and then free `slabs`.

        Args:
            slabs: The slabs to free. The other slabs must have a free slot for each of their allocated slots.
            addresses: The caller's table of slot addresses, which is updated in place.
            indices: The entries of `addresses` that point into `slabs`. No kernel or transfer may be using them.
        """
        evacuated_slots = self._collect_slot_addresses(slabs)
        # The slots of `slabs` go to the front, where `pop` does not reach them. They stay listed, so that the
        # allocator is still consistent if a copy raises.
        self.free_list.sort(key=lambda address: (address not in evacuated_slots, -address))
        for index in indices:
            source_address = addresses.item(index)
            target_address = self.free_list[-1]
            assert target_address not in evacuated_slots, "the remaining slabs have too few free slots"
            self._arena.copy(target_address, source_address, self.slot_bytes).wait()
            addresses[index] = self.free_list.pop()
            self._arena.clear(source_address, self.slot_bytes)
            self.free_list.insert(0, source_address)
        self.free_slabs(*slabs)

    def _collect_slot_addresses(self, slabs: Iterable[MemoryRange]) -> set[int]:
        return {address for slab in slabs for address in self.get_slot_addresses(slab)}
