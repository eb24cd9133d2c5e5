"""GPU memory for inputs whose size is known only when a step runs, such as block tables and offloaded KV blocks."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from overspill.array_types import Int64Array
from overspill.backends.cuda.device import Device, MemcpyKind, StreamKind
from overspill.backends.cuda.weight_upload import align_device_bytes
from overspill.errors import BudgetError
from overspill.sizes import MIB, format_size, round_up

_INITIAL_BYTES = 6 * MIB
_GRANULARITY_BYTES = 2 * MIB


class DeviceStagingBuffer:
    """A growable buffer outside the arena, which the GPU's reserve accounts for.

    Each use overwrites the previous one. That is safe because copies and kernels are ordered on the compute stream.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._address = 0
        self._size_bytes = 0
        self.reserve_ranges([_INITIAL_BYTES])  # Allocate now, before the arena takes the GPU's free memory.

    def reserve_ranges(self, range_sizes: Sequence[int]) -> list[int]:
        """Return an aligned address for each size in bytes, growing the buffer if necessary."""
        *offsets, total_bytes = accumulate(map(align_device_bytes, range_sizes), initial=0)
        if total_bytes > self._size_bytes:
            self.close()
            size_bytes = round_up(total_bytes + total_bytes // 4, _GRANULARITY_BYTES)
            address = self._device.allocate(size_bytes)
            if not address:
                raise BudgetError(
                    f"cannot allocate {format_size(size_bytes)} on the GPU for a step's tables: lower --gpu-memory"
                )
            self._address = address
            self._size_bytes = size_bytes
        return [self._address + offset for offset in offsets]

    def upload_tables(self, tables: Sequence[Int64Array]) -> list[int]:
        """Enqueue a copy of each table, and return their GPU addresses."""
        addresses = self.reserve_ranges([table.nbytes for table in tables])
        for address, table in zip(addresses, tables, strict=True):
            source = np.ascontiguousarray(table, np.int64)
            if source.size:
                self._device.copy(StreamKind.COMPUTE, MemcpyKind.H2D, address, source.ctypes.data, source.nbytes)
        return addresses

    def close(self) -> None:
        """Clear and free the memory, since it may hold KV."""
        if self._size_bytes:
            self._device.synchronize()
            self._device.clear(self._address, self._size_bytes)
            self._device.synchronize()
            self._device.free(self._address)
            self._size_bytes = 0
