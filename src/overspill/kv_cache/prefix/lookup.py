"""One sequence's use of the prefix cache: which entries match its tokens, and which it has attached or inserted."""

from bisect import bisect_right
from collections.abc import Sequence

from overspill.backends.specs.kv_cache import BLOCK_TOKENS
from overspill.kv_cache.block_pool import BlockIds
from overspill.kv_cache.layer_groups import FULL_ATTENTION, LayerGroups
from overspill.kv_cache.prefix.block_hash import BlockHasher
from overspill.kv_cache.prefix.cache import PrefixCache, PrefixEntry
from overspill.kv_cache.prefix.entry_key import PrefixEntryKey
from overspill.storage.keys import generate_key


class PrefixLookup:
    """Finds and caches one sequence's prefix entries. `SequenceKvState` applies the results to the block table."""

    def __init__(
        self,
        cache: PrefixCache,
        layer_groups: LayerGroups,
        hash_key: bytes | None,
        token_ids: Sequence[int],
        snapshot_positions: Sequence[int],
    ) -> None:
        """If `hash_key` is None, the sequence is private.

        A private sequence still inserts entries, so that it can resume after a preemption. They are hashed under a
        random key, and are removed when it finishes.
        """
        self._cache = cache
        self._layer_groups = layer_groups
        self._is_private = hash_key is None
        self._hasher = BlockHasher(hash_key or generate_key(), token_ids)
        self._snapshot_positions = () if self._is_private else snapshot_positions
        self._used_hashes: dict[str, None] = {}  # An ordered set of the entries that it has attached or inserted.
        self.pending_keys: list[PrefixEntryKey] = []  # The part of the matched prefix that is not yet attached.
        self.unverified_entries: list[PrefixEntry] = []  # Attached entries whose load may still fail.
        self.attached_token_count = 0  # The length of the prefix that came from the cache.
        self.last_snapshot_position = 0

    def reset(self) -> None:
        """Forget the matched prefix. Used entries are remembered, since a preempted sequence still needs them."""
        self.pending_keys = []
        self.unverified_entries = []
        self.attached_token_count = 0
        self.last_snapshot_position = 0

    def find_longest_prefix(self, max_token_count: int) -> list[PrefixEntryKey]:
        """Return the entries of the longest prefix of at most `max_token_count` tokens that is cached in any tier."""
        max_block_count = max_token_count // BLOCK_TOKENS
        block_count = 0 if self._layer_groups.has_full_attention else max_block_count
        while block_count < max_block_count and self._cache.has_entry(self._hasher.hash_block(block_count)):
            block_count += 1
        # A snapshot can extend the match into the first block that is not cached.
        max_position = min(max_token_count, (block_count + 1) * BLOCK_TOKENS - 1)
        for position in range(max_position, 0, -1):
            if self._can_resume_at(position):
                return self.make_keys(0, position)
        return []

    def has_cached_snapshot(self, position: int) -> bool:
        return self._cache.has_entry(self._hasher.hash_snapshot(position))

    def get_snapshot_positions(self, after_position: int, last_position: int) -> Sequence[int]:
        """Return the requested snapshot positions `p` with `after_position < p <= last_position`."""
        positions = self._snapshot_positions
        return positions[bisect_right(positions, after_position) : bisect_right(positions, last_position)]

    def make_keys(self, first_block: int, position: int) -> list[PrefixEntryKey]:
        """Return the entries that bring a sequence from the start of `first_block` to `position`."""
        block_keys = []
        if self._layer_groups.has_full_attention:
            block_keys = [self.make_block_key(index) for index in range(first_block, position // BLOCK_TOKENS)]
        return block_keys + self.make_resume_keys(position)

    def make_block_key(self, block_index: int, window_size: int = FULL_ATTENTION) -> PrefixEntryKey:
        return PrefixEntryKey(
            block_hash=self._hasher.hash_block(block_index, window_size),
            hash_key=self._hasher.hash_key,
            table_cells=self._layer_groups.get_block_table_cells(block_index, window_size),
            end_position=(block_index + 1) * BLOCK_TOKENS,
            recompute_token_count=BLOCK_TOKENS,
        )

    def make_resume_keys(self, position: int) -> list[PrefixEntryKey]:
        """Return the entries needed to resume at `position`, other than the complete full-attention blocks."""
        groups = self._layer_groups
        keys = [
            self.make_block_key(block_index, window_size)
            for window_size in groups.sliding_window_sizes
            for block_index in groups.get_window_rows(position, window_size)
        ]
        if groups.has_snapshot_table_cells(position):
            keys.append(self._make_snapshot_key(position))
        return keys

    def record_attached(self, entry: PrefixEntry, token_count: int) -> None:
        """Record that the block table now shares `entry`, which brings the sequence to `token_count` tokens."""
        self.attached_token_count = token_count
        self.last_snapshot_position = token_count
        self.unverified_entries.append(entry)
        self._used_hashes[entry.key.block_hash] = None

    def cache_blocks(self, key: PrefixEntryKey, block_ids: BlockIds) -> None:
        """Share `block_ids` with the prefix cache as the entry `key`, unless some tier already has that entry."""
        self._used_hashes[key.block_hash] = None
        if not self._cache.has_entry(key.block_hash):
            self._cache.pool.add_refs(block_ids)
            self._cache.insert_entry(key, block_ids)

    def evict_blocks(self, block_indices: range) -> None:
        """Evict this sequence's entries for these full-attention blocks, so that offloading them frees their memory."""
        block_hashes = map(self._hasher.hash_block, block_indices)
        used_hashes = (block_hash for block_hash in block_hashes if block_hash in self._used_hashes)
        for entry in self._cache.get_resident_entries(used_hashes):
            if self._is_private:
                self._cache.remove_resident_entry(entry)
            else:
                self._cache.evict_entry(entry)

    def touch_entries(self) -> None:
        """Count one use of all of this sequence's entries."""
        self._cache.touch_entries(list(self._used_hashes))

    def set_preempted(self, is_preempted: bool) -> None:
        for entry in self._cache.get_resident_entries(self._used_hashes):
            entry.is_preempted = is_preempted

    def remove_entries_if_private(self) -> None:
        while self._is_private and self._used_hashes:
            block_hash, _ = self._used_hashes.popitem()
            self._cache.remove_entry(block_hash)

    def _can_resume_at(self, position: int) -> bool:
        """Return whether all of `make_resume_keys(position)` are cached."""
        groups = self._layer_groups
        if groups.has_snapshot_table_cells(position) and not self.has_cached_snapshot(position):
            return False
        return all(
            self._cache.has_entry(self._hasher.hash_block(block_index, window_size))
            for window_size in groups.sliding_window_sizes
            for block_index in groups.get_window_rows(position, window_size)
        )

    def _make_snapshot_key(self, position: int) -> PrefixEntryKey:
        if self._layer_groups.requires_snapshot:
            recompute_token_count = position - self.last_snapshot_position
        else:
            recompute_token_count = position % BLOCK_TOKENS
        return PrefixEntryKey(
            block_hash=self._hasher.hash_snapshot(position),
            hash_key=self._hasher.hash_key,
            table_cells=self._layer_groups.get_snapshot_table_cells(position),
            end_position=position,
            recompute_token_count=recompute_token_count,
        )
