"""Descriptions of tables that are read by row."""

from typing import NamedTuple

from overspill.checkpoint.types import Tensor
from overspill.sizes import MIB

MAX_ROW_CACHE_BYTES = 16 * MIB  # Of one table's cached rows.


class NgramHash(NamedTuple):
    """A head's row is `offset + xor(token_id[-i] * multipliers[i] for i in range(n)) % vocab_size`.

    The heads are in equal groups, for n = 2, 3, ..., `len(multipliers)`. No product may overflow an int64, and
    every head's rows must be within the table.
    """

    multipliers: tuple[int, ...]
    head_offsets: tuple[int, ...]
    head_vocab_sizes: tuple[int, ...]
    eos_token_id: int  # Stands for the tokens before the sequence's start, and for those before an earlier EOS.


def is_readable_by_row(table: Tensor) -> bool:
    """Whether a row's bytes are contiguous, and need no scale that varies within the table."""
    return table.scales is None and not table.is_transposed


def is_larger_than_row_cache(table: Tensor) -> bool:
    return table.size_bytes > MAX_ROW_CACHE_BYTES
