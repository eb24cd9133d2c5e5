"""The policies of `--kv-policy`, which score tokens to decide which are kept within `--kv-budget`."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple, override

import numpy as np
from numpy.typing import NDArray

from overspill.backends.interface import Float32Array
from overspill.backends.specs.kv_cache import SINK_TOKEN_COUNT
from overspill.errors import InputError

_SNAPKV_POOLING_WIDTH = 5


class TokenScores(NamedTuple):
    """One layer's cached tokens just before an eviction. Both arrays are [KV head, token], oldest token first."""

    attention: Float32Array  # Summed over the scored queries, and averaged over each KV head's query heads.
    positions: NDArray[np.int32]
    now: int  # The position of the next token.


class TokenPolicy(ABC):
    """The base class of token eviction policies.

    Pass a subclass as `kv_policy`, or name it as `module:Class`. Its settings are passed to the constructor as keyword
    arguments, after `budget`.
    """

    # The number of queries just before each eviction whose attention is scored. None scores every query so far.
    queries: ClassVar[int | None] = None
    # The default of `recent`, as a fraction of the budget.
    recent_fraction: ClassVar[float] = 0.25
    # Whether a prompt that exceeds the budget is kept whole until it has been prefilled.
    waits_for_prompt: ClassVar[bool] = False
    # Whether a query attends to the sink tokens as if its position were its KV index.
    shifts_queries: ClassVar[bool] = False
    # Whether the scored attention is computed with Gumbel noise on the logits, and an annealed temperature.
    uses_noise: ClassVar[bool] = False

    def __init__(self, budget: int, recent: float | None = None, seed: float = 0) -> None:
        """Each KV head keeps `budget` tokens, which always include the `recent` newest. `seed` is for the noise."""
        self.budget = budget
        self.recent = int(budget * self.recent_fraction if recent is None else recent)
        self.seed = abs(int(seed))
        if not 0 <= self.recent <= budget:
            raise InputError(f"the policy's recent tokens must be from 0 to the budget of {budget}, not {recent:g}")

    @abstractmethod
    def score(self, seen: TokenScores) -> NDArray[np.generic]:
        """Return scores as [KV head, token], or as [token] for all heads.

        The lowest scores are evicted. Among equal scores, the oldest token is evicted first.
        """

    def sample_noise(self, layer: int, positions: range, head_count: int) -> Float32Array:
        """Return standard Gumbel noise for the keys at `positions`, as [KV head, key]. It is deterministic."""
        generator = np.random.default_rng([self.seed, layer, positions.start])
        uniform = generator.random((head_count, len(positions))).clip(1e-12)
        return np.asarray(-np.log(-np.log(uniform)), np.float32)


class StreamingLlmPolicy(TokenPolicy):
    """Keeps the attention sinks (the first four tokens) and the newest tokens. StreamingLLM, arXiv 2309.17453."""

    queries = 0
    recent_fraction = 0
    shifts_queries = True

    def __init__(self, budget: int) -> None:
        """Unlike the other policies, this one accepts no settings."""
        super().__init__(budget)

    @override
    def score(self, seen: TokenScores) -> NDArray[np.bool_]:
        return seen.positions < SINK_TOKEN_COUNT


class TovaPolicy(TokenPolicy):
    """Scores by the last query's attention, averaged over all heads of the layer. TOVA, arXiv 2401.06104."""

    queries = 1

    @override
    def score(self, seen: TokenScores) -> Float32Array:
        return np.asarray(seen.attention.mean(axis=0))


class H2oPolicy(TokenPolicy):
    """Scores by the attention accumulated from all queries. H2O, arXiv 2306.14048."""

    recent_fraction = 0.5

    @override
    def score(self, seen: TokenScores) -> Float32Array:
        return seen.attention


class AveragedAttentionPolicy(TokenPolicy):
    """Scores by the accumulated attention divided by the number of queries since the token. RoCo, arXiv 2402.06262."""

    @override
    def score(self, seen: TokenScores) -> Float32Array:
        query_counts = seen.now - seen.positions
        return np.asarray(seen.attention / query_counts, np.float32)


class KeyformerPolicy(H2oPolicy):
    """H2O with Gumbel noise on the logits, and a temperature that rises over the output. arXiv 2403.09054."""

    recent_fraction = 0.25
    uses_noise = True


class SnapKvPolicy(TokenPolicy):
    """Scores by the last 32 queries' attention, average-pooled over 5 tokens. SnapKV, arXiv 2404.14469."""

    queries = 32
    waits_for_prompt = True

    @override
    def score(self, seen: TokenScores) -> Float32Array:
        token_count = seen.attention.shape[1]
        padding = _SNAPKV_POOLING_WIDTH // 2
        padded = np.pad(seen.attention, ((0, 0), (padding, padding)))
        window_sums = sum(padded[:, offset : offset + token_count] for offset in range(_SNAPKV_POOLING_WIDTH))
        return np.asarray(window_sums / np.float32(_SNAPKV_POOLING_WIDTH))


TOKEN_POLICIES: dict[str, type[TokenPolicy]] = {
    "window": StreamingLlmPolicy,
    "tova": TovaPolicy,
    "h2o": H2oPolicy,
    "averaged": AveragedAttentionPolicy,
    "keyformer": KeyformerPolicy,
    "snapkv": SnapKvPolicy,
}
DEFAULT_TOKEN_POLICY = "snapkv"
