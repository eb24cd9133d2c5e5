"""Chooses the draft tokens that each decode step verifies: those that give the most expected tokens per second."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from overspill.backends.interface import Float32Array
from overspill.kv_cache.read_sizes import KvReadSizes
from overspill.speculation.acceptance import AcceptanceEstimator
from overspill.speculation.cost_model import StepCostModel
from overspill.speculation.drafter import MAX_DRAFT_TOKENS, Drafter, DraftSequence, DraftToken

_MIN_SPEEDUP = 1.05  # Below this estimate, an error of the cost model could turn the gain into a loss.
_MIN_PROBABILITY = 0.1  # Drafting stops at a token that is less likely to be accepted.


class DecodeSequence(NamedTuple):
    sequence_id: int
    token_ids: Sequence[int]
    max_draft_count: int
    kv_reads: KvReadSizes


@dataclass
class _Draft:
    """The consecutive tokens that one drafter has proposed for one sequence in one step."""

    sequence: DecodeSequence
    first_position: int
    token_ids: list[int] = field(default_factory=list)
    confidence_levels: list[int] = field(default_factory=list)
    probabilities: list[float] = field(default_factory=list)  # That each token and all before it are accepted.
    has_ended: bool = False

    @property
    def last_probability(self) -> float:
        return self.probabilities[-1] if self.probabilities else 1.0

    def append_token(self, token: DraftToken, conditional_probability: float) -> None:
        self.token_ids.append(token.token_id)
        self.confidence_levels.append(token.confidence_level)
        self.probabilities.append(self.last_probability * conditional_probability)

    def extrapolate_probabilities(self, conditional_probability: float) -> list[float]:
        """Return `probabilities` as they would be if drafting continued to the limit."""
        extra_count = 0 if self.has_ended else self.sequence.max_draft_count - len(self.token_ids)
        extra = [self.last_probability * conditional_probability ** (index + 1) for index in range(extra_count)]
        return self.probabilities + extra


class _DraftSource:
    """A drafter, and what has been observed about it."""

    def __init__(self, drafter: Drafter, call_s: float) -> None:
        self.drafter = drafter
        self.call_s = call_s
        self.acceptance = AcceptanceEstimator()
        self.unresolved_drafts: dict[int, _Draft] = {}  # By sequence id.

    def extend_drafts(self, drafts: Sequence[_Draft]) -> None:
        sequences = [
            DraftSequence(draft.sequence.sequence_id, draft.sequence.token_ids, draft.token_ids) for draft in drafts
        ]
        for draft, token in zip(drafts, self.drafter.draft_tokens(sequences), strict=True):
            if token:
                draft.append_token(token, self.acceptance.estimate_drafted(token.confidence_level))
                self.unresolved_drafts[draft.sequence.sequence_id] = draft
            is_full = len(draft.token_ids) == draft.sequence.max_draft_count
            draft.has_ended = token is None or is_full or draft.last_probability < _MIN_PROBABILITY

    def resolve_draft(self, sequence_id: int) -> None:
        """Compare the last draft with the tokens that were generated since, whether or not a step verified it."""
        draft = self.unresolved_drafts.pop(sequence_id, None)
        if draft is None:
            return
        actual_ids = draft.sequence.token_ids[draft.first_position :]
        for actual_id, token_id, level in zip(actual_ids, draft.token_ids, draft.confidence_levels, strict=False):
            self.acceptance.record_outcome(level, is_accepted=actual_id == token_id)
            if actual_id != token_id:
                break


class Speculator:
    """Every decision depends only on token ids, counts and the cost model's constants, so a run can be reproduced."""

    def __init__(self, drafters: Sequence[Drafter], cost_model: StepCostModel) -> None:
        """`drafters` are in ascending order of cost, and at most the last one needs hidden states."""
        self.cost_model = cost_model
        self._sources = [_DraftSource(drafter, cost_model.estimate_draft_s(drafter.work)) for drafter in drafters]

    def select_drafts(self, sequences: Sequence[DecodeSequence], max_total_count: int) -> list[list[int]]:
        """Return the token ids to verify for each sequence of a decode step, at most `max_total_count` in all."""
        max_count = min(max_total_count, MAX_DRAFT_TOKENS)
        sequences = [item._replace(max_draft_count=min(item.max_draft_count, max_count)) for item in sequences]
        step = _StepEstimate(self.cost_model, sequences, max_total_count)
        best_drafts = [_Draft(sequence, len(sequence.token_ids)) for sequence in sequences]
        for source in self._sources:
            source.acceptance.advance_step()
            for sequence in sequences:
                source.resolve_draft(sequence.sequence_id)
            if len(sequences) <= (source.drafter.max_sequence_count or len(sequences)):
                best_drafts = _run_drafter(source, best_drafts, step)
        counts = step.choose_counts([draft.probabilities for draft in best_drafts])
        return [draft.token_ids[:count] for draft, count in zip(best_drafts, counts, strict=True)]

    def count_hidden_states(self, sequence_id: int, positions: range, token_count: int) -> int:
        """See `Drafter.count_hidden_states`."""
        return self._sources[-1].drafter.count_hidden_states(sequence_id, positions, token_count)

    def store_hidden_states(self, sequence_id: int, first_position: int, hidden_states: Float32Array) -> None:
        self._sources[-1].drafter.store_hidden_states(sequence_id, first_position, hidden_states)

    def remove_sequence(self, sequence_id: int) -> None:
        """Forget a sequence that has finished or been preempted."""
        for source in self._sources:
            source.resolve_draft(sequence_id)
            source.drafter.remove_sequence(sequence_id)


class _StepEstimate:
    """The expected tokens per second of one step. `chains` has the `_Draft.probabilities` of each sequence."""

    def __init__(self, cost_model: StepCostModel, sequences: Sequence[DecodeSequence], max_total_count: int) -> None:
        self.drafting_s = 0.0  # Already spent in this step.
        self._cost_model = cost_model
        self._sequences = sequences
        self._max_total_count = max_total_count
        self._durations_s: list[float] = []

    def find_best_rate(self, chains: Iterable[Sequence[float]], extra_s: float = 0.0) -> tuple[float, int]:
        """Return the highest rate, and its total number of drafts. `extra_s` is further time for drafting."""
        probabilities = sorted((probability for chain in chains for probability in chain), reverse=True)
        del probabilities[self._max_total_count :]
        if len(self._durations_s) <= len(probabilities):
            kv_reads = [sequence.kv_reads for sequence in self._sequences]
            self._durations_s = self._cost_model.estimate_durations(kv_reads, len(probabilities))
        token_counts = accumulate(probabilities, initial=len(self._sequences))
        rates = [
            token_count / (duration_s + self.drafting_s + extra_s)
            for token_count, duration_s in zip(token_counts, self._durations_s, strict=False)
        ]
        rates[0] *= _MIN_SPEEDUP
        best_rate = max(rates)
        return best_rate, rates.index(best_rate)

    def choose_counts(self, chains: Sequence[Sequence[float]]) -> list[int]:
        """Return how many of each sequence's drafts to verify."""
        counts = [0] * len(chains)
        if any(chains):
            _, total_count = self.find_best_rate(chains)
            ranking = sorted((-probability, index) for index, chain in enumerate(chains) for probability in chain)
            for _, index in ranking[:total_count]:
                counts[index] += 1
        return counts


def _run_drafter(source: _DraftSource, best_drafts: Sequence[_Draft], step: _StepEstimate) -> list[_Draft]:
    """Draft for as long as that is expected to pay, and return the better of the two drafts for each sequence."""
    drafts = [
        _Draft(best.sequence, best.first_position, has_ended=not best.sequence.max_draft_count) for best in best_drafts
    ]
    while open_drafts := [draft for draft in drafts if not draft.has_ended]:
        if source.call_s and not _is_drafting_profitable(source, drafts, best_drafts, step):
            break
        source.extend_drafts(open_drafts)
        step.drafting_s += source.call_s
    return [max(pair, key=lambda draft: sum(draft.probabilities)) for pair in zip(best_drafts, drafts, strict=True)]


def _is_drafting_profitable(
    source: _DraftSource, drafts: Sequence[_Draft], best_drafts: Sequence[_Draft], step: _StepEstimate
) -> bool:
    """Return whether any number of further calls is expected to raise the step's rate."""
    probability = source.acceptance.estimate_undrafted()
    extrapolated = [draft.extrapolate_probabilities(probability) for draft in drafts]

    def estimate_rate(call_count: int) -> float:
        chains = (
            max(best.probabilities, chain[: len(draft.token_ids) + call_count], key=sum)
            for best, draft, chain in zip(best_drafts, drafts, extrapolated, strict=True)
        )
        return step.find_best_rate(chains, call_count * source.call_s)[0]

    current_rate = estimate_rate(0)
    return any(estimate_rate(call_count) > current_rate for call_count in (1, 2, 3, 7))
