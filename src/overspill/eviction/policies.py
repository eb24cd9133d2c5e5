"""The eviction policy interface, and the built-in policies."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import override

import numpy as np

from overspill.array_types import Float64Array, Int64Array
from overspill.errors import InputError
from overspill.eviction.access_stats import AccessStats
from overspill.eviction.next_use import NextUsePredictor
from overspill.eviction.policy_loader import load_policy

_MAX_SETTING_STEPS = 10_000


class Policy(ABC):
    """Ranks cache entries for eviction. A key is an expert index, or the index of a prefix cache entry.

    A subclass implements `score`, and overrides `touch` and `hint` if it needs more state than `self.ledger` has. Pass
    the class as `expert_policy=` or `prefix_policy=`, or name it as `module:Class`. Settings after the name, as in
    `module:Class:alpha=2`, become keyword arguments of the constructor.
    """

    def __init__(self, ledger: AccessStats) -> None:
        self.ledger = ledger

    @abstractmethod
    def score(self, keys: Int64Array) -> Float64Array:
        """Return one number per key. The highest is evicted first. `keys` may include entries that are not cached."""

    def score_after_use(self, keys: Int64Array) -> Float64Array:
        """Return the score that each key has for the rest of the next decode step, once that step has used it."""
        return np.full(len(keys), -np.inf)

    def touch(self, keys: Int64Array) -> None:  # noqa: B027 (optional)
        """Called for each decode access, with the keys of one layer, after `self.ledger` has recorded it."""

    def hint(self, keys: Int64Array, shares: Float64Array) -> None:  # noqa: B027 (optional)
        """Called for each prefill access, which `self.ledger` does not count as a use.

        `shares` has, for each key, the fraction of the chunk's tokens that were routed to it.
        """

    def reset_key(self, key: int) -> None:
        """Discard the state of `key`, which now identifies another entry. Only the prefix cache reuses keys."""
        self.ledger.uses[key] = 0

    def record_access(self, keys: Int64Array, token_fractions: Float64Array | None = None) -> None:
        """Advance the clock, then call `touch`, or `hint` for a prefill access, which has `token_fractions`."""
        self.ledger.advance_clock(keys)
        if token_fractions is None:
            self.ledger.record_use(keys)
            self.touch(keys)
        else:
            self.hint(keys, token_fractions)

    def record_decode_step(self, keys: Int64Array, access_bounds: Sequence[int]) -> None:
        """Call `record_access` for each `keys[access_bounds[i] : access_bounds[i + 1]]`, none of which is empty."""
        for start, stop in pairwise(access_bounds):
            self.record_access(keys[start:stop])

    def select_victims(self, keys: Int64Array, count: int) -> Int64Array:
        """Return up to `count` of `keys`, in eviction order."""
        return self.ledger.select_highest(keys, self._validate_scores(keys, self.score(keys)), count)

    def score_step(self) -> Float64Array:
        """Return every key's scores for a decode step, as [case, key].

        The cases are: before the key's layer runs, after it has run without the key, and after it has used the key.
        """
        keys = np.arange(len(self.ledger.layer_indices))
        scores = self._validate_scores(keys, self.score(keys))
        return np.stack([scores, scores, self._validate_scores(keys, self.score_after_use(keys))])

    def _validate_scores(self, keys: Int64Array, scores: Float64Array) -> Float64Array:
        scores = np.asarray(scores, np.float64)
        if scores.shape != keys.shape or np.isnan(scores).any():
            raise InputError(f"the policy {type(self).__name__} must score each key with one number that is not NaN")
        return scores


class LruPolicy(Policy):
    """Evicts the least recently used entry."""

    @override
    def score(self, keys: Int64Array) -> Float64Array:
        return self.ledger.age(keys)

    @override
    def score_after_use(self, keys: Int64Array) -> Float64Array:
        return -self.ledger.turns_until(keys) / self.ledger.ticks_per_step


class LfuPolicy(Policy):
    """Evicts the least frequently used entry. Counts are halved every `half_life` steps, so that it can adapt."""

    def __init__(self, ledger: AccessStats, half_life: float = 256) -> None:
        super().__init__(ledger)
        self._half_life_ticks = _validate_steps("half_life", half_life) * ledger.ticks_per_step
        self._period_index = 0
        self._use_counts = np.zeros(len(ledger.layer_indices))

    @override
    def touch(self, keys: Int64Array) -> None:
        period_index = self.ledger.clock // self._half_life_ticks
        if period_index > self._period_index:
            self._period_index = period_index
            self._use_counts /= 2
        self._use_counts[keys] += 1

    @override
    def reset_key(self, key: int) -> None:
        super().reset_key(key)
        self._use_counts[key] = 0

    @override
    def score(self, keys: Int64Array) -> Float64Array:
        return -self._use_counts[keys]

    @override
    def score_after_use(self, keys: Int64Array) -> Float64Array:
        return self.score(keys) - 1


class HybridPolicy(Policy):
    """Evicts the entry with the lowest `uses / (1 + steps since the last use)`."""

    @override
    def score(self, keys: Int64Array) -> Float64Array:
        return -self.ledger.uses[keys] / (1 + self.ledger.age(keys))

    @override
    def score_after_use(self, keys: Int64Array) -> Float64Array:
        return -1.0 - self.ledger.uses[keys]


class WeightedPolicy(Policy):
    """Evicts the entry with the highest `alpha / (f + 1) + beta * r + gamma * s + delta * t`.

    f is its uses in the last `window` steps, r the steps since its last use, and s its size in bytes. t is 1, unless a
    setting such as `t0-3=0` or `t5:0-7=0.5` lowers it for important layers or experts.
    """

    def __init__(
        self,
        ledger: AccessStats,
        alpha: float = 1.0,
        beta: float = 0.01,
        gamma: float = 0.0,
        delta: float = 1.0,
        window: float = 64,
        **t_settings: float,
    ) -> None:
        super().__init__(ledger)
        key_count = len(ledger.layer_indices)
        self._alpha = alpha
        self._beta = beta
        self._gamma = gamma
        self._window_ticks = _validate_steps("window", window) * ledger.ticks_per_step
        t_values = np.ones(key_count)
        for name, value in t_settings.items():
            if not (name.startswith("t") and name[1:2].isdigit()):
                raise InputError(f"weighted has no setting {name!r}: use alpha, beta, gamma, delta, window or tLAYER")
            t_values[ledger.parse_selector(name[1:])] = value
        self._constant_scores = delta * t_values
        self._window_accesses: deque[tuple[int, Int64Array]] = deque()  # The clock and keys of each, oldest first.
        self._window_uses = np.zeros(key_count)
        self._reset_clocks = np.full(key_count, -1)

    @override
    def touch(self, keys: Int64Array) -> None:
        self._window_accesses.append((self.ledger.clock, keys))
        self._window_uses[keys] += 1
        while self._window_accesses[0][0] <= self.ledger.clock - self._window_ticks:
            access_clock, expired_keys = self._window_accesses.popleft()
            is_counted = self._reset_clocks[expired_keys] < access_clock  # `reset_key` has removed earlier uses.
            self._window_uses[expired_keys] -= is_counted

    @override
    def reset_key(self, key: int) -> None:
        super().reset_key(key)
        self._window_uses[key] = 0
        self._reset_clocks[key] = self.ledger.clock

    @override
    def score(self, keys: Int64Array) -> Float64Array:
        return self._compute_scores(keys, self._window_uses[keys], self.ledger.age(keys))

    @override
    def score_after_use(self, keys: Int64Array) -> Float64Array:
        return self._compute_scores(keys, self._window_uses[keys] + 1, np.zeros(len(keys)))

    def _compute_scores(self, keys: Int64Array, use_counts: Float64Array, ages: Float64Array) -> Float64Array:
        use_scores = self._alpha / (use_counts + 1) + self._beta * ages
        return use_scores + self._gamma * self.ledger.size_bytes[keys] + self._constant_scores[keys]


class NextUsePolicy(Policy):
    """Evicts the entry whose next use is predicted to be furthest away: Belady's algorithm, with a predicted future."""

    def __init__(self, ledger: AccessStats) -> None:
        super().__init__(ledger)
        self._predictor = NextUsePredictor(ledger)

    @override
    def touch(self, keys: Int64Array) -> None:
        self._predictor.add_decode_access(keys)

    @override
    def hint(self, keys: Int64Array, shares: Float64Array) -> None:
        self._predictor.add_prefill_access(keys, shares)

    @override
    def score(self, keys: Int64Array) -> Float64Array:
        return self._predictor.predict_ticks_until_use(keys)

    @override
    def record_decode_step(self, keys: Int64Array, access_bounds: Sequence[int]) -> None:
        if self.ledger.try_record_step(keys, access_bounds):
            self._predictor.add_decode_access(keys)
        else:
            super().record_decode_step(keys, access_bounds)

    @override
    def score_step(self) -> Float64Array:
        return self._predictor.predict_step()


POLICIES: dict[str, type[Policy]] = {
    "next-use": NextUsePolicy,
    "lru": LruPolicy,
    "lfu": LfuPolicy,
    "hybrid": HybridPolicy,
    "weighted": WeightedPolicy,
}
DEFAULT_POLICY = "next-use"

type PolicyChoice = str | Callable[[AccessStats], Policy]  # As `load_policy` accepts it.


def create_policy(choice: PolicyChoice, access_stats: AccessStats) -> Policy:
    return load_policy(choice, POLICIES, Policy, access_stats)


def _validate_steps(name: str, value: float) -> int:
    if not 1 <= value <= _MAX_SETTING_STEPS:
        raise InputError(f"the policy's {name} must be from 1 to {_MAX_SETTING_STEPS} steps, not {value:g}")
    return int(value)
