"""The CPU's `BlockLoader`s. They load the same block of several matrix rows, with one row in each vector lane."""

from collections.abc import Iterator, Sequence
from typing import override

from overspill.backends.cpu.jit.ir_builder import F32, I8, I16, I32, Value
from overspill.backends.cpu.jit.isa import Isa

_FP8_FIELDS_MASK = 0xBF80  # The bits of a float16 that hold the sign, exponent and mantissa of an E4M3 value.


class CpuBlockLoader:
    """Loads from a row-major matrix. `first_block` is in the first of `isa.lane_count` rows, `pitch` bytes apart."""

    def __init__(self, isa: Isa, first_block: Value, pitch: Value | int) -> None:
        self._isa = isa
        self._first_block = first_block
        self._pitch = pitch
        self.row_blocks = [first_block + row * pitch for row in range(isa.lane_count)]

    def load_words(self, byte_offset: int, word_count: int) -> list[Value]:
        words_per_load = min(word_count, self._isa.lane_count, 8)
        words = []
        for load_offset in range(byte_offset, byte_offset + 4 * word_count, 4 * words_per_load):
            words += self._load_transposed(load_offset, words_per_load)
        return words

    def make_constant(self, number: float) -> Value:
        return self._first_block.builder.make_constant(number, F32, self._isa.lane_count)

    def half_to_float(self, word: Value) -> Value:
        return self._isa.from_half(word.to(I16))

    def fp8_to_floats(self, word: Value) -> list[Value]:
        """Like `convert_fp8_bytes`, but each instruction builds the float16 values of two of the four bytes."""
        lane_count = word.lane_count
        pairs = word.bitcast(I16).shuffle([*range(0, 2 * lane_count, 2), *range(1, 2 * lane_count, 2)])  # [pair, row]
        byte_0, byte_2 = ((pairs << 8).shift_right_signed(1) & _FP8_FIELDS_MASK).split_halves()
        byte_1, byte_3 = (pairs.shift_right_signed(1) & _FP8_FIELDS_MASK).split_halves()
        return [self._isa.from_half(halves) for halves in (byte_0, byte_1, byte_2, byte_3)]

    def lookup_bytes(self, word: Value, table: Sequence[int]) -> Value:
        return self._isa.lookup_bytes(word, table)

    def gather_from_table(self, table_name: str, table: Sequence[int], indices: Sequence[Value]) -> Iterator[Value]:
        return indices[0].builder.gather_from_table(table_name, table, indices)

    def shuffle_bytes(self, first: Value, second: Value, pattern: tuple[int, ...]) -> Value:
        return _shuffle_within_quads(first.bitcast(I8), second.bitcast(I8), pattern).bitcast(I32)

    def _load_transposed(self, byte_offset: int, word_count: int) -> list[Value]:
        """Load `word_count` words of each row, and transpose [row, word] to a list of [row] vectors.

        A quad is four adjacent lanes (128 bits). Whole quads are first moved between vectors, and then each 4 x 4 tile
        is transposed within its quads, which takes only the fast shuffles that do not cross 128 bits.
        """
        lane_count = self._isa.lane_count
        quad_vectors = []  # [row % 4][word // 4], each with one quad for every fourth row
        for first_row in range(4):
            vectors = [
                (self.row_blocks[row] + byte_offset).load(I32, word_count) for row in range(first_row, lane_count, 4)
            ]
            while vectors[0].lane_count < lane_count:
                vectors = [left.concat(right) for left, right in zip(vectors[::2], vectors[1::2], strict=True)]
            quad_vectors.append(_deinterleave_quads(vectors))
        words = []
        for row_0, row_1, row_2, row_3 in zip(*quad_vectors, strict=True):
            for pattern in ((0, 4, 1, 5), (2, 6, 3, 7)):
                rows_0_and_1 = _shuffle_within_quads(row_0, row_1, pattern)
                rows_2_and_3 = _shuffle_within_quads(row_2, row_3, pattern)
                words.append(_shuffle_within_quads(rows_0_and_1, rows_2_and_3, (0, 1, 4, 5)))
                words.append(_shuffle_within_quads(rows_0_and_1, rows_2_and_3, (2, 3, 6, 7)))
        return words


class TransposedBlockLoader(CpuBlockLoader):
    """Loads from a column-major matrix of 2-byte or 4-byte floats, whose columns are `pitch` bytes apart."""

    def __init__(self, isa: Isa, first_block: Value, pitch: int, value_bytes: int) -> None:
        super().__init__(isa, first_block, pitch)
        self._value_bytes = value_bytes

    @override
    def load_words(self, byte_offset: int, word_count: int) -> list[Value]:
        lane_count = self._isa.lane_count
        column_addresses = [
            self._first_block + offset // self._value_bytes * self._pitch
            for offset in range(byte_offset, byte_offset + 4 * word_count, self._value_bytes)
        ]
        if self._value_bytes == 4:
            return [address.load(I32, lane_count) for address in column_addresses]
        halves = [address.load(I16, lane_count).to(I32) & 0xFFFF for address in column_addresses]
        return [low | (high << 16) for low, high in zip(halves[::2], halves[1::2], strict=True)]


def _deinterleave_quads(vectors: list[Value]) -> list[Value]:
    """Move quad `i` of the concatenated `vectors` to output vector `i % len(vectors)`, keeping the quads' order."""
    if len(vectors) == 1:
        return vectors
    pairs = list(zip(vectors[::2], vectors[1::2], strict=True))
    outputs_by_parity = []
    for parity in (0, 1):
        lane_indices = [lane for lane in range(2 * vectors[0].lane_count) if lane // 4 % 2 == parity]
        outputs_by_parity.append(_deinterleave_quads([left.shuffle(lane_indices, right) for left, right in pairs]))
    return [vector for even_and_odd in zip(*outputs_by_parity, strict=True) for vector in even_and_odd]


def _shuffle_within_quads(left: Value, right: Value, pattern: tuple[int, ...]) -> Value:
    """Apply `pattern` to every four lanes: 0 to 3 select those of `left`, and 4 to 7 those of `right`."""
    lane_indices = [
        quad_start + selector % 4 + selector // 4 * left.lane_count
        for quad_start in range(0, left.lane_count, 4)
        for selector in pattern
    ]
    return left.shuffle(lane_indices, right)
