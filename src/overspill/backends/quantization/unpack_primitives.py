"""The interfaces and bit operations in which a weight format's unpack function is written.

An unpack function takes a `BlockLoader` for one quantization block and yields the block's sub-blocks of 32 values. It
computes nothing itself: each back end passes `Word` objects whose operators emit code (LLVM IR or Triton source) that
unpacks many blocks in parallel, one for each vector lane or GPU thread.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol, Self, TypeVar

SUB_BLOCK_SIZE = 32  # values
BYTE_BROADCAST = 0x01010101  # Multiplying a byte by this repeats it in all four bytes of a word.
FP8_FACTOR = 256.0  # Restores the values of `BlockLoader.fp8_to_floats`: it is 2 ** (the gap in exponent bias).


class Word(Protocol):
    """A symbolic unsigned 32-bit integer or float32. `>>` is a logical shift."""

    def __add__(self, other: Self | float, /) -> Self: ...
    def __sub__(self, other: Self | float, /) -> Self: ...
    def __mul__(self, other: Self | float, /) -> Self: ...
    def __and__(self, other: Self | int, /) -> Self: ...
    def __or__(self, other: Self | int, /) -> Self: ...
    def __xor__(self, other: Self | int, /) -> Self: ...
    def __lshift__(self, other: int, /) -> Self: ...
    def __rshift__(self, other: int, /) -> Self: ...

    def shift_right_signed(self, bit_count: int, /) -> Self:
        """Return the arithmetic right shift, which copies the sign bit."""

    def to_float(self) -> Self:
        """Convert the word, read as a signed integer, to float32."""

    def bitcast_to_float(self) -> Self:
        """Reinterpret the word's bits as float32."""


W = TypeVar("W", bound=Word)


class BlockLoader(Protocol[W]):
    """A back end's access to one quantization block, and its operations that need special instructions."""

    def load_words(self, byte_offset: int, word_count: int) -> list[W]:
        """Load little-endian words from any `byte_offset` of the block. `word_count` is a power of two, at least 4.

        A field of under four words is loaded with its neighbours, from an offset that keeps the load within the block.
        """

    def make_constant(self, number: float) -> W:
        """Return `number` as a float32 word."""

    def half_to_float(self, word: W) -> W:
        """Convert the float16 in the low 16 bits of `word` to float32."""

    def fp8_to_floats(self, word: W) -> list[W]:
        """Convert the four E4M3 bytes of `word` to float32, divided by `FP8_FACTOR`. A NaN is read as 480."""

    def lookup_bytes(self, word: W, table: Sequence[int]) -> W:
        """Replace each byte `b` of `word` by `table[b]`. The table has 16 entries, and every `b` is less than 16."""

    def gather_from_table(self, table_name: str, table: Sequence[int], indices: Sequence[W]) -> Iterator[W]:
        """Yield the word `table[index]` for each of `indices`. `table_name` is the format that owns the table."""

    def shuffle_bytes(self, first: W, second: W, pattern: tuple[int, ...]) -> W:
        """Return the four bytes that `pattern` selects: 0 to 3 are from `first`, and 4 to 7 from `second`."""


class QuantGroup[W: Word](NamedTuple):
    """16 or 32 weights with the values `scale * q + offset`. Each of `words` holds four `q`, as unsigned bytes."""

    words: list[W]
    scale: W
    offset: W


class FloatGroup[W: Word](NamedTuple):
    """32 float32 weights, which are multiplied by `scale` if there is one."""

    values: list[W]
    scale: W | None = None


# One or two groups for a quantized format, or the values of a float format.
type SubBlock[W: Word] = list[QuantGroup[W]] | FloatGroup[W]


def extract_byte_fields[W: Word](word: W, shift: int, bit_count: int) -> W:
    """Return `bit_count` bits from bit `shift` of each byte of `word`, in the low bits of that byte."""
    byte_mask = (1 << bit_count) - 1
    return (word >> shift) & (byte_mask * BYTE_BROADCAST)


def extract_bits[W: Word](word: W, shift: int, bit_count: int) -> W:
    """Return `bit_count` bits from bit `shift` of `word`."""
    return (word >> shift) & ((1 << bit_count) - 1)


def extract_signed_byte[W: Word](word: W, byte_index: int) -> W:
    """Return one signed byte of `word`, converted to float32."""
    return (word << (24 - 8 * byte_index)).shift_right_signed(24).to_float()


def split_nibbles[W: Word](packed: list[W]) -> list[W]:
    """Return the low nibbles of every word's bytes, then the high nibbles, each widened to a byte."""
    return [extract_byte_fields(word, shift, 4) for shift in (0, 4) for word in packed]


def spread_bits[W: Word](block: BlockLoader[W], word: W, byte_index: int) -> W:
    """Move each bit of one byte of `word` to the top bit of a nibble, in the order in which `split_nibbles` reads them.

    Bits 0 to 3 go to the low nibbles of bytes 0 to 3, and bits 4 to 7 to their high nibbles.
    """
    one_bit_per_nibble = block.shuffle_bytes(word, word, (byte_index,) * 4) & 0x88442211
    return (one_bit_per_nibble + 0x00446677) & 0x88888888  # The addition carries each set bit to its nibble's top.


def make_symmetric_group[W: Word](words: list[W], scale: W, zero_point: int) -> QuantGroup[W]:
    """Return the group with the values `scale * (q - zero_point)`."""
    return QuantGroup(words, scale, scale * -zero_point)


def load_block_scale[W: Word](block: BlockLoader[W]) -> W:
    """Load the float16 at the start of the block, which is ggml's `d` in most formats."""
    return block.half_to_float(block.load_words(0, 4)[0])


def convert_fp8_bytes[W: Word](block: BlockLoader[W], word: W) -> list[W]:
    """The portable `fp8_to_floats`. It moves each field to its position in a float16, which preserves subnormals."""
    fp8_values = [word >> shift for shift in range(0, 32, 8)]
    return [block.half_to_float(((bits & 0x7F) << 7) | ((bits & 0x80) << 8)) for bits in fp8_values]


def decode_float[W: Word](block: BlockLoader[W], bits: W, format_name: str) -> W:
    """Convert the value in the low bits of a word to float32. `format_name` is a key of `SCALE_BYTES`."""
    match format_name:
        case "F32":
            return bits.bitcast_to_float()
        case "F16":
            return block.half_to_float(bits)
        case "BF16":
            return (bits << 16).bitcast_to_float()
        case "F8_E4M3":
            return block.fp8_to_floats(bits)[0] * FP8_FACTOR
        case _:  # F8_E8M0 is 2 ** (bits - 127). The one subnormal value is read as 0.
            return ((bits & 255) << 23).bitcast_to_float()


def extract_strided_fields[W: Word](packed: list[W], bit_count: int) -> list[W]:
    """Widen fields that are packed in column order to bytes. The words have a `column_stride` of `8 // bit_count`."""
    return [extract_byte_fields(word, shift, bit_count) for word in packed for shift in range(0, 8, bit_count)]


def get_strided_columns(column_stride: int) -> list[int]:
    """Return the column of each byte of a sub-block's words. See `WeightFormat.column_stride`."""
    run_columns = 4 * column_stride
    return [
        first_column + word_index + byte_index * column_stride
        for first_column in range(0, SUB_BLOCK_SIZE, run_columns)
        for word_index in range(column_stride)
        for byte_index in range(4)
    ]


def restore_column_order[W: Word](block: BlockLoader[W], words: list[W], column_stride: int) -> list[W]:
    """Rearrange the bytes of words with a `column_stride`, so that they are consecutive columns."""
    streams = [words[index::column_stride] for index in range(column_stride)]  # Each has every nth column.
    while len(streams) > 1:
        middle = len(streams) // 2
        streams = [
            [
                block.shuffle_bytes(first, second, pattern)
                for first, second in zip(first_stream, second_stream, strict=True)
                for pattern in ((0, 4, 1, 5), (2, 6, 3, 7))
            ]
            for first_stream, second_stream in zip(streams[:middle], streams[middle:], strict=True)
        ]
    return streams[0]
