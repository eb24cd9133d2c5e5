"""Lets a JSON string write any non-ASCII character as a Unicode escape, whatever constrains the string.

llguidance matches an `enum`, `pattern` or `format` only against literal characters. It would mask the escape that a
model started, and so force another character. The wrapper here gives llguidance each escape's decoded character.
"""

import json
import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Self

import numpy as np

from overspill.tokenizer.special_tokens import VISIBLE_CONTROL_TOKENS

if TYPE_CHECKING:
    from llguidance import LLMatcher

_HIGH_SURROGATE_ESCAPE = rb"\\u(?i:d[89ab][0-9a-f]{2})"
_ESCAPE_PATTERN = re.compile(
    rb"(?P<surrogate_pair>%s\\u(?i:d[c-f][0-9a-f]{2}))" % _HIGH_SURROGATE_ESCAPE
    + rb"|(?P<incomplete>(?:%s)?\\(?:u[0-9a-fA-F]{0,3})?\Z|%s\Z)" % (_HIGH_SURROGATE_ESCAPE, _HIGH_SURROGATE_ESCAPE)
    + rb"|(?P<non_ascii>\\u(?i:(?!00[0-7]|d[89a-f])[0-9a-f]{4}))"
    + rb"|\\\\"  # An escaped backslash does not start an escape.
)
_ESCAPE_PREFIX_LENGTH = len(r"\u")
_ESCAPE_LENGTH = len(r"\uXXXX")
# Ranges of UTF-16 code units, which are what an escape's digits give.
_NON_ASCII_UNITS = (range(0x80, 0xD800), range(0xE000, 0x10000))
_HIGH_SURROGATES = range(0xD800, 0xDC00)
_LOW_SURROGATES = range(0xDC00, 0xE000)
# DeepSeek's control tokens have the only non-ASCII characters that a grammar matches outside strings. The output parser
# needs them literal, so their escapes are not decoded.
_CONTROL_TOKEN_CHARACTERS = frozenset("".join(VISIBLE_CONTROL_TOKENS))


class UnicodeEscapeMatcher:
    """Wraps an `LLMatcher`, with the methods that `GrammarMatcher` calls.

    An incomplete escape is buffered. A token that extends it is allowed if the escape can still become a character that
    the grammar allows, or if the grammar allows its literal bytes, as in free text.
    """

    def __init__(
        self, matcher: "LLMatcher", get_token_bytes: Callable[[int], bytes], byte_token_ids: Mapping[int, int]
    ) -> None:
        """`byte_token_ids` maps a byte to the token that consists of only that byte."""
        self._matcher = matcher
        self._get_token_bytes = get_token_bytes
        self._byte_token_ids = byte_token_ids
        self._incomplete_escape = b""  # `matcher` has not consumed these bytes.

    def deep_copy(self) -> Self:
        clone = type(self)(self._matcher.deep_copy(), self._get_token_bytes, self._byte_token_ids)
        clone._incomplete_escape = self._incomplete_escape
        return clone

    def is_accepting(self) -> bool:
        return self._matcher.is_accepting() and self._allows_bytes(self._incomplete_escape)

    def is_stopped(self) -> bool:
        return self._matcher.is_stopped()

    def is_error(self) -> bool:
        return self._matcher.is_error()

    def get_error(self) -> str:
        return self._matcher.get_error()

    def validate_tokens(self, token_ids: list[int]) -> int:
        """Return 1 if the single token in `token_ids` is allowed, and otherwise 0."""
        (token_id,) = token_ids
        token_bytes = self._get_token_bytes(token_id)
        if not self._incomplete_escape and b"\\" not in token_bytes:
            return self._matcher.validate_tokens(token_ids)
        if not token_bytes:  # A hidden control token inside an escape.
            return 0
        decoded, incomplete_escape = _decode_escapes(self._incomplete_escape + token_bytes)
        if decoded == token_bytes and not self._incomplete_escape:
            return self._matcher.validate_tokens(token_ids)
        if self._allows_bytes(decoded + incomplete_escape):
            return 1
        completions = _find_completions(incomplete_escape)
        return int(any(self._allows_any_character(decoded, code_points) for code_points in completions))

    def consume_token(self, token_id: int) -> None:
        token_bytes = self._get_token_bytes(token_id)
        if not self._incomplete_escape and b"\\" not in token_bytes:
            self._matcher.consume_token(token_id)
            return
        decoded, self._incomplete_escape = _decode_escapes(self._incomplete_escape + token_bytes)
        if decoded == token_bytes:
            self._matcher.consume_token(token_id)
        elif decoded:
            self._matcher.consume_tokens([self._byte_token_ids[byte] for byte in decoded])

    def compute_bitmask(self) -> bytes:
        """Return one bit per token. Inside an escape, only single-byte tokens are set, which keeps this cheap."""
        bitmask = self._matcher.compute_bitmask()
        if not self._incomplete_escape:
            return bitmask
        mask = np.zeros(8 * len(bitmask), np.bool_)
        for token_id in self._byte_token_ids.values():
            mask[token_id] = self.validate_tokens([token_id])
        return np.packbits(mask, bitorder="little").tobytes()

    def _allows_bytes(self, data: bytes) -> bool:
        token_ids = [self._byte_token_ids[byte] for byte in data if byte in self._byte_token_ids]
        return not data or self._matcher.validate_tokens(token_ids) == len(data)

    def _allows_any_character(self, prefix: bytes, code_points: range) -> bool:
        """Return whether the grammar allows `prefix` followed by one of `code_points`.

        This bisects the range, and skips a part if the UTF-8 prefix that its characters share is not allowed.
        """
        first_character = chr(code_points[0])
        shared_bytes = _find_common_prefix(first_character.encode(), chr(code_points[-1]).encode())
        if not self._allows_bytes(prefix + shared_bytes):
            return False
        if len(code_points) == 1:
            return first_character not in _CONTROL_TOKEN_CHARACTERS
        middle = len(code_points) // 2
        return any(self._allows_any_character(prefix, half) for half in (code_points[:middle], code_points[middle:]))


def _decode_escapes(data: bytes) -> tuple[bytes, bytes]:
    """Replace the non-ASCII escapes in `data` by UTF-8. Return that, and separately any trailing incomplete escape."""
    incomplete_escape = b""

    def decode_escape(match: re.Match[bytes]) -> bytes:
        nonlocal incomplete_escape
        if match.lastgroup is None:  # An escaped backslash.
            return match[0]
        if match.lastgroup == "incomplete":
            incomplete_escape = match[0]
            return b""
        character: str = json.loads(b'"%s"' % match[0])
        return match[0] if character in _CONTROL_TOKEN_CHARACTERS else character.encode()

    decoded = _ESCAPE_PATTERN.sub(decode_escape, data)
    return decoded, incomplete_escape


def _find_completions(incomplete_escape: bytes) -> list[range]:
    """Return the ranges of non-ASCII code points whose escapes start with `incomplete_escape`."""
    if not incomplete_escape:
        return []
    first_units = _expand_hex_prefix(incomplete_escape[_ESCAPE_PREFIX_LENGTH:_ESCAPE_LENGTH])
    second_units = _expand_hex_prefix(incomplete_escape[_ESCAPE_LENGTH + _ESCAPE_PREFIX_LENGTH :])
    completions = [_intersect_ranges(first_units, units) for units in _NON_ASCII_UNITS]
    high_units = _intersect_ranges(first_units, _HIGH_SURROGATES)
    low_units = _intersect_ranges(second_units, _LOW_SURROGATES)
    if high_units and low_units:
        first_code_point = _join_surrogates(high_units[0], low_units[0])
        last_code_point = _join_surrogates(high_units[-1], low_units[-1])
        completions.append(range(first_code_point, last_code_point + 1))
    return [code_points for code_points in completions if code_points]


def _expand_hex_prefix(digits: bytes) -> range:
    """Return the values of the four-digit hexadecimal numbers that start with `digits`."""
    return range(int(digits.ljust(4, b"0"), 16), int(digits.ljust(4, b"f"), 16) + 1)


def _find_common_prefix(left: bytes, right: bytes) -> bytes:
    for index, (left_byte, right_byte) in enumerate(zip(left, right, strict=False)):
        if left_byte != right_byte:
            return left[:index]
    return min(left, right, key=len)


def _intersect_ranges(left: range, right: range) -> range:
    return range(max(left.start, right.start), min(left.stop, right.stop))


def _join_surrogates(high_unit: int, low_unit: int) -> int:
    return 0x10000 + (high_unit - _HIGH_SURROGATES.start) * len(_LOW_SURROGATES) + low_unit - _LOW_SURROGATES.start
