"""Caches the log-probabilities of scored prompts, so that prompts with a common prefix can also share its KV.

An evaluation scores each answer after the same examples and question. Without this cache every token needs logits, so
none could come from the prefix cache.
"""

from array import array
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import batched, chain

from overspill.backends.specs.kv_cache import BLOCK_TOKENS
from overspill.sizes import MIB
from overspill.storage.keys import compute_keyed_hash, generate_key

MAX_SCORE_CACHE_BYTES = MIB
_ENTRY_OVERHEAD_BYTES = 320


@dataclass
class PromptScores:
    """The scores of a prompt's consecutive tokens. `top_logprobs` is empty if `top_count` is 0."""

    top_count: int
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[dict[int, float]] = field(default_factory=list)


class ScoreCache:
    """An LRU cache with an entry for each block of positions. Only the engine thread may use it."""

    def __init__(self) -> None:
        self._hash_key = generate_key()
        # For each position: the next token's log-probability, and then pairs of a token id and its log-probability.
        self._entries: OrderedDict[bytes, array[float]] = OrderedDict()
        self._size_bytes = 0

    def load_scores(self, tenant: str, token_ids: Sequence[int], scores: PromptScores) -> None:
        """Fill the empty `scores` with those of the longest cached prefix, from the second of `token_ids`."""
        for block_hash in self._hash_blocks(tenant, token_ids, scores.top_count):
            values = self._entries.get(block_hash)
            if values is None:
                return
            for logprob, *top_values in batched(values, len(values) // BLOCK_TOKENS):
                scores.logprobs.append(logprob)
                if top_values:
                    scores.top_logprobs.append({int(top_id): value for top_id, value in batched(top_values, 2)})

    def store_scores(self, tenant: str, token_ids: Sequence[int], scores: PromptScores) -> None:
        """`scores` covers all of `token_ids` but the first. Later blocks are stored first, and so evicted first."""
        block_hashes = list(self._hash_blocks(tenant, token_ids, scores.top_count))
        for block_index, block_hash in reversed(list(enumerate(block_hashes))):
            if block_hash not in self._entries:
                self._entries[block_hash] = _pack_block(scores, block_index)
                self._size_bytes += _get_entry_bytes(self._entries[block_hash])
            self._entries.move_to_end(block_hash)
            self._evict_until(MAX_SCORE_CACHE_BYTES)

    def clear(self) -> None:
        self._evict_until(0)

    def _evict_until(self, max_bytes: int) -> None:
        while self._size_bytes > max_bytes:
            _, values = self._entries.popitem(last=False)
            self._size_bytes -= _get_entry_bytes(values)
            values[:] = array("d", [0]) * len(values)

    def _hash_blocks(self, tenant: str, token_ids: Sequence[int], top_count: int) -> Iterator[bytes]:
        """A block's hash covers the token after it too, which its last position scores."""
        block_hash = compute_keyed_hash(self._hash_key, b"tenant", ascii((tenant, top_count)).encode())
        for start in range(0, len(token_ids) - BLOCK_TOKENS, BLOCK_TOKENS):
            block_ids = array("i", token_ids[start : start + BLOCK_TOKENS + 1])
            block_hash = compute_keyed_hash(self._hash_key, b"block", block_hash, block_ids.tobytes())
            yield block_hash


def _pack_block(scores: PromptScores, block_index: int) -> "array[float]":
    values = array("d")
    for position in range(block_index * BLOCK_TOKENS, (block_index + 1) * BLOCK_TOKENS):
        values.append(scores.logprobs[position])
        if scores.top_count:
            values.extend(chain.from_iterable(scores.top_logprobs[position].items()))
    return values[:]  # A slice has no spare capacity.


def _get_entry_bytes(values: "array[float]") -> int:
    return _ENTRY_OVERHEAD_BYTES + values.itemsize * len(values)
