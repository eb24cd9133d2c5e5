"""The prefix cache: a map from block hashes to immutable blocks of a pool, which evicts to a lower tier."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from overspill.errors import InputError, StorageError
from overspill.eviction.access_stats import AccessStats
from overspill.eviction.policies import NextUsePolicy, Policy, PolicyChoice, create_policy
from overspill.kv_cache.block_pool import BlockIds, BlockPool
from overspill.kv_cache.prefix.entry_key import PrefixEntryKey
from overspill.kv_cache.prefix.tier import PrefixTier
from overspill.memory.events import Event

MAX_PREFIX_ENTRIES = 1 << 14  # In one pool.
_EVICTION_BATCH_SIZE = 16  # Entries evicted at once when the cache is full, to avoid ranking on every insertion.
_RANKING_GROWTH_FACTOR = 16  # Most callers need few victims, so they are ranked in batches of 16, 256, and so on.
_MAX_POSITION = 1 << 62


@dataclass(eq=False)
class PrefixEntry:
    """The immutable KV blocks that are cached under one block hash.

    They are either one complete block of each layer of a group, or a snapshot: the partial blocks and recurrent states
    at one position. A sequence that resumes from a snapshot copies the blocks that it writes to.
    """

    key: PrefixEntryKey
    block_ids: BlockIds
    policy_index: int  # Its key in the eviction policy's `AccessStats`.
    is_preempted: bool = False  # Whether it is idle because its sequence was preempted.
    load_event: Event | None = None  # The load from the lower tier, until it has been waited for.
    is_valid: bool = True  # False once that load is known to have failed.

    def is_loading(self) -> bool:
        return self.load_event is not None and not self.load_event.is_done()

    def wait_until_loaded(self) -> bool:
        """Wait for any load, and return whether the blocks are valid."""
        if self.load_event is not None:
            try:
                self.load_event.wait()
            except StorageError:
                self.is_valid = False
            self.load_event = None
        return self.is_valid


def create_prefix_policy(choice: PolicyChoice) -> Policy:
    """Create the eviction policy that `--prefix-policy` names, for one `PrefixCache`."""
    access_stats = AccessStats(size_bytes=[1] * MAX_PREFIX_ENTRIES, layer_indices=[0] * MAX_PREFIX_ENTRIES)
    policy = create_policy(choice, access_stats)
    if isinstance(policy, NextUsePolicy):
        raise InputError(
            "next-use predicts routing, so it cannot be the prefix policy: use lru, lfu, hybrid or weighted"
        )
    return policy


class PrefixCache:
    """Each entry owns one reference to each of its blocks, which running sequences may share.

    An entry is written to the lower tier only when it is evicted, and stays there after it is loaded back, so it is
    written at most once. A failed transfer is only a cache miss.
    """

    def __init__(self, pool: BlockPool, policy: Policy, lower_tier: PrefixTier | None, preemption_mode: str) -> None:
        """`preemption_mode` is how a preempted sequence restores its KV: "auto", "swap" or "recompute"."""
        self.pool = pool
        self.entries: dict[str, PrefixEntry] = {}  # The resident entries, by block hash.
        self.eviction_count = 0
        self.block_ref_count = 0  # The references that all entries own together.
        self._policy = policy
        self._access_stats = policy.ledger
        self._lower_tier = lower_tier
        self._drops_preempted_entries = preemption_mode == "recompute"
        self._entries_by_policy_index: dict[int, PrefixEntry] = {}
        self._free_policy_indices = deque(range(len(self._access_stats.last_use)))

    @property
    def is_persistent(self) -> bool:
        """Whether `close` saves the entries for later processes."""
        return self._lower_tier is not None and self._lower_tier.is_persistent

    def has_entry(self, block_hash: str) -> bool:
        """Return whether the entry is resident or in a lower tier."""
        return block_hash in self.entries or (self._lower_tier is not None and self._lower_tier.has_entry(block_hash))

    def get_resident_entries(self, block_hashes: Iterable[str]) -> Iterator[PrefixEntry]:
        """Yield the entries among `block_hashes` that are resident when the iteration reaches them."""
        return filter(None, map(self.entries.get, block_hashes))

    def refresh_index(self) -> None:
        """Update `has_entry` with what other processes have stored or evicted."""
        if self._lower_tier:
            self._lower_tier.refresh_index()

    def insert_entry(self, key: PrefixEntryKey, block_ids: BlockIds) -> PrefixEntry:
        """Add an entry, which takes over one reference to each block. `key` must not be resident."""
        if not self._free_policy_indices:
            for victim in islice(self.iter_victims(), _EVICTION_BATCH_SIZE):
                self.evict_entry(victim)
        policy_index = self._free_policy_indices.popleft()
        entry = PrefixEntry(key, block_ids, policy_index)
        self.entries[key.block_hash] = entry
        self._entries_by_policy_index[policy_index] = entry
        self.block_ref_count += len(block_ids)

        self._policy.reset_key(policy_index)
        stats = self._access_stats
        stats.last_use[policy_index] = stats.clock
        # Among equal scores the end of a prefix is evicted first, since a block is useless without those before it.
        stats.tie_break[policy_index] = _MAX_POSITION - key.end_position
        stats.size_bytes[policy_index] = self.pool.layer_block_bytes[key.table_cells.layers].sum()
        return entry

    def load_entry(self, key: PrefixEntryKey) -> PrefixEntry:
        """Insert an entry with new blocks, and start loading them from the lower tier."""
        assert self._lower_tier
        # Insert first: that can evict entries to the lower tier, which can in turn evict the one to be loaded.
        entry = self.insert_entry(key, self.pool.allocate_blocks(key.table_cells.layers))
        try:
            entry.load_event = self._lower_tier.load(key, self.pool.get_ranges(entry.block_ids))
        except BaseException:
            self.remove_resident_entry(entry)
            raise
        return entry

    def touch_entries(self, block_hashes: Sequence[str]) -> None:
        """Count one use, in every tier, of a prefix whose entries are given in order."""
        entries = self.get_resident_entries(dict.fromkeys(block_hashes))
        policy_indices = [entry.policy_index for entry in entries]
        if policy_indices:
            self._policy.record_access(np.array(policy_indices))
        if self._lower_tier:
            self._lower_tier.touch_entries(block_hashes)

    def iter_victims(self, is_block_in_use: NDArray[np.bool_] | None = None) -> Iterator[PrefixEntry]:
        """Yield the entries in eviction order. The caller may evict each as it is yielded.

        An entry is skipped if `is_block_in_use`, which is indexed by block id, is true for all of its blocks.
        """
        candidates = np.fromiter(self._entries_by_policy_index, np.int64)
        batch_size = 1
        while len(candidates):
            batch_size *= _RANKING_GROWTH_FACTOR
            victim_indices = self._policy.select_victims(candidates, batch_size)
            victims = list(filter(None, map(self._entries_by_policy_index.get, victim_indices.tolist())))
            for entry in victims:
                if is_block_in_use is None or not is_block_in_use[entry.block_ids].all():
                    yield entry
            candidates = np.setdiff1d(candidates, victim_indices, assume_unique=True)

    def evict_entry(self, entry: PrefixEntry) -> None:
        """Store the entry in the lower tier, which may skip the write, and remove it from this pool."""
        if not (entry.is_preempted and self._drops_preempted_entries):
            self._store_entry(entry, is_preempted=entry.is_preempted)
        self.eviction_count += 1
        self.remove_resident_entry(entry)

    def remove_resident_entry(self, entry: PrefixEntry) -> None:
        """Remove the entry from this pool without storing it. Nothing happens if it was already removed."""
        if self.entries.get(entry.key.block_hash) is not entry:
            return
        entry.wait_until_loaded()
        del self.entries[entry.key.block_hash]
        del self._entries_by_policy_index[entry.policy_index]
        self._free_policy_indices.append(entry.policy_index)
        self.pool.remove_refs(entry.block_ids)
        self.block_ref_count -= len(entry.block_ids)

    def remove_entry(self, block_hash: str) -> None:
        """Remove the entry from this pool and from every lower tier."""
        if entry := self.entries.get(block_hash):
            self.remove_resident_entry(entry)
        if self._lower_tier:
            self._lower_tier.remove_entry(block_hash)

    def wait_for_loads(self, block_ids: BlockIds) -> None:
        """Wait until no load writes to any of `block_ids`."""
        if not len(block_ids):
            return
        for entry in self.entries.values():
            if entry.is_loading() and np.isin(entry.block_ids, block_ids).any():
                entry.wait_until_loaded()

    def close(self) -> None:
        """Store every entry if the cache is persistent, and then drop them and close the lower tier."""
        # The least recently used entries are stored first, so they are the ones that a full disk evicts.
        entries = sorted(self.entries.values(), key=self._get_recency)
        try:
            if self.is_persistent:
                self.refresh_index()  # An entry that another process has evicted from the disk must be written again.
                for entry in entries:
                    self._store_entry(entry, is_preempted=False)
        finally:
            for entry in entries:
                self.remove_resident_entry(entry)
            if self._lower_tier:
                self._lower_tier.close()

    def _store_entry(self, entry: PrefixEntry, *, is_preempted: bool) -> None:
        if self._lower_tier and entry.wait_until_loaded():
            blocks = self.pool.get_ranges(entry.block_ids)
            with suppress(StorageError):
                self._lower_tier.store(entry.key, blocks, is_preempted=is_preempted).wait()

    def _get_recency(self, entry: PrefixEntry) -> tuple[int, int]:
        stats = self._access_stats
        return stats.last_use.item(entry.policy_index), stats.tie_break.item(entry.policy_index)
