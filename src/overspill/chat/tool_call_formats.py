"""The syntax of each model family's tool calls. The grammar builder and the output parser both follow these tables."""

import json
import re
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from overspill.chat.reasoning import MessageHeaders
from overspill.errors import InputError
from overspill.tokenizer.special_tokens import (
    DEEPSEEK_CALL_BEGIN,
    DEEPSEEK_CALL_END,
    DEEPSEEK_CALLS_BEGIN,
    DEEPSEEK_CALLS_END,
    DEEPSEEK_SEPARATOR,
    DSML,
    INKLING_CALL,
    INKLING_END,
    INKLING_ROLE,
    INKLING_TEXT,
    INKLING_THINKING,
)

# Optional whitespace in generated text. It is bounded, since a confused model would otherwise generate it forever.
WHITESPACE_PATTERN = r"[ \n\t]{1,24}"
CALL_ID_CHARACTERS = string.ascii_letters + string.digits + "_-"
CALL_ID_PATTERN = f"[{CALL_ID_CHARACTERS}]{{1,64}}"


class ArgumentDelimiters(NamedTuple):
    """The tags around each argument in an XML-like format. String values have no quotes or escapes."""

    before_key: str
    before_value: str
    after_value: str
    before_json_value: str | None = None  # If set, `before_value` precedes only strings, and this any JSON value.
    has_optional_newlines: bool = False  # A value is normally on lines of its own, but either newline may be missing.


@dataclass(frozen=True, kw_only=True)
class ToolCallFormat:
    """The fixed text around tool calls. Two calls are written as:

        START_MARKER before_first_name NAME after_name ARGUMENTS after_arguments
                     before_next_name  NAME after_name ARGUMENTS after_arguments after_last_call

    Whitespace in these fields may be omitted or replaced by other whitespace, except in `start_markers` and
    `argument_delimiters`.
    """

    start_markers: tuple[str, ...]  # Alternatives. The first is the canonical one.
    before_first_name: str = ""
    after_name: str = ""
    after_arguments: str = ""
    before_next_name: str | None = None  # None if an output has at most one call.
    after_last_call: str = ""
    argument_delimiters: ArgumentDelimiters | None = None  # None for JSON arguments, and for Gemma's.
    is_only_at_start: bool = False  # The start marker is too common in ordinary text to mean a call anywhere else.
    sorts_arguments: bool = False  # The model writes the keys of an object in alphabetical order.
    can_end_reasoning: bool = False  # The model may start a call without writing the reasoning's end delimiter.
    # The model may write an id, which is discarded: (the text before it, the text after it).
    id_after_name: tuple[str, str] | None = None
    id_after_arguments: tuple[str, str] | None = None
    # If set, each call is a message of its own. The grammar and the parser have separate code for these formats.
    message_headers: MessageHeaders | None = None

    @property
    def supports_parallel_calls(self) -> bool:
        return self.before_next_name is not None

    @property
    def has_json_arguments(self) -> bool:
        return self.argument_delimiters is None and self is not GEMMA

    @property
    def tags_after_argument(self) -> list[str]:
        """The tags that can follow a tagged argument: the one that starts the next, and the one that ends the call."""
        if self.argument_delimiters is None:
            return []
        return [self.argument_delimiters.before_key, self.after_arguments.split()[0]]

    @property
    def name_terminators(self) -> str:
        """The characters that can directly follow a tool's name."""
        delimiter = self.after_name[:1]
        if delimiter.strip():
            return delimiter
        next_text = self.after_name.lstrip() or "<"  # If `after_name` is empty, a tag follows the name.
        return " \n\t" + next_text[0]

    def format_calls(self, functions: Sequence[Mapping[str, Any]]) -> str:
        """Write calls as the model would, for a template that does not render them. This requires JSON arguments."""
        if not self.has_json_arguments or self.message_headers:
            raise InputError(
                "this model's chat template does not show tools or their calls: remove them from the request"
            )
        calls = []
        for function in functions:
            arguments = json.dumps(function["arguments"], ensure_ascii=False)
            calls.append(f"{function['name']}{self.after_name}{arguments}{self.after_arguments}")
        separator = self.before_next_name or ""
        return self.start_markers[0] + self.before_first_name + separator.join(calls) + self.after_last_call


# <tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>
HERMES = ToolCallFormat(
    start_markers=("<tool_call>",),
    before_first_name='\n{"name": "',
    after_name='", "arguments": ',
    after_arguments="}\n</tool_call>",
    before_next_name='\n<tool_call>\n{"name": "',
)
# <|tool_call>call:f{x:1,y:<|"|>text<|"|>}<tool_call|>
GEMMA = ToolCallFormat(
    start_markers=("<|tool_call>",),
    before_first_name="call:",
    after_name="{",
    after_arguments="}<tool_call|>",
    before_next_name="<|tool_call>call:",
    sorts_arguments=True,
    can_end_reasoning=True,
)
# <|channel|>commentary to=functions.f json<|message|>{"x": 1}
HARMONY = ToolCallFormat(
    start_markers=(),
    message_headers=MessageHeaders(
        reasoning="<|channel|>analysis<|message|>",
        preamble="<|channel|>commentary<|message|>",
        answer="<|channel|>final<|message|>",
        separator="<|end|><|start|>assistant",
    ),
)
# <|message_model|>f<|content_invoke_tool_json|>{"name":"f","args":{"x":1}}<|end_message|>
# The fields describe the text after the header, which may omit the name.
INKLING = ToolCallFormat(
    start_markers=(),
    before_first_name='{ "name": "',
    after_name='", "args": ',
    after_arguments=f" }}{INKLING_END}",
    before_next_name='{ "name": "',
    sorts_arguments=True,
    message_headers=MessageHeaders(
        reasoning=INKLING_ROLE + INKLING_THINKING,
        preamble=INKLING_ROLE + INKLING_TEXT,
        answer=INKLING_ROLE + INKLING_TEXT,
        separator=INKLING_END,
    ),
)
# <|tool_call|>[{"name": "f", "arguments": {"x": 1}}]
_GRANITE = ToolCallFormat(
    start_markers=("<|tool_call|>", "<tool_call>"),
    before_first_name=' [ { "name": "',
    after_name='", "arguments": ',
    after_arguments=" }",
    before_next_name=', { "name": "',
    after_last_call=" ]",
)
# <tool_call><function=f><parameter=x>\n1\n</parameter></function></tool_call>
_QWEN_XML = ToolCallFormat(
    start_markers=("<tool_call>",),
    before_first_name="\n<function=",
    after_name=">",
    after_arguments="\n</function>\n</tool_call>",
    before_next_name="\n<tool_call>\n<function=",
    argument_delimiters=ArgumentDelimiters("<parameter=", ">", "</parameter>", has_optional_newlines=True),
    can_end_reasoning=True,
)
# Qwen3-Coder sometimes omits the first `<tool_call>`.
_QWEN_CODER_XML = replace(
    _QWEN_XML, start_markers=("<tool_call>\n<function=", "<tool_call><function=", "<function="), before_first_name=""
)
# <tool_call>f<arg_key>x</arg_key><arg_value>1</arg_value></tool_call>
_GLM = ToolCallFormat(
    start_markers=("<tool_call>",),
    after_arguments="\n</tool_call>",
    before_next_name="\n<tool_call>",
    argument_delimiters=ArgumentDelimiters("<arg_key>", "</arg_key><arg_value>", "</arg_value>"),
    can_end_reasoning=True,
)
# [TOOL_CALLS]f[ARGS]{"x": 1}, or [TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{"x": 1}
_MISTRAL = ToolCallFormat(
    start_markers=("[TOOL_CALLS]",),
    after_name="[ARGS]",
    before_next_name="[TOOL_CALLS]",
    can_end_reasoning=True,
    id_after_name=("[CALL_ID]", ""),
)
# [TOOL_CALLS][{"name": "f", "arguments": {"x": 1}, "id": "a1b2c3d4e"}]
_MISTRAL_JSON_LIST = replace(_GRANITE, start_markers=("[TOOL_CALLS]",), id_after_arguments=(' , "id": "', '"'))
_DEEPSEEK_R1 = ToolCallFormat(
    start_markers=(DEEPSEEK_CALLS_BEGIN,),
    before_first_name=f"{DEEPSEEK_CALL_BEGIN}function{DEEPSEEK_SEPARATOR}",
    after_name="\n```json\n",
    after_arguments=f"\n```{DEEPSEEK_CALL_END}",
    before_next_name=f"\n{DEEPSEEK_CALL_BEGIN}function{DEEPSEEK_SEPARATOR}",
    after_last_call=DEEPSEEK_CALLS_END,
)
_DEEPSEEK_V31 = ToolCallFormat(
    start_markers=(DEEPSEEK_CALLS_BEGIN,),
    before_first_name=DEEPSEEK_CALL_BEGIN,
    after_name=DEEPSEEK_SEPARATOR,
    after_arguments=DEEPSEEK_CALL_END,
    before_next_name=DEEPSEEK_CALL_BEGIN,
    after_last_call=DEEPSEEK_CALLS_END,
)
# With the `DSML` token omitted from each tag:
# <tool_calls><invoke name="f"><parameter name="x" string="false">1</parameter></invoke></tool_calls>
_DEEPSEEK_V4 = ToolCallFormat(
    start_markers=(f"<{DSML}tool_calls>",),
    before_first_name=f'\n<{DSML}invoke name="',
    after_name='">',
    after_arguments=f"\n</{DSML}invoke>",
    before_next_name=f'\n<{DSML}invoke name="',
    after_last_call=f"\n</{DSML}tool_calls>",
    argument_delimiters=ArgumentDelimiters(
        f'<{DSML}parameter name="', '" string="true">', f"</{DSML}parameter>", before_json_value='" string="false">'
    ),
    can_end_reasoning=True,
)
_DEEPSEEK_V32 = replace(
    _DEEPSEEK_V4, start_markers=(f"<{DSML}function_calls>",), after_last_call=f"\n</{DSML}function_calls>"
)
# {"name": "f", "parameters": {"x": 1}}
_LLAMA3 = ToolCallFormat(
    start_markers=('{"name":', '<|python_tag|>{"name":'),
    before_first_name=' "',
    after_name='", "parameters": ',
    after_arguments="}",
    is_only_at_start=True,
)

# Keyed by the substrings that a chat template must all contain. The first entry that matches is used.
_FORMATS_BY_TEMPLATE_SUBSTRINGS = {
    ("<|channel|>", "<|message|>"): HARMONY,
    (INKLING_CALL,): INKLING,
    (DSML, "function_calls"): _DEEPSEEK_V32,
    (DSML,): _DEEPSEEK_V4,
    ("<|tool_call>",): GEMMA,
    ("<arg_key>",): _GLM,
    ("<function=", "<parameter=", "<think>"): _QWEN_XML,
    ("<function=", "<parameter="): _QWEN_CODER_XML,
    ("<|tool_call|>",): _GRANITE,
    ("[TOOL_CALLS]", "[ARGS]"): _MISTRAL,
    ("[TOOL_CALLS]",): _MISTRAL_JSON_LIST,
    (DEEPSEEK_CALLS_BEGIN, "```json"): _DEEPSEEK_R1,
    (DEEPSEEK_CALLS_BEGIN,): _DEEPSEEK_V31,
    ("<|start_header_id|>", '"parameters"'): _LLAMA3,
}


def detect_tool_call_format(template_source: str) -> ToolCallFormat:
    """Return the format that a chat template writes, or `HERMES` if it shows no known one."""
    for substrings, call_format in _FORMATS_BY_TEMPLATE_SUBSTRINGS.items():
        if all(substring in template_source for substring in substrings):
            return call_format
    return HERMES


def split_whitespace_runs(text: str) -> list[str]:
    """Split a field of `ToolCallFormat` into runs of whitespace, which are optional, and runs of literal text."""
    return re.findall(r"\s+|\S+", text)
