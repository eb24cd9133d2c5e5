"""Parsing of byte sizes."""

import pytest

from overspill.errors import InputError
from overspill.sizes import GIB, MIB, parse_size

TOTAL_BYTES = 1000


@pytest.mark.parametrize(
    ("size", "expected_bytes"),
    [("1400MiB", 1400 * MIB), ("1.5 GB", 15 * 10**8), ("8g", 8 * GIB), (" 2Gi ", 2 * GIB), ("50%", 500), (77, 77)],
)
def test_parse_size_accepts_units_and_percentages(size, expected_bytes):
    assert parse_size(size, TOTAL_BYTES) == expected_bytes


@pytest.mark.parametrize(
    ("size", "expected_bytes"), [("0", 0), ("8B", 8), ("1048576", MIB), ("8\N{NO-BREAK SPACE}GB", 8 * 10**9)]
)
def test_parse_size_accepts_plain_bytes_and_unicode_spaces(size, expected_bytes):
    assert parse_size(size, TOTAL_BYTES) == expected_bytes


@pytest.mark.parametrize("size", ["", "-1g", "1,5GB", "8 gigs", "101%", "1e9", "9" * 400, True])
def test_parse_size_rejects_invalid_sizes(size):
    with pytest.raises(InputError):
        parse_size(size, TOTAL_BYTES)


@pytest.mark.parametrize(
    ("size", "expected_reason"), [("1,5 GB", "comma"), ("1,400MiB", "comma"), ("8", "unit"), (".5", "unit")]
)
def test_parse_size_explains_an_ambiguous_size(size, expected_reason):
    with pytest.raises(InputError, match=expected_reason):
        parse_size(size, TOTAL_BYTES)
