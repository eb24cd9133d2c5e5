"""The interface of everything that predicts a sequence's next tokens."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from overspill.backends.interface import Float32Array

MAX_DRAFT_TOKENS = 15  # For one sequence in one step.
CONFIDENCE_LEVEL_COUNT = 8


class DraftSequence(NamedTuple):
    """A sequence in the decode phase, and the tokens that have been drafted for it in this step."""

    sequence_id: int
    token_ids: Sequence[int]  # The prompt and the output. The same object in every step, and it only grows.
    draft_token_ids: list[int]


class DraftToken(NamedTuple):
    token_id: int
    # In `range(CONFIDENCE_LEVEL_COUNT)`, where a higher level is more likely to be accepted. Acceptance is counted for
    # each level, so the scale need not be calibrated.
    confidence_level: int


class DraftWork(NamedTuple):
    """What one call of `Drafter.draft_tokens` computes for one sequence, from which its duration is estimated."""

    weight_bytes: int = 0  # The weights that it reads, including the routed experts'.
    layer_count: int = 0


class Drafter(ABC):
    """Only the engine thread calls a drafter, between steps. Its output can change the speed, but never a result."""

    work = DraftWork()
    max_sequence_count: int | None = None  # It drafts nothing for a step with more sequences.

    @abstractmethod
    def draft_tokens(self, sequences: Sequence[DraftSequence]) -> list[DraftToken | None]:
        """Predict the token after each sequence's `token_ids` and `draft_token_ids`, or None if it cannot.

        Within a step, a sequence first has no `draft_token_ids`, and then those that the earlier calls returned. Any
        number of steps may pass without a call. The result must depend only on the calls so far, not on timing.
        """

    @abstractmethod
    def remove_sequence(self, sequence_id: int) -> None:
        """Erase what it keeps for a sequence that has finished or been preempted. The id may be unknown to it."""

    def count_hidden_states(self, sequence_id: int, positions: range, token_count: int) -> int:
        """Return for how many trailing `positions` of a chunk it needs the model's last hidden states.

        `token_count` is the length of the sequence's `token_ids`. Positions beyond it are those of draft tokens, and
        for such a chunk the result is 0 or `len(positions)`.
        """
        return 0

    def store_hidden_states(self, sequence_id: int, first_position: int, hidden_states: Float32Array) -> None:
        """Receive the requested rows, without those of rejected drafts. The array is valid only during the call."""
        raise NotImplementedError
