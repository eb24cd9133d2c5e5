"""The prefix tier in host memory, between a GPU's prefix cache and the disk."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import override

from overspill.errors import StorageError
from overspill.kv_cache.block_pool import AllocationRequest, BlockIds, IndexArray
from overspill.kv_cache.prefix.cache import PrefixCache, PrefixEntry
from overspill.kv_cache.prefix.entry_key import PrefixEntryKey
from overspill.kv_cache.prefix.tier import PrefixTier
from overspill.kv_cache.transfer import FailedEvent, copy_blocks
from overspill.memory.arena import Arena, MemoryRange
from overspill.memory.events import CompletedEvent, Event


class HostPrefixTier(PrefixTier):
    """Presents a second `PrefixCache`, whose pool is in host memory, as a tier for blocks on the GPU."""

    def __init__(self, host_cache: PrefixCache, device_arena: Arena) -> None:
        self.limit_bytes = 0  # For the host pool. It must be enough for the largest entry.
        self._cache = host_cache
        self._pool = host_cache.pool
        self._device_arena = device_arena
        self._active_loads: dict[_HostToDeviceLoad, None] = {}  # An ordered set.

    @property
    def allocated_bytes(self) -> int:
        return self._pool.allocated_bytes

    @property
    @override
    def is_persistent(self) -> bool:
        return self._cache.is_persistent

    @override
    def store(self, location: PrefixEntryKey, blocks: Sequence[MemoryRange], *, is_preempted: bool = False) -> Event:
        if location.block_hash in self._cache.entries:
            return CompletedEvent()
        layers = location.table_cells.layers
        self.make_space(self._pool.make_block_request(layers))
        entry = self._cache.insert_entry(location, self._pool.allocate_blocks(layers))
        entry.is_preempted = is_preempted
        try:
            copy_blocks(self._device_arena, self._pool.get_ranges(entry.block_ids), blocks).wait()
        except BaseException:
            self._cache.remove_resident_entry(entry)
            raise
        self._cache.touch_entries([location.block_hash])
        return CompletedEvent()

    @override
    def load(self, location: PrefixEntryKey, blocks: Sequence[MemoryRange]) -> Event:
        source = self._cache.entries.get(location.block_hash)
        if source is None:
            if not self._cache.has_entry(location.block_hash):
                return FailedEvent("a prefix entry was evicted from host memory before it was loaded")
            self.make_space(self._pool.make_block_request(location.table_cells.layers))
            source = self._cache.load_entry(location)
        load = _HostToDeviceLoad(self._cache, source, self._device_arena, blocks, on_finish=self._active_loads.pop)
        self._active_loads[load] = None
        load.is_done()  # It starts the copy at once if the source is already in host memory.
        return load

    @override
    def has_entry(self, block_hash: str) -> bool:
        return self._cache.has_entry(block_hash)

    @override
    def touch_entries(self, block_hashes: Sequence[str]) -> None:
        self._cache.touch_entries(block_hashes)

    @override
    def remove_entry(self, block_hash: str) -> None:
        self._cache.remove_entry(block_hash)
        self._pool.compact(Counter(), self._wait_for_transfers)

    @override
    def refresh_index(self) -> None:
        self._cache.refresh_index()

    @override
    def close(self) -> None:
        self._cache.close()
        self._pool.compact(Counter(), self._wait_for_transfers)

    def make_space(self, request: AllocationRequest) -> None:
        """Evict entries until the host pool and `request` fit in `limit_bytes`, and compact the pool."""
        if self._pool.compute_bytes_after(request) > self.limit_bytes:
            self._finish_active_loads()  # Their references would keep evicted blocks allocated.
            for entry in self._cache.iter_victims():
                self._cache.evict_entry(entry)
                if self._pool.compute_bytes_after(request) <= self.limit_bytes:
                    break
        self._pool.compact(request, self._wait_for_transfers)

    @contextmanager
    def allocate_staging_blocks(self, layers: IndexArray) -> Iterator[list[MemoryRange]]:
        """Provide a temporary block in host memory for each element of `layers`."""
        self.make_space(self._pool.make_block_request(layers))
        block_ids = self._pool.allocate_blocks(layers)
        try:
            yield self._pool.get_ranges(block_ids)
        finally:
            self._pool.remove_refs(block_ids)

    def copy_blocks(self, targets: Sequence[MemoryRange], sources: Sequence[MemoryRange]) -> Event:
        """Start copying between the GPU and staging blocks, in either direction."""
        return copy_blocks(self._device_arena, targets, sources)

    def _wait_for_transfers(self, block_ids: BlockIds) -> None:
        self._finish_active_loads()
        self._cache.wait_for_loads(block_ids)

    def _finish_active_loads(self) -> None:
        for load in list(self._active_loads):
            load.finish()


class _HostToDeviceLoad:
    """The event of a copy from a host entry, which may itself still be loading from disk, to the GPU.

    It has no thread: `is_done` starts the copy when it finds the source loaded. It keeps a reference to the source's
    blocks until the copy ends, so the source may be evicted meanwhile.
    """

    def __init__(
        self,
        host_cache: PrefixCache,
        source: PrefixEntry,
        device_arena: Arena,
        targets: Sequence[MemoryRange],
        on_finish: Callable[["_HostToDeviceLoad"], None],
    ) -> None:
        self._host_cache = host_cache
        self._source = source
        self._device_arena = device_arena
        self._targets = targets
        self._on_finish = on_finish
        self._copy_event: Event | None = None
        self._is_finished = False
        host_cache.pool.add_refs(source.block_ids)

    def is_done(self) -> bool:
        if not self._is_finished and not self._source.is_loading() and self._start_copy().is_done():
            self.finish()
        return self._is_finished

    def wait(self) -> None:
        self.finish()
        if not self._source.is_valid:
            raise StorageError("cannot load a KV page from the cache directory")

    def finish(self) -> None:
        """Wait for the copy, and release the source. Unlike `wait`, it does not report an invalid source."""
        if self._is_finished:
            return
        self._start_copy().wait()
        self._is_finished = True
        self._on_finish(self)
        self._host_cache.pool.remove_refs(self._source.block_ids)
        if not self._source.is_valid:
            self._host_cache.remove_resident_entry(self._source)

    def _start_copy(self) -> Event:
        """Wait for the source to be loaded, and return the event of the copy, which is started only once."""
        if self._copy_event is None:
            if self._source.wait_until_loaded():
                sources = self._host_cache.pool.get_ranges(self._source.block_ids)
                self._copy_event = copy_blocks(self._device_arena, self._targets, sources)
            else:
                self._copy_event = CompletedEvent()
        return self._copy_event
