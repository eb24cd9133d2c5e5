"""Describes what a request's output may consist of. The grammar builder and the output parser both work from it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from overspill.chat.json_schema import Schema
from overspill.chat.reasoning import ReasoningDelimiters
from overspill.chat.tool_call_formats import HERMES, ToolCallFormat
from overspill.chat.tools import ToolSpec


@dataclass(frozen=True)
class OutputFormat:
    """An output is optional reasoning, then content or tool calls or both. The default is unconstrained content."""

    json_schema: Schema | None = None  # If set, content is JSON that matches it.
    is_schema_strict: bool = True  # If False, keywords of `json_schema` that cannot be enforced are annotations.
    reasoning_delimiters: ReasoningDelimiters | None = None  # None if the output has no reasoning.
    starts_in_reasoning: bool = False  # The prompt already has the start delimiter.
    tool_call_format: ToolCallFormat = HERMES
    tools: Mapping[str, ToolSpec] = field(default_factory=dict)  # The tools that the model may call, by name.
    requires_tool_call: bool = False
    allows_parallel_calls: bool = True
    is_continuation: bool = False  # The prompt ends inside an assistant message's reasoning or content.
    prefill: str = ""  # The part of that message which the grammar must consume before the first generated token.

    @property
    def has_unescaped_strings(self) -> bool:
        """Whether a tool call's string arguments are written without JSON's escapes."""
        return bool(self.tools) and not self.tool_call_format.has_json_arguments

    @property
    def is_constrained(self) -> bool:
        """Whether sampling needs a grammar."""
        return self.json_schema is not None or bool(self.tools)
