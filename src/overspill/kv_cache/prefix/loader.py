"""Attaches a sequence's cached prefix to its block table, and loads the entries that are in lower tiers."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from overspill.kv_cache.block_pool import AllocationRequest
from overspill.kv_cache.memory_estimator import KvMemoryEstimator
from overspill.kv_cache.memory_limiter import MAX_TRANSFER_BYTES_PER_STEP, KvMemoryLimiter
from overspill.kv_cache.offload.offloader import KvOffloader
from overspill.kv_cache.prefix.cache import PrefixCache, PrefixEntry
from overspill.kv_cache.prefix.entry_key import PrefixEntryKey
from overspill.kv_cache.sequence_state import KvStatus, SequenceKvState
from overspill.sizes import ceil_div


class PrefixLoader:
    """A resident sequence attaches its whole prefix at once.

    An offloaded sequence attaches one entry at a time, since each may need the memory of the entries before it, and
    only verified blocks can be offloaded.
    """

    def __init__(
        self, cache: PrefixCache, limiter: KvMemoryLimiter, offloader: KvOffloader, estimator: KvMemoryEstimator
    ) -> None:
        self._cache = cache
        self._pool = cache.pool
        self._limiter = limiter
        self._offloader = offloader
        self._estimator = estimator
        self._prefetched_entries: list[PrefixEntry] = []

    def start(self, sequence: SequenceKvState) -> None:
        """Match the longest cached prefix of an EMPTY sequence, and start loading it."""
        self._cache.refresh_index()
        sequence.begin_prefix_load()
        self._attach_next_entries(sequence)

    def restart(self, sequence: SequenceKvState) -> None:
        """Discard the sequence's KV, and call `start`."""
        sequence.reset()
        self.start(sequence)

    def poll(self, sequence: SequenceKvState) -> bool:
        """Attach a bounded number of pending entries, and return whether `wait` would find no load in progress."""
        prefix = sequence.prefix
        if prefix.pending_keys:
            max_entry_count = ceil_div(MAX_TRANSFER_BYTES_PER_STEP, self._estimator.full_attention_block_bytes)
            for _ in range(max_entry_count):
                if sequence.status is not KvStatus.LOADING_PREFIX:
                    break
                self._verify_and_continue(sequence)
        return not prefix.pending_keys and not any(entry.is_loading() for entry in prefix.unverified_entries)

    def wait(self, sequence: SequenceKvState) -> None:
        """Block until the sequence is READY or FAILED."""
        while sequence.status is KvStatus.LOADING_PREFIX:
            self._verify_and_continue(sequence)

    def prefetch(self, sequence: SequenceKvState) -> bool:
        """Start loading the next batch of a waiting sequence's prefix. Return False if no further batch will follow.

        Loads run in FIFO order, so a long queue of prefetches would delay a more urgent sequence's loads.
        """
        if any(entry.is_loading() for entry in self._prefetched_entries):
            return True
        if sequence.status is KvStatus.SWAPPED_OUT:
            return False
        limits = self._limiter.limits
        prefix_keys = sequence.prefix.find_longest_prefix(sequence.get_max_reusable_tokens())
        prefix_keys = self._take_keys_within(prefix_keys, limits.soft_bytes - limits.reserved_bytes)
        missing_keys = [key for key in prefix_keys if key.block_hash not in self._cache.entries]
        if not missing_keys:
            return False
        batch_keys = self._take_keys_within(missing_keys, MAX_TRANSFER_BYTES_PER_STEP) or missing_keys[:1]
        protected_hashes = [key.block_hash for key in prefix_keys]
        if not self._limiter.make_space_for_prefetch(self._make_request(batch_keys), protected_hashes):
            return False
        self._prefetched_entries = [self._cache.load_entry(key) for key in batch_keys]
        return True

    def _verify_and_continue(self, sequence: SequenceKvState) -> None:
        """Wait for the attached entries, and attach the next. If a load failed, match a shorter prefix instead."""
        failed_entries = [entry for entry in sequence.prefix.unverified_entries if not entry.wait_until_loaded()]
        if failed_entries:
            for entry in failed_entries:
                self._cache.remove_resident_entry(entry)
            self.restart(sequence)
        else:
            sequence.prefix.unverified_entries = []
            self._attach_next_entries(sequence)

    def _attach_next_entries(self, sequence: SequenceKvState) -> None:
        prefix = sequence.prefix
        self._offloader.apply_offload_config(sequence)
        batch_size = 1 if self._limiter.needs_offload(sequence) else len(prefix.pending_keys)
        batch_keys = prefix.pending_keys[:batch_size]
        del prefix.pending_keys[:batch_size]

        # Resident entries are attached first, so that making space for the others cannot evict them.
        missing_keys = []
        for key in batch_keys:
            if entry := self._cache.entries.get(key.block_hash):
                sequence.attach_entry(key, entry)
            else:
                missing_keys.append(key)
        self._limiter.make_space(self._make_request(missing_keys))
        if sequence.status is KvStatus.FAILED:
            return
        for key in missing_keys:
            sequence.attach_entry(key, self._cache.load_entry(key))
        if not batch_keys:
            sequence.finish_prefix_load()

    def _make_request(self, keys: Sequence[PrefixEntryKey]) -> AllocationRequest:
        return sum((self._pool.make_block_request(key.table_cells.layers) for key in keys), Counter[int]())

    def _take_keys_within(self, keys: list[PrefixEntryKey], size_bytes: int) -> list[PrefixEntryKey]:
        """Return the leading `keys` whose blocks together fit in `size_bytes`."""
        cumulative_bytes = np.cumsum([self._pool.layer_block_bytes[key.table_cells.layers].sum() for key in keys])
        return keys[: cumulative_bytes.searchsorted(size_bytes, "right")]
