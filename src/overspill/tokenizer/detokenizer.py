"""Decodes a request's output tokens incrementally, and ends the text at the first stop string."""

import codecs
from collections.abc import Sequence
from typing import Protocol

from overspill.tokenizer.surrogates import replace_surrogates
from overspill.tokenizer.tokenizer import Tokenizer

# The `surrogateescape` error handler turns each invalid byte into one of these code points.
_REPLACE_ESCAPED_BYTES = dict.fromkeys(range(0xDC80, 0xDD00), "\ufffd")


class TextParser(Protocol):
    """Receives the detokenizer's text, and can veto a stop string."""

    def feed_text(self, text: str) -> None:
        """Consume the next piece of emitted text."""

    def is_stop_allowed(self, stop_string: str) -> bool:
        """Return whether the output may end here, given that `stop_string` directly follows all the text fed so far."""


class IncrementalDetokenizer:
    """Converts one request's tokens to text. It buffers incomplete UTF-8, and text that may start a stop string.

    Attributes:
        stop_string: The stop string that has matched, if any. Nothing is emitted afterwards.
        decoded_char_count: The characters decoded so far, including those that are still buffered.
        emitted_char_count: The characters returned so far.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stop: Sequence[str] = (),
        *,
        is_continuation: bool = False,
        parser: TextParser | None = None,
    ) -> None:
        """
        Args:
            stop: One stop string or several. They also match the text of control tokens that are otherwise hidden.
            is_continuation: The output continues a raw prompt or an unfinished message. SentencePiece's leading space
                then separates two words, so it is kept.
            parser: Is fed all the emitted text, and decides whether a stop string applies where it occurs.
        """
        self.stop_string: str | None = None
        self.decoded_char_count = 0
        self.emitted_char_count = 0
        self._tokenizer = tokenizer
        stop_strings = [stop] if isinstance(stop, str) else stop
        self._stop_strings = [replace_surrogates(stop_string) for stop_string in stop_strings if stop_string]
        self._parser = parser
        self._buffer = ""  # Text that is decoded but not yet emitted.
        self._hidden_spans: list[tuple[int, int]] = []  # (start, end) in `_buffer` of each hidden control token.
        self._should_strip_space = tokenizer.adds_prefix_space and not tokenizer.is_byte_level and not is_continuation
        # As in `tokenizers`: byte-level decoding gives one U+FFFD per invalid sequence, and SentencePiece one per byte.
        error_handler = "replace" if tokenizer.is_byte_level else "surrogateescape"
        self._utf8_decoder = codecs.getincrementaldecoder("utf-8")(error_handler)

    @property
    def is_stopped(self) -> bool:
        return self.stop_string is not None

    def decode_token(self, token_id: int) -> str:
        """Add the next token, and return the text that can now be emitted."""
        if self.is_stopped:
            return ""
        if token_bytes := self._tokenizer.get_token_bytes(token_id):
            self._buffer_bytes(token_bytes, is_final=False)
        else:
            self._buffer_hidden_token(self._tokenizer.get_added_token_text(token_id))
        return self._scan_buffer(is_final=False)

    def finish(self) -> str:
        """Return the text that is still buffered, after the last token."""
        if self.is_stopped:
            return ""
        self._buffer_bytes(b"", is_final=True)
        return self._scan_buffer(is_final=True)

    def _buffer_bytes(self, data: bytes, *, is_final: bool) -> None:
        if self._should_strip_space and data:
            data = data.removeprefix(b" ")
            self._should_strip_space = False
        text = self._utf8_decoder.decode(data, is_final)
        self.decoded_char_count += len(text)
        self._buffer += text if self._tokenizer.is_byte_level else text.translate(_REPLACE_ESCAPED_BYTES)

    def _buffer_hidden_token(self, token_text: str) -> None:
        """Buffer a hidden token's text only if a stop string that starts at or before the token matches so far."""
        token_start = len(self._buffer)
        extended_buffer = self._buffer + token_text
        for stop_string in self._stop_strings:
            has_full_match = 0 <= extended_buffer.find(stop_string) <= token_start
            if has_full_match or find_partial_match(extended_buffer, stop_string) <= token_start:
                self._buffer = extended_buffer
                self._hidden_spans.append((token_start, len(extended_buffer)))
                return

    def _scan_buffer(self, *, is_final: bool) -> str:
        """Emit the buffer up to the first stop string that applies, or that later tokens could complete."""
        emitted_text = ""
        while self._stop_strings and (match := find_first_match(self._buffer, self._stop_strings)):
            match_start, stop_string = match
            starts_inside_token = any(start < match_start < end for start, end in self._hidden_spans)
            emitted_text += self._emit_text(match_start)  # The parser needs this text before it judges the match.
            if not starts_inside_token and (self._parser is None or self._parser.is_stop_allowed(stop_string)):
                self.stop_string = stop_string
                return emitted_text
            emitted_text += self._emit_text(1)  # Resume the search after the start of the rejected match.
        safe_length = len(self._buffer)
        if not is_final:
            for stop_string in self._stop_strings:
                safe_length = min(safe_length, find_partial_match(self._buffer, stop_string))
        return emitted_text + self._emit_text(safe_length)

    def _emit_text(self, length: int) -> str:
        """Remove `length` characters from the buffer, and return those that are not part of a hidden token."""
        text = self._buffer[:length]
        self._buffer = self._buffer[length:]
        if self._hidden_spans:
            for start, end in reversed(self._hidden_spans):
                text = text[: max(start, 0)] + text[end:]
            self._hidden_spans = [(start - length, end - length) for start, end in self._hidden_spans if end > length]
        self.emitted_char_count += len(text)
        if text and self._parser is not None:
            self._parser.feed_text(text)
        return text


def find_first_match(text: str, needles: Sequence[str]) -> tuple[int, str] | None:
    """Return the index and the value of the earliest of `needles` in `text`, or None if there is none."""
    matches = []
    for needle in needles:
        index = text.find(needle)
        if index >= 0:
            matches.append((index, needle))
    return min(matches, default=None)


def find_partial_match(text: str, needle: str) -> int:
    """Return the start of the longest suffix of `text` that is a prefix of `needle`, or `len(text)` if none is."""
    start = text.find(needle[0], max(0, len(text) - len(needle)))
    while start >= 0 and not needle.startswith(text[start:]):
        start = text.find(needle[0], start + 1)
    return start if start >= 0 else len(text)
