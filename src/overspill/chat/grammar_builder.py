"""Translates an `OutputFormat` into a grammar for llguidance. `grammar_rules` describes the dialect."""

import json

from overspill.chat.argument_grammar import GEMMA_VALUE_RULES, ArgumentGrammarBuilder
from overspill.chat.grammar_rules import (
    RuleSet,
    join_alternatives,
    join_literals,
    quote_literal,
    quote_with_optional_whitespace,
)
from overspill.chat.json_schema import Schema
from overspill.chat.output_format import OutputFormat
from overspill.chat.tool_call_formats import CALL_ID_PATTERN, GEMMA, HARMONY, INKLING
from overspill.chat.tools import ToolSpec
from overspill.tokenizer.special_tokens import INKLING_CALL, INKLING_END, INKLING_ROLE, INKLING_TEXT, INKLING_THINKING


def build_grammar(output_format: OutputFormat) -> str:
    """Return the grammar's text. Raise `InputError` if a schema is too large, or a strict tool cannot be enforced."""
    return _GrammarBuilder(output_format).build_grammar()


class _GrammarBuilder:
    """Each private method returns the expression for a part of the output, and adds the rules that it refers to."""

    def __init__(self, output_format: OutputFormat) -> None:
        self._format = output_format
        self._call_format = output_format.tool_call_format
        self._rules = RuleSet()

    def build_grammar(self) -> str:
        if self._call_format is HARMONY:
            start_expression = self._build_harmony_output()
        elif self._call_format is INKLING:
            start_expression = self._build_inkling_output()
        else:
            start_expression = self._build_output()
        grammar = self._rules.format_grammar(start_expression)
        return grammar + GEMMA_VALUE_RULES if self._call_format is GEMMA else grammar

    def _build_output(self) -> str:
        """Optional reasoning, and then the answer."""
        answer = self._rules.add_rule(self._build_answer())
        delimiters = self._format.reasoning_delimiters
        if delimiters is None:
            return answer
        reasoning_and_answer = self._build_reasoning_and_answer(delimiters.end, answer)
        if self._format.starts_in_reasoning:
            return reasoning_and_answer
        reasoning_start = self._build_leading_marker(quote_literal(delimiters.start))
        return join_alternatives([f"{reasoning_start} {reasoning_and_answer}", answer])

    def _build_reasoning_and_answer(self, end_delimiter: str, answer: str) -> str:
        """Reasoning and its end delimiter, and then `answer`. In some formats, a call's header also ends reasoning."""
        rules = self._rules
        text_to_end = f"(ANY {quote_literal(end_delimiter)})"
        closed_reasoning = f"{rules.add_lazy_rule(text_to_end)} {answer}"
        if not self._format.tools or not self._call_format.can_end_reasoning:
            return closed_reasoning
        text_to_marker = f"(ANY {join_literals(self._call_format.start_markers)})"
        non_header_text = self._build_non_header_text()
        text_to_last_marker = (
            f"{rules.add_lazy_rule(text_to_marker)} {rules.add_lazy_rule(f'{text_to_marker} & {non_header_text}')}*"
        )
        remaining_reasoning = rules.add_lazy_rule(f"{text_to_end} & {non_header_text}")
        return join_alternatives(
            [closed_reasoning, f"{text_to_last_marker} ({self._build_calls()} | {remaining_reasoning} {answer})"]
        )

    def _build_answer(self) -> str:
        """Everything after the reasoning: content, tool calls, or free text followed by tool calls."""
        json_schema = self._format.json_schema
        content = "ANY" if json_schema is None else f"WS? {self._build_json_content(json_schema)}"
        if not self._format.tools:
            return content
        calls = self._build_calls()
        start_markers = self._call_format.start_markers
        if self._format.requires_tool_call:
            return f"{self._build_leading_marker(join_literals(start_markers))} {calls}"
        if json_schema is None:
            return self._build_text_with_optional_calls(calls)
        if not self._call_format.is_only_at_start:
            return join_alternatives([f"{self._build_leading_marker(join_literals(start_markers))} {calls}", content])
        non_json_markers = [marker for marker in start_markers if not marker.startswith("{")]
        marked_calls = f"{self._build_leading_marker(join_literals(non_json_markers))} {calls}"
        return join_alternatives([marked_calls, self._build_llama_json_call(), content])

    def _build_leading_marker(self, marker: str) -> str:
        """The expression `marker` after optional whitespace. It is lazy, so that it takes priority over `ANY`."""
        return self._rules.add_lazy_rule(f"WS? {marker}")

    def _build_json_content(self, json_schema: Schema) -> str:
        return self._rules.add_json_rule(json_schema, is_strict=self._format.is_schema_strict)

    def _build_non_header_text(self) -> str:
        """Any text after a start marker, unless it starts with the header of a call to an available tool."""
        call_format = self._call_format
        before_name = quote_with_optional_whitespace(call_format.before_first_name)
        header = f"{before_name} {join_literals(self._format.tools)} {join_literals(call_format.name_terminators)}"
        return self._rules.add_terminal(f"ANY & ~({header} ANY)")

    def _build_text_with_optional_calls(self, calls: str) -> str:
        """Free text that may end in `calls`. A start marker alone is text, since a sentence may quote it.

        A call starts where a start marker is followed by the header of an available tool. At the start of the answer,
        a marker followed by anything like a call starts one too, so that the grammar corrects a malformed header.
        """
        rules = self._rules
        call_format = self._call_format
        marker = join_literals(call_format.start_markers)
        non_header_text = self._build_non_header_text()
        leading_marker = self._build_leading_marker(marker)
        if call_format.is_only_at_start:
            return join_alternatives(["ANY", f"{leading_marker} ({calls} | {non_header_text})"])

        call_like_start = join_literals(["{", "[", *call_format.before_first_name.split()[:1]])
        non_call_text = rules.add_terminal(f"{non_header_text} & ~((/[A-Za-z_]/ | WS? {call_like_start}) ANY)")
        # Each of these three matches text up to and including the next marker.
        text_to_first_marker = rules.add_lazy_rule(f"(ANY {marker}) & ~(WS? {marker})")
        text_after_leading_marker = rules.add_lazy_rule(f"(ANY {marker}) & {non_call_text}")
        text_to_next_marker = rules.add_lazy_rule(f"(ANY {marker}) & {non_header_text}")
        text_to_last_marker = (
            f"({text_to_first_marker} | {leading_marker} {text_after_leading_marker}) {text_to_next_marker}*"
        )
        return join_alternatives(
            [
                "ANY",
                f"{leading_marker} ({calls} | {non_call_text})",
                f"{text_to_last_marker} ({calls} | {non_header_text})",
            ]
        )

    def _build_calls(self) -> str:
        """One or more tool calls, without the start marker."""
        call_format = self._call_format
        further_calls = ""
        if self._format.allows_parallel_calls and call_format.before_next_name is not None:
            further_calls = f"{self._build_call(call_format.before_next_name)}*"
        ending = self._build_fixed_text(call_format.after_last_call) or "WS?"
        first_call = self._build_call(call_format.before_first_name)
        return self._rules.add_rule(f"{first_call} {further_calls} {ending}")

    def _build_call(self, before_name: str) -> str:
        """One call of any available tool."""
        call_format = self._call_format
        alternatives = []
        for name, tool in self._format.tools.items():
            header = self._build_text_with_id(before_name + name, call_format.id_after_name, call_format.after_name)
            alternatives.append(f"{header} {self._build_arguments(tool)}")
        ending = self._build_text_with_id("", call_format.id_after_arguments, call_format.after_arguments)
        return self._rules.add_rule(f"{join_alternatives(alternatives)} {ending}")

    def _build_llama_json_call(self) -> str:
        """A Llama 3 call without `<|python_tag|>`, which starts like JSON content.

        Its terminals end where JSON's do. A longer one would commit the greedy lexer to a call at the first key.
        """
        name_key = quote_literal('"name"')
        parameters_key = quote_literal('"parameters"')
        alternatives = [
            f'{quote_literal(json.dumps(name))} "," " "? {parameters_key} ":" " "? {self._build_arguments(tool)}'
            for name, tool in self._format.tools.items()
        ]
        return f'WS? "{{" {name_key} ":" " "? {join_alternatives(alternatives)} "}}"'

    def _build_harmony_output(self) -> str:
        """gpt-oss's output: any number of intermediate messages, and then a final message or one tool call."""
        rules = self._rules
        json_schema = self._format.json_schema
        # Commentary is parsed as content, so it is not allowed if the content must be JSON.
        channels = '("analysis" | "commentary")' if json_schema is None else '"analysis"'
        # gpt-oss-20b sometimes names the commentary channel before the one that it means.
        extra_channel = '("<|channel|>commentary" " to=assistant"?)?'
        intermediate_header = rules.add_terminal(f'{extra_channel} "<|channel|>" {channels} "<|message|>"')
        intermediate_body = rules.add_lazy_rule('ANY "<|end|>"')

        header_end = '((" " | " "? "<|constrain|>" " "?) /[A-Za-z]{1,16}/)? "<|message|>"'
        last_messages = []
        if not self._format.requires_tool_call:
            final_header = rules.add_terminal(f'{extra_channel} "<|channel|>final" {header_end}')
            content = "ANY" if json_schema is None else self._build_json_content(json_schema)
            last_messages.append(f"{final_header} {content}")
        channel = '"<|channel|>" ("commentary" | "analysis")'
        for name, tool in self._format.tools.items():
            recipient = quote_literal(f" to=functions.{name}")
            call_header = rules.add_terminal(f"({channel} {recipient} | {recipient} {channel}) {header_end}")
            last_messages.append(f"{call_header} {self._build_arguments(tool)}")
        return f'({intermediate_header} {intermediate_body} "<|start|>assistant")* {join_alternatives(last_messages)}'

    def _build_inkling_output(self) -> str:
        """Inkling's output: messages of reasoning or content, and then any tool calls, each as a message."""
        rules = self._rules
        json_schema = self._format.json_schema
        end_marker = quote_literal(INKLING_END)
        # If the content must be JSON, it is a single message, which comes last.
        free_types = [INKLING_THINKING, INKLING_TEXT] if json_schema is None else [INKLING_THINKING]
        free_header = rules.add_terminal(f"{quote_literal(INKLING_ROLE)} {join_literals(free_types)}")
        free_message = f"({free_header} {rules.add_lazy_rule(f'ANY {end_marker}')})"

        last_messages = []
        if not self._format.requires_tool_call:
            if json_schema is None:
                last_messages += [free_message, f"{free_header} ANY"]
            else:
                json_header = quote_literal(INKLING_ROLE + INKLING_TEXT)
                last_messages.append(f"{json_header} {self._build_json_content(json_schema)} {end_marker}?")
        calls = []
        for name, tool in self._format.tools.items():
            header = f"{quote_literal(INKLING_ROLE)} {quote_literal(name)}? {quote_literal(INKLING_CALL)}"
            before_arguments = quote_with_optional_whitespace(INKLING.before_first_name + name + INKLING.after_name)
            calls.append(f"{rules.add_terminal(f'{header} {before_arguments}')} {self._build_arguments(tool)}")
        if calls:
            call = rules.add_rule(f"{join_alternatives(calls)} {self._build_fixed_text(INKLING.after_arguments)}")
            last_messages.append(f"{call}+" if self._format.allows_parallel_calls else call)
        return f"{free_message}* {join_alternatives(last_messages)}"

    def _build_arguments(self, tool: ToolSpec) -> str:
        return ArgumentGrammarBuilder(self._rules, self._format, tool).build_arguments()

    def _build_text_with_id(self, prefix: str, id_delimiters: tuple[str, str] | None, suffix: str) -> str:
        """`prefix` and `suffix` as fixed text, with an optional call id between them if the format has one there."""
        if id_delimiters is None:
            return self._build_fixed_text(prefix + suffix)
        before_id, after_id = map(quote_with_optional_whitespace, id_delimiters)
        optional_id = f"({before_id} /{CALL_ID_PATTERN}/ {after_id})?"
        return self._rules.add_terminal(
            f"{quote_with_optional_whitespace(prefix)} {optional_id} {quote_with_optional_whitespace(suffix)}"
        )

    def _build_fixed_text(self, text: str) -> str:
        """A terminal for `text` with optional whitespace, or no expression at all if `text` is empty."""
        return self._rules.add_terminal(quote_with_optional_whitespace(text)) if text else ""
