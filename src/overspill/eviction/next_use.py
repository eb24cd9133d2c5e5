"""Predicts when each expert will next be used, for the default eviction policy.

The probability that an expert is used in a run of its layer has two parts:

- A base rate, which blends three exponential moving averages of its use.
- A correction for the next three steps. Text repeats, so the latest step is compared with the 63 before it, and the
  experts that followed the most similar ones become more likely.

Both are updated once per step. Within a step, an expert has one of three predictions: see `Policy.score_step`.
"""

from collections import deque

import numpy as np
from numpy.typing import NDArray

from overspill.array_types import Float64Array, Int64Array
from overspill.eviction.access_stats import AccessStats
from overspill.sizes import ceil_div

_HISTORY_STEPS = 64
_VOTING_STEPS = 4  # The most similar earlier steps.
_SIMILARITY_EXPONENT = 6  # It favors close matches.
_HALF_LIVES = np.array([[1], [8], [128]])  # In steps: [fast/medium/slow, 1].
_UPDATE_WEIGHTS = (1 - 0.5 ** (1 / _HALF_LIVES)).astype(np.float32)  # The latest step's weight in each average.
_BLEND_WEIGHTS = np.array([0.15, 0.4, 0.45], np.float32)  # Each moving average's weight in the base rate.
_VOTE_WEIGHTS = (0.9, 0.8, 0.7)  # For each of the next steps.
_BASE_RATE_WEIGHT = 0.02  # Against the similarities of earlier steps, where an identical one has weight 1.
_UNUSED_DECAY_STEPS = 2  # An expert that a step skips is predicted as if this many steps had.
_MIN_RATE = 1e-4  # Bounds the predicted wait of an expert that has never been used.
# A prefill chunk counts as at most this many steps in each average: enough to choose the initial contents of the
# cache, and too few to displace what decode has used.
_MAX_PREFILL_STEPS = np.array([[0], [8], [16]])

type _Float32Array = NDArray[np.float32]


class NextUsePredictor:
    """Decode accesses are queued and processed when a prediction is needed, so a cache that never evicts pays little.

    Products use `np.einsum`, because BLAS would start threads of its own.
    """

    def __init__(self, access_stats: AccessStats) -> None:
        key_count = len(access_stats.layer_indices)
        self._access_stats = access_stats
        self._pending_steps: deque[list[Int64Array]] = deque(maxlen=_HISTORY_STEPS)  # The accesses of each.
        self._last_step_index = -1
        self._history = np.zeros(
            (_HISTORY_STEPS, ceil_div(key_count, 64)), np.uint64
        )  # A bit per key, newest step first.
        self._use_rates = np.zeros((len(_HALF_LIVES), key_count), np.float32)  # [averages, keys]
        # The slow average starts at zero, so it is divided by the weight of its samples so far, as in Adam.
        self._slow_weights = np.full(key_count, _MIN_RATE, np.float32)
        self._votes = np.zeros((len(_VOTE_WEIGHTS), key_count), np.float32)  # [horizon, keys], already weighted.
        self._vote_share = 0.0  # The fraction of the weight that the votes have, against the base rate.
        run_counts = np.bincount(access_stats.layer_order, minlength=access_stats.layer_count).clip(min=1)
        self._run_fractions = (1 / run_counts).astype(np.float32)[access_stats.layer_indices]  # [keys]

    def add_decode_access(self, keys: Int64Array) -> None:
        """`keys` may also be those of several accesses of the current step."""
        step_index = self._access_stats.clock // self._access_stats.ticks_per_step
        if step_index != self._last_step_index or not self._pending_steps:
            self._pending_steps.append([])
            self._last_step_index = step_index
        self._pending_steps[-1].append(keys)

    def add_prefill_access(self, keys: Int64Array, token_fractions: Float64Array) -> None:
        self._process_pending_steps()
        layer_index = self._access_stats.get_layer_index(keys)
        layer_keys = slice(*self._access_stats.layer_offsets[layer_index : layer_index + 2])
        token_count = 1 / max(token_fractions.min(), _MIN_RATE)  # Some expert usually has just one token.
        weights = 1 - (1 - _UPDATE_WEIGHTS) ** _MAX_PREFILL_STEPS.clip(max=token_count)
        self._use_rates[:, layer_keys] *= 1 - weights
        self._use_rates[:, keys] += weights * token_fractions
        self._slow_weights[layer_keys] += weights[-1] * (1 - self._slow_weights[layer_keys])

    def predict_step(self) -> Float64Array:
        """Return the ticks until each key's use, for the cases of `Policy.score_step`."""
        self._process_pending_steps()
        keys = slice(None)
        return self._convert_to_ticks(self._predict_runs(keys), keys)

    def predict_ticks_until_use(self, keys: Int64Array) -> Float64Array:
        """It may be called in the middle of a step."""
        access_stats = self._access_stats
        is_in_step = access_stats.clock // access_stats.ticks_per_step == self._last_step_index
        self._process_pending_steps(keep=int(is_in_step))
        before_runs, unused_runs, used_runs = self._predict_runs(keys)
        if self._pending_steps:
            has_run = np.zeros(access_stats.layer_count, np.bool_)
            has_run[access_stats.layer_indices[np.concatenate(self._pending_steps[0])]] = True
            is_used = access_stats.last_use[keys] >= self._last_step_index * access_stats.ticks_per_step
            later_runs = np.where(is_used, used_runs, unused_runs) - 1  # Those counted the run that has now passed.
            before_runs = np.where(has_run[access_stats.layer_indices[keys]], later_runs, before_runs)
        return self._convert_to_ticks(before_runs, keys)

    def _convert_to_ticks(self, runs: _Float32Array, keys: Int64Array | slice) -> Float64Array:
        ticks = runs * (self._run_fractions[keys] * self._access_stats.ticks_per_step)
        return np.add(ticks, self._access_stats.turns_until(keys), dtype=np.float64)

    def _predict_runs(self, keys: Int64Array | slice) -> _Float32Array:
        """Return [case, key]: how many runs of the key's layer are expected to pass before one uses it."""
        use_rates = self._use_rates[:, keys].copy()
        slow_weights = self._slow_weights[keys]
        use_rates[-1] /= slow_weights
        base_rates = np.einsum("ak,a->k", use_rates, _BLEND_WEIGHTS)
        first_excess, *later_excesses = (
            self._votes[horizon, keys] - (weight * self._vote_share) * base_rates
            for horizon, weight in enumerate(_VOTE_WEIGHTS)
        )
        # How the next step changes the base rate, without and with a use.
        gains = _BLEND_WEIGHTS * _UPDATE_WEIGHTS[:, 0]
        decays = np.einsum("ak,a->k", use_rates, gains)
        use_gains = gains[:-1].sum() + gains[-1] / slow_weights.clip(min=_UPDATE_WEIGHTS[-1] * _MAX_PREFILL_STEPS[-1])
        rates = np.stack([base_rates, base_rates - _UNUSED_DECAY_STEPS * decays, base_rates - decays + use_gains])
        # Work backwards from the runs that have only each case's base rate.
        runs: _Float32Array = 1 / (rates + _MIN_RATE)
        for excess in reversed(later_excesses):
            runs = 1 + (1 - excess - rates).clip(min=0) * runs
        runs[0] *= 1 - base_rates - first_excess
        return runs

    def _process_pending_steps(self, keep: int = 0) -> None:
        if len(self._pending_steps) <= keep:
            return
        while len(self._pending_steps) > keep:
            use_counts = np.bincount(
                np.concatenate(self._pending_steps.popleft()), minlength=64 * self._history.shape[1]
            )
            self._history[1:] = self._history[:-1]
            self._history[0] = np.packbits(use_counts > 0).view(np.uint64)
            uses_per_run = use_counts[: len(self._run_fractions)].astype(np.float32) * self._run_fractions
            self._use_rates += _UPDATE_WEIGHTS * (uses_per_run - self._use_rates)
            self._slow_weights += _UPDATE_WEIGHTS[-1] * (1 - self._slow_weights)
        self._update_votes()

    def _update_votes(self) -> None:
        """Let each similar earlier step vote for the keys that were used in each of the steps after it."""
        overlap_counts = np.bitwise_count(self._history & self._history[0]).sum(axis=1, dtype=np.int64)
        similarities = (overlap_counts[1:] / overlap_counts[0]) ** _SIMILARITY_EXPONENT
        voters = np.argsort(-similarities, kind="stable")[:_VOTING_STEPS]  # Each is the index of the step after it.
        weights = similarities[voters] / (similarities[voters].sum() + _BASE_RATE_WEIGHT)
        self._vote_share = float(weights.sum())
        for horizon, horizon_weight in enumerate(_VOTE_WEIGHTS):
            is_known = voters >= horizon
            is_used = np.unpackbits(
                self._history[voters[is_known] - horizon].view(np.uint8), 1, len(self._slow_weights)
            )
            votes = np.einsum(
                "sk,s->k", is_used.astype(np.float32), (horizon_weight * weights[is_known]).astype(np.float32)
            )
            self._votes[horizon] = votes
