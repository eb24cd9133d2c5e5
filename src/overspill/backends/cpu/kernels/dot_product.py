"""The inner step of every CPU matmul: multiply a sub-block of 32 weights by 32 inputs, and add it to an accumulator.

Each vector lane is a different matrix row, and a row's sub-blocks are accumulated in order, so there is no horizontal
sum. A result therefore does not depend on the vector width, the tile shape, or how rows are divided among threads.

Inputs to a quantized matrix are quantized to int8, like ggml's Q8_1. One sub-block of them takes 48 bytes:

    int8 quants[32]; float scale; float sum; float half_sums[2];    // The sums are of the dequantized values.

For weight groups `w = weight_scale * q + weight_offset`, a sub-block adds, in this order:

    scale * sum over groups (weight_scale * dot(q, quants)), then for each group: weight_offset * the group's input sum

Float weights that have a scale, as FP8 does, are multiplied by float inputs, and then their sum by the scale.
"""

from collections.abc import Callable, Sequence
from itertools import product
from typing import NamedTuple

from overspill.backends.cpu.jit.ir_builder import F32, I8, I32, ElementType, Value, Variable
from overspill.backends.cpu.jit.isa import Isa
from overspill.backends.quantization.unpack_primitives import (
    BYTE_BROADCAST,
    SUB_BLOCK_SIZE,
    FloatGroup,
    SubBlock,
    get_strided_columns,
)

_QUANTIZED_SUB_BLOCK_BYTES = 48
_SCALE_OFFSET = 32
_SUM_OFFSETS = {1: [36], 2: [40, 44]}  # by the number of groups in a sub-block of weights
# Float products are summed in chains of this length. With a longer chain, one token would wait on each FMA's latency.
_FLOAT_CHAIN_LENGTH = 8
_SCALE_INDEX = -2  # in a flat group
_OFFSET_INDEX = -1

type TileIndex = tuple[int, int]  # (index of a vector of rows, token index)
type Tile = dict[TileIndex, Value]
# A quantized group's words, then its scale, then its offset; or 32 floats, then their scale if they have one.
# Each item is a vector over matrix rows.
type FlatGroup = Sequence[Value]
type FlatSubBlock = Sequence[FlatGroup]
type _MultiplyAdd = Callable[..., Value]  # (partial sum or None, inputs, each operand of a word of weights)


def get_input_sub_block_bytes(is_quantized: bool) -> int:
    return _QUANTIZED_SUB_BLOCK_BYTES if is_quantized else 4 * SUB_BLOCK_SIZE


def store_inputs(isa: Isa, address: Value, values: Value, is_quantized: bool, column_stride: int = 1) -> None:
    """Write 32 floats to `address` as one sub-block of inputs, for weights with that `WeightFormat.column_stride`."""
    if not is_quantized:
        address.store(values)
        return
    # Compared as integers, a NaN is the largest magnitude, so it reaches the result through the scale.
    max_magnitude = values.call_math("fabs").bitcast(I32).reduce(Value.max).bitcast(F32)
    quants = isa.round_to_int(values * (127.0 / max_magnitude.max(1e-30)))
    scale = max_magnitude * (1 / 127)
    low_sum, high_sum = (half.sum() for half in quants.split_halves())
    quant_bytes = quants.to(I8)
    address.store(quant_bytes.shuffle(get_strided_columns(column_stride)) if column_stride > 1 else quant_bytes)
    (address + _SCALE_OFFSET).store(scale)
    sums = low_sum + high_sum, low_sum, high_sum
    for offset, integer_sum in zip(_SUM_OFFSETS[1] + _SUM_OFFSETS[2], sums, strict=True):
        (address + offset).store(integer_sum.to(F32) * scale)


def flatten_sub_block(isa: Isa, sub_block: SubBlock[Value], max_quant_value: int) -> FlatSubBlock:
    """Convert to plain lists of vectors, which can be stored and reloaded without knowledge of the format.

    Quants that are too large for the ISA's unsigned dot product become signed, as `Isa.prepare_signed_bytes` has them.
    """
    if isinstance(sub_block, FloatGroup):
        return [sub_block.values if sub_block.scale is None else [*sub_block.values, sub_block.scale]]
    if isa.get_max_accumulations(max_quant_value):
        return [[*group.words, group.scale, group.offset] for group in sub_block]
    flat_groups: list[FlatGroup] = []
    for words, scale, offset in sub_block:
        operands = [operand for word in words for operand in isa.prepare_signed_bytes(word ^ (0x80 * BYTE_BROADCAST))]
        flat_groups.append([*operands, scale, isa.fma(scale, 128.0, offset)])
    return flat_groups


def accumulate_sub_block(
    isa: Isa,
    accumulators: dict[TileIndex, Variable],
    weights: Sequence[FlatSubBlock],
    input_addresses: Sequence[Value],
    max_quant_value: int,
) -> None:
    """Add the dot product of `weights[i]` and the inputs at `input_addresses[j]` to `accumulators[i, j]`."""
    tile_multiplier = _TileMultiplier(isa, pins_order=len(accumulators) > 1)
    if max_quant_value:
        tile_multiplier.accumulate_quantized(accumulators, weights, input_addresses, max_quant_value)
    else:
        tile_multiplier.accumulate_floats(accumulators, [groups[0] for groups in weights], input_addresses)


class _TileMultiplier(NamedTuple):
    """Emits the products of one register tile.

    With `pins_order`, each step stays where it is emitted, and each operand is loaded just before its use. Otherwise
    LLVM would schedule all of one token's steps first, and spill every weight for the other tokens.
    """

    isa: Isa
    pins_order: bool

    def accumulate_floats(
        self, accumulators: dict[TileIndex, Variable], weights: Sequence[FlatGroup], input_addresses: Sequence[Value]
    ) -> None:
        has_scale = len(weights[0]) > SUB_BLOCK_SIZE
        sums: Tile = {} if has_scale else {index: accumulator.value for index, accumulator in accumulators.items()}
        for first_column in range(0, SUB_BLOCK_SIZE, _FLOAT_CHAIN_LENGTH):
            columns = range(first_column, first_column + _FLOAT_CHAIN_LENGTH)
            addresses = [address + 4 * first_column for address in input_addresses]
            dots = _compute_dots(weights, columns, addresses, self._multiply_add_floats, F32)
            for tile_index, dot in dots.items():
                sums[tile_index] = self._pin(sums[tile_index] + dot) if tile_index in sums else dot
        for (row, token), total in sums.items():
            accumulator = accumulators[row, token]
            if has_scale:
                accumulator.value = self._multiply_add_floats(accumulator.value, total, weights[row][SUB_BLOCK_SIZE])
            else:
                accumulator.value = total

    def accumulate_quantized(
        self,
        accumulators: dict[TileIndex, Variable],
        weights: Sequence[FlatSubBlock],
        input_addresses: Sequence[Value],
        max_quant_value: int,
    ) -> None:
        scaled_dots = self._compute_scaled_dots(weights, input_addresses, max_quant_value)
        sum_offsets = _SUM_OFFSETS[len(weights[0])]
        for token, address in enumerate(input_addresses):
            input_scale = (address + _SCALE_OFFSET).load(F32)
            input_sums = [(address + offset).load(F32) for offset in sum_offsets]
            for row, groups in enumerate(weights):
                total = self.isa.fma(scaled_dots[row, token], input_scale, accumulators[row, token].value)
                for group, input_sum in zip(groups, input_sums, strict=True):
                    total = self.isa.fma(group[_OFFSET_INDEX], input_sum, total)
                accumulators[row, token].value = self._pin(total)

    def _compute_scaled_dots(
        self, weights: Sequence[FlatSubBlock], input_addresses: Sequence[Value], max_quant_value: int
    ) -> Tile:
        """Return the sum over the sub-block's groups of each integer dot product times its weight scale."""
        group_count = len(weights[0])
        scaled_dots: Tile = {}
        for group_index in range(group_count):
            groups = [sub_block[group_index] for sub_block in weights]
            addresses = [address + group_index * SUB_BLOCK_SIZE // group_count for address in input_addresses]
            word_indices = range(SUB_BLOCK_SIZE // group_count // 4)
            dots = self._compute_integer_dots(groups, word_indices, addresses, max_quant_value)
            for row, group in enumerate(groups):
                weight_scale = group[_SCALE_INDEX]
                for token in range(len(input_addresses)):
                    dot = dots[row, token].to(F32)
                    scaled_dots[row, token] = self._multiply_add_floats(
                        scaled_dots.get((row, token)), dot, weight_scale
                    )
        return scaled_dots

    def _compute_integer_dots(
        self, groups: Sequence[FlatGroup], word_indices: range, input_addresses: Sequence[Value], max_quant_value: int
    ) -> Tile:
        """Return exact 32-bit dot products, widening the ISA's partial sums before they can overflow."""
        max_accumulations = self.isa.get_max_accumulations(max_quant_value)
        if not max_accumulations:  # `flatten_sub_block` has made the quants signed.
            operands_per_word = (len(groups[0]) + _SCALE_INDEX) // len(word_indices)
            multiply_add = self._multiply_add_signed_bytes
            return _compute_dots(groups, word_indices, input_addresses, multiply_add, I32, operands_per_word)
        dots: Tile = {}
        for start in range(0, len(word_indices), max_accumulations):
            addresses = [address + 4 * start for address in input_addresses]
            batch = word_indices[start : start + max_accumulations]
            partial_sums = _compute_dots(groups, batch, addresses, self._multiply_add_bytes, I32)
            for tile_index, partial_sum in partial_sums.items():
                dot = self.isa.widen_sum(partial_sum)
                dots[tile_index] = self._pin(dots[tile_index] + dot) if start else dot
        return dots

    def _multiply_add_floats(self, partial_sum: Value | None, left: Value, right: Value) -> Value:
        return self._pin(left * right if partial_sum is None else self.isa.fma(left, right, partial_sum))

    def _multiply_add_bytes(self, partial_sum: Value | None, inputs: Value, weights: Value) -> Value:
        return self._pin(self.isa.multiply_bytes(partial_sum, weights, inputs))

    def _multiply_add_signed_bytes(self, total: Value | None, inputs: Value, *weights: Value) -> Value:
        return self._pin(self.isa.multiply_signed_bytes(total, weights, inputs))

    def _pin(self, value: Value) -> Value:
        return self.isa.pin_order(value) if self.pins_order else value


def _compute_dots(
    groups: Sequence[FlatGroup],
    word_indices: range,
    input_addresses: Sequence[Value],
    multiply_add: _MultiplyAdd,
    input_type: ElementType,
    operands_per_word: int = 1,
) -> Tile:
    """Multiply the words `word_indices` of each group by as many consecutive 4-byte inputs from each address."""
    tile_indices = list(product(range(len(groups)), range(len(input_addresses))))
    # The shorter side of the tile is the inner loop, so that fewer operands must stay in registers.
    if len(input_addresses) > len(groups):
        tile_indices.sort(key=lambda tile_index: tile_index[1])
    dots: Tile = {}
    for input_index, word_index in enumerate(word_indices):
        weights: dict[int, list[Value]] = {}
        inputs: dict[int, Value] = {}
        for row, token in tile_indices:
            if row not in weights:
                first_index = word_index * operands_per_word  # If the group is in scratch, indexing emits a load.
                weights[row] = [groups[row][first_index + index] for index in range(operands_per_word)]
            if token not in inputs:
                scalar = (input_addresses[token] + 4 * input_index).load(input_type)
                inputs[token] = scalar.splat(weights[row][0].lane_count)
            dots[row, token] = multiply_add(dots.get((row, token)), inputs[token], *weights[row])
    return dots
