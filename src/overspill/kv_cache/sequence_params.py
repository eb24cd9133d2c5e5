"""The description of a sequence that the engine gives to the KV cache."""

from collections.abc import Callable, Sequence
from typing import NamedTuple


class SequenceParams(NamedTuple):
    token_ids: Sequence[int]  # The request's own list, to which the engine appends each generated token.
    tenant: str | None  # Prefixes are shared within a tenant. With None, nothing is shared or kept afterwards.
    snapshot_positions: Sequence[int]  # Ascending positions where a later prompt is likely to diverge from this one.
    has_child_requests: bool  # Whether other sequences are about to continue from the last snapshot position.
    prompt_token_count: int
    max_output_tokens: int | None
    get_logit_count: Callable[[], int] = lambda: 1  # That many trailing tokens must be computed, even if cached.
