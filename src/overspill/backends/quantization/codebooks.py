"""Unpack functions for the formats that store codebook indices: ggml's I-quants and the FP4 formats.

An index selects either one of 16 values (IQ4, FP4) or an entry of a grid, which is a vector of four or eight values
(IQ1 to IQ3). The tables and grids come from the `gguf` package. A grid entry is repacked into one word, with a nibble
for each value: the low three bits select a magnitude, and the top bit is left for the sign. So one gather gives eight
values, and every format but IQ1_S ends with a byte lookup in a table of 16.

Each docstring gives the block's layout with the field names of ggml's `block_*` structs, as `field@byte offset`.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

from overspill.backends.quantization.unpack_primitives import (
    BYTE_BROADCAST,
    FP8_FACTOR,
    BlockLoader,
    QuantGroup,
    SubBlock,
    W,
    decode_float,
    extract_bits,
    extract_byte_fields,
    extract_strided_fields,
    load_block_scale,
    split_nibbles,
    spread_bits,
)

GRID_FORMATS = "IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"
_PARITY_TABLE = [0x80 * (nibble.bit_count() % 2) for nibble in range(16)]
# IQ1_M's values in eighths: -1, 0 and 1 plus 1/8 for codes 0 to 2, and minus 1/8 for codes 8 to 10.
# No other code occurs.
_IQ1_M_TABLE = [-7, 1, 9, 1, 1, 1, 1, 1, -9, -1, 7, 1, 1, 1, 1, 1]


@cache
def get_packed_grid(format_name: str) -> list[int]:
    """Return the format's grid with one word for each entry, whose nibbles are in the order of `split_nibbles`."""
    quant_class = _get_gguf_quant_class(format_name)
    quant_class.init_grid()
    words = []
    for entry in quant_class.grid.reshape(quant_class.grid_shape).tolist():
        codes = [quant_class.grid_map.index(value) for value in entry]
        words.append(sum(code << (8 * (index % 4) + 4 * (index // 4)) for index, code in enumerate(codes)))
    return words


def unpack_iq1_s(block: BlockLoader[W]) -> Iterator[SubBlock[W]]:
    """d@0, qs@2, qh@34. A sub-block's 16 bits of qh are 3 high bits per index, a 3-bit scale and a delta's sign."""
    block_scale = _load_scaled_block_scale(block)
    high_fields = [word >> shift for word in block.load_words(34, 4) for shift in (0, 16)]
    indices = _split_indices(
        block.load_words(2, 8), lambda index: extract_bits(high_fields[index // 4], 3 * (index % 4), 3)
    )
    for entries, high_field in zip(_gather_grid_entries(block, "IQ1_S", indices), high_fields, strict=True):
        scale = block_scale * _extract_odd_scale(high_field, 12, 3)
        offset = extract_bits(high_field, 15, 1).to_float() * -0.25 - 0.875  # -1 +/- 1/8
        quants = [word for entry in entries for word in split_nibbles([entry])]
        yield [QuantGroup(quants, scale, scale * offset)]


def unpack_iq1_m(block: BlockLoader[W]) -> Iterator[SubBlock[W]]:
    """qs@0, qh@32, scales@48. A nibble of qh has 3 high bits of an index and the sign of that entry's delta.

    Each 16 bits of `scales` are four 3-bit group scales, and one nibble of the block's float16 scale.
    """
    high_words = block.load_words(32, 4)
    scales = block.load_words(40, 4)[2:]
    indices = _split_indices(
        block.load_words(0, 8), lambda index: extract_bits(high_words[index // 8], 4 * (index % 8), 3)
    )
    low_byte, high_byte = (extract_bits(word, 12, 4) | ((word >> 28) << 4) for word in scales)
    block_scale = block.half_to_float(low_byte | (high_byte << 8)) * 0.125
    for sub_block_index, entries in enumerate(_gather_grid_entries(block, "IQ1_S", indices)):
        codes = []
        for entry_index, entry in enumerate(entries, 4 * sub_block_index):
            sign_in_top_bit = high_words[entry_index // 8] << (28 - 4 * (entry_index % 8))
            delta_signs = sign_in_top_bit.shift_right_signed(31) & 0x88888888
            codes += split_nibbles([entry | delta_signs])
        scale_word = scales[sub_block_index // 4]
        shift = 16 * (sub_block_index // 2 % 2) + 6 * (sub_block_index % 2)
        first_scale = block_scale * _extract_odd_scale(scale_word, shift, 3)
        second_scale = block_scale * _extract_odd_scale(scale_word, shift + 3, 3)
        yield [
            _make_table_group(block, codes[:4], _IQ1_M_TABLE, first_scale),
            _make_table_group(block, codes[4:], _IQ1_M_TABLE, second_scale),
        ]


def unpack_iq2_xxs(block: BlockLoader[W]) -> Iterator[SubBlock[W]]:
    """d@0, qs@2. A sub-block has a word of four indices, then a word of four 7-bit sign fields and a 4-bit scale."""
    block_scale = _load_scaled_block_scale(block, 0.125)
    words = block.load_words(2, 16)
    indices = _split_indices(words[::2])
    yield from _unpack_xxs_sub_blocks(block, "IQ2_XXS", indices, words[1::2], block_scale)


def unpack_iq2_xs(block: BlockLoader[W]) -> Iterator[SubBlock[W]]:
    """d@0, qs@2, scales@66. Each 16 bits of qs are a 9-bit index and a 7-bit sign field."""
    block_scale = _load_scaled_block_scale(block, 0.125)
    words = block.load_words(2, 16)
    scales = block.load_words(58, 4)[2:]
    indices = [extract_bits(word, shift, 9) for word in words for shift in (0, 16)]
    for sub_block_index, entries in enumerate(_gather_grid_entries(block, "IQ2_XS", indices)):
        high_bytes = block.shuffle_bytes(words[2 * sub_block_index], words[2 * sub_block_index + 1], (1, 3, 5, 7))
        signs = _spread_parity_signs(block, extract_byte_fields(high_bytes, 1, 7))
        group_scales = _extract_group_scales(block_scale, scales, sub_block_index)
        yield _make_signed_sub_block(block, "IQ2_XS", entries, signs, group_scales)


def unpack_iq2_s(block: BlockLoader[W]) -> Iterator[SubBlock[W]]:
    """d@0, qs@2, signs@34, qh@66, scales@74. qh has 2 high bits for each index."""
    block_scale = _load_scaled_block_scale(block, 0.125)
    tail_words = block.load_words(66, 4)
    high_words = tail_words[:2]
    scales = tail_words[2:]
    indices = _split_indices(
        block.load_words(2, 8), lambda index: extract_bits(high_words[index // 16], 2 * (index % 16), 2)
    )
    sign_words = block.load_words(34, 8)
    for sub_block_index, entries in enumerate(_gather_grid_entries(block, "IQ2_S", indices)):
        signs = _spread_signs(block, sign_words[sub_block_index])
        group_scales = _extract_group_scales(block_scale, scales, sub_block_index)
        yield _make_signed_sub_block(block, "IQ2_S", entries, signs, group_scales)


def unpack_iq3_xxs(block: BlockLoader[W]) -> Iterator[SubBlock[W]]:
    """d@0, qs@2. After 64 indices, each sub-block has a word of four 7-bit sign fields and a 4-bit scale."""
    block_scale = _load_scaled_block_scale(block, 0.25)
    indices = _split_indices(block.load_words(2, 16))
    yield from _unpack_xxs_sub_blocks(block, "IQ3_XXS", indices, block.load_words(66, 8), block_scale)


def unpack_iq3_s(block: BlockLoader[W]) -> Iterator[SubBlock[W]]:
    """d@0, qs@2, qh@66, signs@74, scales@106. qh has 1 high bit for each index."""
    block_scale = _load_scaled_block_scale(block)
    high_words = block.load_words(66, 4)
    scales = block.load_words(94, 4)[3]
    indices = _split_indices(
        block.load_words(2, 16), lambda index: extract_bits(high_words[index // 32], index % 32, 1)
    )
    sign_words = block.load_words(74, 8)
    for sub_block_index, entries in enumerate(_gather_grid_entries(block, "IQ3_S", indices)):
        signs = _spread_signs(block, sign_words[sub_block_index])
        scale = block_scale * _extract_odd_scale(scales, 4 * sub_block_index, 4)
        yield _make_signed_sub_block(block, "IQ3_S", entries, signs, [scale])


def unpack_iq4_nl(block: BlockLoader[W]) -> Iterator[SubBlock[W]]:
    """d@0, qs@2."""
    codes = split_nibbles(block.load_words(2, 4))
    yield [_make_table_group(block, codes, _get_gguf_quant_class("IQ4_NL").kvalues, _load_scaled_block_scale(block))]


def unpack_iq4_xs(block: BlockLoader[W]) -> Iterator[SubBlock[W]]:
    """d@0, scales_h@2, scales_l@4, qs@8. Each sub-block has a 6-bit scale with a zero point of 32."""
    header, scale_low_bits, _, _ = block.load_words(0, 4)
    for sub_block_index in range(8):
        low_bits = extract_bits(scale_low_bits, 4 * sub_block_index, 4)
        high_bits = extract_bits(header, 16 + 2 * sub_block_index, 2)
        integer_scale = (low_bits | (high_bits << 4)) - 32
        codes = split_nibbles(block.load_words(8 + 16 * sub_block_index, 4))
        scale = block.half_to_float(header) * integer_scale.to_float()
        yield [_make_table_group(block, codes, _get_gguf_quant_class("IQ4_NL").kvalues, scale)]


def unpack_mxfp4(block: BlockLoader[W]) -> Iterator[SubBlock[W]]:
    """e@0, qs@1."""
    codes = split_nibbles(block.load_words(1, 4))
    scale = decode_float(block, block.load_words(0, 4)[0], "F8_E8M0")
    yield [_make_fp4_group(block, codes, scale * 0.5)]


def unpack_nvfp4(block: BlockLoader[W]) -> Iterator[SubBlock[W]]:
    """d@0, qs@4. Each group of 16 values has an E4M3 scale. As in ggml, it has no sign, and the byte 0x7F is 0."""
    scale_bytes = block.load_words(0, 4)[0]
    magnitudes = scale_bytes & (0x7F * BYTE_BROADCAST)
    nan_flags = extract_byte_fields((magnitudes + BYTE_BROADCAST) & (scale_bytes ^ (0x80 * BYTE_BROADCAST)), 7, 1)
    scales = block.fp8_to_floats(magnitudes ^ ((nan_flags << 7) - nan_flags))
    packed = block.load_words(4, 8)
    for first_group in (0, 2):
        yield [
            _make_fp4_group(block, split_nibbles(packed[2 * index : 2 * index + 2]), scales[index] * (FP8_FACTOR / 2))
            for index in (first_group, first_group + 1)
        ]


def unpack_packed_fp4(block: BlockLoader[W]) -> Iterator[SubBlock[W]]:
    """The safetensors layout: each byte holds two consecutive values, and the scales are another tensor."""
    codes = extract_strided_fields(block.load_words(0, 4), 4)
    yield [_make_fp4_group(block, codes, block.make_constant(0.5))]


def _get_gguf_quant_class(format_name: str) -> Any:
    from gguf import quants  # Imported here so that only a process that generates kernels spends memory on it.

    return getattr(quants, format_name)


def _load_scaled_block_scale(block: BlockLoader[W], factor: float = 1.0) -> W:
    return load_block_scale(block) * factor


def _extract_odd_scale(word: W, shift: int, bit_count: int) -> W:
    """Return `2 * field + 1` as a float, which is how I-quants encode a group's scale."""
    return extract_bits(word, shift, bit_count).to_float() * 2.0 + 1.0


def _extract_group_scales(block_scale: W, scales: list[W], sub_block_index: int) -> list[W]:
    """Return the scales of a sub-block's two groups, from the two nibbles of its byte of `scales`."""
    word_index, byte_index = divmod(sub_block_index, 4)
    return [block_scale * _extract_odd_scale(scales[word_index], 8 * byte_index + shift, 4) for shift in (0, 4)]


def _split_indices(words: list[W], get_high_bits: Callable[[int], W] | None = None) -> list[W]:
    """Return a grid index for each byte of `words`. `get_high_bits(i)` gives the bits above the low 8 of index `i`."""
    low_bytes = [extract_bits(word, shift, 8) for word in words for shift in range(0, 32, 8)]
    if get_high_bits is None:
        return low_bytes
    return [low_byte | (get_high_bits(index) << 8) for index, low_byte in enumerate(low_bytes)]


def _gather_grid_entries(block: BlockLoader[W], format_name: str, indices: list[W]) -> Iterator[list[W]]:
    """Yield four words of eight codes for each of the block's eight sub-blocks."""
    entries = block.gather_from_table(format_name, get_packed_grid(format_name), indices)
    has_four_value_entries = len(indices) == 64  # These fill only the low nibbles, so two are merged into one word.
    for _ in range(8):
        if has_four_value_entries:
            yield [next(entries) | (next(entries) << 4) for _ in range(4)]
        else:
            yield [next(entries) for _ in range(4)]


def _spread_signs(block: BlockLoader[W], sign_word: W) -> list[W]:
    """Expand 32 sign bits into four words, with each sign in the top bit of a nibble."""
    return [spread_bits(block, sign_word, byte_index) for byte_index in range(4)]


def _spread_parity_signs(block: BlockLoader[W], sign_fields: W) -> list[W]:
    """Each byte of `sign_fields` has seven signs. The eighth makes the number of negative values even."""
    folded_nibbles = extract_byte_fields(sign_fields ^ (sign_fields >> 4), 0, 4)
    return _spread_signs(block, sign_fields | block.lookup_bytes(folded_nibbles, _PARITY_TABLE))


def _unpack_xxs_sub_blocks(
    block: BlockLoader[W], format_name: str, indices: list[W], sign_and_scale_words: list[W], block_scale: W
) -> Iterator[SubBlock[W]]:
    """Each of `sign_and_scale_words` has four consecutive 7-bit sign fields, and a scale in its top nibble."""
    for entries, word in zip(_gather_grid_entries(block, format_name, indices), sign_and_scale_words, strict=True):
        field_pairs = (word & 0x3FFF) | ((word << 2) & 0x3FFF0000)
        sign_fields = (field_pairs & 0x007F007F) | ((field_pairs << 1) & 0x7F007F00)  # one in each byte
        signs = _spread_parity_signs(block, sign_fields)
        scale = block_scale * _extract_odd_scale(word, 28, 4)
        yield _make_signed_sub_block(block, format_name, entries, signs, [scale])


def _make_table_group(block: BlockLoader[W], codes: list[W], table: Sequence[int], scale: W) -> QuantGroup[W]:
    """Return the group with the values `scale * table[code]`.

    The table is rewritten as `min_value + step * q` with the smallest unsigned `q`, since a smaller `max_quant_value`
    lets more products be summed in 16 bits.
    """
    min_value = min(table)
    step = math.gcd(*(value - min_value for value in table))
    quant_table = [(value - min_value) // step for value in table]
    quants = [block.lookup_bytes(word, quant_table) for word in codes]
    step_scale = scale if step == 1 else scale * step
    return QuantGroup(quants, step_scale, scale * min_value)


def _make_signed_sub_block(
    block: BlockLoader[W], format_name: str, entries: list[W], signs: list[W], scales: list[W]
) -> SubBlock[W]:
    """Build a sub-block from four words of grid codes, their spread signs, and a scale for each of its groups."""
    magnitudes = (_get_gguf_quant_class(format_name).grid_map * 3)[:8]  # Repeated to fill eight entries.
    table = [*magnitudes, *(-magnitude for magnitude in magnitudes)]
    codes = [word for entry, sign in zip(entries, signs, strict=True) for word in split_nibbles([entry | sign])]
    group_words = len(codes) // len(scales)
    return [
        _make_table_group(block, codes[index * group_words : (index + 1) * group_words], table, scale)
        for index, scale in enumerate(scales)
    ]


def _make_fp4_group(block: BlockLoader[W], codes: list[W], half_scale: W) -> QuantGroup[W]:
    """`half_scale` is half the group's scale, because the table holds doubled E2M1 values, which are integers."""
    return _make_table_group(block, codes, _get_gguf_quant_class("MXFP4").kvalues, half_scale)
