"""A scanner for text that arrives in pieces, on which the output parsers are built."""

import re
from collections.abc import Callable, Generator, Sequence

from overspill.chat.tool_call_formats import WHITESPACE_PATTERN
from overspill.tokenizer.detokenizer import find_first_match, find_partial_match

LEADING_WHITESPACE_PATTERN = re.compile(rf"\A{WHITESPACE_PATTERN}")

# A generator that yields whenever it needs more text, and finally returns a `Result`. Call it with `yield from`.
type Scan[Result] = Generator[None, None, Result]


class StreamScanner:
    """Reads from a buffer that its owner appends to. Results do not depend on how the text is split into pieces."""

    def __init__(self) -> None:
        self.buffer = ""  # The text that has arrived and is not yet consumed.
        self.is_finished = False  # No more text will arrive.

    def take_text(self, length: int) -> str:
        """Consume and return the first `length` buffered characters."""
        text = self.buffer[:length]
        self.buffer = self.buffer[length:]
        return text

    def stream_until(self, markers: Sequence[str], sink: Callable[[str], None]) -> Scan[str]:
        """Pass the text before the first of `markers` to `sink` as it arrives, and consume that marker.

        Return the marker, or "" if the text ends first.
        """
        while True:
            if match := find_first_match(self.buffer, markers):
                marker_start, marker = match
                text = self.take_text(marker_start)
                self.take_text(len(marker))
                sink(text)
                return marker
            if self.is_finished:
                sink(self.take_text(len(self.buffer)))
                return ""
            # Keep the end of the buffer if it may be the start of a marker.
            safe_length = len(self.buffer)
            for marker in markers:
                safe_length = min(safe_length, find_partial_match(self.buffer, marker))
            sink(self.take_text(safe_length))
            yield

    def read_until(self, marker: str) -> Scan[str | None]:
        """Consume the text up to and including `marker`. Return the text before it, or None if the text ends first."""
        pieces: list[str] = []
        matched_marker = yield from self.stream_until([marker], pieces.append)
        return "".join(pieces) if matched_marker else None

    def consume_marker(self, *markers: str) -> Scan[bool]:
        """If one of `markers` follows any whitespace, consume both and return True. Otherwise consume nothing."""
        while True:
            text = self.buffer.lstrip()
            for marker in markers:
                if text.startswith(marker):
                    self.buffer = text[len(marker) :]
                    return True
            if self.is_finished or not any(marker.startswith(text) for marker in markers):
                return False
            yield

    def peek_marker(self, markers: Sequence[str]) -> Scan[bool]:
        """Return whether one of `markers` follows the grammar's optional whitespace. This consumes nothing."""
        while True:
            text = LEADING_WHITESPACE_PATTERN.sub("", self.buffer)
            if text.startswith(tuple(markers)):
                return True
            if self.is_finished or not any(marker.startswith(text) for marker in markers):
                return False
            yield

    def consume_prefix(self, prefix: str) -> Scan[bool]:
        """If the text starts with exactly `prefix`, consume it and return True. Otherwise consume nothing."""
        while len(self.buffer) < len(prefix) and prefix.startswith(self.buffer) and not self.is_finished:
            yield
        has_prefix = self.buffer.startswith(prefix)
        self.buffer = self.buffer.removeprefix(prefix)
        return has_prefix

    def consume_literal(self, literal: str) -> Scan[bool]:
        """Consume `literal`, whose whitespace is optional, and return whether all of it was there."""
        for word in literal.split():
            if not (yield from self.consume_marker(word)):
                return False
        return True

    def skip_whitespace(self) -> Scan[None]:
        """Consume whitespace until another character arrives or the text ends."""
        self.buffer = self.buffer.lstrip()
        while not self.buffer and not self.is_finished:
            yield
            self.buffer = self.buffer.lstrip()
