"""The arenas for GPU memory and for pinned host memory."""

from bisect import bisect_right, insort
from collections.abc import Callable
from typing import NamedTuple, override

import numpy as np

from overspill import platform
from overspill.array_types import Int64Array
from overspill.backends.cuda.device import Device, MemcpyKind, StreamKind
from overspill.memory.arena import Arena, MemoryRange
from overspill.memory.events import Event
from overspill.sizes import format_size


class GpuArena(Arena):
    """Copies and memsets are asynchronous, and the arena orders them across streams.

    A write to GPU memory waits, on the GPU, for all earlier downloads, so a slot can be reused as soon as its download
    is enqueued. Kernels wait for earlier memsets once `wait_for_memset` has been called.
    """

    budget_flag = "--gpu-memory"

    def __init__(self, capacity_bytes: int, device: Device) -> None:
        super().__init__(capacity_bytes)
        self.device = device
        self.uploaded_bytes = 0
        self.downloaded_bytes = 0
        self._slabs: list[MemoryRange] = []  # Sorted by address.
        self._has_unordered_download = False  # The upload stream has not yet been made to wait for it.
        self._has_unordered_memset = False  # The compute stream has not yet been made to wait for it.

    def is_device_address(self, address: int) -> bool:
        """Whether `address` is in one of this arena's slabs."""
        next_index = bisect_right(self._slabs, (address + 1,))
        if next_index == 0:
            return False
        slab = self._slabs[next_index - 1]
        return address < slab.address + slab.size_bytes

    @override
    def copy(self, target_address: int, source_address: int, size_bytes: int) -> Event:
        """Either range, or both, may be in host memory."""
        is_source_on_device = self.is_device_address(source_address)
        if self.is_device_address(target_address):
            kind = MemcpyKind.D2D if is_source_on_device else MemcpyKind.H2D
            self._wait_for_downloads()
            self.device.copy(StreamKind.UPLOAD, kind, target_address, source_address, size_bytes)
            if not is_source_on_device:
                self.uploaded_bytes += size_bytes
            return self.device.record_event(StreamKind.UPLOAD)
        if not is_source_on_device:
            return super().copy(target_address, source_address, size_bytes)
        self.device.copy(StreamKind.DOWNLOAD, MemcpyKind.D2H, target_address, source_address, size_bytes)
        self._has_unordered_download = True
        self.downloaded_bytes += size_bytes
        return self.device.record_event(StreamKind.DOWNLOAD)

    @override
    def clear(self, address: int, size_bytes: int) -> None:
        self._wait_for_downloads()
        self.device.clear(address, size_bytes)
        self._has_unordered_memset = True

    def wait_for_memset(self) -> None:
        """Make later kernels wait for every `clear` so far. The host does not wait."""
        if self._has_unordered_memset:
            self.device.wait_stream(StreamKind.COMPUTE, StreamKind.UPLOAD)
            self._has_unordered_memset = False

    def _wait_for_downloads(self) -> None:
        if self._has_unordered_download:
            self.device.wait_stream(StreamKind.UPLOAD, StreamKind.DOWNLOAD)
            self._has_unordered_download = False

    @override
    def _map(self, size_bytes: int) -> int:
        address = self.device.allocate(size_bytes)
        if address:
            insort(self._slabs, MemoryRange(address, size_bytes))
            self.clear(address, size_bytes)
        return address

    @override
    def _unmap(self, address: int) -> None:
        self.device.synchronize()
        self.device.free(address)
        del self._slabs[bisect_right(self._slabs, (address,))]


class _Translation(NamedTuple):
    """The latest call of `translate_addresses`. Few of a slot table's entries change between two calls."""

    slabs: Int64Array  # [pinned slab; host address, device address or bytes], by host address.
    host_addresses: Int64Array
    device_addresses: Int64Array


class PinnedArena(Arena):
    """Host memory whose slabs are pinned, up to half of RAM. Copies from other slabs are slower and block the host."""

    def __init__(self, capacity_bytes: int, device: Device, notify: Callable[[str], None]) -> None:
        super().__init__(capacity_bytes)
        self.pinned_bytes = 0
        self._device = device
        self._notify = notify
        self._max_pinned_bytes = platform.get_total_memory_bytes() // 2
        self._device_ranges: dict[int, MemoryRange] = {}  # By host address: each pinned slab as kernels address it.
        self._translation: _Translation | None = None

    def translate_addresses(self, host_addresses: Int64Array) -> Int64Array:
        """Return the address at which kernels access each of `host_addresses`, or 0 if it is not pinned.

        Every call must have the same length. The result is valid until the next one, and must not be modified.
        """
        if self._translation is None:
            rows = sorted((host_address, *device_range) for host_address, device_range in self._device_ranges.items())
            slabs = np.array([(0, 0, 0), *rows], np.int64)  # The empty slab precedes every address.
            self._translation = _Translation(slabs, np.zeros_like(host_addresses), np.zeros_like(host_addresses))
        slabs, known_addresses, device_addresses = self._translation
        changed = np.flatnonzero(host_addresses != known_addresses)
        if len(changed):
            known_addresses[changed] = host_addresses[changed]
            slab_indices = slabs[:, 0].searchsorted(host_addresses[changed], "right") - 1
            host_starts, device_starts, slab_sizes = slabs[slab_indices].T
            offsets = host_addresses[changed] - host_starts
            device_addresses[changed] = np.where(offsets < slab_sizes, device_starts + offsets, 0)
        return device_addresses

    def get_device_address(self, slab: MemoryRange) -> int:
        """Return the address at which kernels access `slab`, or 0 if it is not pinned."""
        device_range = self._device_ranges.get(slab.address)
        return device_range.address if device_range else 0

    @override
    def _map(self, size_bytes: int) -> int:
        address = super()._map(size_bytes)
        self._translation = None
        if self.pinned_bytes + size_bytes > self._max_pinned_bytes:
            return address
        device_address = self._device.pin(address, size_bytes)
        if device_address:
            self._device_ranges[address] = MemoryRange(device_address, size_bytes)
            self.pinned_bytes += size_bytes
        else:
            self._max_pinned_bytes = self.pinned_bytes
            self._notify(f"Only {format_size(self.pinned_bytes)} of RAM could be pinned: the rest copies more slowly")
        return address

    @override
    def _unmap(self, address: int) -> None:
        device_range = self._device_ranges.pop(address, None)
        if device_range:
            self._device.unpin(address)
            self.pinned_bytes -= device_range.size_bytes
        super()._unmap(address)
