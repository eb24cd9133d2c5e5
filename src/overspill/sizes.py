"""Parses and formats byte sizes and integer ranges, and rounds integers."""

import re

from overspill.errors import InputError

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30
FLOAT32_BYTES = 4
INT32_BYTES = 4

_SIZE_PATTERN = re.compile(
    r"(?P<number>[0-9]{1,20}(?:\.[0-9]*)?|\.[0-9]+)\s*(?:(?P<percent>%)|(?P<prefix>[kmgt])(?P<suffix>ib?|b)?|b)?",
    re.IGNORECASE,
)
_RANGE_PATTERN = re.compile(r"\s*(?P<first>[0-9]{1,9})\s*(?:-\s*(?P<last>[0-9]{1,9})\s*)?")
_PREFIX_EXPONENTS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


def parse_size(size: str | int, total_bytes: int) -> int:
    """Convert a size such as `1400MiB`, `1.5 GB`, `8g` or `50%` to bytes.

    A percentage is relative to `total_bytes`. `GB` is decimal. `GiB`, `Gi` and `g` are binary.
    """
    text = str(size).strip()
    match = _SIZE_PATTERN.fullmatch(text)
    if not match:
        reason = ", since a comma could mark decimals or thousands" if re.search(r"\d,\d", text) else ""
        raise InputError(f"{size!r:.60} is not a size{reason}: write it like 1400MiB, 1.5GB, 8g or 50%")
    number, percent_sign, prefix, suffix = match.groups(default="")
    value = float(number)
    if isinstance(size, str) and text == number and 0 < value < KIB:  # So few bytes imply a forgotten unit.
        raise InputError(f"{size!r} has no unit: write it like {number}MiB, {number}GiB or 25%")
    if percent_sign:
        if value > 100:
            raise InputError(f"{size!r} is more than the total: use 100% or less")
        return int(total_bytes * value / 100)
    base = 1000 if suffix.lower() == "b" else 1024
    return int(value * base ** _PREFIX_EXPONENTS[prefix.lower()])


def format_size(size_bytes: int) -> str:
    """Return a short, rounded form of `size_bytes` that `parse_size` accepts."""
    if size_bytes >= 10 * GIB:
        return f"{size_bytes / GIB:.1f} GiB"
    if size_bytes >= MIB:
        return f"{size_bytes / MIB:.0f} MiB"
    if size_bytes >= KIB:
        return f"{size_bytes / KIB:.0f} KiB"
    return f"{size_bytes} B"


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def parse_range(text: str) -> tuple[int, int] | None:
    """Return the inclusive bounds of `4-7` or of `4`, or None if `text` has neither form."""
    match = _RANGE_PATTERN.fullmatch(text)
    if not match:
        return None
    return int(match["first"]), int(match["last"] or match["first"])
