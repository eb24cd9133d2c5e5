"""Stores a reply's output in flat arrays, so that unread deltas cost no memory beyond the output itself."""

from array import array
from collections.abc import Iterator
from typing import get_args

from overspill.chat.output_parser import OutputSegment, SegmentType
from overspill.engine.outputs import OutputDelta, SampledToken

_SEGMENT_TYPES: tuple[SegmentType, ...] = get_args(SegmentType)
_BOUNDS_PER_DELTA = 3
_BYTES_PER_TOKEN = 160  # The arrays' entries, and the two lists of a `Reply`.
_BYTES_PER_TOP_LOGPROB = 14
_TEXT_COPY_COUNT = 8  # The text and its segments: here, in a `Reply`, and escaped in a response.


def estimate_output_bytes(token_count: int, top_logprob_count: int, text_bytes: int) -> int:
    """Return an upper bound on the memory of a reply's output. `top_logprob_count` is the total over all tokens."""
    return token_count * _BYTES_PER_TOKEN + top_logprob_count * _BYTES_PER_TOP_LOGPROB + text_bytes * _TEXT_COPY_COUNT


class OutputLog:
    """An append-only log of tokens, text and parsed segments, divided into deltas.

    One thread may write while one other thread reads, without a lock: a delta's bounds are appended after its data.

    A token becomes visible when the first character of its text is emitted. That can be later than it is sampled,
    because the detokenizer holds back incomplete UTF-8 sequences and possible prefixes of stop strings.
    """

    def __init__(self) -> None:
        self.logprobs = array("d")
        self._token_ids = array("i")
        self._text_offsets = array("q")  # The character offset at which each token's text starts.
        self._top_token_ids = array("i")
        self._top_logprobs = array("d")
        self._top_bounds = array("q", [0])  # Token i has the top entries from bound i up to bound i + 1.
        self._text = bytearray()  # UTF-8.
        self._segment_text = bytearray()
        self._segment_types = bytearray()  # Indices into `_SEGMENT_TYPES`.
        self._segment_bounds = array("q", [0])  # Segment i has the bytes from bound i up to bound i + 1.
        # The totals at the start and after each delta: text bytes, segment count, visible token count.
        self._delta_bounds = array("q", [0, 0, 0])
        self._read_delta_count = 0

    @property
    def size_bytes(self) -> int:
        return estimate_output_bytes(len(self.logprobs), len(self._top_logprobs), len(self._text))

    @property
    def text_bytes(self) -> int:
        return len(self._text)

    @property
    def delta_count(self) -> int:
        return len(self._delta_bounds) // _BOUNDS_PER_DELTA - 1

    @property
    def has_unread(self) -> bool:
        return self._read_delta_count < self.delta_count

    @property
    def _visible_token_count(self) -> int:
        return self._delta_bounds[-1]

    def append_token(self, token: SampledToken, text_offset: int) -> None:
        """Record a token whose text starts at the character offset `text_offset`."""
        self._token_ids.append(token.token_id)
        self._text_offsets.append(text_offset)
        self._top_token_ids.extend(token.top_logprobs)
        self._top_logprobs.extend(token.top_logprobs.values())
        self._top_bounds.append(len(self._top_logprobs))
        self.logprobs.append(token.logprob)

    def count_visible_tokens(self, visible_char_count: int) -> int:
        """Return the number of tokens whose text starts within the first `visible_char_count` characters."""
        count = self._visible_token_count
        while count < len(self._text_offsets) and self._text_offsets[count] < visible_char_count:
            count += 1
        return count

    def append_delta(self, text: str, segments: list[OutputSegment], visible_token_count: int) -> bool:
        """Record a delta and return True, or return False if it is empty.

        The first delta is recorded even if it is empty, since it tells the reader that prefill has ended.
        """
        is_empty = not text and not segments and visible_token_count == self._visible_token_count
        if is_empty and self.delta_count:
            return False
        self._text += text.encode()
        for segment in segments:
            self._segment_text += segment.text.encode(errors="surrogatepass")
            self._segment_types.append(_SEGMENT_TYPES.index(segment.type))
            self._segment_bounds.append(len(self._segment_text))
        self._delta_bounds.extend((len(self._text), len(self._segment_types), visible_token_count))
        return True

    def read_delta(self) -> OutputDelta:
        """Return the next unread delta. `has_unread` must be true."""
        text_start, segment_start, token_start = self._get_bounds(self._read_delta_count)
        self._read_delta_count += 1
        text_stop, segment_stop, token_stop = self._get_bounds(self._read_delta_count)
        return OutputDelta(
            text=self._text[text_start:text_stop].decode(),
            segments=[self._get_segment(index) for index in range(segment_start, segment_stop)],
            tokens=[self._get_offset_and_token(index) for index in range(token_start, token_stop)],
        )

    def get_text(self) -> str:
        return self._text.decode()

    def get_top_logprobs(self) -> list[dict[int, float]]:
        """Return each token's top log-probabilities, or an empty list if none were requested."""
        if not self._top_logprobs:
            return []
        return [self._get_token_top_logprobs(index) for index in range(len(self.logprobs))]

    def iterate_segments(self) -> Iterator[OutputSegment]:
        return map(self._get_segment, range(len(self._segment_types)))

    def iterate_visible_tokens(self) -> Iterator[tuple[int, SampledToken]]:
        """Yield (character offset, token) for each visible token."""
        return map(self._get_offset_and_token, range(self._visible_token_count))

    def _get_bounds(self, delta_count: int) -> "array[int]":
        start = delta_count * _BOUNDS_PER_DELTA
        return self._delta_bounds[start : start + _BOUNDS_PER_DELTA]

    def _get_segment(self, index: int) -> OutputSegment:
        encoded_text = self._segment_text[self._segment_bounds[index] : self._segment_bounds[index + 1]]
        return OutputSegment(_SEGMENT_TYPES[self._segment_types[index]], encoded_text.decode(errors="surrogatepass"))

    def _get_token_top_logprobs(self, index: int) -> dict[int, float]:
        entries = slice(self._top_bounds[index], self._top_bounds[index + 1])
        return dict(zip(self._top_token_ids[entries], self._top_logprobs[entries], strict=True))

    def _get_offset_and_token(self, index: int) -> tuple[int, SampledToken]:
        token = SampledToken(self._token_ids[index], self.logprobs[index], self._get_token_top_logprobs(index))
        return self._text_offsets[index], token
