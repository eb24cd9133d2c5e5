"""A drafter that knows the right answer and often withholds it, and fixed costs for the speculator."""

import random

from overspill.builder import engine_builder
from overspill.builder.step_calibration import StepCalibrator
from overspill.speculation.cost_model import StepCalibration
from overspill.speculation.drafter import CONFIDENCE_LEVEL_COUNT, Drafter, DraftToken
from overspill.speculation.speculator import Speculator

MEASURE_CALIBRATION = StepCalibrator.load_calibration  # The suite replaces it by `get_fixed_calibration`.


def get_fixed_calibration(*_, **__):
    """A draft costs a third of a step, so tests speculate, and make the same decisions on every machine."""
    return StepCalibration([1, 4], [0.01, 0.02], attention_s_per_byte=0, disk_s_per_byte=1e-9, link_s_per_byte=0)


def get_prohibitive_calibration(*_, **__):
    """A draft costs more than a step of its own."""
    return get_fixed_calibration()._replace(durations_s=[1e3, 1e6])


class UnreliableDrafter(Drafter):
    """Drafts from the known continuations. Each token is replaced by a random one with probability `error_rate`."""

    def __init__(self, error_rate=0.25, seed=0):
        self.sequences = []  # Each is a prompt and its reply.
        self.live_sequence_ids = set()
        self._error_rate = error_rate
        self._rng = random.Random(seed)

    def draft_tokens(self, sequences):
        return [self._draft_token(*sequence) for sequence in sequences]

    def remove_sequence(self, sequence_id):
        self.live_sequence_ids.discard(sequence_id)

    def _draft_token(self, sequence_id, token_ids, draft_token_ids):
        self.live_sequence_ids.add(sequence_id)
        position = len(token_ids) + len(draft_token_ids)
        known = next((ids for ids in self.sequences if ids[: len(token_ids)] == list(token_ids)), [])
        is_right = position < len(known) and self._rng.random() >= self._error_rate
        return DraftToken(known[position] if is_right else self._rng.randrange(256), CONFIDENCE_LEVEL_COUNT - 1)


def install_drafter(monkeypatch, drafter, max_draft_count=15, seed=0):
    """Make later LLMs verify a random number of `drafter`'s tokens in each step, whatever they cost."""
    rng = random.Random(seed)

    def select_random_drafts(speculator, sequences, max_total_count):
        drafts = []
        for sequence in sequences:
            token_ids = []
            for _ in range(min(sequence.max_draft_count, max_total_count, rng.randint(0, max_draft_count))):
                (token,) = drafter.draft_tokens([(sequence.sequence_id, sequence.token_ids, token_ids)])
                token_ids.append(token.token_id)
            max_total_count -= len(token_ids)
            drafts.append(token_ids)
        return drafts

    monkeypatch.setattr(engine_builder, "NgramDrafter", lambda: drafter)
    monkeypatch.setattr(Speculator, "select_drafts", select_random_drafts)
    return drafter
