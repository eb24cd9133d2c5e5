"""Computes when a sequence evicts tokens, and which KV index each new token gets.

A layer stores tokens in consecutive KV indices until the first eviction, which leaves `budget` of them in the first
`budget` slots. Later tokens go in the slots after those, and each `EVICTION_INTERVAL_TOKENS` positions another eviction
returns to `budget`. Everything depends on positions alone, never on how the sequence is split into steps.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from overspill.array_types import Int64Array
from overspill.backends.specs.kv_cache import BLOCK_TOKENS, KvCacheSpec
from overspill.kv_cache.token_eviction.policies import TokenPolicy
from overspill.sizes import round_up

EVICTION_INTERVAL_TOKENS = BLOCK_TOKENS
STATE_ELEMENT_BYTES = 4  # The arrays of the eviction state are float32 or int32.


class EvictionSegment(NamedTuple):
    """Consecutive positions with no eviction between them."""

    positions: range
    slot_count: int  # The KV indices in use after the last position, before any eviction.
    scored_positions: range  # The queries among `positions` whose attention the policy sees.
    ends_with_eviction: bool


class EvictionStateWidths(NamedTuple):
    """The number of KV indices that each array of a `LayerEvictionState` covers."""

    attention: int
    positions: int
    noise: int


def compute_state_widths(policy: TokenPolicy, max_slot_count: int) -> EvictionStateWidths:
    slot_count = round_up(max(max_slot_count, policy.budget + EVICTION_INTERVAL_TOKENS), BLOCK_TOKENS)
    return EvictionStateWidths(slot_count, policy.budget, slot_count if policy.uses_noise else 0)


def compute_eviction_state_bytes(policy: TokenPolicy, specs: Sequence[KvCacheSpec], max_slot_count: int) -> int:
    """Return the size of the eviction state of a sequence whose layers use at most `max_slot_count` KV indices."""
    head_count = sum(spec.kv_head_count for spec in specs if spec.is_full_attention)
    return STATE_ELEMENT_BYTES * sum(compute_state_widths(policy, max_slot_count)) * head_count


class EvictionSchedule:
    """An eviction "at position p" happens when `p` tokens are computed, before the token at `p`."""

    def __init__(self, policy: TokenPolicy, prompt_token_count: int) -> None:
        self.policy = policy
        if policy.waits_for_prompt and prompt_token_count > policy.budget:
            self.first_eviction_position = prompt_token_count
        else:
            self.first_eviction_position = policy.budget + EVICTION_INTERVAL_TOKENS
        # Earlier tokens are neither scored nor evicted, so their KV may come from the prefix cache. The token just
        # before the first eviction is always computed, because the eviction runs within its step.
        self.first_scored_position = 0
        if policy.queries is not None:
            self.first_scored_position = max(self.first_eviction_position - max(policy.queries, 1), 0)

    def has_scored_queries(self, token_count: int) -> bool:
        """Return whether computing the first `token_count` tokens needs eviction state."""
        return token_count > self.first_scored_position

    def get_max_slot_count(self, position: int) -> int:
        """Return the peak number of KV indices that a layer uses from `position` on."""
        steady_slot_count = self.policy.budget + EVICTION_INTERVAL_TOKENS
        if position < self.first_eviction_position:
            return max(self.first_eviction_position, steady_slot_count)
        return steady_slot_count

    def get_kv_index(self, position: int) -> int:
        """Return the slot that the token at `position` is stored in, which is also the number of slots before it."""
        if position < self.first_eviction_position:
            return position
        return self.policy.budget + (position - self.first_eviction_position) % EVICTION_INTERVAL_TOKENS

    def get_kv_indices(self, positions: range) -> Int64Array:
        """The vectorised form of `get_kv_index`."""
        position_array = np.arange(positions.start, positions.stop)
        later_slots = self.policy.budget + (position_array - self.first_eviction_position) % EVICTION_INTERVAL_TOKENS
        return np.where(position_array < self.first_eviction_position, position_array, later_slots)

    def count_evicted_tokens(self, positions: range) -> int:
        """Return the number of tokens that each KV head loses while `positions` are computed."""
        slot_growth = self.get_kv_index(positions.stop) - self.get_kv_index(positions.start)
        return len(positions) - slot_growth

    def count_offloadable_slots(self, token_count: int) -> int:
        """Return how many leading slots may be offloaded after `token_count` tokens.

        The slots beyond the budget stay resident, since new tokens reuse them. The exception is a prompt that the
        policy keeps whole, which may not fit in memory.
        """
        if self.policy.waits_for_prompt and token_count < self.first_eviction_position:
            return token_count
        return min(token_count, self.policy.budget)

    def truncate_range(self, positions: range) -> range:
        """Shorten a step's `positions` to end at the first of two boundaries that they would cross.

        One is `first_scored_position`, so that the KV before it enters the prefix cache. The other is the end of a
        prompt that the policy keeps whole, so that its memory is freed before more tokens are computed.
        """
        boundaries = [self.first_scored_position]
        if self.policy.waits_for_prompt:
            boundaries.append(self.first_eviction_position)
        stop = positions.stop
        for boundary in boundaries:
            if boundary > positions.start:
                stop = min(stop, boundary)
        return range(positions.start, stop)

    def count_draft_tokens(self, position: int) -> int:
        """Return how many draft tokens may follow the token at `position` in its step.

        Scores and evictions cannot be undone, so drafts end before the next scored query and the next eviction.
        """
        if self.policy.queries is None:
            return 0
        stop = self._get_next_eviction_position(position) - max(self.policy.queries, 1)
        return max(stop - position - 1, 0)

    def split_into_segments(self, positions: range) -> list[EvictionSegment]:
        segments = []
        query_count = self.policy.queries
        start = positions.start
        while start < positions.stop:
            eviction_position = self._get_next_eviction_position(start)
            stop = min(eviction_position, positions.stop)
            first_scored = start if query_count is None else max(start, eviction_position - query_count)
            segment = EvictionSegment(
                positions=range(start, stop),
                slot_count=self.get_kv_index(stop - 1) + 1,
                scored_positions=range(first_scored, stop),
                ends_with_eviction=stop == eviction_position,
            )
            segments.append(segment)
            start = stop
        return segments

    def _get_next_eviction_position(self, position: int) -> int:
        if position < self.first_eviction_position:
            return self.first_eviction_position
        tokens_since_eviction = (position - self.first_eviction_position) % EVICTION_INTERVAL_TOKENS
        return position - tokens_since_eviction + EVICTION_INTERVAL_TOKENS
