"""Generates the Triton function that reads a matrix's weights (its reader), from its format's unpack function.

For a quantized format the reader is `read(values, scales, grids, blocks, STEP)`. Each lane of `blocks` is the index of
one block in the matrix, and one thread unpacks it. If `WeightLayout.step_sub_blocks` is not 0, the result is float32
[block, value], for the `STEP`th run of that many sub-blocks. Otherwise it is a tuple of all sub-blocks, each a tuple of
one or two `(words, scale, offset)` groups as in `QuantGroup`.

For a float format the reader is `read(values, scales, rows, first_column, columns)`, which returns float32 values, and
0 past the last column. `columns` is [1, whole sub-blocks], and counts up from `first_column`.

`scales` is a pair: the address of the matrix's separate scales, and the bytes from its first row to `values`.

Addresses and indices are 64-bit integers.
"""

from __future__ import annotations

import hashlib
import linecache
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import cache, reduce
from itertools import batched, chain, pairwise
from typing import Any, NamedTuple, cast

import numpy as np
import triton
import triton.language as tl
from numpy.typing import NDArray

from overspill.backends.quantization.block_scales import ScaleLayout, apply_block_scales
from overspill.backends.quantization.codebooks import GRID_FORMATS, get_packed_grid
from overspill.backends.quantization.registry import WEIGHT_FORMATS
from overspill.backends.quantization.unpack_primitives import (
    BYTE_BROADCAST,
    SUB_BLOCK_SIZE,
    QuantGroup,
    convert_fp8_bytes,
    decode_float,
)

_MAX_LOAD_BYTES = 16
# A warp's load costs one L1 cycle for each cache line that it touches. From this block size on, that is nearly one line
# for each lane, so an unaligned block is cheaper to read with 16-byte loads and to realign in registers.
_MIN_REALIGNED_BLOCK_BYTES = 48


class WeightLayout(NamedTuple):
    """Everything that a matrix's reader is specialized on."""

    format: str
    columns: int
    pitch: int  # bytes between the columns of a column-major matrix, or 0 for a row-major one
    alignment: int  # of the matrix's address, in bytes
    step_sub_blocks: int = 0  # sub-blocks that one call dequantizes, or 0 to unpack the entire block to integers
    scales: ScaleLayout | None = None
    scale_alignment: int = _MAX_LOAD_BYTES  # of the address of the scales, in bytes

    @classmethod
    def from_format(cls, format_name: str, columns: int, pitch: int = 0, offsets: Sequence[int] = ()) -> WeightLayout:
        """`offsets` are the byte offsets from an aligned address at which matrices with this layout may start."""
        return cls(format_name, columns, pitch, math.gcd(_MAX_LOAD_BYTES, *offsets))

    def with_scales(self, scales: ScaleLayout | None, offsets: Sequence[int] = ()) -> WeightLayout:
        """`offsets` are those at which the scales may start, as in `from_format`."""
        if scales is None:
            return self
        return self._replace(scales=scales, scale_alignment=math.gcd(scales.scale_bytes, *offsets))

    @property
    def is_quantized(self) -> bool:
        return WEIGHT_FORMATS[self.format].is_quantized

    @property
    def block_values(self) -> int:
        return WEIGHT_FORMATS[self.format].block_values


@cache
def get_all_grids() -> NDArray[np.uint32]:
    """Return the concatenated I-quant grids, to which a reader's `grids` argument must point."""
    return np.concatenate([get_packed_grid(format_name) for format_name in GRID_FORMATS]).astype(np.uint32)


@cache
def generate_reader(layout: WeightLayout) -> Any:
    """Return the reader as a Triton device function."""
    if layout.is_quantized:
        parameters = "values, scales, grids, blocks, STEP: tl.constexpr"
        lines = list(_generate_quantized_lines(layout))
    else:
        parameters = "values, scales, rows, first_column, columns"
        lines = _generate_float_lines(layout)
    body = "".join(f"    {line}\n" for line in lines)
    name = f"read_{hashlib.sha256(body.encode()).hexdigest()[:16]}"
    source = f"@triton.jit\ndef {name}({parameters}):\n{body}    return out\n"
    # Triton compiles from a function's source, which `inspect` finds in this cache.
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    namespace = {"__name__": __name__, "triton": triton, "tl": tl}
    exec(compile(source, name, "exec", dont_inherit=True), namespace)
    return namespace[name]


def _make_operator(symbol: str) -> Callable[[_Expression, _Expression | float], _Expression]:
    return lambda self, other: self.loader.make_expression(f"{{}} {symbol} {{}}", self, other)


class _Expression:
    """The GPU's `Word`: a node in a graph of Triton expressions. It is emitted only in the steps that depend on it."""

    def __init__(self, loader: _CudaBlockLoader, variable: str, source: str, operands: list[_Expression]) -> None:
        self.loader = loader
        self._variable = variable
        self._source = source
        self._operands = operands

    __add__ = _make_operator("+")
    __sub__ = _make_operator("-")
    __mul__ = _make_operator("*")
    __and__ = _make_operator("&")
    __or__ = _make_operator("|")
    __xor__ = _make_operator("^")
    __lshift__ = _make_operator("<<")
    __rshift__ = _make_operator(">>")

    def __str__(self) -> str:
        return self._variable

    def shift_right_signed(self, bit_count: int) -> _Expression:
        return self.loader.make_expression("({}.to(tl.int32) >> {}).to(tl.uint32)", self, bit_count)

    def to_float(self) -> _Expression:
        return self.loader.make_expression("{}.to(tl.int32).to(tl.float32)", self)

    def bitcast_to_float(self) -> _Expression:
        return self.loader.make_expression("{}.to(tl.float32, bitcast=True)", self)

    def generate_assignments(self, emitted: set[_Expression]) -> Iterator[str]:
        """Yield the statements that compute this expression, except for those in `emitted`, which it extends."""
        if self in emitted:
            return
        emitted.add(self)
        for operand in self._operands:
            yield from operand.generate_assignments(emitted)
        yield f"{self._variable} = {self._source}"


class _CudaBlockLoader:
    """The GPU's `BlockLoader`."""

    def __init__(self, layout: WeightLayout) -> None:
        self._expressions: dict[str, _Expression] = {}  # by source, so that equal expressions are computed once
        self._layout = layout
        self._block_bytes = WEIGHT_FORMATS[layout.format].block_bytes
        self._alignment = math.gcd(layout.alignment, self._block_bytes)
        self._address = self.make_expression("values + blocks * {}", self._block_bytes)

    def make_expression(self, template: str, *arguments: object) -> _Expression:
        source = template.format(*arguments)
        if source not in self._expressions:
            operands = [argument for argument in arguments if isinstance(argument, _Expression)]
            self._expressions[source] = _Expression(self, f"v{len(self._expressions)}", source, operands)
        return self._expressions[source]

    def make_tuple(self, items: Sequence[_Expression]) -> _Expression:
        return self.make_expression("(" + "{}, " * len(items) + ")", *items)

    def load_words(self, byte_offset: int, word_count: int) -> list[_Expression]:
        word_indices = range(byte_offset // 4, byte_offset // 4 + word_count + 1)
        shift: _Expression | int
        if self._block_bytes >= _MIN_REALIGNED_BLOCK_BYTES:
            words = [self._load_realigned_word(index) for index in word_indices]
            shift = 8 * (byte_offset % 4)
        else:
            start = self._address + byte_offset % 4
            pointer = self.make_expression("{}.to(tl.pointer_type(tl.uint32))", start & -4)
            words = [self.make_expression("tl.load({} + {})", pointer, index) for index in word_indices]
            is_aligned = math.gcd(self._alignment, byte_offset) % 4 == 0
            shift = 0 if is_aligned else self.make_expression("({} & 3).to(tl.uint32) * 8", start)
        return [self._funnel_shift(low, high, shift) for low, high in pairwise(words)]

    def load_block_scale(self, column: int) -> _Expression:
        """Return the separate scale of the weight in `column` of the block."""
        blocks_per_row = self._layout.columns // self._layout.block_values
        block_index = self.make_expression("blocks.to(tl.uint32)")
        rows = self.make_expression("{} // {}", block_index, blocks_per_row)
        return self.load_scales(rows, (block_index - rows * blocks_per_row) * self._layout.block_values + column)

    def load_scales(self, rows: _Expression, columns: _Expression) -> _Expression:
        """Return the separate scales of the weights at uint32 `rows` and `columns`."""
        layout = self._layout
        scales = layout.scales
        assert scales
        row_bytes = WEIGHT_FORMATS[layout.format].get_row_bytes(layout.columns)
        first_row = self.make_expression("(scales[1] // {} + {}).to(tl.uint32)", row_bytes, scales.first_row)
        row_blocks = self.make_expression("{} // {}", rows + first_row, scales.block_rows)
        column_blocks = self.make_expression("{} // {}", columns, scales.block_columns)
        load_count = scales.scale_bytes // layout.scale_alignment  # An unaligned scale is loaded in parts.
        indices = (row_blocks * scales.scales_per_row + column_blocks) * load_count
        part_bits = 8 * layout.scale_alignment
        pointers = self.make_expression(
            "scales[0].to(tl.pointer_type(tl.uint{})) + {}.to(tl.int64)", part_bits, indices
        )
        parts = [
            self.make_expression("tl.load({} + {}).to(tl.uint32) << {}", pointers, index, index * part_bits)
            for index in range(load_count)
        ]
        return decode_float(self, reduce(operator.or_, parts), scales.format)

    def make_constant(self, number: float) -> _Expression:
        return self.make_expression("tl.full(blocks.shape, {}, tl.float32)", number)

    def fp8_to_floats(self, word: _Expression) -> list[_Expression]:
        return convert_fp8_bytes(self, word)

    def half_to_float(self, word: _Expression) -> _Expression:
        return self.make_expression("{}.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)", word)

    def lookup_bytes(self, word: _Expression, table: Sequence[int]) -> _Expression:
        """Each bit of the indices halves the candidates with a bitwise select, for all four bytes at once."""
        bit_masks = [((word >> bit) & BYTE_BROADCAST) * 255 for bit in range(4)]
        candidates = [
            (bit_masks[0] & ((even ^ odd) * BYTE_BROADCAST)) ^ (even * BYTE_BROADCAST)
            for even, odd in zip(table[::2], table[1::2], strict=True)
        ]
        for mask in bit_masks[1:]:
            pairs = zip(candidates[::2], candidates[1::2], strict=True)
            candidates = [even ^ (mask & (even ^ odd)) for even, odd in pairs]
        return candidates[0]

    def gather_from_table(
        self, table_name: str, table: Sequence[int], indices: Sequence[_Expression]
    ) -> Iterator[_Expression]:
        preceding_formats = GRID_FORMATS[: GRID_FORMATS.index(table_name)]
        word_offset = sum(len(get_packed_grid(format_name)) for format_name in preceding_formats)
        pointer = self.make_expression("grids.to(tl.pointer_type(tl.uint32)) + {}", word_offset)
        return (self.make_expression("tl.load({} + {}.to(tl.int32))", pointer, index) for index in indices)

    def shuffle_bytes(self, first: _Expression, second: _Expression, pattern: tuple[int, ...]) -> _Expression:
        shifted_bytes = []
        for target_index, selector in enumerate(pattern):
            source = first if selector < 4 else second
            shifted_bytes.append(((source >> 8 * (selector % 4)) & 255) << 8 * target_index)
        return self.make_expression("{} | {} | {} | {}", *shifted_bytes)

    def dequantize_groups(self, groups: Sequence[QuantGroup[_Expression]]) -> _Expression:
        """Return the groups' values as float32 [block, value]."""
        word_groups = [group for group in groups for _ in group.words]
        words = self._stack_expressions([word for group in groups for word in group.words])
        scales = self._stack_expressions([group.scale for group in word_groups])
        offsets = self._stack_expressions([group.offset for group in word_groups])
        values_by_byte = [((words >> shift) & 255).to_float() * scales + offsets for shift in range(0, 32, 8)]
        values = self._stack_expressions(values_by_byte)
        return self.make_expression("tl.reshape({}, (blocks.shape[0], {}))", values, 4 * len(word_groups))

    def _stack_expressions(self, items: Sequence[_Expression]) -> _Expression:
        """Stack a power-of-two number of tensors along new last axes of size 2, which stay within one thread."""
        if len(items) == 1:
            return items[0]
        even_items = self._stack_expressions(items[::2])
        odd_items = self._stack_expressions(items[1::2])
        return self.make_expression("tl.join({}, {})", even_items, odd_items)

    def _funnel_shift(self, low: _Expression, high: _Expression, shift: _Expression | int) -> _Expression:
        """Return 32 bits of the word pair from bit `shift` on, since a GPU loads only aligned words."""
        if shift == 0:
            return low
        return self.make_expression("((({}.to(tl.uint64) << 32) | {}) >> {}).to(tl.uint32)", high, low, shift)

    def _load_realigned_word(self, word_index: int) -> _Expression:
        """Return a word of the block from aligned 16-byte loads, removing 8, 4, then 0 to 3 bytes of misalignment."""
        misalignment = self.make_expression("({} & 15).to(tl.uint32)", self._address)

        def select_word(index: int, skipped_words: int) -> _Expression:
            """Return word `index`, corrected for the bits of the misalignment from `4 * skipped_words` up."""
            if skipped_words > 2:
                return self._load_vector(index // 4, misalignment)[index % 4]
            unshifted = select_word(index, 2 * skipped_words)
            if self._alignment > 4 * skipped_words:
                return unshifted
            shifted = select_word(index + skipped_words, 2 * skipped_words)
            return self.make_expression(
                "tl.where({} != 0, {}, {})", misalignment & 4 * skipped_words, shifted, unshifted
            )

        shift = 0 if self._alignment >= 4 else (misalignment & 3) * 8
        return self._funnel_shift(select_word(word_index, 1), select_word(word_index + 1, 1), shift)

    def _load_vector(self, vector_index: int, misalignment: _Expression) -> list[_Expression]:
        """Load 16 bytes as four words, counting from the aligned address at or before the block.

        A vector that lies entirely past the block is not read, and is 0.
        """
        base = self.make_expression("tl.multiple_of((values & -16).to(tl.pointer_type(tl.uint32)), 16)")
        first_vector = self.make_expression("((values & 15) + blocks * {}) >> 4", self._block_bytes)
        pointers = self.make_expression("{} + ({}[:, None] * 4 + tl.arange(0, 4)[None, :])", base, first_vector)
        excess_bytes = _MAX_LOAD_BYTES * vector_index - self._block_bytes
        if excess_bytes < 0:
            vector = self.make_expression("tl.load({} + {})", pointers, 4 * vector_index)
        else:
            vector = self.make_expression(
                "tl.load({} + {}, {}[:, None] > {}, 0)", pointers, 4 * vector_index, misalignment, excess_bytes
            )
        by_parity = self.make_expression("tl.split(tl.reshape({}, (blocks.shape[0], 2, 2)))", vector)
        word_pairs = [self.make_expression("tl.split({}[{}])", by_parity, parity) for parity in range(2)]
        return [self.make_expression("{}[{}]", word_pairs[index % 2], index // 2) for index in range(4)]


def _generate_float_lines(layout: WeightLayout) -> list[str]:
    value_bytes = WEIGHT_FORMATS[layout.format].get_row_bytes(1)
    load_bytes = value_bytes if layout.alignment % value_bytes == 0 else 1  # An unaligned value is loaded byte by byte.
    row_stride = value_bytes if layout.pitch else value_bytes * layout.columns
    column_stride = layout.pitch or value_bytes
    loads = [
        f"tl.load(first + {index}, columns < {layout.columns}, 0).to(tl.uint32) << {8 * index}"
        for index in range(value_bytes // load_bytes)
    ]
    loader = _CudaBlockLoader(layout)
    values = decode_float(loader, loader.make_expression("bits"), layout.format)
    if layout.scales:  # One scale is loaded for each sub-block.
        sub_block_count = f"columns.shape[1] // {SUB_BLOCK_SIZE}"
        first_columns = loader.make_expression(
            "tl.minimum(first_column + tl.arange(0, {})[None, :] * {}, {}).to(tl.uint32)",
            sub_block_count,
            SUB_BLOCK_SIZE,
            layout.columns - 1,
        )
        scales = loader.load_scales(loader.make_expression("rows.to(tl.uint32)"), first_columns)
        sub_blocks = loader.make_expression(
            "tl.reshape({}, (rows.shape[0], {}, {}))", values, sub_block_count, SUB_BLOCK_SIZE
        )
        values = loader.make_expression("tl.reshape({} * {}[:, :, None], bits.shape)", sub_blocks, scales)
    return [
        f"first = tl.multiple_of(values.to(tl.pointer_type(tl.uint{8 * load_bytes})), {layout.alignment})",
        f"first += rows * {row_stride // load_bytes} + columns * {column_stride // load_bytes}",
        f"bits = {' | '.join(loads)}",
        *values.generate_assignments(set()),
        f"out = {values}",
    ]


def _generate_quantized_lines(layout: WeightLayout) -> Iterator[str]:
    loader = _CudaBlockLoader(layout)

    def make_group_tuple(group: QuantGroup[_Expression]) -> _Expression:
        return loader.make_tuple([loader.make_tuple(group.words), group.scale, group.offset])

    stored_sub_blocks = WEIGHT_FORMATS[layout.format].unpack_in_order(loader)
    scaled_sub_blocks = apply_block_scales(stored_sub_blocks, layout.scales, loader.load_block_scale)
    sub_blocks = cast("Iterator[list[QuantGroup[_Expression]]]", scaled_sub_blocks)
    if layout.step_sub_blocks:
        steps = batched(sub_blocks, layout.step_sub_blocks)
        step_results = [loader.dequantize_groups(list(chain(*step))) for step in steps]
    else:
        sub_block_tuples = [loader.make_tuple(list(map(make_group_tuple, groups))) for groups in sub_blocks]
        step_results = [loader.make_tuple(sub_block_tuples)]
    for step_index, result in enumerate(step_results):
        yield f"if STEP == {step_index}:"
        for assignment in result.generate_assignments(set()):
            yield f"    {assignment}"
        yield f"    out = {result}"
