"""Sends and receives a running sequence's KV as encrypted pages, for disaggregated prefill."""

import io
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from overspill.backends.specs.kv_cache import BLOCK_TOKENS
from overspill.errors import StorageError
from overspill.kv_cache.block_pool import NULL_BLOCK_ID, AllocationRequest, BlockPool
from overspill.kv_cache.memory_limiter import KvMemoryLimiter
from overspill.kv_cache.prefix.entry_key import PrefixEntryKey
from overspill.kv_cache.prefix.remote_tier import RemotePage, RemoteTier
from overspill.kv_cache.sequence_state import KvStatus, SequenceKvState


class KvSerializer:
    """The sender calls `serialize_page` for each of `get_page_keys`.

    The receiver calls `begin_receive`, then `deserialize_page` for the same keys, and then `commit_receive`.
    """

    def __init__(
        self,
        pool: BlockPool,
        limiter: KvMemoryLimiter,
        remote_tier: RemoteTier,
        running_sequences: Mapping[int, SequenceKvState],
    ) -> None:
        """`running_sequences` is a live view of the manager's running sequences, by id."""
        self._pool = pool
        self._limiter = limiter
        self._remote_tier = remote_tier
        self._running_sequences = running_sequences

    def get_computed_token_count(self, sequence_id: int) -> int:
        return self._running_sequences[sequence_id].computed_token_count

    def get_remote_prefill_end(self, sequence_id: int) -> int:
        """Return the number of prompt tokens that another engine should compute.

        It is the last snapshot position if that is within a block of the prompt's end. Received KV has a snapshot only
        at its end, and the next turn of a chat is likely to diverge at that position.
        """
        sequence = self._running_sequences[sequence_id]
        max_token_count = sequence.get_max_reusable_tokens()
        positions = sequence.prefix.get_snapshot_positions(max_token_count - BLOCK_TOKENS, max_token_count - 1)
        return positions[-1] if positions else max_token_count

    def get_page_keys(self, sequence_id: int, first_block: int, token_count: int) -> list[PrefixEntryKey]:
        """Return the pages that bring a sequence from the start of `first_block` to `token_count` tokens."""
        return self._running_sequences[sequence_id].prefix.make_keys(first_block, token_count)

    def serialize_page(self, sequence_id: int, key: PrefixEntryKey, page_name: str, cipher_key: bytes) -> bytes | None:
        """Return the encrypted page, or None if the sequence's KV is lost. Offloaded blocks are read temporarily."""
        sequence = self._running_sequences[sequence_id]
        rows, layers = key.table_cells

        def make_request() -> AllocationRequest:
            if sequence.status is KvStatus.FAILED:
                return Counter()
            is_offloaded = sequence.block_table.block_ids[key.table_cells] == NULL_BLOCK_ID
            return self._pool.make_block_request(layers[is_offloaded])

        self._limiter.evict_until_fits(make_request, self._limiter.get_current_limit())
        if sequence.status is KvStatus.FAILED:
            return None
        block_ids = sequence.block_table.block_ids[key.table_cells]
        offloaded_indices = np.flatnonzero(block_ids == NULL_BLOCK_ID)
        temporary_ids = self._pool.allocate_blocks(layers[offloaded_indices])
        block_ids[offloaded_indices] = temporary_ids
        try:
            blocks = self._pool.get_ranges(block_ids)
            for index in offloaded_indices.tolist():
                sequence.offload.layer_blocks[layers.item(index)].load_blocks(rows.item(index), [blocks[index]])
            stream = io.BytesIO()
            self._remote_tier.store(RemotePage(page_name, cipher_key, layers, stream), blocks).wait()
            return stream.getvalue()
        finally:
            self._pool.remove_refs(temporary_ids)

    def begin_receive(self, sequence_id: int, first_block: int) -> None:
        """Discard the sequence's KV except for the full-attention blocks before `first_block`."""
        self._running_sequences[sequence_id].begin_receive(first_block)

    def deserialize_page(
        self, sequence_id: int, key: PrefixEntryKey, page_name: str, cipher_key: bytes, data: bytes
    ) -> bool:
        """Decrypt a page into the sequence's block table. After False, the caller must restart the sequence."""
        sequence = self._running_sequences[sequence_id]
        self._limiter.make_space(self._pool.make_block_request(key.table_cells.layers))
        if sequence.status is KvStatus.FAILED:
            return False
        blocks = self._pool.get_ranges(sequence.allocate_received_blocks(key))
        page = RemotePage(page_name, cipher_key, key.table_cells.layers, io.BytesIO(data))
        try:
            self._remote_tier.load(page, blocks).wait()
        except StorageError:
            return False
        return True

    def commit_receive(self, sequence_id: int, keys: Sequence[PrefixEntryKey], token_count: int) -> None:
        """Record that all of `keys` have arrived, and add them to the prefix cache."""
        self._running_sequences[sequence_id].commit_receive(keys, token_count)
