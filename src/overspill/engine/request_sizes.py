"""Upper estimates of the memory that a request's Python objects take, on 64-bit CPython."""

import sys
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from overspill.chat.grammar_matcher import MATCHER_BYTES_PER_TEXT_BYTE
from overspill.engine.output_log import estimate_output_bytes
from overspill.engine.outputs import Reply
from overspill.sizes import KIB
from overspill.tokenizer.chunked_encoder import CHUNK_CHARS

RUNNING_BYTES_PER_REPLY_TOKEN = 128  # Block tables, block hashes, and the sampler's token counts.
_RUNNING_BYTES_PER_PROMPT_TOKEN = 32
_RUNNING_BYTES = 32 * KIB  # The sampler, detokenizer and parser.
_QUEUED_BYTES = 12 * KIB  # A request's objects, including those of the scheduler and the KV cache.
_QUEUED_BYTES_PER_PROMPT_TOKEN = 6
_RESERVED_TOKENS = 256  # Output that is reserved on arrival, so that overload rejects new requests, not running ones.
_TEXT_BYTES_PER_TOKEN = 6  # Only for reservations: actual text is counted as it is generated.
_REPLY_BYTES = 768
_REPLY_BYTES_PER_TOKEN = 80
_DICTIONARY_BYTES = 200
_DICTIONARY_BYTES_PER_ENTRY = 112
_JSON_BYTES_PER_NODE = 128
_RENDERED_CHARS_PER_NODE = 16
_RENDERED_BYTES_PER_CHAR = 12  # Up to three copies, at four bytes per character.
_TOKENIZER_BYTES_PER_CHAR = 256  # The tokenizer's peak memory per character of the chunk that it encodes.
_ENCODING_BYTES_PER_TOKEN = 56  # Two lists of Python integers.
_MAX_JSON_DEPTH = 70  # Validation rejects deeper values, including cyclic ones.


class RequestSizes(NamedTuple):
    """The memory estimates for one request."""

    queued_bytes: int  # From arrival to release, without the output.
    start_bytes: int  # In addition while it runs, without the matcher.
    matcher_bytes: int  # The grammar matcher's size before any token.
    token_bytes: int  # The output memory per token.
    dictionary_bytes: int  # The part of `token_bytes` for `Reply.top_logprobs`.
    reserved_output_bytes: int  # Reserved for its output on arrival.
    max_output_bytes: int  # The output memory at the token limit.
    max_running_bytes: int  # `start_bytes`, the matcher and their growth, at the token limit.
    score_bytes: int  # The part of `queued_bytes` for the log-probabilities of its prompt.

    @classmethod
    def estimate(
        cls,
        *,
        prompt_tokens: int,
        scored_tokens: int,
        max_reply_tokens: int,
        top_logprob_count: int,
        returns_top_logprobs: bool,
        matcher_bytes: int,
    ) -> Self:
        dictionary_bytes = _estimate_dictionary_bytes(top_logprob_count) if returns_top_logprobs else 0
        token_bytes = estimate_output_bytes(1, top_logprob_count, _TEXT_BYTES_PER_TOKEN) + dictionary_bytes
        start_bytes = _RUNNING_BYTES + _RUNNING_BYTES_PER_PROMPT_TOKEN * prompt_tokens
        matcher_token_bytes = MATCHER_BYTES_PER_TEXT_BYTE * _TEXT_BYTES_PER_TOKEN if matcher_bytes else 0
        growth_bytes = (RUNNING_BYTES_PER_REPLY_TOKEN + matcher_token_bytes) * max_reply_tokens
        score_bytes = _estimate_score_bytes(scored_tokens, top_logprob_count)
        return cls(
            queued_bytes=_QUEUED_BYTES + _QUEUED_BYTES_PER_PROMPT_TOKEN * prompt_tokens + score_bytes,
            start_bytes=start_bytes,
            matcher_bytes=matcher_bytes,
            token_bytes=token_bytes,
            dictionary_bytes=dictionary_bytes,
            reserved_output_bytes=token_bytes * min(max_reply_tokens, _RESERVED_TOKENS),
            max_output_bytes=token_bytes * max_reply_tokens,
            max_running_bytes=start_bytes + matcher_bytes + growth_bytes,
            score_bytes=score_bytes,
        )

    @property
    def max_reply_bytes(self) -> int:
        return _REPLY_BYTES + self.max_output_bytes + self.score_bytes

    def estimate_worst_case_bytes(self, reply_count: int, max_running: int) -> int:
        """Return the total for `reply_count` such requests that all reach their token limit."""
        running_bytes = min(reply_count, max_running) * self.max_running_bytes
        return reply_count * (self.queued_bytes + self.max_output_bytes) + running_bytes


class JsonSize(NamedTuple):
    """The size of a JSON-like value, such as a conversation or a tool definition."""

    node_count: int
    char_count: int
    string_bytes: int
    is_too_deep: bool = False  # The counts then cover only a part of it.

    @property
    def copy_bytes(self) -> int:
        """The memory of a deep copy."""
        return self.node_count * _JSON_BYTES_PER_NODE + self.string_bytes

    @property
    def rendered_chars(self) -> int:
        """The expected length of the value in a chat template's output."""
        return self.node_count * _RENDERED_CHARS_PER_NODE + self.char_count

    def add(self, other: "JsonSize") -> "JsonSize":
        return JsonSize(
            self.node_count + other.node_count,
            self.char_count + other.char_count,
            self.string_bytes + other.string_bytes,
        )


def measure_json(value: Any) -> JsonSize:
    """Return the size of `value`, which may be invalid or cyclic since it has not been validated yet."""
    node_count = 0
    char_count = 0
    string_bytes = 0
    exhausted = object()
    stack = [iter([value])]
    while 0 < len(stack) <= _MAX_JSON_DEPTH:
        node = next(stack[-1], exhausted)
        if node is exhausted:
            stack.pop()
            continue
        node_count += 1
        if isinstance(node, str):
            char_count += len(node)
            string_bytes += len(node) if node.isascii() else 4 * len(node)
        elif isinstance(node, Mapping):
            char_count += sum(len(key) for key in node if isinstance(key, str))
            stack.append(iter(node.values()))
        elif isinstance(node, list | tuple):
            stack.append(iter(node))
    return JsonSize(node_count, char_count, string_bytes, is_too_deep=bool(stack))


def estimate_encoding_bytes(chat_size: JsonSize, char_count: int, max_tokens: int) -> int:
    """Return the peak for tokenizing `char_count` characters, and for rendering them unless `chat_size` is empty."""
    tokenizer_bytes = min(char_count, CHUNK_CHARS) * _TOKENIZER_BYTES_PER_CHAR
    token_bytes = min(char_count, max_tokens + CHUNK_CHARS) * _ENCODING_BYTES_PER_TOKEN
    rendering_bytes = chat_size.copy_bytes + char_count * _RENDERED_BYTES_PER_CHAR if chat_size.node_count else 0
    return tokenizer_bytes + token_bytes + rendering_bytes


def estimate_reply_bytes(reply: Reply) -> int:
    """Return the memory that a finished `reply` holds."""
    texts = [reply.text, reply.content, reply.reasoning, *map(str, reply.tool_calls)]
    dictionary_bytes = _estimate_dictionary_bytes(len(reply.top_logprobs[0])) if reply.top_logprobs else 0
    token_bytes = _REPLY_BYTES_PER_TOKEN + dictionary_bytes
    top_logprob_count = len(reply.prompt_top_logprobs[0]) if reply.prompt_top_logprobs else 0
    score_bytes = _estimate_score_bytes(len(reply.prompt_logprobs), top_logprob_count)
    return _REPLY_BYTES + len(reply.token_ids) * token_bytes + score_bytes + sum(map(sys.getsizeof, texts))


def _estimate_score_bytes(token_count: int, top_logprob_count: int) -> int:
    return token_count * (_REPLY_BYTES_PER_TOKEN + _estimate_dictionary_bytes(top_logprob_count))


def _estimate_dictionary_bytes(entry_count: int) -> int:
    return _DICTIONARY_BYTES + entry_count * _DICTIONARY_BYTES_PER_ENTRY if entry_count else 0
