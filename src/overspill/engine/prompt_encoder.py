"""Converts prompts to token ids and back, and reserves request memory for that."""

import io
from array import array
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import pairwise, takewhile
from numbers import Integral
from typing import Any

from overspill.budget.plan import MemoryPlan
from overspill.budget.request_memory import Allocation, MemoryAccount
from overspill.chat.bounded_jinja import MAX_RENDERED_CHARS, RenderLimitError, limit_rendering
from overspill.chat.output_format import OutputFormat
from overspill.chat.renderer import ChatRenderer
from overspill.chat.request_encoder import encode_chat_request
from overspill.config.sampling import ChatParams, SamplingParams
from overspill.engine.request_sizes import JsonSize, estimate_encoding_bytes, measure_json
from overspill.errors import BudgetError, ContextError, InputError
from overspill.tokenizer import Tokenizer

MAX_ENCODED_TOKENS = 1 << 22  # For a prompt that is only tokenized.
_MAX_COUNTED_CONTEXTS = 4  # The error for a prompt beyond this many contexts has only a lower bound on its length.
# The first memory reservation for rendering a chat allows for this much text.
_TEMPLATE_CHARS = 32_768  # Added by the template.
_CHARS_PER_TOKEN = 16  # Assumed for messages. The tokenizer rejects most longer chats before they are rendered.
_DECODED_BYTES_PER_TEXT_BYTE = 6  # Two copies of the bytes, and the string at four bytes per character.
_SNAPSHOT_DISTANCES = (256, 1024, 4096)  # In tokens, before the end of a prompt's longest message.
_PROBE_MESSAGES = [{"role": "system", "content": "?"}, {"role": "user", "content": "?"}]
_MERGING_TOKEN_COUNT = 2  # The last shared tokens may merge with the start of a third system prompt.


@dataclass
class PromptOptions:
    sampling: SamplingParams  # `ChatParams` if the prompt is a conversation.
    json_size: JsonSize  # The size of the options as the caller passed them, including tools and schemas.
    allocation: Allocation


class PromptEncoder:
    """It is thread-safe."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, *, requires_snapshots: bool) -> None:
        """A model `requires_snapshots` if it has layers that cannot resume at every block."""
        self._requires_snapshots = requires_snapshots
        self.chat_renderer = ChatRenderer(tokenizer)
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size

    def encode_within_context(
        self, prompt: Any, options: PromptOptions, plan: MemoryPlan
    ) -> tuple["array[int]", OutputFormat]:
        """Raise a `ContextError` with the prompt's length unless there is room for one generated token."""
        try:
            token_ids, output_format = self._encode_within_budget(prompt, options, plan.context_length - 1)
        except ContextError:
            raise self._make_context_error(prompt, options, plan) from None
        if not token_ids:
            raise InputError("the prompt is empty")
        return token_ids, output_format

    def encode_prompt(self, prompt: Any, options: PromptOptions, *, add_bos: bool = True) -> "array[int]":
        """Return the token ids of a prompt of any length up to `MAX_ENCODED_TOKENS`."""
        try:
            token_ids, _ = self._encode_within_budget(prompt, options, MAX_ENCODED_TOKENS, add_bos=add_bos)
        except ContextError:
            raise InputError(f"the prompt is longer than the limit of {MAX_ENCODED_TOKENS} tokens") from None
        return token_ids

    def decode_prompt(self, token_ids: Sequence[Any], account: MemoryAccount) -> str:
        """Return the text of `token_ids`, with that of control tokens."""
        if not _is_token_ids(token_ids):
            raise InputError(f"the token ids must be a list of integers, not {type(token_ids).__name__}")
        pieces = {token_id: self._get_piece(token_id) for token_id in set(map(self.validate_token_id, token_ids))}
        text_bytes = sum(len(pieces[token_id]) for token_id in token_ids)
        with closing(account.allocate(text_bytes * _DECODED_BYTES_PER_TEXT_BYTE, "its text")):
            encoded_text = io.BytesIO()
            encoded_text.writelines(pieces[token_id] for token_id in token_ids)
            text = encoded_text.getvalue().decode(errors="replace")
        return text.removeprefix(" ") if self._tokenizer.adds_prefix_space else text

    def find_snapshot_positions(self, token_ids: Sequence[int], options: PromptOptions) -> "array[int]":
        """Return the ascending positions at which a later prompt is likely to diverge from this one."""
        positions = {len(token_ids) - 1}
        if self._requires_snapshots:
            boundaries = self._tokenizer.find_message_boundaries(token_ids)
            positions.update(boundaries)
            # A long system prompt or document is often sent again with another ending, such as a date or a question.
            start, stop = max(pairwise([0, *boundaries, len(token_ids)]), key=lambda span: span[1] - span[0])
            positions.update(stop - distance for distance in _SNAPSHOT_DISTANCES if 2 * distance <= stop - start)
            if tools_end := self._find_tools_end(token_ids, options):
                positions.add(tools_end)
        return array("i", sorted(positions))

    def validate_token_id(self, token_id: Any, source_name: str = "the prompt") -> int:
        """Return `token_id` as an int, or raise an `InputError` that names `source_name`."""
        is_integer = isinstance(token_id, int | Integral) and not isinstance(token_id, bool)
        if not is_integer or not 0 <= int(token_id) < self._vocab_size:
            raise InputError(f"{source_name} has {token_id!r:.60}, but token ids are 0 to {self._vocab_size - 1}")
        return int(token_id)

    def _find_tools_end(self, token_ids: Sequence[int], options: PromptOptions) -> int:
        """Return the length of the prefix that a chat with the same tools and another system prompt shares, or 0."""
        if not isinstance(options.sampling, ChatParams) or not options.sampling.tools:
            return 0
        probe_options = replace(options, sampling=replace(options.sampling, continue_final_message=None))
        try:
            probe_ids, _ = self._encode_within_budget(_PROBE_MESSAGES, probe_options, MAX_ENCODED_TOKENS)
        except (BudgetError, InputError):
            return 0
        shared_pairs = takewhile(lambda pair: pair[0] == pair[1], zip(token_ids, probe_ids, strict=False))
        shared_count = sum(1 for _ in shared_pairs) - _MERGING_TOKEN_COUNT
        return shared_count if shared_count >= _SNAPSHOT_DISTANCES[0] else 0

    def _get_piece(self, token_id: int) -> bytes:
        return self._tokenizer.get_token_bytes(token_id) or self._tokenizer.get_added_token_text(token_id).encode()

    def _make_context_error(self, prompt: Any, options: PromptOptions, plan: MemoryPlan) -> ContextError:
        """Agents compact by the excess, so count the prompt's tokens if that is cheap."""
        if _is_token_ids(prompt) and not isinstance(options.sampling, ChatParams):
            return plan.make_context_error(len(prompt))
        min_token_count = _MAX_COUNTED_CONTEXTS * plan.context_length
        try:
            token_ids, _ = self._encode_within_budget(prompt, options, min_token_count - 1)
        except ContextError:
            return plan.make_context_error(min_token_count, is_lower_bound=True)
        except (BudgetError, InputError):
            return plan.make_context_error(plan.context_length, is_lower_bound=True)
        return plan.make_context_error(len(token_ids))

    def _encode_within_budget(
        self, prompt: Any, options: PromptOptions, max_tokens: int, *, add_bos: bool = True
    ) -> tuple["array[int]", OutputFormat]:
        """Reserve memory for tokenizing `prompt`. If a template's output exceeds it, double it and render again."""
        if isinstance(options.sampling, ChatParams):
            chat_size = measure_json(prompt).add(options.json_size)
            max_chars = min(chat_size.rendered_chars, _CHARS_PER_TOKEN * max_tokens) + _TEMPLATE_CHARS
        else:
            chat_size = JsonSize(0, 0, 0)  # Raw text is tokenized in chunks, and never copied.
            max_chars = len(prompt) if isinstance(prompt, Sequence) else 0

        with closing(options.allocation.account.allocate(0, "tokenizing its prompt")) as workspace:
            while True:
                max_chars = min(max_chars, MAX_RENDERED_CHARS)
                workspace.resize(estimate_encoding_bytes(chat_size, max_chars, max_tokens))
                try:
                    with limit_rendering(max_chars):
                        token_ids, output_format = self._encode(prompt, options.sampling, max_tokens, add_bos=add_bos)
                    return array("i", map(self.validate_token_id, token_ids)), output_format
                except RenderLimitError:
                    if max_chars == MAX_RENDERED_CHARS:
                        raise
                max_chars *= 2

    def _encode(
        self, prompt: Any, sampling: SamplingParams, max_tokens: int, *, add_bos: bool
    ) -> tuple[Sequence[Any], OutputFormat]:
        if isinstance(sampling, ChatParams):
            return encode_chat_request(self.chat_renderer, prompt, sampling, max_tokens)
        output_format = OutputFormat(sampling.json_schema, sampling.strict_schema)
        if _is_token_ids(prompt):
            if len(prompt) > max_tokens:
                raise ContextError
            return prompt, output_format
        if add_bos or not isinstance(prompt, str):
            return self._tokenizer.encode(prompt, max_tokens=max_tokens), output_format
        return self._tokenizer.encode_without_bos(prompt, max_tokens=max_tokens), output_format


def _is_token_ids(prompt: Any) -> bool:
    return isinstance(prompt, Sequence) and not isinstance(prompt, str | bytes)
