"""The options of one request. Each field is a keyword of an `LLM` method and a flag, so its name is public."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from overspill.chat.reasoning_effort import DISABLED_EFFORTS, THINKING_EFFORTS
from overspill.config.validation import UNBOUNDED, BaseOptions, declare_option, validate_number
from overspill.errors import InputError

_MAX_STOP_COUNT = 64
_MAX_STOP_LENGTH = 1024
_MAX_LOGIT_BIAS_COUNT = 1024
_MAX_TOKEN_ID_DIGITS = 19
_REASONING_EFFORTS = DISABLED_EFFORTS + THINKING_EFFORTS


@dataclass(frozen=True)
class PerplexityParams(BaseOptions):
    window: int | None = declare_option(
        None, int, "Tokens per scoring window. Default: 512, or the context if that is shorter.", 4, UNBOUNDED
    )
    max_tokens: int | None = declare_option(None, int, "Score only this many tokens of the text.", 4, UNBOUNDED)


@dataclass(frozen=True)
class SamplingParams(BaseOptions):
    max_tokens: int | None = declare_option(
        None, int, "Maximum tokens in the reply. Default: until the context is full.", 1, UNBOUNDED
    )
    min_tokens: int = declare_option(0, int, "Sample no end token until the reply has this many tokens.", 0, UNBOUNDED)
    temperature: float | None = declare_option(
        None, float, "The sampling temperature; 0 for greedy decoding. Default: the model's, or 0.", 0, 100
    )
    top_k: int | None = declare_option(None, int, "Sample from this many most likely tokens; 0 for all.", 0, UNBOUNDED)
    top_p: float | None = declare_option(
        None, float, "Sample from the most likely tokens with this cumulative probability.", 0, 1
    )
    min_p: float | None = declare_option(
        None, float, "Exclude tokens whose probability is below this fraction of the highest.", 0, 1
    )
    repetition_penalty: float | None = declare_option(
        None, float, "Scales down the logits of tokens in the prompt or reply; 1 for none.", 0.01, 100
    )
    presence_penalty: float = declare_option(
        0.0, float, "Subtracted from the logit of each token that occurs in the reply.", -2, 2
    )
    frequency_penalty: float = declare_option(
        0.0, float, "Subtracted from a token's logit once per occurrence in the reply.", -2, 2
    )
    logit_bias: Mapping[int, float] | None = declare_option(
        None, dict, 'Added to the logits of these token ids, each from -100 to 100: {"42": -5}.'
    )
    suppress_tokens: Sequence[int] | None = declare_option(
        None, list, "Token ids that are never sampled, as a JSON list. Default: the model's."
    )
    json_schema: Mapping[str, Any] | None = declare_option(
        None, dict, "Constrain the reply to JSON that matches this schema."
    )
    strict_schema: bool = declare_option(
        True, bool, "Refuse a JSON schema with a keyword that cannot be enforced, instead of ignoring that keyword."
    )
    seed: int | None = declare_option(None, int, "Makes sampling reproducible.", -(2**63), 2**64)
    stop: str | Sequence[str] = declare_option((), list[str], "End the reply before this string. May be repeated.")
    stop_token_ids: Sequence[int] | None = declare_option(
        None, list, "More token ids that end the reply, as a JSON list."
    )
    ignore_eos: bool = declare_option(False, bool, "Continue generating after an end-of-sequence token.")
    top_logprobs: int = declare_option(0, int, "Also report this many most likely tokens at each position.", 0, 100)
    scored_tokens: int = declare_option(
        0, int, "Also report the log-probabilities of up to this many tokens at the prompt's end.", 0, UNBOUNDED
    )
    priority: int = declare_option(0, int, "Requests with a lower value run first.", -(2**31), 2**31)
    tenant: str = declare_option("", str, "Cached prefixes are shared only among requests of the same tenant.")
    cache: bool = declare_option(True, bool, "Read from and write to the prefix cache.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.tenant, str):
            raise InputError(f"tenant must be a string, not {self.tenant!r:.60}")
        _validate_stop(self.stop)
        for name, token_ids in (("suppress_tokens", self.suppress_tokens), ("stop_token_ids", self.stop_token_ids)):
            if not all(type(token_id) is int and token_id >= 0 for token_id in token_ids or ()):
                raise InputError(f"{name} must be a list of token ids, not {token_ids!r:.60}")
        if len(self.stop_token_ids or ()) > _MAX_STOP_COUNT:
            raise InputError(f"stop_token_ids is limited to {_MAX_STOP_COUNT} tokens")
        if self.logit_bias:
            object.__setattr__(self, "logit_bias", _parse_logit_bias(self.logit_bias))


@dataclass(frozen=True)
class ChatParams(SamplingParams):
    tools: Sequence[Mapping[str, Any]] | None = declare_option(
        None, list, "Functions that the model may call, in OpenAI's format."
    )
    tool_choice: str | Mapping[str, Any] = declare_option(
        "auto", str, "auto, none, required, or the name of the tool to call."
    )
    parallel_tool_calls: bool = declare_option(True, bool, "Allow several tool calls in one reply.")
    reasoning_effort: str | None = declare_option(None, str, f"For a reasoning model: {', '.join(_REASONING_EFFORTS)}.")
    chat_template_kwargs: Mapping[str, Any] | None = declare_option(
        None, dict, "Additional variables for the chat template."
    )
    continue_final_message: bool | None = declare_option(
        None, bool, "Continue a final assistant message instead of starting a turn. Default: if it has no tool calls."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.reasoning_effort not in (None, *_REASONING_EFFORTS):
            choices = ", ".join(_REASONING_EFFORTS)
            raise InputError(f"reasoning_effort must be {choices}, not {self.reasoning_effort!r:.60}")


def _validate_stop(stop: object) -> None:
    stop_strings = stop if isinstance(stop, Sequence) and not isinstance(stop, str) else [stop]
    are_valid = all(isinstance(text, str) and 0 < len(text) <= _MAX_STOP_LENGTH for text in stop_strings)
    if len(stop_strings) > _MAX_STOP_COUNT or not are_valid:
        raise InputError(f"stop must be at most {_MAX_STOP_COUNT} strings of 1 to {_MAX_STOP_LENGTH} characters")


def _parse_logit_bias(logit_bias: Mapping[Any, Any]) -> dict[Any, float]:
    """Convert decimal keys, which JSON stores as strings, to integers.

    Other keys are kept as they are. The input processor refuses them when it checks ids against the vocabulary.
    """
    if len(logit_bias) > _MAX_LOGIT_BIAS_COUNT:
        raise InputError(f"logit_bias is limited to {_MAX_LOGIT_BIAS_COUNT} tokens, but has {len(logit_bias)}")
    biases = {}
    for key, bias in logit_bias.items():
        is_token_id = str(key).isdecimal() and len(str(key)) <= _MAX_TOKEN_ID_DIGITS
        biases[int(key) if is_token_id else key] = validate_number("each logit_bias", bias, float, -100, 100)
    return biases
