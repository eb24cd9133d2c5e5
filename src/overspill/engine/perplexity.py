"""Measures perplexity by llama.cpp's method: split the text into windows, and score the second half of each."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import override

import numpy as np

from overspill.budget.request_memory import MemoryAccount
from overspill.engine.core_thread import EngineThread
from overspill.engine.outputs import FinishReason
from overspill.engine.prompt_batch import retry_while_overloaded
from overspill.engine.request import BaseRequest
from overspill.engine.sampler import Logits, compute_logsumexp
from overspill.errors import InputError

_DEFAULT_WINDOW_TOKENS = 512
_MIN_WINDOW_TOKENS = 4
_MAX_BATCH_WINDOWS = 16
_MAX_BATCH_TOKENS = 65536
_BYTES_PER_TOKEN = 128  # Token ids, targets, losses and block tables.


@dataclass(frozen=True)
class Perplexity:
    """The result of `LLM.perplexity`.

    Attributes:
        perplexity: The exponential of the mean negative log-likelihood of the scored tokens.
        standard_error: The standard error of `perplexity`.
        scored_tokens: The number of tokens that were scored.
        windows: The number of windows that were run.
        context: The number of tokens in each window.
    """

    perplexity: float
    standard_error: float
    scored_tokens: int
    windows: int
    context: int


class PerplexityRequest(BaseRequest):
    """Computes the negative log-likelihood of each token in the second half of one window."""

    def __init__(self, token_ids: list[int]) -> None:
        input_ids = token_ids[:-1]  # The last token is only a target.
        super().__init__(input_ids, logit_count=len(input_ids) - len(token_ids) // 2)
        self.losses = np.zeros(self.logit_count)
        self._target_ids = token_ids[1:]  # The token to predict at each position.

    @override
    def process_logits(self, logits: Logits, end_position: int, context_length: int) -> FinishReason | None:
        first_scored_position = len(self.token_ids) - len(self.losses)
        for position, row in enumerate(logits, end_position - len(logits)):
            loss = compute_logsumexp(row) - row.item(self._target_ids[position])
            self.losses[position - first_scored_position] = loss
        return "length" if end_position == len(self.token_ids) else None


def resolve_window_size(requested_size: int | None, context_length: int) -> int:
    window_size = requested_size or min(context_length, _DEFAULT_WINDOW_TOKENS)
    if not _MIN_WINDOW_TOKENS <= window_size <= context_length:
        raise InputError(
            f"window must be from {_MIN_WINDOW_TOKENS} tokens to the context length of {context_length}, "
            f"not {window_size}"
        )
    return window_size


def measure_perplexity(
    engine: EngineThread, account: MemoryAccount, token_ids: Iterator[int], window_size: int, bos_token_id: int | None
) -> Perplexity:
    """Score `token_ids`, one batch of windows at a time. A remainder shorter than `window_size` is ignored."""
    batch_tokens = window_size * min(max(_MAX_BATCH_TOKENS // window_size, 1), _MAX_BATCH_WINDOWS)
    window_count = 0
    scored_count = 0
    loss_sum = 0.0
    squared_loss_sum = 0.0
    allocate_batch = partial(account.allocate, batch_tokens * _BYTES_PER_TOKEN, "its windows")
    with closing(retry_while_overloaded(allocate_batch, engine)):
        while True:
            batch_ids = list(islice(token_ids, batch_tokens))
            requests = _build_requests(batch_ids, window_size, bos_token_id)
            if not requests:
                break
            _run_requests(engine, requests)
            losses = np.concatenate([request.losses for request in requests])
            window_count += len(requests)
            scored_count += len(losses)
            loss_sum += losses.sum()
            squared_loss_sum += np.square(losses).sum()
    if not window_count:
        raise InputError(
            f"the text has {len(batch_ids)} tokens, less than a window of {window_size}: "
            "use a longer text, or lower --context"
        )

    mean_loss = loss_sum / scored_count
    loss_variance = max(squared_loss_sum / scored_count - mean_loss**2, 0)
    perplexity = float(np.exp(mean_loss))
    standard_error = perplexity * math.sqrt(loss_variance / max(scored_count - 1, 1))
    return Perplexity(perplexity, standard_error, scored_count, window_count, window_size)


def _build_requests(token_ids: list[int], window_size: int, bos_token_id: int | None) -> list[PerplexityRequest]:
    """Return a request for each full window. `bos_token_id`, if the model has one, replaces its first token."""
    requests = []
    for start in range(0, len(token_ids) - window_size + 1, window_size):
        window_ids = token_ids[start : start + window_size]
        if bos_token_id is not None:
            window_ids[0] = bos_token_id
        requests.append(PerplexityRequest(window_ids))
    return requests


def _run_requests(engine: EngineThread, requests: Sequence[BaseRequest]) -> None:
    try:
        engine.submit_requests(requests)
        for request in requests:
            request.wait_for_result()
    finally:  # After an error or Ctrl-C, the remaining requests must stop.
        for request in requests:
            request.is_cancelled = True
