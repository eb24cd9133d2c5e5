"""Drafts greedily with a neural network: a multi-token prediction (MTP) head, or a small separate model."""

import logging
import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, override

from overspill.backends.interface import ChunkPhase, Float32Array, GreedyToken, SequenceChunk, StateSnapshot
from overspill.errors import DeviceError, OverspillError
from overspill.kv_cache.memory_estimator import count_blocks
from overspill.speculation.draft_kv import DraftKvCache, SequenceKv
from overspill.speculation.draft_runner import DraftRunner
from overspill.speculation.drafter import MAX_DRAFT_TOKENS, Drafter, DraftSequence, DraftToken, DraftWork
from overspill.speculation.hidden_states import HiddenStateStore

_LOGGER = logging.getLogger("overspill")
_MAX_START_TOKENS = 512  # A context starts with at most this many of a sequence's last tokens.
_CONFIDENCE_THRESHOLDS = (0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.97)  # The lowest probability of each level above 0.


class DrafterLimits(NamedTuple):
    vocab_size: int  # The tokens that both the drafter and the model have.
    max_position_embeddings: int  # The drafter's.


@dataclass
class _Context:
    """What the drafter has computed for one sequence. Its own positions count from `first_position`."""

    kv: SequenceKv
    first_position: int
    token_ids: list[int] = field(default_factory=list)  # Those that have KV, including draft tokens.
    committed_count: int = 0  # The leading `token_ids` that were not drafts.
    last_hidden_state: Float32Array | None = None  # An MTP head's output for the last token, [1, width].


class ModelDrafter(Drafter):
    """It computes only in `draft_tokens`, where it first catches up with the tokens that were generated since.

    A context that is too long, or too far behind, restarts from the sequence's last tokens.
    """

    def __init__(
        self,
        runner: DraftRunner,
        kv_cache: DraftKvCache,
        hidden_states: HiddenStateStore | None,
        limits: DrafterLimits,
        work: DraftWork,
    ) -> None:
        """Only an MTP head has `hidden_states`."""
        self.work = work
        self.max_sequence_count = kv_cache.size.sequence_count
        self._runner = runner
        self._kv_cache = kv_cache
        self._hidden_states = hidden_states
        self._vocab_size = limits.vocab_size
        self._max_length = min(limits.max_position_embeddings, kv_cache.size.token_count)
        # An MTP head computes accepted drafts again from the model's hidden states. A recurrent state cannot go back.
        self._keeps_accepted_drafts = hidden_states is None and not kv_cache.has_recurrent_layers
        self._contexts: dict[int, _Context] = {}  # By sequence id, oldest first.
        self._failed_sequence_ids: set[int] = set()  # A retry would repeat the whole start at every step.
        self._has_logged_error = False

    @override
    def draft_tokens(self, sequences: Sequence[DraftSequence]) -> list[DraftToken | None]:
        batch = list(filter(self._can_draft, sequences))[: self.max_sequence_count]
        if new_drafts := [sequence for sequence in batch if not sequence.draft_token_ids]:
            self._prepare_contexts(new_drafts)
            batch = [sequence for sequence in batch if sequence.sequence_id in self._contexts]
        tokens_by_id = self._run_batch(batch) if batch else {}
        return [tokens_by_id.get(sequence.sequence_id) for sequence in sequences]

    @override
    def remove_sequence(self, sequence_id: int) -> None:
        self._failed_sequence_ids.discard(sequence_id)
        self._free_context(sequence_id)
        if self._hidden_states:
            self._hidden_states.remove_sequence(sequence_id)

    @override
    def count_hidden_states(self, sequence_id: int, positions: range, token_count: int) -> int:
        if self._hidden_states is None or sequence_id in self._failed_sequence_ids:
            return 0
        return self._hidden_states.request_rows(sequence_id, positions, token_count)

    @override
    def store_hidden_states(self, sequence_id: int, first_position: int, hidden_states: Float32Array) -> None:
        assert self._hidden_states
        self._hidden_states.store_rows(sequence_id, first_position, hidden_states)

    def _can_draft(self, sequence: DraftSequence) -> bool:
        if sequence.draft_token_ids:
            context = self._contexts.get(sequence.sequence_id)
            return context is not None and len(context.token_ids) < self._max_length
        has_inputs = len(sequence.token_ids) - 1 in self._get_computable_positions(sequence)
        return has_inputs and sequence.sequence_id not in self._failed_sequence_ids

    def _get_computable_positions(self, sequence: DraftSequence) -> range:
        if self._hidden_states:
            return self._hidden_states.get_input_positions(sequence.sequence_id)
        return range(len(sequence.token_ids))

    # Contexts

    def _prepare_contexts(self, batch: Sequence[DraftSequence]) -> None:
        """Give each sequence a context without rejected drafts, and with KV for its new tokens and its next drafts."""
        start_count = min(_MAX_START_TOKENS, self._max_length // 2, self._kv_cache.size.token_count // len(batch) // 2)
        first_positions = {}  # Those that a restart would give, by sequence id.
        for sequence in batch:
            first_position = max(len(sequence.token_ids) - start_count, self._get_computable_positions(sequence).start)
            first_positions[sequence.sequence_id] = first_position
            context = self._contexts.get(sequence.sequence_id)
            if context and not self._try_resume_context(context, sequence, first_position):
                self._free_context(sequence.sequence_id)
        while not self._has_kv_capacity(batch, first_positions):
            self._free_context(self._select_victim(first_positions))
        for sequence in batch:
            sequence_id = sequence.sequence_id
            if sequence_id not in self._contexts:
                self._contexts[sequence_id] = _Context(self._kv_cache.allocate_sequence(), first_positions[sequence_id])
            context = self._contexts[sequence_id]
            self._kv_cache.allocate_rows(context.kv, self._count_reserved_tokens(sequence, context.first_position))

    def _try_resume_context(self, context: _Context, sequence: DraftSequence, min_position: int) -> bool:
        """Drop the tokens that must be computed again. Return False if the context cannot or should not continue."""
        length = len(sequence.token_ids) - context.first_position
        valid_count = context.committed_count
        if self._keeps_accepted_drafts:
            actual_ids = sequence.token_ids[context.first_position + valid_count : len(sequence.token_ids) - 1]
            for actual_id, draft_id in zip(actual_ids, context.token_ids[valid_count:], strict=False):
                if actual_id != draft_id:
                    break
                valid_count += 1
        del context.token_ids[valid_count:]
        fits_context = length + MAX_DRAFT_TOKENS <= self._max_length
        return fits_context and min_position - context.first_position <= valid_count < length

    def _count_reserved_tokens(self, sequence: DraftSequence, first_position: int) -> int:
        return min(len(sequence.token_ids) - first_position + MAX_DRAFT_TOKENS, self._max_length)

    def _has_kv_capacity(self, batch: Sequence[DraftSequence], first_positions: dict[int, int]) -> bool:
        row_counts = {sequence_id: len(context.kv.row_addresses) for sequence_id, context in self._contexts.items()}
        for sequence in batch:
            context = self._contexts.get(sequence.sequence_id)
            first_position = context.first_position if context else first_positions[sequence.sequence_id]
            row_counts[sequence.sequence_id] = count_blocks(self._count_reserved_tokens(sequence, first_position))
        kv_cache = self._kv_cache
        return len(row_counts) <= kv_cache.size.sequence_count and sum(row_counts.values()) <= kv_cache.row_count

    def _select_victim(self, first_positions: dict[int, int]) -> int:
        """Return the oldest context outside the batch, or else the one that a restart shortens most."""
        idle_ids = [sequence_id for sequence_id in self._contexts if sequence_id not in first_positions]
        if idle_ids:
            return idle_ids[0]
        return max(self._contexts, key=lambda key: first_positions[key] - self._contexts[key].first_position)

    def _free_context(self, sequence_id: int) -> None:
        if context := self._contexts.pop(sequence_id, None):
            self._kv_cache.free_sequence(context.kv)
            if context.last_hidden_state is not None:
                context.last_hidden_state.fill(0)

    # Steps

    def _run_batch(self, batch: Sequence[DraftSequence]) -> dict[int, DraftToken | None]:
        """Return the next tokens by sequence id. A failure only ends the drafting for the sequences in `batch`."""
        sequence_ids = [sequence.sequence_id for sequence in batch]
        try:
            tokens = self._runner.predict_tokens(list(map(self._append_tokens, batch)))
        except DeviceError:
            raise
        except OverspillError as error:
            if not self._has_logged_error:
                _LOGGER.warning("The drafter failed, so the running requests continue without it: %s", error)
                self._has_logged_error = True
            for sequence_id in sequence_ids:
                self._stop_drafting(sequence_id)
            return {}
        if self._hidden_states:
            for sequence_id, row in zip(sequence_ids, self._runner.get_hidden_states(), strict=True):
                self._contexts[sequence_id].last_hidden_state = row[None].copy()
        return {
            sequence_id: self._convert_token(sequence_id, token)
            for sequence_id, token in zip(sequence_ids, tokens, strict=True)
        }

    def _append_tokens(self, sequence: DraftSequence) -> SequenceChunk:
        """Add the sequence's tokens that lack KV to its context, and return their chunk."""
        context = self._contexts[sequence.sequence_id]
        start = len(context.token_ids)
        snapshots = []
        if sequence.draft_token_ids:
            context.token_ids.append(sequence.draft_token_ids[-1])
            block_table = context.kv.draft_table
            hidden_states = context.last_hidden_state
        else:
            positions = range(context.first_position + start, len(sequence.token_ids))
            token_ids = list(sequence.token_ids[positions.start :])
            hidden_states = None
            if self._hidden_states:
                hidden_states = self._hidden_states.read_inputs(sequence.sequence_id, positions)
            elif start == 0:  # Many models need BOS, which is their attention sink.
                token_ids[0] = sequence.token_ids[0]
            context.token_ids += (token_id if token_id < self._vocab_size else 0 for token_id in token_ids)
            context.committed_count = len(context.token_ids)
            block_table = context.kv.committed_table
            if self._kv_cache.has_recurrent_layers:
                snapshots.append(StateSnapshot(context.committed_count, context.kv.draft_table[0]))
        return SequenceChunk(
            context.token_ids[start:],
            start,
            block_table[: count_blocks(len(context.token_ids))],
            logit_count=1,
            snapshots=snapshots,
            phase=ChunkPhase.DECODE,
            sequence_token_ids=context.token_ids,
            is_greedy=True,
            hidden_state_count=int(hidden_states is not None),
            input_hidden_states=hidden_states,
        )

    def _convert_token(self, sequence_id: int, token: GreedyToken) -> DraftToken | None:
        if not math.isfinite(token.logprob):
            self._stop_drafting(sequence_id)
            return None
        if token.token_id >= self._vocab_size:
            return None
        return DraftToken(token.token_id, bisect_right(_CONFIDENCE_THRESHOLDS, math.exp(token.logprob)))

    def _stop_drafting(self, sequence_id: int) -> None:
        self.remove_sequence(sequence_id)
        self._failed_sequence_ids.add(sequence_id)
