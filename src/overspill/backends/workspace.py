"""The memory that holds a step's activations, and the allocator that lays buffers out in it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from overspill.errors import BudgetError
from overspill.memory.arena import Arena, MemoryRange, view_host_memory
from overspill.sizes import FLOAT32_BYTES, round_up

ROW_ALIGNMENT = 32  # A row of activations is padded to a multiple of this many float32 values.
ALLOCATION_ALIGNMENT_BYTES = 64
PEAK_RETENTION_STEPS = 1024  # A workspace keeps room for the largest of at least this many recent small steps.


def get_row_bytes(width: int) -> int:
    """Return the padded size of a row of `width` float32 values."""
    return FLOAT32_BYTES * round_up(width, ROW_ALIGNMENT)


class Buffer(NamedTuple):
    """Float32 activations, [token, width], with padded rows."""

    address: int
    token_count: int
    width: int

    @property
    def row_bytes(self) -> int:
        return get_row_bytes(self.width)

    @property
    def size_bytes(self) -> int:
        return self.token_count * self.row_bytes

    def view_on_host(self) -> NDArray[np.float32]:
        """Return a view without the padding. `address` must be in host memory."""
        return self.view_padded_rows()[:, : self.width]

    def view_padded_rows(self) -> NDArray[np.float32]:
        values = np.frombuffer(view_host_memory(self.address, self.size_bytes), np.float32)
        return values.reshape(self.token_count, self.row_bytes // FLOAT32_BYTES)


EMPTY_BUFFER = Buffer(0, 0, 0)


class StackAllocator:
    """Assigns addresses from `base_address` upwards while a graph is built. It never accesses the memory."""

    def __init__(self, base_address: int) -> None:
        self.peak_bytes = 0
        self._base_address = base_address
        self._used_bytes = 0
        self._retained_bytes = 0

    def allocate(self, size_bytes: int) -> int:
        address = self._base_address + self._used_bytes
        self._used_bytes += round_up(size_bytes, ALLOCATION_ALIGNMENT_BYTES)
        self.peak_bytes = max(self.peak_bytes, self._used_bytes)
        return address

    def skip_freed_memory(self) -> None:
        """Make the next allocation start above all earlier ones, so that no earlier launch can overwrite it."""
        self._used_bytes = self.peak_bytes

    def retain_allocations(self) -> None:
        """Keep everything that is allocated now for the rest of the graph, whichever scopes exit."""
        self._retained_bytes = self._used_bytes

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Free everything that is allocated inside the context when it exits."""
        used_bytes = self._used_bytes
        yield
        self._used_bytes = max(used_bytes, self._retained_bytes)


class Workspace:
    """An arena slab that is resized to the step, so that a long prefill's memory returns to the expert cache."""

    def __init__(self, arena: Arena) -> None:
        self._arena = arena
        self._slab = MemoryRange(0, 0)
        self._recurring_step_count = 0
        # The largest recurring step in the current period of `PEAK_RETENTION_STEPS`, and in the previous one.
        self._peak_bytes = 0
        self._previous_peak_bytes = 0

    @property
    def address(self) -> int:
        return self._slab.address

    @property
    def size_bytes(self) -> int:
        return self._slab.size_bytes

    def choose_new_size(self, step_bytes: int, *, is_recurring: bool) -> int | None:
        """Return the argument of `resize` for a step, or None if the slab is large enough and not much larger.

        With speculation, recurring steps of very different sizes alternate, so the slab keeps their recent peak.
        """
        if is_recurring:
            self._recurring_step_count += 1
            if self._recurring_step_count % PEAK_RETENTION_STEPS == 0:
                self._previous_peak_bytes = self._peak_bytes
                self._peak_bytes = 0
            self._peak_bytes = max(self._peak_bytes, step_bytes)
        target_bytes = max(self._peak_bytes, self._previous_peak_bytes, step_bytes)
        is_suitable = step_bytes <= self.size_bytes <= 2 * target_bytes + 2 * self._arena.granularity_bytes
        return None if is_suitable else target_bytes

    def release(self) -> None:
        """Free the slab, and forget the recent steps' sizes."""
        self._peak_bytes = 0
        self._previous_peak_bytes = 0
        self.resize(0)

    def resize(self, size_bytes: int) -> None:
        """Discard the contents. If the allocation fails, the workspace is left empty."""
        previous_slab = self._slab
        self._slab = MemoryRange(0, 0)
        if previous_slab.size_bytes:
            self._arena.free(previous_slab)
        if size_bytes:
            try:
                self._slab = self._arena.allocate(size_bytes)
            except BudgetError:
                self.release()  # Otherwise every smaller step would request this size too.
                raise
