"""Splits a request's output text into reasoning, content and tool calls, as it is generated."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Literal, NamedTuple

from overspill.chat.argument_parser import ToolArgumentParser
from overspill.chat.output_format import OutputFormat
from overspill.chat.reasoning import GEMMA_CHANNEL_START, GEMMA_DELIMITERS
from overspill.chat.stream_scanner import LEADING_WHITESPACE_PATTERN, Scan, StreamScanner
from overspill.chat.tool_call_formats import CALL_ID_CHARACTERS, GEMMA, HARMONY, INKLING, split_whitespace_runs
from overspill.chat.tools import TOOL_NAME_PATTERN
from overspill.tokenizer.detokenizer import find_first_match
from overspill.tokenizer.special_tokens import INKLING_CALL, INKLING_END, INKLING_ROLE, INKLING_TEXT, INKLING_THINKING

# A `name` segment starts a tool call, and the `arguments` segments after it concatenate to that call's JSON.
SegmentType = Literal["content", "reasoning", "name", "arguments"]

_HARMONY_RECIPIENT_PATTERN = re.compile(rf"to=functions\.({TOOL_NAME_PATTERN.pattern})")
_HARMONY_BUILTIN_RECIPIENT_PATTERN = re.compile(r"to=(?!assistant|functions\.)")
_HARMONY_HEADER_END = "<|message|>"


class OutputSegment(NamedTuple):
    type: SegmentType
    text: str


class OutputParser:
    """A streaming parser for one request, which implements the detokenizer's `TextParser`.

    The result does not depend on how the text is split into pieces. The parser assumes that tool calls are well formed
    or truncated, which the grammar from `grammar_builder` guarantees. It is written as one generator, which suspends
    whenever it needs more text.

    Attributes:
        has_complete_tool_call: Whether there has been a tool call, and the latest one is complete.
    """

    def __init__(self, output_format: OutputFormat) -> None:
        self.has_complete_tool_call = False
        self._format = output_format
        self._call_format = output_format.tool_call_format
        self._scanner = StreamScanner()
        self._segments: list[OutputSegment] = []
        self._emit_content = partial(self._emit_segment, "content")
        emit_arguments = partial(self._emit_segment, "arguments")
        self._argument_parser = ToolArgumentParser(self._scanner, self._call_format, emit_arguments)
        self._is_in_structured_text = False  # In a tool call or JSON content, which a stop string would leave invalid.
        self._is_after_start_marker = False  # The buffer follows a start marker, and may still become a call's header.
        if self._call_format is HARMONY:
            self._parse = self._parse_harmony()
        elif self._call_format is INKLING:
            self._parse = self._parse_inkling()
        else:
            self._parse = self._parse_output()
        next(self._parse, None)  # Sets the state for a stop string at the very start.

    def feed_text(self, text: str) -> None:
        self._scanner.buffer += text
        next(self._parse, None)

    def finish(self) -> None:
        """Parse the text that is still buffered, after the last piece."""
        self._scanner.is_finished = True
        next(self._parse, None)

    def take_segments(self) -> list[OutputSegment]:
        """Return the segments that were parsed since the previous call."""
        segments = self._segments
        self._segments = []
        return segments

    def is_stop_allowed(self, stop_string: str) -> bool:
        """Return whether the output may end at a `stop_string` that directly follows all the text fed so far."""
        if self._is_in_structured_text:
            return False
        if self._is_after_start_marker:
            return self._match_call_header(self._scanner.buffer + stop_string) is False
        return True

    def _parse_output(self) -> Scan[None]:
        """Parse optional reasoning, and then content, tool calls, or content followed by tool calls."""
        scanner = self._scanner
        delimiters = self._format.reasoning_delimiters
        has_reasoning = False
        has_call = False
        if delimiters and (self._format.starts_in_reasoning or (yield from scanner.consume_marker(delimiters.start))):
            has_reasoning = True
            has_call = yield from self._parse_reasoning(delimiters.end)
        if has_call or (yield from self._parse_answer(has_reasoning=has_reasoning)):
            yield from self._parse_calls()

    def _parse_reasoning(self, end_delimiter: str) -> Scan[bool]:
        """Parse reasoning after its start delimiter, and return whether a call ends it in place of `end_delimiter`."""
        if not self._format.is_continuation:
            yield from self._scanner.skip_whitespace()
        start_markers = self._get_start_markers() if self._call_format.can_end_reasoning else ()
        return (yield from self._stream_text("reasoning", start_markers, [end_delimiter])) in start_markers

    def _parse_answer(self, *, has_reasoning: bool) -> Scan[bool]:
        """Parse the content after the reasoning, and return whether a call follows it."""
        scanner = self._scanner
        is_structured = self._format.json_schema is not None or self._format.requires_tool_call
        self._is_in_structured_text = is_structured
        if has_reasoning or (is_structured and not self._format.prefill):
            yield from scanner.skip_whitespace()

        start_markers = () if is_structured and self._format.prefill else self._get_start_markers()
        if start_markers and self._call_format.is_only_at_start:  # JSON content may begin with Llama 3's marker too.
            if (yield from self._parse_leading_marker(start_markers)):
                return True
        elif not is_structured:
            return (yield from self._parse_free_text(start_markers))
        elif start_markers and (yield from scanner.consume_marker(*start_markers)):
            return True
        yield from scanner.stream_until((), self._emit_content)
        return False

    def _parse_leading_marker(self, start_markers: tuple[str, ...]) -> Scan[bool]:
        """Return whether the answer starts with a call. A start marker without a call's header is content."""
        scanner = self._scanner
        while not scanner.is_finished and any(marker.startswith(scanner.buffer.lstrip()) for marker in start_markers):
            yield
        text = scanner.buffer.lstrip()
        marker = next((marker for marker in start_markers if text.startswith(marker)), None)
        if marker is None:
            return False
        marker_text = scanner.take_text(len(scanner.buffer) - len(text) + len(marker))
        has_call = yield from self._peek_call_header()
        if not has_call:
            self._emit_content(marker_text)
        return has_call

    def _parse_free_text(self, start_markers: tuple[str, ...]) -> Scan[bool]:
        """Parse unconstrained content, and return whether a call follows it.

        Gemma may open its thought channel again inside the content, or write a channel token without its partner.
        """
        channel_markers = (GEMMA_CHANNEL_START, GEMMA_DELIMITERS.end) if self._call_format is GEMMA else ()
        channel_name = GEMMA_DELIMITERS.start.removeprefix(GEMMA_CHANNEL_START)
        while (marker := (yield from self._stream_text("content", start_markers, channel_markers))) in channel_markers:
            opens_reasoning = marker == GEMMA_CHANNEL_START and (yield from self._scanner.consume_prefix(channel_name))
            if opens_reasoning and (yield from self._parse_reasoning(GEMMA_DELIMITERS.end)):
                return True
        return marker in start_markers

    def _get_start_markers(self) -> tuple[str, ...]:
        return self._call_format.start_markers if self._format.tools else ()

    def _stream_text(
        self, segment_type: SegmentType, start_markers: Sequence[str], end_markers: Sequence[str]
    ) -> Scan[str]:
        """Emit text up to one of `end_markers`, or one of `start_markers` that a call's header follows.

        Return that marker, or "" if the text ends first. Whitespace is dropped before a call and after reasoning.
        """
        can_drop_whitespace = bool(start_markers) or segment_type == "reasoning"
        pending_whitespace = ""

        def emit_text(text: str) -> None:
            nonlocal pending_whitespace
            stripped_text = text.rstrip() if can_drop_whitespace else text
            if stripped_text:
                self._emit_segment(segment_type, pending_whitespace + stripped_text)
                pending_whitespace = ""
            pending_whitespace += text[len(stripped_text) :]

        markers = [*start_markers, *end_markers]
        while (marker := (yield from self._scanner.stream_until(markers, emit_text))) in start_markers:
            if (yield from self._peek_call_header()):
                return marker
            emit_text(marker)
        if not marker or segment_type != "reasoning":
            self._emit_segment(segment_type, pending_whitespace)
        return marker

    def _peek_call_header(self) -> Scan[bool]:
        """After a start marker, wait until it is known whether a call follows. This consumes nothing."""
        self._is_after_start_marker = True
        is_header = self._match_call_header(self._scanner.buffer)
        while is_header is None and not self._scanner.is_finished:
            yield
            is_header = self._match_call_header(self._scanner.buffer)
        self._is_after_start_marker = False
        return bool(is_header)

    def _match_call_header(self, text: str) -> bool | None:
        """Return whether `text` starts with the header of a call to an available tool, or None if it is too short.

        A header is the format's `before_first_name`, the tool's name, and a character that ends the name.
        """
        for expected in split_whitespace_runs(self._call_format.before_first_name):
            if expected.isspace():
                text = LEADING_WHITESPACE_PATTERN.sub("", text)
            elif text.startswith(expected):
                text = text[len(expected) :]
            else:
                return None if expected.startswith(text) else False
        if not text:
            return None
        name_match = TOOL_NAME_PATTERN.match(text)
        if name_match is None:
            return False
        if name_match.end() == len(text):
            return None
        return name_match[0] in self._format.tools and text[name_match.end()] in self._call_format.name_terminators

    def _parse_calls(self) -> Scan[None]:
        """Parse the calls after the start marker. Any text after them is ignored."""
        before_name: str | None = self._call_format.before_first_name
        while before_name is not None and (yield from self._scanner.consume_literal(before_name)):
            self._is_in_structured_text = True
            self.has_complete_tool_call = False
            self.has_complete_tool_call = yield from self._parse_call()
            self._is_in_structured_text = not self.has_complete_tool_call
            if self.has_complete_tool_call and self._call_format.has_json_arguments:
                yield from self._skip_call_id(self._call_format.id_after_arguments)
                yield from self._scanner.consume_literal(self._call_format.after_arguments)
            before_name = self._call_format.before_next_name

    def _parse_call(self) -> Scan[bool]:
        """Parse a tool's name and its arguments, and return whether they are complete."""
        scanner = self._scanner
        while not scanner.buffer or TOOL_NAME_PATTERN.fullmatch(scanner.buffer):
            yield  # A name is emitted only once the character after it shows that it is complete.
        name_match = TOOL_NAME_PATTERN.match(scanner.buffer)
        if name_match is None or name_match[0] not in self._format.tools:
            return False
        name = scanner.take_text(name_match.end())
        self._emit_segment("name", name)
        yield from self._skip_call_id(self._call_format.id_after_name)
        if not (yield from scanner.consume_literal(self._call_format.after_name)):
            return False
        return (yield from self._argument_parser.parse_arguments(self._format.tools[name]))

    def _skip_call_id(self, id_delimiters: tuple[str, str] | None) -> Scan[None]:
        """Consume an id that the model wrote, if there is one. The request assigns its own."""
        if id_delimiters is None:
            return
        before_id, after_id = id_delimiters
        if (yield from self._scanner.consume_literal(before_id)):
            while not self._scanner.is_finished and not self._scanner.buffer.lstrip(CALL_ID_CHARACTERS):
                yield
            self._scanner.buffer = self._scanner.buffer.lstrip(CALL_ID_CHARACTERS)
            yield from self._scanner.consume_literal(after_id)

    def _parse_harmony(self) -> Scan[None]:
        """Parse gpt-oss's messages. Each has a header with its channel and, for a tool call, its recipient."""
        scanner = self._scanner
        prefilled_header, header_end, _ = self._format.prefill.partition(_HARMONY_HEADER_END)
        scanner.buffer = prefilled_header + header_end
        while header := (yield from scanner.read_until(_HARMONY_HEADER_END)):
            recipient = _HARMONY_RECIPIENT_PATTERN.search(header)
            if recipient and self._format.tools:
                self._emit_segment("name", recipient[1])
                self._is_in_structured_text = True
                self.has_complete_tool_call = yield from self._argument_parser.copy_json()
                self._is_in_structured_text = False
            elif _HARMONY_BUILTIN_RECIPIENT_PATTERN.search(
                header
            ):  # A call to a tool such as `python`, which is absent.
                yield from scanner.read_until("<|end|>")
            else:
                is_final = "final" in header
                self._is_in_structured_text = is_final and self._format.json_schema is not None
                segment_type: SegmentType = "reasoning" if "analysis" in header else "content"
                end_markers = () if is_final else ("<|end|>",)
                yield from scanner.stream_until(end_markers, partial(self._emit_segment, segment_type))

    def _parse_inkling(self) -> Scan[None]:
        """Parse Inkling's messages. The token that ends a header gives the message's type."""
        scanner = self._scanner
        message_types = (INKLING_THINKING, INKLING_TEXT, INKLING_CALL)
        if prefilled_type := find_first_match(self._format.prefill, message_types):
            scanner.buffer = prefilled_type[1]
        header_pieces: list[str] = []
        while message_type := (yield from scanner.stream_until([*message_types, INKLING_END], header_pieces.append)):
            if message_type == INKLING_END:  # The message has a type that is not known, whose token is hidden.
                self._emit_content("".join(header_pieces).removeprefix(INKLING_ROLE))
            elif message_type == INKLING_CALL and self._format.tools:
                self._is_in_structured_text = True
                self.has_complete_tool_call = False
                yield from scanner.consume_literal(INKLING.before_first_name)
                self.has_complete_tool_call = yield from self._parse_call()
                self._is_in_structured_text = False
                yield from scanner.read_until(INKLING_END)
            elif message_type != INKLING_THINKING and self._format.json_schema is not None:
                yield from self._parse_inkling_json()
            else:
                segment_type: SegmentType = "reasoning" if message_type == INKLING_THINKING else "content"
                yield from scanner.stream_until([INKLING_END], partial(self._emit_segment, segment_type))
            header_pieces.clear()

    def _parse_inkling_json(self) -> Scan[None]:
        """JSON content is the last message, so an end marker with text after it is part of a string."""
        scanner = self._scanner
        self._is_in_structured_text = True
        while (yield from scanner.stream_until([INKLING_END], self._emit_content)):
            while not scanner.buffer and not scanner.is_finished:
                yield
            if scanner.buffer:
                self._emit_content(INKLING_END)

    def _emit_segment(self, segment_type: SegmentType, text: str) -> None:
        if text:
            self._segments.append(OutputSegment(segment_type, text))
