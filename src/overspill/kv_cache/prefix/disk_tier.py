"""The prefix tier on disk, which stores each entry as an encrypted page."""

import math
from collections.abc import Sequence
from typing import override

from overspill.kv_cache.prefix.entry_key import PrefixEntryKey
from overspill.kv_cache.prefix.page_store import EncryptedPageStore
from overspill.kv_cache.prefix.swap_cost import SwapCostModel
from overspill.kv_cache.prefix.tier import PrefixTier
from overspill.kv_cache.transfer import FailedEvent, view_blocks
from overspill.memory.arena import MemoryRange
from overspill.memory.events import CompletedEvent, Event
from overspill.storage.keys import compute_keyed_hash


class DiskPrefixTier(PrefixTier):
    """Blocks must be in host memory. Stores run on the calling thread, and loads on the page store's thread."""

    def __init__(
        self, page_store: EncryptedPageStore, cost_model: SwapCostModel, preemption_mode: str, *, is_persistent: bool
    ) -> None:
        """`preemption_mode` is how a preempted sequence restores its KV: "auto", "swap" or "recompute"."""
        self._page_store = page_store
        self._backend = page_store.backend
        self._cost_model = cost_model
        self._preemption_mode = preemption_mode
        self._is_persistent = is_persistent

    @property
    @override
    def is_persistent(self) -> bool:
        return self._is_persistent

    @override
    def store(self, location: PrefixEntryKey, blocks: Sequence[MemoryRange], *, is_preempted: bool = False) -> Event:
        if self.has_entry(location.block_hash):
            return CompletedEvent()
        timeout_s = self._choose_write_timeout_s(location, blocks, is_preempted=is_preempted)
        if timeout_s == 0:
            return CompletedEvent()
        cipher_key = _derive_cipher_key(location)
        is_written = self._page_store.write_page(location.block_hash, cipher_key, view_blocks(blocks), timeout_s)
        return CompletedEvent() if is_written else FailedEvent("cannot write a KV page to the cache directory")

    @override
    def load(self, location: PrefixEntryKey, blocks: Sequence[MemoryRange]) -> Event:
        return self._page_store.read_page(location.block_hash, _derive_cipher_key(location), view_blocks(blocks))

    @override
    def has_entry(self, block_hash: str) -> bool:
        return block_hash in self._backend

    @override
    def touch_entries(self, block_hashes: Sequence[str]) -> None:
        self._backend.touch_pages(reversed(block_hashes))  # The start of a prefix is then evicted last.

    @override
    def remove_entry(self, block_hash: str) -> None:
        self._backend.remove_page(block_hash)

    @override
    def refresh_index(self) -> None:
        self._backend.refresh_index()

    @override
    def close(self) -> None:
        self._page_store.close()

    def _choose_write_timeout_s(
        self, key: PrefixEntryKey, blocks: Sequence[MemoryRange], *, is_preempted: bool
    ) -> float:
        if self._preemption_mode == "swap" or (self._is_persistent and not is_preempted):
            return math.inf
        size_bytes = sum(block.size_bytes for block in blocks)
        store = self._page_store
        return self._cost_model.compute_write_timeout_s(
            size_bytes, key.recompute_token_count, store.write_stats, store.read_stats
        )


def _derive_cipher_key(key: PrefixEntryKey) -> bytes:
    return compute_keyed_hash(key.hash_key, b"cipher", key.block_hash.encode())
