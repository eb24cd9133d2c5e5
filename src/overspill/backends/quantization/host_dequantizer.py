"""Runs a format's unpack function in NumPy, with one quantization block in each array element."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from overspill.backends.quantization.registry import WEIGHT_FORMATS
from overspill.backends.quantization.unpack_primitives import FloatGroup, convert_fp8_bytes, decode_float
from overspill.checkpoint.dtypes import SCALE_BYTES


def dequantize_rows(stored_rows: NDArray[np.uint8], format_name: str) -> NDArray[np.float32]:
    """Convert [row, byte], with whole blocks in each row, to [row, column]."""
    weight_format = WEIGHT_FORMATS[format_name]
    loader = _ArrayBlockLoader(stored_rows.reshape(-1, weight_format.block_bytes))
    columns = []  # Each is [block, some of its values].
    for sub_block in weight_format.unpack_in_order(loader):
        if isinstance(sub_block, FloatGroup):
            values = np.stack([value.array for value in sub_block.values], axis=1)
            columns.append(values if sub_block.scale is None else values * sub_block.scale.array[:, None])
        else:
            for group in sub_block:
                quants = np.stack([word.array for word in group.words], axis=1).view(np.uint8)
                columns.append(quants * group.scale.array[:, None] + group.offset.array[:, None])
    return np.concatenate(columns, axis=1).reshape(len(stored_rows), -1)


def decode_scales(stored: bytes, format_name: str) -> NDArray[np.float32]:
    """Convert the bytes of a `Scales` tensor to a flat array."""
    bits = np.frombuffer(stored, f"<u{SCALE_BYTES[format_name]}").astype(np.uint32)
    loader = _ArrayBlockLoader(bits.view(np.uint8).reshape(-1, 4))
    return decode_float(loader, _ArrayWord(bits), format_name).array


def _make_operator(function: Callable[[Any, Any], Any]) -> Callable[[_ArrayWord, _ArrayWord | float], _ArrayWord]:
    return lambda self, other: _ArrayWord(function(self.array, other.array if isinstance(other, _ArrayWord) else other))


class _ArrayWord:
    """NumPy's `Word`: a uint32 or float32 array over blocks."""

    def __init__(self, array: NDArray[Any]) -> None:
        self.array = array

    __add__ = _make_operator(operator.add)
    __sub__ = _make_operator(operator.sub)
    __mul__ = _make_operator(operator.mul)
    __and__ = _make_operator(operator.and_)
    __or__ = _make_operator(operator.or_)
    __xor__ = _make_operator(operator.xor)
    __lshift__ = _make_operator(operator.lshift)
    __rshift__ = _make_operator(operator.rshift)

    def shift_right_signed(self, bit_count: int) -> _ArrayWord:
        return _ArrayWord((self.array.view(np.int32) >> bit_count).view(np.uint32))

    def to_float(self) -> _ArrayWord:
        return _ArrayWord(self.array.view(np.int32).astype(np.float32))

    def bitcast_to_float(self) -> _ArrayWord:
        return _ArrayWord(self.array.view(np.float32))


class _ArrayBlockLoader:
    """NumPy's `BlockLoader`."""

    def __init__(self, blocks: NDArray[np.uint8]) -> None:
        self._blocks = blocks  # [block, byte]

    def load_words(self, byte_offset: int, word_count: int) -> list[_ArrayWord]:
        words = self._blocks[:, byte_offset : byte_offset + 4 * word_count].copy().view(np.uint32)  # [block, word]
        return [_ArrayWord(word) for word in words.T.copy()]

    def make_constant(self, number: float) -> _ArrayWord:
        return _ArrayWord(np.full(len(self._blocks), number, np.float32))

    def half_to_float(self, word: _ArrayWord) -> _ArrayWord:
        return _ArrayWord(word.array.astype(np.uint16).view(np.float16).astype(np.float32))

    def fp8_to_floats(self, word: _ArrayWord) -> list[_ArrayWord]:
        return convert_fp8_bytes(self, word)

    def lookup_bytes(self, word: _ArrayWord, table: Sequence[int]) -> _ArrayWord:
        return _ArrayWord(np.array(table, np.uint8)[word.array.view(np.uint8)].view(np.uint32))

    def gather_from_table(
        self, table_name: str, table: Sequence[int], indices: Sequence[_ArrayWord]
    ) -> Iterator[_ArrayWord]:
        entries = np.array(table, np.uint32)
        return (_ArrayWord(entries[index.array]) for index in indices)

    def shuffle_bytes(self, first: _ArrayWord, second: _ArrayWord, pattern: tuple[int, ...]) -> _ArrayWord:
        source_bytes = np.stack([first.array, second.array], axis=1).view(np.uint8)  # [block, 8]
        return _ArrayWord(source_bytes.take(pattern, axis=1).view(np.uint32)[:, 0])
