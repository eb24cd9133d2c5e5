"""How each model family delimits its reasoning."""

import re
from collections.abc import Set
from typing import NamedTuple


class ReasoningDelimiters(NamedTuple):
    start: str
    end: str


class MessageHeaders(NamedTuple):
    """The markup of a model that writes a turn as several messages, each with a header that gives its type."""

    reasoning: str
    preamble: str  # Content that a tool call may follow.
    answer: str
    separator: str  # From the end of one message's text to the next header.

    @property
    def reasoning_delimiters(self) -> ReasoningDelimiters:
        return ReasoningDelimiters(self.reasoning, self.separator + self.answer)


GEMMA_CHANNEL_START = "<|channel>"
GEMMA_DELIMITERS = ReasoningDelimiters(f"{GEMMA_CHANNEL_START}thought", "<channel|>")
# Keyed by the token that identifies the family. The first key that a model has is used.
_DELIMITERS_BY_TOKEN = {
    GEMMA_CHANNEL_START: GEMMA_DELIMITERS,
    "[THINK]": ReasoningDelimiters("[THINK]", "[/THINK]"),  # Mistral
    "<think>": ReasoningDelimiters("<think>", "</think>"),
}
# The reasoning in an earlier output's text. If that output was truncated, all but the last match to its end.
# A capture group is the reasoning's text, for the families whose templates render earlier turns' reasoning.
_REASONING_PATTERNS_BY_TOKEN = {
    "<|channel|>": r"\A(?=<\|channel\|>)(?:.*<\|channel\|>final.{0,32}?<\|message\|>|.*)",
    "<|content_thinking|>": (  # Inkling. The markup around its content is removed too.
        r"<\|message_model\|><\|content_thinking\|>(.*?)(?:<\|end_message\|>|\Z)"
        r"|<\|message_model\|><\|content_text\|>|<\|end_message\|>"
    ),
    "<|channel>": r"<\|channel>.*?(?:<channel\|>|\Z)|<channel\|>",
    "[THINK]": r"\A\s*\[THINK].*?(?:\[/THINK]|\Z)",
    "<think>": r"\A(?:\s*<think>)?(.*?)</think>",
}
_NEVER_MATCHING_PATTERN = "(?!)"
_TEMPLATE_SPLIT_PATTERN = re.compile(r"""split\(['"]</think>""")


def detect_reasoning_delimiters(added_tokens: Set[str], template_source: str) -> ReasoningDelimiters | None:
    """Return a model's delimiters, or None if it does not reason, or has `MessageHeaders` instead."""
    for token, delimiters in _DELIMITERS_BY_TOKEN.items():
        if token in added_tokens or token in template_source:
            return delimiters
    return None


def compile_reasoning_pattern(control_tokens: Set[str], template_source: str) -> re.Pattern[str]:
    """Return the pattern of the inline reasoning to extract from an assistant message in the history.

    Older templates find it themselves, unless its delimiters are `control_tokens`, which are escaped in messages.
    Newer ones read only `reasoning_content`.
    """
    tokens = _REASONING_PATTERNS_BY_TOKEN.keys() & control_tokens
    if "</think>" in template_source and not _TEMPLATE_SPLIT_PATTERN.search(template_source):
        tokens.add("<think>")
    patterns = [pattern for token, pattern in _REASONING_PATTERNS_BY_TOKEN.items() if token in tokens]
    return re.compile("|".join(patterns) or _NEVER_MATCHING_PATTERN, re.DOTALL)


def extract_reasoning(text: str, reasoning_pattern: re.Pattern[str]) -> tuple[str, str]:
    """Return the reasoning that `reasoning_pattern` captures in `text`, and `text` without the pattern's matches."""
    reasoning = "".join(group for match in reasoning_pattern.finditer(text) for group in match.groups(""))
    return reasoning, reasoning_pattern.sub("", text)
