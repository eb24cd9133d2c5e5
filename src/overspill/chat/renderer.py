"""Renders a conversation to prompt token ids, like `apply_chat_template` in transformers."""

import secrets
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from overspill.chat.json_values import copy_json_value
from overspill.chat.messages import Message, normalize_messages
from overspill.chat.reasoning import ReasoningDelimiters, compile_reasoning_pattern, detect_reasoning_delimiters
from overspill.chat.reasoning_effort import EffortTranslator
from overspill.chat.template import ChatTemplate, Clock
from overspill.chat.template_adapter import TemplateAdapter
from overspill.chat.tool_call_formats import detect_tool_call_format
from overspill.tokenizer.tokenizer import Tokenizer, check_prompt_length

_BOS_SEARCH_TOKENS = 4  # A template may write whitespace before its BOS.
_REASONING_SEARCH_TOKENS = 12  # Enough for a reasoning delimiter and the whitespace after it.
# Input with more characters per allowed token is probably too long, so it is tokenized before it is rendered.
_MAX_UNCHECKED_CHARS_PER_TOKEN = 16
_MIN_UNCHECKED_TOKENS = 4096
# These identify Qwen4's template. Its publisher encodes each message's content apart from the markup around it, so
# that a newline at either end does not merge with the template's.
_ISOLATED_CONTENT_SUBSTRINGS = ("Reasoning effort is set to", "<|im_start|>tool")
_SEGMENT_BOUNDARY = str(secrets.randbits(128))  # No token spans this string, which is removed.


class PromptSection(NamedTuple):
    """Text to append to a rendered chat."""

    markup: str  # Trusted: control tokens in it are encoded as such.
    text: str  # Untrusted: control tokens in it are encoded as ordinary text.


class ChatRenderer:
    """A model's chat template, and the output syntax that it implies. Threads may share it.

    Unlike in transformers, a control token's text in a message, tool or variable is encoded as ordinary text.

    Attributes:
        tool_call_format: How the model writes tool calls.
        reasoning_delimiters: How the model delimits its reasoning. None if it has none, or has `MessageHeaders`.
    """

    def __init__(self, tokenizer: Tokenizer, *, clock: Clock = datetime.now) -> None:
        """`clock` supplies the current date to the template."""
        self.tokenizer = tokenizer
        template_source = str(tokenizer.chat_template or "")
        self.tool_call_format = detect_tool_call_format(template_source)
        self.reasoning_delimiters = detect_reasoning_delimiters(tokenizer.added_tokens, template_source)
        self.effort_translator = EffortTranslator(template_source)
        self._isolates_content = all(text in template_source for text in _ISOLATED_CONTENT_SUBSTRINGS)
        self._reasoning_pattern = compile_reasoning_pattern(tokenizer.control_tokens, template_source)
        self._template = ChatTemplate(tokenizer.chat_template, tokenizer.special_tokens_map, clock)
        self._adapter = TemplateAdapter(self._template, self.tool_call_format)

    def encode_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        max_tokens: int,
        tools: Sequence[Mapping[str, Any]] = (),
        variables: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        suffix: Sequence[PromptSection] = (),
    ) -> list[int]:
        """Return the token ids of `messages` and the generation prompt.

        Args:
            max_tokens: A longer prompt raises `ContextError`.
            tools: Definitions from `validate_tools`.
            variables: More variables for the template.
            continue_final_message: End the prompt with the last message's content, not with a generation prompt.
            suffix: Appended to the rendered text.
        """
        escape_text = _InputEscaper(self.tokenizer, max_tokens).escape_text
        tools = copy_json_value(tools, escape_text, "tools")
        template_variables = copy_json_value(variables or {}, escape_text, "chat_template_kwargs")
        normalized_messages = normalize_messages(messages, escape_text, self._reasoning_pattern)
        adapted_messages, adapted_tools, insertions = self._adapter.adapt_chat(normalized_messages, tools)
        template_variables["tools"] = adapted_tools or None
        if self._isolates_content:
            adapted_messages = [_isolate_content(message) for message in adapted_messages]
        if continue_final_message:
            prompt = self._template.render_unfinished(adapted_messages, template_variables)
        else:
            prompt = self._template.render(adapted_messages, template_variables)
        prompt = insertions.apply_insertions(prompt)
        prompt += "".join(section.markup + escape_text(section.text) for section in suffix)

        token_ids: list[int] = []
        for segment in prompt.split(_SEGMENT_BOUNDARY):
            token_ids += self.tokenizer.encode_without_bos(segment, max_tokens=max_tokens)
            check_prompt_length(len(token_ids), max_tokens)
        if self.tokenizer.bos_token_id not in token_ids[:_BOS_SEARCH_TOKENS]:
            token_ids = self.tokenizer.prepend_bos(token_ids)
        check_prompt_length(len(token_ids), max_tokens)
        return token_ids

    def detect_reasoning(self, prompt_ids: Sequence[int]) -> tuple[ReasoningDelimiters | None, bool]:
        """Return the reasoning delimiters of the output that follows a prompt, and whether it starts inside them.

        The delimiters are None if the prompt has already ended the reasoning, as a template does to disable it.
        """
        delimiters = self.reasoning_delimiters
        if delimiters is None:
            return None, False
        # A hidden control token becomes NUL, so that a delimiter before it does not count as the end of the prompt.
        tail_ids = prompt_ids[-_REASONING_SEARCH_TOKENS:]
        tail_bytes = b"".join(self.tokenizer.get_token_bytes(token_id) or b"\0" for token_id in tail_ids)
        tail_text = tail_bytes.decode(errors="replace").rstrip()
        if tail_text.endswith(delimiters.end):
            return None, False
        return delimiters, tail_text.endswith(delimiters.start)


def _isolate_content(message: Message) -> Message:
    """An assistant's content needs no boundaries, because control tokens surround it."""
    if message["role"] == "assistant":
        return message
    return message | {"content": _SEGMENT_BOUNDARY + message["content"] + _SEGMENT_BOUNDARY}


class _InputEscaper:
    """Escapes the control tokens in one chat's strings, and rejects a chat that is far too long before it is rendered.

    Rendering copies the text several times, and escaping lengthens it. So a lower bound on the token count is kept.
    """

    def __init__(self, tokenizer: Tokenizer, max_tokens: int) -> None:
        self._tokenizer = tokenizer
        self._max_tokens = max_tokens
        self._max_unchecked_chars = _MAX_UNCHECKED_CHARS_PER_TOKEN * max(max_tokens, _MIN_UNCHECKED_TOKENS)
        self._char_count = 0
        self._min_token_count = 0

    def escape_text(self, text: str) -> str:
        self._char_count += len(text)
        if self._char_count > self._max_unchecked_chars:
            self._min_token_count += len(self._tokenizer.encode_without_bos(text, max_tokens=self._max_tokens))
        else:
            self._min_token_count += self._tokenizer.count_control_tokens(text)
        check_prompt_length(self._min_token_count, self._max_tokens)
        return self._tokenizer.escape_control_tokens(text)
