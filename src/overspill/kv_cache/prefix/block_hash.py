"""Computes the chained block hashes that identify prefixes.

The hashes are keyed, and they name files on disk. Without the key, a hash cannot be linked to a model, a tenant or any
tokens.
"""

from array import array
from collections.abc import Sequence

from overspill.backends.specs.kv_cache import BLOCK_TOKENS
from overspill.storage.keys import compute_keyed_hash


class BlockHasher:
    """Hashes the prefixes of one token list. Results are memoised, so the list may only be appended to."""

    def __init__(self, hash_key: bytes, token_ids: Sequence[int]) -> None:
        """`hash_key` is specific to the model and the tenant."""
        self.hash_key = hash_key
        self._token_ids = token_ids
        self._chain = [b""]  # Element n is the hash of the first n blocks.

    def hash_block(self, block_index: int, window_size: int = 0) -> str:
        """Return the hash of a complete block of the layers with `window_size`, where 0 means full attention."""
        block_hash = self._get_chain_hash(block_index + 1)
        if window_size:
            block_hash = compute_keyed_hash(self.hash_key, b"window", block_hash, str(window_size).encode())
        return block_hash.hex()

    def hash_snapshot(self, position: int) -> str:
        """Return the hash of the snapshot after the first `position` tokens."""
        return self._extend_chain(b"snapshot", position // BLOCK_TOKENS, position).hex()

    def _get_chain_hash(self, block_count: int) -> bytes:
        while len(self._chain) <= block_count:
            parent_block_count = len(self._chain) - 1
            end_position = (parent_block_count + 1) * BLOCK_TOKENS
            self._chain.append(self._extend_chain(b"block", parent_block_count, end_position))
        return self._chain[block_count]

    def _extend_chain(self, purpose: bytes, parent_block_count: int, end_position: int) -> bytes:
        """Hash the first `parent_block_count` blocks together with the following tokens up to `end_position`."""
        token_ids = array("q", self._token_ids[parent_block_count * BLOCK_TOKENS : end_position])
        parent_hash = self._get_chain_hash(parent_block_count)
        return compute_keyed_hash(self.hash_key, purpose, parent_hash, token_ids.tobytes())
