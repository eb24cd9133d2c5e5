"""Drafts by finding the sequence's last tokens earlier in its context, and proposing what followed them there."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple, override

import numpy as np

from overspill.speculation.drafter import Drafter, DraftSequence, DraftToken

_MIN_MATCH_LENGTHS = (2, 3, 4, 5, 7, 10, 16, 32)  # By confidence level.
_MAX_SEARCHED_TOKENS = 1 << 18  # It bounds a search's time and temporary memory.
_MAX_CANDIDATES = 256  # The latest occurrences of the last two tokens that are compared further.


class _Match(NamedTuple):
    """The `length` tokens before `source_position` equal the last ones of the sequence's first `token_count`."""

    source_position: int
    length: int
    token_count: int


class NgramDrafter(Drafter):
    """It searches the token ids directly, so it has no index whose memory would grow with the context."""

    def __init__(self) -> None:
        self._matches: dict[int, _Match] = {}  # By sequence id.

    @override
    def draft_tokens(self, sequences: Sequence[DraftSequence]) -> list[DraftToken | None]:
        return list(map(self._draft_token, sequences))

    @override
    def remove_sequence(self, sequence_id: int) -> None:
        self._matches.pop(sequence_id, None)

    def _draft_token(self, sequence: DraftSequence) -> DraftToken | None:
        sequence_id, token_ids, draft_token_ids = sequence
        match = self._matches.get(sequence_id) if draft_token_ids else self._update_match(sequence_id, token_ids)
        if match is None:
            return None
        position = match.source_position + len(draft_token_ids)
        # In text that repeats with a short period, the source continues into the drafts.
        token_id = token_ids[position] if position < len(token_ids) else draft_token_ids[position - len(token_ids)]
        return DraftToken(token_id, bisect_right(_MIN_MATCH_LENGTHS, match.length + len(draft_token_ids)) - 1)

    def _update_match(self, sequence_id: int, token_ids: Sequence[int]) -> _Match | None:
        previous = self._matches.pop(sequence_id, None)
        match = _extend_match(previous, token_ids) if previous else None
        if match is None or match.length < _MIN_MATCH_LENGTHS[-1]:
            match = _find_longest_match(token_ids)
        if match:
            self._matches[sequence_id] = match
        return match


def _extend_match(match: _Match, token_ids: Sequence[int]) -> _Match | None:
    """Return None unless the tokens that were appended since `match` have continued it."""
    new_count = len(token_ids) - match.token_count
    source_position = match.source_position + new_count
    if token_ids[match.source_position : source_position] != token_ids[match.token_count :]:
        return None
    return _Match(source_position, match.length + new_count, len(token_ids))


def _find_longest_match(token_ids: Sequence[int]) -> _Match | None:
    """Return the latest of the longest matches. Lengths are compared only up to that of the highest level."""
    first_position = max(len(token_ids) - _MAX_SEARCHED_TOKENS, 0)
    tokens = np.asarray(token_ids)[first_position:]  # A view, which must not outlive the call: it prevents appending.
    if len(tokens) <= _MIN_MATCH_LENGTHS[0]:
        return None
    last_indices = (tokens[1:-1] == token_ids[-1]).nonzero()[0] + 1
    last_indices = last_indices[tokens[last_indices - 1] == token_ids[-2]][::-1][:_MAX_CANDIDATES]
    if not len(last_indices):
        return None
    distances = np.arange(min(_MIN_MATCH_LENGTHS[-1], len(tokens)))
    indices = last_indices[:, None] - distances  # [candidate, distance]
    is_equal = (tokens[indices] == tokens[-1 - distances]) & (indices >= 0)
    lengths = np.logical_and.accumulate(is_equal, axis=1).sum(axis=1)
    best = lengths.argmax()
    return _Match(first_position + last_indices.item(best) + 1, lengths.item(best), len(token_ids))
