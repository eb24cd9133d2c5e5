"""Samples a request's next token. The result depends only on the logits, the parameters and the request's history."""

import math
from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from overspill.chat.grammar_matcher import GrammarMatcher
from overspill.config.sampling import SamplingParams
from overspill.engine.outputs import SampledToken
from overspill.errors import CheckpointError

_SUPPRESSED_LOGIT = -1e15  # Stays finite in float32 after the largest penalty and the smallest temperature.
_MIN_TEMPERATURE = 1e-20  # Its reciprocal is finite in float32.

type Logits = NDArray[np.float32]


def selects_argmax(params: SamplingParams) -> bool:
    """Whether, without a grammar, a `Sampler` needs only the largest logit and its log-probability."""
    has_penalty = (params.repetition_penalty or 1) != 1 or params.presence_penalty or params.frequency_penalty
    has_bias = params.logit_bias or params.suppress_tokens or params.min_tokens
    return not (params.temperature or has_penalty or has_bias or params.top_logprobs or params.scored_tokens)


def check_finite(logit: float) -> None:
    if not math.isfinite(logit):
        raise CheckpointError("the model's logits are not finite numbers, so its weights are probably damaged")


def compute_logsumexp(logits: Logits) -> float:
    """Return the value to subtract from each of `logits` ([vocab_size]) to get its log-probability."""
    max_logit = logits.max()
    check_finite(float(max_logit))
    exp_sum = np.exp(logits - max_logit).sum()
    return float(max_logit) + float(np.log(exp_sum, dtype=np.float64))


def score_token(logits: Logits, logsumexp: float, token_id: int, top_count: int) -> SampledToken:
    """Return the log-probabilities of `token_id` and of the `top_count` most likely tokens."""
    top_ids = _select_top_k(logits, top_count).tolist() if top_count else []
    top_logprobs = {top_id: logits.item(top_id) - logsumexp for top_id in top_ids}
    return SampledToken(token_id, logits.item(token_id) - logsumexp, top_logprobs)


class Sampler:
    """The sampling state of one request: its random generator, token counts and grammar matcher."""

    def __init__(
        self,
        params: SamplingParams,
        prompt_token_ids: Sequence[int],
        matcher: GrammarMatcher | None = None,
        seed_offset: int = 0,
        end_token_ids: Collection[int] = (),
    ) -> None:
        """`seed_offset` is added to `params.seed`, so that several replies to one prompt differ.

        `end_token_ids` are suppressed until the reply has `params.min_tokens` tokens.
        """
        self._params = params
        self._matcher = matcher
        logit_bias = params.logit_bias or {}
        self._biased_ids = np.array(list(logit_bias), np.intp)
        self._biases = np.fromiter(logit_bias.values(), np.float32)
        suppressed_ids = [token_id for token_id in params.suppress_tokens or () if token_id < 2**31]
        self._suppressed_ids = np.array(suppressed_ids, np.intp)
        self._end_token_ids = np.fromiter(end_token_ids, np.intp)
        self._sampled_count = 0
        seed = None if params.seed is None else (params.seed + seed_offset) % 2**64
        self._generator = np.random.default_rng(seed)
        self._output_token_counts: Counter[int] = Counter()
        self._unique_prompt_ids = np.unique(np.array(prompt_token_ids if params.repetition_penalty else [], np.int64))

    def sample_token(self, logits: Logits) -> SampledToken:
        """Sample from `logits` ([vocab_size]), which it does not modify, and add the token to the history."""
        logsumexp = compute_logsumexp(logits)
        adjusted_logits = self._apply_penalties(self._apply_biases(logits))
        token_id = self._select_token(adjusted_logits)
        if self._matcher:
            # The model usually follows the grammar, so the full mask is computed only after a rejected token.
            if not self._matcher.is_token_allowed(token_id):
                masked_logits = np.where(self._matcher.compute_token_mask(), adjusted_logits, np.float32(-np.inf))
                token_id = self._select_token(masked_logits)
            self._matcher.accept_token(token_id)
        self._output_token_counts[token_id] += 1
        self._sampled_count += 1
        return score_token(logits, logsumexp, token_id, self._params.top_logprobs)

    def _apply_biases(self, logits: Logits) -> Logits:
        if len(self._biased_ids):
            logits = logits.copy()
            logits[self._biased_ids] += self._biases
        suppressed_ids = self._suppressed_ids
        if self._sampled_count < self._params.min_tokens:
            suppressed_ids = np.append(suppressed_ids, self._end_token_ids)
        if len(suppressed_ids):
            logits = logits.copy()
            # Finite, so that a grammar which allows only suppressed tokens still has one to choose.
            logits[suppressed_ids[suppressed_ids < len(logits)]] = _SUPPRESSED_LOGIT
        return logits

    def _apply_penalties(self, logits: Logits) -> Logits:
        params = self._params
        penalty = params.repetition_penalty
        if penalty and penalty != 1:
            logits = logits.copy()
            seen_ids = np.append(self._unique_prompt_ids, np.fromiter(self._output_token_counts, np.int64))
            seen_logits = logits[seen_ids]
            # An id that is in both the prompt and the output is assigned the same value twice, so it is scaled once.
            logits[seen_ids] = seen_logits * np.where(seen_logits > 0, 1 / penalty, penalty)
        if self._output_token_counts and (params.presence_penalty or params.frequency_penalty):
            logits = logits.copy()
            counts = np.fromiter(self._output_token_counts.values(), np.float32)
            logits[list(self._output_token_counts)] -= params.presence_penalty + params.frequency_penalty * counts
        return logits

    def _select_token(self, logits: Logits) -> int:
        temperature = self._params.temperature
        if not temperature:
            return int(logits.argmax())
        return self._draw_token(logits, temperature)

    def _draw_token(self, logits: Logits, temperature: float) -> int:
        """Apply temperature, top-k, top-p and min-p, in the same order as transformers, and draw from what remains."""
        params = self._params
        if params.top_k:
            token_ids = _select_top_k(logits, params.top_k)
            logits = logits[token_ids]
        else:
            token_ids = np.arange(len(logits))
        inverse_temperature = np.float32(1 / max(temperature, _MIN_TEMPERATURE))
        weights = np.exp((logits - logits.max()) * inverse_temperature)  # Unnormalised probabilities; the largest is 1.
        if params.top_p is not None and params.top_p < 1:
            kept_indices = _select_top_p(weights, params.top_p)
            token_ids = token_ids[kept_indices]
            weights = weights[kept_indices]
        if params.min_p:
            kept_indices = np.flatnonzero(weights >= params.min_p)
            token_ids = token_ids[kept_indices]
            weights = weights[kept_indices]
        cumulative_weights = weights.cumsum(dtype=np.float64)
        threshold = self._generator.random() * cumulative_weights[-1]
        return int(token_ids[cumulative_weights.searchsorted(threshold, side="right")])


def _select_top_k(values: Logits, count: int) -> NDArray[np.intp]:
    """Return the indices of the `count` largest values, largest first. Ties go to the lower index."""
    if count == 1:
        return np.array([values.argmax()])
    cutoff = np.partition(values, -count)[-count] if count < len(values) else -np.inf
    candidate_indices = np.flatnonzero(values >= cutoff)
    descending_order = np.argsort(-values[candidate_indices], kind="stable")
    return candidate_indices[descending_order[:count]]


def _select_top_p(weights: NDArray[np.float32], top_p: float) -> NDArray[np.intp]:
    """Return the sorted indices of the fewest weights that sum to `top_p` of the total. Ties go to the lower index."""
    total_weight = weights.sum(dtype=np.float64)
    # All weights below this bound sum to less than (1 - top_p) of the total, so most of the vocabulary is not sorted.
    min_weight = np.float32(0.5 * (1 - top_p) * total_weight / len(weights))
    candidate_indices = np.flatnonzero(weights >= min_weight)
    candidate_weights = weights[candidate_indices]
    sorted_weights = np.sort(candidate_weights)[::-1]
    last_kept_rank = int(sorted_weights.cumsum(dtype=np.float64).searchsorted(top_p * total_weight))
    kept_count = min(last_kept_rank + 1, len(candidate_weights))

    cutoff = sorted_weights[kept_count - 1]
    is_kept = candidate_weights > cutoff
    tied_indices = np.flatnonzero(candidate_weights == cutoff)
    is_kept[tied_indices[: kept_count - np.count_nonzero(is_kept)]] = True
    return candidate_indices.compress(is_kept)
