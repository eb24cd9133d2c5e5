"""Runs a drafter's forward pass over chunks of any length, in steps that fit its workspace."""

import math
from collections.abc import Sequence

import numpy as np

from overspill.backends.forward_pass import MAX_DRAFT_STEP_TOKENS
from overspill.backends.interface import ChunkPhase, Float32Array, GreedyToken, ModelRunner, SequenceChunk
from overspill.expert_cache.manager import ExpertCache

_MAX_LOGIT_GAP = 12  # Logits further below the maximum barely change its probability, and most are.


class DraftRunner:
    def __init__(self, backend: ModelRunner[ExpertCache], expert_cache: ExpertCache) -> None:
        self._backend = backend
        self._expert_cache = expert_cache

    def predict_tokens(self, chunks: Sequence[SequenceChunk]) -> list[GreedyToken]:
        """Return the token after each chunk. The last token of every chunk is computed in one step."""
        max_token_count = MAX_DRAFT_STEP_TOKENS // len(chunks)
        batch = [self._prefill_chunk(chunk, max_token_count) for chunk in chunks]
        self._expert_cache.begin_draft_step(is_prefill=False)
        output = self._backend.run_draft(batch, self._expert_cache)
        return list(map(_find_greedy_token, output) if isinstance(output, np.ndarray) else output)

    def get_hidden_states(self) -> Float32Array:
        """Return those that the chunks of the latest `predict_tokens` requested."""
        return self._backend.get_hidden_states()

    def _prefill_chunk(self, chunk: SequenceChunk, max_token_count: int) -> SequenceChunk:
        """Compute leading tokens of `chunk` until at most `max_token_count` are left, and return the rest."""
        while len(chunk.token_ids) > max_token_count:
            token_count = min(len(chunk.token_ids) - 1, MAX_DRAFT_STEP_TOKENS)
            leading_chunk = _slice_chunk(chunk, slice(0, token_count))._replace(
                logit_count=0, hidden_state_count=0, snapshots=(), phase=ChunkPhase.PREFILL
            )
            self._expert_cache.begin_draft_step(is_prefill=True)
            self._backend.run_draft([leading_chunk], self._expert_cache)
            chunk = _slice_chunk(chunk, slice(token_count, None))
        return chunk


def _slice_chunk(chunk: SequenceChunk, rows: slice) -> SequenceChunk:
    return chunk._replace(
        token_ids=chunk.token_ids[rows],
        start_position=chunk.start_position + rows.start,
        input_hidden_states=None if chunk.input_hidden_states is None else chunk.input_hidden_states[rows],
    )


def _find_greedy_token(logits: Float32Array) -> GreedyToken:
    """The log-probability is approximate."""
    token_id = int(logits.argmax())  # That of a NaN, if there is one.
    max_logit = logits[token_id]
    if not math.isfinite(max_logit):
        return GreedyToken(token_id, math.nan)
    leading_logits = logits[logits >= max_logit - _MAX_LOGIT_GAP]
    return GreedyToken(token_id, -math.log(np.exp(leading_logits - max_logit).sum()))
