"""Computes which rows of a table a step's tokens need."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from overspill.array_types import Int64Array
from overspill.backends.specs.tables import NgramHash


class TokenSpan(NamedTuple):
    """Consecutive tokens of a sequence."""

    token_ids: Sequence[int]
    start_position: int
    sequence_token_ids: Sequence[int]  # By position. Only those before `start_position` are used.


def concatenate_token_ids(spans: Sequence[TokenSpan]) -> Int64Array:
    return np.concatenate([np.array(span.token_ids, np.int64) for span in spans])


class NgramHasher:
    def __init__(self, ngram_hash: NgramHash) -> None:
        self._eos_token_id = ngram_hash.eos_token_id
        self._multipliers = np.array(ngram_hash.multipliers)
        self._history_length = len(ngram_hash.multipliers) - 1
        self._distances = np.arange(self._history_length + 1)
        # Both are [n - 2, head].
        self._head_offsets = np.reshape(ngram_hash.head_offsets, (self._history_length, -1))
        self._head_vocab_sizes = np.reshape(ngram_hash.head_vocab_sizes, (self._history_length, -1))

    def compute_row_indices(self, spans: Sequence[TokenSpan]) -> Int64Array:
        """Return the row of each head of each token, as a flattened [token, head] array."""
        token_ids: list[int] = []  # Each span's, after its history.
        token_indices: list[int] = []  # Into `token_ids`, without the histories.
        for span_token_ids, start_position, sequence_token_ids in spans:
            history = sequence_token_ids[max(start_position - self._history_length, 0) : start_position]
            token_ids += [self._eos_token_id] * (self._history_length - len(history))
            token_ids += history
            token_indices += range(len(token_ids), len(token_ids) + len(span_token_ids))
            token_ids += span_token_ids

        ngrams = np.array(token_ids)[np.subtract.outer(token_indices, self._distances)]  # [token, distance]
        earlier_tokens = ngrams[:, 1:]
        earlier_tokens[np.logical_or.accumulate(earlier_tokens == self._eos_token_id, axis=1)] = self._eos_token_id
        hashes = np.bitwise_xor.accumulate(ngrams * self._multipliers, axis=1)[:, 1:, None]  # [token, n - 2, 1]
        row_indices: Int64Array = hashes % self._head_vocab_sizes + self._head_offsets
        return row_indices.ravel()
