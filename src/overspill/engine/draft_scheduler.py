"""Adds draft tokens to a decode step, within the limits of its requests, the KV cache and the workspace."""

from collections.abc import Sequence

from overspill.backends.interface import ModelRunner
from overspill.budget.controller import MemoryController
from overspill.engine.request import BaseRequest
from overspill.engine.scheduler_output import ScheduledChunk, SchedulerOutput
from overspill.expert_cache.manager import ExpertCache
from overspill.kv_cache.manager import KvCacheManager
from overspill.speculation.cost_model import MAX_STEP_TOKENS
from overspill.speculation.drafter import MAX_DRAFT_TOKENS
from overspill.speculation.speculator import DecodeSequence, Speculator


class DraftScheduler:
    """The engine's side of a `Speculator`."""

    def __init__(
        self,
        speculator: Speculator,
        backend: ModelRunner[ExpertCache],
        expert_cache: ExpertCache,
        kv_cache: KvCacheManager,
        memory_controller: MemoryController,
    ) -> None:
        self.speculator = speculator
        self._backend = backend
        self._expert_cache = expert_cache
        self._kv_cache = kv_cache
        self._memory_controller = memory_controller

    def add_drafts(self, output: SchedulerOutput, token_budget: int) -> SchedulerOutput:
        """Return the step with its drafts, and with the hidden states that a drafter needs."""
        chunks = output.chunks
        if chunks and output.is_decode:
            max_tokens = self._memory_controller.compute_verified_tokens(token_budget, MAX_STEP_TOKENS)
            if max_tokens > len(chunks):
                chunks = self._extend_chunks(chunks, max_tokens - len(chunks))
        return SchedulerOutput(list(map(self._request_hidden_states, chunks)))

    def end_step(self, output: SchedulerOutput, valid_counts: Sequence[int]) -> None:
        """`valid_counts` has each chunk's number of positions that were kept, or 0 if its request has stopped."""
        if output.is_decode:
            self.speculator.cost_model.record_misses(output.token_count, *self._expert_cache.get_decode_misses())
        needs_hidden_states = any(chunk.hidden_state_count for chunk in output.chunks)
        hidden_states = self._backend.get_hidden_states() if needs_hidden_states else None  # [row, width]
        first_row = 0
        for chunk, valid_count in zip(output.chunks, valid_counts, strict=True):
            skipped_count = len(chunk.positions) - chunk.hidden_state_count
            if hidden_states is not None and valid_count > skipped_count:
                rows = hidden_states[first_row : first_row + valid_count - skipped_count]
                self.speculator.store_hidden_states(chunk.request.request_id, chunk.positions[skipped_count], rows)
            first_row += chunk.hidden_state_count

    def _extend_chunks(self, chunks: Sequence[ScheduledChunk], max_total_count: int) -> list[ScheduledChunk]:
        sequences = [
            DecodeSequence(
                request.request_id,
                request.token_ids,
                self._count_draft_tokens(request),
                self._kv_cache.estimate_reads(request.request_id),
            )
            for request in (chunk.request for chunk in chunks)
        ]
        return [
            chunk._replace(
                positions=range(chunk.positions.start, chunk.positions.stop + len(token_ids)), draft_token_ids=token_ids
            )
            for chunk, token_ids in zip(chunks, self.speculator.select_drafts(sequences, max_total_count), strict=True)
        ]

    def _count_draft_tokens(self, request: BaseRequest) -> int:
        """Return the most drafts that `request` can verify, each of which may add one token to the step's first."""
        output_token_count = len(request.token_ids) - request.prompt_token_count
        if not request.allows_drafts or not output_token_count:  # The prompt's last token may need a snapshot.
            return 0
        remaining_count = self._memory_controller.plan.context_length - len(request.token_ids)
        if request.max_output_tokens:
            remaining_count = min(remaining_count, request.max_output_tokens - output_token_count)
        max_count = min(max(remaining_count - 1, 0), MAX_DRAFT_TOKENS)
        return self._kv_cache.count_draft_tokens(request.request_id, max_count)

    def _request_hidden_states(self, chunk: ScheduledChunk) -> ScheduledChunk:
        request = chunk.request
        if not request.allows_drafts:
            return chunk
        row_count = self.speculator.count_hidden_states(request.request_id, chunk.positions, len(request.token_ids))
        return chunk._replace(hidden_state_count=row_count) if row_count else chunk
