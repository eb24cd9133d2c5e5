"""Unpack functions for ggml's float, legacy (Q1_0 to Q8_0), ternary and K-quant formats.

Each docstring gives the block's layout with the field names of ggml's `block_*` structs, as `field@byte offset`.
"""

from collections.abc import Iterator
from itertools import batched, chain

from overspill.backends.quantization.unpack_primitives import (
    BYTE_BROADCAST,
    FP8_FACTOR,
    BlockLoader,
    FloatGroup,
    QuantGroup,
    SubBlock,
    W,
    extract_byte_fields,
    extract_signed_byte,
    extract_strided_fields,
    load_block_scale,
    make_symmetric_group,
    split_nibbles,
    spread_bits,
)


def unpack_f32(block: BlockLoader[W]) -> Iterator[SubBlock[W]]:
    yield FloatGroup([word.bitcast_to_float() for word in block.load_words(0, 32)])


def unpack_f16(block: BlockLoader[W]) -> Iterator[SubBlock[W]]:
    yield FloatGroup([block.half_to_float(word >> shift) for word in block.load_words(0, 16) for shift in (0, 16)])


def unpack_bf16(block: BlockLoader[W]) -> Iterator[SubBlock[W]]:
    words = block.load_words(0, 16)
    yield FloatGroup([bits.bitcast_to_float() for word in words for bits in (word << 16, word & 0xFFFF0000)])


def unpack_f8_e4m3(block: BlockLoader[W]) -> Iterator[SubBlock[W]]:
    values = [
        value for offset in (0, 16) for word in block.load_words(offset, 4) for value in block.fp8_to_floats(word)
    ]
    yield FloatGroup(values, block.make_constant(FP8_FACTOR))


def unpack_q1_0(block: BlockLoader[W]) -> Iterator[SubBlock[W]]:
    """d@0, qs@2. A set bit is d, and a clear bit is -d."""
    scale = load_block_scale(block)
    for word in block.load_words(2, 4):
        yield [QuantGroup(extract_strided_fields([word], 1), scale * 2.0, scale * -1.0)]


def unpack_q2_0(block: BlockLoader[W]) -> Iterator[SubBlock[W]]:
    """d@0, qs@2."""
    scale = load_block_scale(block)
    packed = block.load_words(2, 4)
    for words in (packed[:2], packed[2:]):
        yield [make_symmetric_group(extract_strided_fields(words, 2), scale, 1)]


def unpack_tq1_0(block: BlockLoader[W]) -> Iterator[SubBlock[W]]:
    """qs@0, qh@48, d@52. A byte of qs has five ternary digits, and a byte of qh has four."""
    scale = block.half_to_float(block.load_words(38, 4)[3] >> 16)
    quants = chain(
        _extract_ternary_digits(block.load_words(0, 8), 5),
        _extract_ternary_digits(block.load_words(32, 4), 5),
        _extract_ternary_digits(block.load_words(36, 4)[3:], 4),
    )
    for words in batched(quants, 8):
        yield [make_symmetric_group(list(words), scale, 1)]


def unpack_tq2_0(block: BlockLoader[W]) -> Iterator[SubBlock[W]]:
    """qs@0, d@64."""
    scale = block.half_to_float(block.load_words(50, 4)[3] >> 16)
    for quants in _load_two_bit_quants(block, 0):
        yield [make_symmetric_group(quants, scale, 1)]


def unpack_q8_0(block: BlockLoader[W]) -> Iterator[SubBlock[W]]:
    """d@0, qs@2. Flipping the sign bit turns each signed byte into an unsigned one with a zero point of 128."""
    quants = [word ^ (0x80 * BYTE_BROADCAST) for word in block.load_words(2, 8)]
    yield [make_symmetric_group(quants, load_block_scale(block), 128)]


def unpack_q4_0(block: BlockLoader[W]) -> Iterator[SubBlock[W]]:
    """d@0, qs@2."""
    quants = split_nibbles(block.load_words(2, 4))
    yield [make_symmetric_group(quants, load_block_scale(block), 8)]


def unpack_q4_1(block: BlockLoader[W]) -> Iterator[SubBlock[W]]:
    """d@0, m@2, qs@4."""
    scale_and_min = block.load_words(0, 4)[0]
    quants = split_nibbles(block.load_words(4, 4))
    yield [QuantGroup(quants, block.half_to_float(scale_and_min), block.half_to_float(scale_and_min >> 16))]


def unpack_q5_0(block: BlockLoader[W]) -> Iterator[SubBlock[W]]:
    """d@0, qh@2, qs@6."""
    packed = block.load_words(6, 4)
    high_bits = block.load_words(2, 4)[0]
    quants = _merge_fifth_bits(block, packed, high_bits)
    yield [make_symmetric_group(quants, load_block_scale(block), 16)]


def unpack_q5_1(block: BlockLoader[W]) -> Iterator[SubBlock[W]]:
    """d@0, m@2, qh@4, qs@8."""
    scale_and_min, high_bits, _, _ = block.load_words(0, 4)
    quants = _merge_fifth_bits(block, block.load_words(8, 4), high_bits)
    yield [QuantGroup(quants, block.half_to_float(scale_and_min), block.half_to_float(scale_and_min >> 16))]


def unpack_q2_k(block: BlockLoader[W]) -> Iterator[SubBlock[W]]:
    """scales@0, qs@16, d@80, dmin@82. Each group of 16 values has a byte with a 4-bit scale and a 4-bit min."""
    packed_scales = block.load_words(0, 4)
    scale_and_min = block.load_words(68, 4)[3]
    block_scale = block.half_to_float(scale_and_min)
    block_min = block.half_to_float(scale_and_min >> 16) * -1.0
    for sub_block_index, quants in enumerate(_load_two_bit_quants(block, 16)):
        scales, mins = split_nibbles([packed_scales[sub_block_index // 2]])
        groups = []
        for byte_index, group_quants in enumerate((quants[:4], quants[4:]), 2 * (sub_block_index % 2)):
            scale = block_scale * extract_signed_byte(scales, byte_index)
            offset = block_min * extract_signed_byte(mins, byte_index)
            groups.append(QuantGroup(group_quants, scale, offset))
        yield groups


def unpack_q3_k(block: BlockLoader[W]) -> Iterator[SubBlock[W]]:
    """hmask@0, qs@32, scales@96, d@108. Each group of 16 values has a 6-bit scale with a zero point of 32."""
    high_bits = block.load_words(0, 8)
    _, *scale_low_bits, scale_high_bits = block.load_words(92, 4)
    scales = [
        low | (extract_byte_fields(scale_high_bits, 2 * index, 2) << 4)
        for index, low in enumerate(split_nibbles(scale_low_bits))
    ]
    block_scale = block.half_to_float(block.load_words(94, 4)[3] >> 16)
    for sub_block_index, low_bits in enumerate(_load_two_bit_quants(block, 32)):
        quants = _merge_high_bit(low_bits, high_bits, sub_block_index, 2)
        groups = []
        for byte_index, group_quants in enumerate((quants[:4], quants[4:]), 2 * (sub_block_index % 2)):
            scale = block_scale * (extract_signed_byte(scales[sub_block_index // 2], byte_index) - 32.0)
            groups.append(make_symmetric_group(group_quants, scale, 4))
        yield groups


def unpack_q4_k(block: BlockLoader[W]) -> Iterator[SubBlock[W]]:
    """d@0, dmin@2, scales@4, qs@16."""
    return _unpack_q4_k_or_q5_k(block, 16, [])


def unpack_q5_k(block: BlockLoader[W]) -> Iterator[SubBlock[W]]:
    """d@0, dmin@2, scales@4, qh@16, qs@48."""
    return _unpack_q4_k_or_q5_k(block, 48, block.load_words(16, 8))


def unpack_q6_k(block: BlockLoader[W]) -> Iterator[SubBlock[W]]:
    """ql@0, qh@128, scales@192, d@208. Each group of 16 values has a signed 8-bit scale."""
    scales = block.load_words(192, 4)
    block_scale = block.half_to_float(block.load_words(194, 4)[3] >> 16)
    for half_index in range(2):
        low_words = block.load_words(64 * half_index, 16)
        high_words = block.load_words(128 + 32 * half_index, 8)
        for sub_block_index in range(4):  # within this half of the block
            nibble_index, parity = divmod(sub_block_index, 2)
            quants = [
                extract_byte_fields(low, 4 * nibble_index, 4) | (extract_byte_fields(high, 2 * sub_block_index, 2) << 4)
                for low, high in zip(low_words[8 * parity :], high_words, strict=False)
            ]
            scale_word = scales[2 * half_index + nibble_index]
            first_scale = extract_signed_byte(scale_word, 2 * parity)
            second_scale = extract_signed_byte(scale_word, 2 * parity + 1)
            yield [
                make_symmetric_group(quants[:4], block_scale * first_scale, 32),
                make_symmetric_group(quants[4:], block_scale * second_scale, 32),
            ]


def _extract_ternary_digits(packed: list[W], digit_count: int) -> Iterator[W]:
    """Yield the first digit of every byte of `packed`, then the second, and so on.

    A byte is a fixed-point fraction, so multiplying it by 3 carries its next digit into the byte above.
    """
    fractions = [(word, word >> 8) for word in packed]  # In the low byte of each 16 bits: the even and the odd bytes.
    for _ in range(digit_count):
        fractions = [((even & 0x00FF00FF) * 3, (odd & 0x00FF00FF) * 3) for even, odd in fractions]
        yield from (((even >> 8) & 0x00030003) | (odd & 0x03000300) for even, odd in fractions)


def _merge_fifth_bits(block: BlockLoader[W], packed: list[W], high_bits: W) -> list[W]:
    """Return 32 5-bit quants. `packed` has their low nibbles, and `high_bits` has the top bit of each."""
    fifth_bits = []
    for byte_index in range(4):
        nibble_tops = spread_bits(block, high_bits, byte_index)
        fifth_bits += [shifted & (0x10 * BYTE_BROADCAST) for shifted in (nibble_tops << 1, nibble_tops >> 3)]
    return [low | high for low, high in zip(split_nibbles(packed), fifth_bits, strict=True)]


def _merge_high_bit(low_bits: list[W], high_bits: list[W], source_bit: int, target_bit: int) -> list[W]:
    """Set `target_bit` of each byte of `low_bits` from `source_bit` of the same byte of `high_bits`."""
    return [
        low | (extract_byte_fields(high, source_bit, 1) << target_bit)
        for low, high in zip(low_bits, high_bits, strict=True)
    ]


def _load_two_bit_quants(block: BlockLoader[W], byte_offset: int) -> Iterator[list[W]]:
    """Yield the 2-bit quants of each of eight sub-blocks. Every 32 bytes hold four sub-blocks, one in each bit pair."""
    for half_index in range(2):
        packed = block.load_words(byte_offset + 32 * half_index, 8)
        for shift in range(0, 8, 2):
            yield [extract_byte_fields(word, shift, 2) for word in packed]


def _merge_six_bit_fields(low_word: W, high_word: W, nibble_shift: int) -> tuple[W, W]:
    """Return the 6-bit scales or mins of sub-blocks 0 to 3 and of 4 to 7, a byte each (ggml's `get_scale_min_k4`)."""
    first_four = extract_byte_fields(low_word, 0, 6)
    last_four = extract_byte_fields(high_word, nibble_shift, 4) | (extract_byte_fields(low_word, 6, 2) << 4)
    return first_four, last_four


def _unpack_q4_k_or_q5_k(block: BlockLoader[W], quants_offset: int, fifth_bits: list[W]) -> Iterator[SubBlock[W]]:
    """Each sub-block is one group, with a 6-bit scale and a 6-bit min. `fifth_bits` is empty for Q4_K."""
    scale_and_min, scale_low_bits, min_low_bits, high_bits = block.load_words(0, 4)
    block_scale = block.half_to_float(scale_and_min)
    block_min = block.half_to_float(scale_and_min >> 16) * -1.0
    scales = _merge_six_bit_fields(scale_low_bits, high_bits, 0)
    mins = _merge_six_bit_fields(min_low_bits, high_bits, 4)
    for pair_index in range(4):  # Two consecutive sub-blocks are the low and the high nibbles of the same 32 bytes.
        packed = block.load_words(quants_offset + 32 * pair_index, 8)
        for sub_block_index in (2 * pair_index, 2 * pair_index + 1):
            quants = [extract_byte_fields(word, 4 * (sub_block_index % 2), 4) for word in packed]
            if fifth_bits:
                quants = _merge_high_bit(quants, fifth_bits, sub_block_index, 4)
            word_index, byte_index = divmod(sub_block_index, 4)
            group_scale = extract_signed_byte(scales[word_index], byte_index)
            group_min = extract_signed_byte(mins[word_index], byte_index)
            yield [QuantGroup(quants, block_scale * group_scale, block_min * group_min)]
