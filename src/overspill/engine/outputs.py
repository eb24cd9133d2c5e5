"""The values that requests produce: sampled tokens, incremental deltas and the final reply."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from overspill.chat.output_parser import OutputSegment

type FinishReason = Literal["stop", "length", "tool_calls", "cancelled"]


class SampledToken(NamedTuple):
    """One generated token. Log-probabilities come from the raw logits, before penalties, temperature and filters."""

    token_id: int
    logprob: float
    top_logprobs: dict[int, float]  # By token id, most likely first.


class OutputDelta(NamedTuple):
    """The output that one step added to a reply."""

    text: str
    segments: list[OutputSegment]  # The parsed text: content, reasoning and tool calls.
    tokens: list[tuple[int, SampledToken]]  # (character offset, token) for each token whose text has become visible.


@dataclass(frozen=True)
class Reply:
    """The result of one prompt.

    Attributes:
        text: All generated text, including reasoning and tool calls, up to but excluding any stop string.
        token_ids: The generated tokens, including a final end-of-sequence token.
        logprobs: The log-probability of each token in `token_ids`, before penalties, temperature and filters.
        top_logprobs: For each token, the log-probabilities of the most likely token ids at its position. The list
            is empty unless the `top_logprobs` option is set.
        finish_reason: "stop" after an end-of-sequence token, a stop string or a complete grammar; "length" at
            `max_tokens` or the context length; "tool_calls" if it stopped after calling a tool; or "cancelled".
        prompt_tokens: The number of tokens in the prompt.
        cached_tokens: The number of prompt tokens whose KV came from the prefix cache.
        ttft_s: The time to the first token in seconds, including time in the queue.
        prefill_tok_s: Uncached prompt tokens per second.
        decode_tok_s: Generated tokens per second, after the first token.
        content: `text` without reasoning and tool calls.
        reasoning: The model's reasoning, without its delimiters.
        tool_calls: The tool calls, in the format of OpenAI's chat completions API.
        stop_string: The stop string that ended the reply, if any.
        prompt_logprobs: The log-probabilities of the prompt's last `scored_tokens` tokens. The first token of a prompt
            has none.
        prompt_top_logprobs: As `top_logprobs`, for the positions of `prompt_logprobs`.
    """

    text: str
    token_ids: list[int]
    logprobs: list[float]
    top_logprobs: list[dict[int, float]]
    finish_reason: FinishReason
    prompt_tokens: int
    cached_tokens: int
    ttft_s: float
    prefill_tok_s: float
    decode_tok_s: float
    content: str
    reasoning: str
    tool_calls: list[dict[str, Any]]
    stop_string: str | None = None
    prompt_logprobs: list[float] = field(default_factory=list)
    prompt_top_logprobs: list[dict[int, float]] = field(default_factory=list)
