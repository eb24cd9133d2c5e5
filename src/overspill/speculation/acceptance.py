"""Estimates from recent counts how likely a drafter's token is to be accepted."""

from overspill.speculation.drafter import CONFIDENCE_LEVEL_COUNT

_HALF_LIFE_STEPS = 128
_STEP_DECAY = 0.5 ** (1 / _HALF_LIFE_STEPS)
_MAX_OBSERVATION_WEIGHT = 48  # It keeps a frequent level's estimate responsive when the kind of text changes.
_PRIOR_WEIGHT = 3
_LEVEL_PRIORS = (0.15, 0.25, 0.35, 0.45, 0.55, 0.65, 0.75, 0.85)
# It is optimistic, so that a drafter that has been stopped is tried again as its counts decay.
_OVERALL_PRIOR = 0.9
assert len(_LEVEL_PRIORS) == CONFIDENCE_LEVEL_COUNT


class _DecayingRate:
    """The fraction of recent observations that were true. Without observations it returns to `prior`."""

    def __init__(self, prior: float) -> None:
        self._prior = prior
        self._true_weight = 0.0
        self._total_weight = 0.0
        self._step_index = 0

    def get_rate(self, step_index: int) -> float:
        decay = _STEP_DECAY ** (step_index - self._step_index)
        return float(
            (decay * self._true_weight + _PRIOR_WEIGHT * self._prior) / (decay * self._total_weight + _PRIOR_WEIGHT)
        )

    def record_observation(self, step_index: int, *, is_true: bool) -> None:
        decay = _STEP_DECAY ** (step_index - self._step_index)
        decay = min(decay, (_MAX_OBSERVATION_WEIGHT - 1) / max(self._total_weight, 1))
        self._true_weight = decay * self._true_weight + is_true
        self._total_weight = decay * self._total_weight + 1
        self._step_index = step_index


class AcceptanceEstimator:
    """Each probability is conditional on the acceptance of the step's earlier drafts. Time is counted in steps."""

    def __init__(self) -> None:
        self._level_rates = [_DecayingRate(prior) for prior in _LEVEL_PRIORS]
        self._overall_rate = _DecayingRate(_OVERALL_PRIOR)
        self._step_index = 0

    def advance_step(self) -> None:
        self._step_index += 1

    def estimate_drafted(self, confidence_level: int) -> float:
        """Return the probability for a token that has been drafted with `confidence_level`."""
        return self._level_rates[confidence_level].get_rate(self._step_index)

    def estimate_undrafted(self) -> float:
        """Return the probability for a token that has yet to be drafted."""
        return self._overall_rate.get_rate(self._step_index)

    def record_outcome(self, confidence_level: int, *, is_accepted: bool) -> None:
        for rate in (self._level_rates[confidence_level], self._overall_rate):
            rate.record_observation(self._step_index, is_true=is_accepted)
