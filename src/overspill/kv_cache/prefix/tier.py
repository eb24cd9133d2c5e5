"""The interface of the tier below a prefix cache."""

from collections.abc import Sequence
from typing import Protocol

from overspill.kv_cache.prefix.entry_key import PrefixEntryKey
from overspill.kv_cache.transfer import KvTier
from overspill.memory.arena import MemoryRange
from overspill.memory.events import Event


class PrefixTier(KvTier[PrefixEntryKey], Protocol):
    """A `KvTier` that is itself a cache: it may decline an entry, or lose one at any time.

    `load` reports a missing or corrupt entry only through its event, and leaves a valid entry in the tier.
    """

    @property
    def is_persistent(self) -> bool:
        """Whether entries that are stored before `close` are available to later processes."""

    def store(self, location: PrefixEntryKey, blocks: Sequence[MemoryRange], *, is_preempted: bool = False) -> Event:
        """Store an entry. Nothing is copied if the tier already has it, or if recomputing it would be cheaper.

        `is_preempted` is true if the entry belongs to a preempted sequence.
        """

    def has_entry(self, block_hash: str) -> bool:
        """Return whether this tier, or one below it, has the entry."""

    def touch_entries(self, block_hashes: Sequence[str]) -> None:
        """Count one use of a prefix, whose entries are given in order. Unknown hashes are ignored."""

    def remove_entry(self, block_hash: str) -> None:
        """Remove the entry from this tier and those below it, if it exists."""

    def refresh_index(self) -> None:
        """Update `has_entry` with what other processes have stored or evicted."""

    def close(self) -> None:
        """Pass the entries to a persistent tier below, if there is one, and free all resources."""
