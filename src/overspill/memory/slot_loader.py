"""The interface through which a cache loads entries into its slots, from disk or from a lower cache tier."""

from enum import Enum, auto
from typing import Protocol

from overspill.memory.events import Event


class IoPriority(Enum):
    DEMAND = auto()  # A kernel is waiting for the data.
    PREFETCH = auto()  # Uses only the bandwidth that demand loads leave.
    BACKGROUND = auto()  # Continues while the engine is idle.


class PendingLoad(Event, Protocol):
    """A load that overwrites one whole slot. `wait` may verify or decrypt the data, and raises if the load failed."""

    def prioritize(self) -> None:
        """Raise the load's priority to `IoPriority.DEMAND`."""

    def suspend(self) -> None:
        """Submit no more of the load's I/O until `prioritize` or `wait` is called."""

    def cancel(self) -> None:
        """Wait only for the I/O that is in flight, and ignore its errors. The slot's contents are then undefined."""


class SlotLoader(Protocol):
    def start_load(self, expert_index: int, slot_address: int, priority: IoPriority, /) -> PendingLoad:
        """Start loading an expert into the slot at `slot_address`, which stays reserved until the load ends."""

    def poll(self) -> None:
        """Submit queued loads for which there is now I/O capacity."""
