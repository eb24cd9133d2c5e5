"""Repairs text that UTF-8 cannot encode. A client that truncates a UTF-16 string can send half of a surrogate pair."""

import re

_SURROGATE_PATTERN = re.compile("[\ud800-\udfff]")


def replace_surrogates(text: str) -> str:
    """Return `text` with U+FFFD in place of each surrogate code point. The length is unchanged."""
    return text if text.isascii() else _SURROGATE_PATTERN.sub("\ufffd", text)
