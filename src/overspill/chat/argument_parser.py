"""Converts a tool call's arguments to JSON as they are generated, from JSON, XML-like tags, or Gemma's syntax."""

import contextlib
import json
import re
from collections.abc import Callable

from overspill.chat.json_schema import PYTHON_CONSTANTS, Schema, allows_type, get_type_name, list_alternatives
from overspill.chat.stream_scanner import Scan, StreamScanner
from overspill.chat.tool_call_formats import GEMMA, ArgumentDelimiters, ToolCallFormat
from overspill.chat.tool_signature import build_signature
from overspill.chat.tools import ToolSpec
from overspill.tokenizer.special_tokens import GEMMA_QUOTE

# In Gemma's syntax outside its strings. A JSON string is matched only to skip its contents.
_GEMMA_TOKEN_PATTERN = re.compile(
    r'''"(?:\\.|[^"\\])*"'''
    r"""|'(?P<quoted_key>[^']*)'"""
    r"""|(?<=[{,])\s*(?P<bare_key>[^\s{}\[\],:"'][^{}\[\],:"]*)(?=:)"""
    r"|(?P<constant>None)"
)


class ToolArgumentParser:
    """Reads arguments from `scanner`, and passes pieces of their JSON to `emit`. The grammar ensures valid syntax."""

    def __init__(self, scanner: StreamScanner, call_format: ToolCallFormat, emit: Callable[[str], None]) -> None:
        self._scanner = scanner
        self._call_format = call_format
        self._emit = emit

    def parse_arguments(self, tool: ToolSpec) -> Scan[bool]:
        """Parse one call's arguments, and return whether they are complete.

        Arguments that are not JSON end only at the format's `after_arguments`, so for them that is consumed too.
        """
        if self._call_format.argument_delimiters:
            return self._parse_tagged_arguments(self._call_format.argument_delimiters, tool)
        if self._call_format is GEMMA:
            return self._parse_gemma_arguments()
        return self.copy_json()

    def copy_json(self) -> Scan[bool]:
        """Emit one JSON object, array or string unchanged, and return whether it is complete."""
        scanner = self._scanner
        yield from scanner.skip_whitespace()
        depth = 0
        is_in_string = False
        is_escaped = False
        while True:
            for index, character in enumerate(scanner.buffer):
                if is_escaped:
                    is_escaped = False
                elif is_in_string:
                    is_escaped = character == "\\"
                    is_in_string = character != '"'
                else:
                    is_in_string = character == '"'
                    if character in "{[":
                        depth += 1
                    elif character in "}]":
                        depth -= 1
                if depth == 0 and not is_in_string:
                    self._emit(scanner.take_text(index + 1))
                    return True
            self._emit(scanner.take_text(len(scanner.buffer)))
            if scanner.is_finished:
                return False
            yield

    def _parse_tagged_arguments(self, delimiters: ArgumentDelimiters, tool: ToolSpec) -> Scan[bool]:
        """An argument that is repeated with the same value is dropped. With another value, its key occurs twice."""
        properties = build_signature(tool.parameters).properties
        value_markers = [marker for marker in (delimiters.before_value, delimiters.before_json_value) if marker]
        values_by_key: dict[str, str] = {}  # The latest value of each key, as JSON.
        self._emit("{")
        while (yield from self._scanner.consume_marker(delimiters.before_key)):
            key_pieces: list[str] = []
            value_marker = yield from self._scanner.stream_until(value_markers, key_pieces.append)
            if not value_marker:
                return False
            key = "".join(key_pieces)
            key_text = f"{', ' if values_by_key else ''}{json.dumps(key, ensure_ascii=False)}: "
            is_repeated = key in values_by_key
            if not is_repeated:
                self._emit(key_text)
            alternatives = list_alternatives(tool.parameters, properties.get(key, {}))
            recorder = _TextRecorder(None if is_repeated else self._emit)
            value_parser = ToolArgumentParser(self._scanner, self._call_format, recorder.write_text)
            yield from value_parser._parse_tagged_value(delimiters, value_marker, alternatives)
            value_text = "".join(recorder.pieces)
            if is_repeated and value_text != values_by_key[key]:
                self._emit(key_text + value_text)
            values_by_key[key] = value_text
        is_complete = yield from self._scanner.consume_literal(self._call_format.after_arguments)
        if is_complete:
            self._emit("}")
        return is_complete

    def _parse_tagged_value(
        self, delimiters: ArgumentDelimiters, value_marker: str, alternatives: list[Schema]
    ) -> Scan[None]:
        """A value has no quotes. Its type follows from `value_marker`, or from the schemas that it may match."""
        if delimiters.before_json_value:
            is_json = value_marker == delimiters.before_json_value
            is_string = not is_json
        else:
            is_json = not any(allows_type(schema, "string") for schema in alternatives)
            is_string = all(schema.get("type") == "string" for schema in alternatives)
        if is_string:
            yield from self._parse_raw_string(self._stream_tagged_text(delimiters, self._emit_escaped))
        elif is_json:
            yield from self._parse_json_value(delimiters.after_value)
        else:
            pieces: list[str] = []
            if (yield from self._stream_tagged_text(delimiters, pieces.append)):
                self._emit(_convert_ambiguous_value("".join(pieces), alternatives))

    def _stream_tagged_text(self, delimiters: ArgumentDelimiters, sink: Callable[[str], None]) -> Scan[str]:
        """Pass a value's text to `sink`, and return its end tag, or "" if it is truncated."""
        scanner = self._scanner
        inline_tag = delimiters.after_value
        if not delimiters.has_optional_newlines:
            return (yield from scanner.stream_until([inline_tag], sink))
        line_tag = f"\n{inline_tag}"
        if (yield from scanner.consume_prefix(line_tag)):  # An empty value may have only one newline.
            return line_tag
        yield from scanner.consume_prefix("\n")
        while (end_tag := (yield from scanner.stream_until([line_tag, inline_tag], sink))) == inline_tag:
            if (yield from scanner.peek_marker(self._call_format.tags_after_argument)):
                break
            sink(inline_tag)
        return end_tag

    def _parse_json_value(self, end_tag: str) -> Scan[None]:
        yield from self._scanner.skip_whitespace()
        if self._scanner.buffer.startswith(("{", "[", '"')):  # A string may contain `end_tag`.
            yield from self.copy_json()
        text = yield from self._scanner.read_until(end_tag)
        if text is not None:
            self._emit(PYTHON_CONSTANTS.get(text.strip(), text.strip()))

    def _parse_gemma_arguments(self) -> Scan[bool]:
        """Gemma writes JSON with unquoted keys, and with strings that are delimited by a token and have no escapes."""
        end_marker = self._call_format.after_arguments
        pieces = ["{"]  # The text since the last string. The opening brace was consumed as `after_name`.
        while marker := (yield from self._scanner.stream_until([GEMMA_QUOTE, end_marker], pieces.append)):
            text = _GEMMA_TOKEN_PATTERN.sub(_convert_gemma_token, "".join(pieces))
            if marker == end_marker:
                self._emit(text + "}")
                return True
            self._emit(text)
            pieces.clear()
            yield from self._parse_raw_string(self._scanner.stream_until([GEMMA_QUOTE], self._emit_escaped))
        return False

    def _parse_raw_string(self, scan_text: Scan[str]) -> Scan[None]:
        """Emit a JSON string. `scan_text` emits its contents, and returns its end marker unless it is truncated."""
        self._emit('"')
        if (yield from scan_text):
            self._emit('"')

    def _emit_escaped(self, text: str) -> None:
        self._emit(json.dumps(text, ensure_ascii=False)[1:-1])


class _TextRecorder:
    """Keeps the pieces of a text, and passes them to `sink` if there is one."""

    def __init__(self, sink: Callable[[str], None] | None) -> None:
        self.pieces: list[str] = []
        self._sink = sink

    def write_text(self, text: str) -> None:
        self.pieces.append(text)
        if self._sink:
            self._sink(text)


def _convert_gemma_token(match: re.Match[str]) -> str:
    """Return the JSON for a match of `_GEMMA_TOKEN_PATTERN`."""
    if match.lastgroup is None:
        return match[0]
    text = match[match.lastgroup]
    return PYTHON_CONSTANTS[text] if match.lastgroup == "constant" else json.dumps(text, ensure_ascii=False)


def _convert_ambiguous_value(text: str, alternatives: list[Schema]) -> str:
    """Return `text` as a JSON string, unless it is JSON of another type that one of `alternatives` allows."""
    json_text = PYTHON_CONSTANTS.get(text, text)
    with contextlib.suppress(ValueError, RecursionError):
        value = json.loads(json_text, parse_constant=int)  # `int` raises ValueError for NaN and Infinity.
        type_name = get_type_name(value)
        if type_name != "string" and any(allows_type(schema, type_name) for schema in alternatives):
            return json_text
    return json.dumps(text, ensure_ascii=False)
