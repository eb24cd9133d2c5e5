"""The operations that differ between instruction sets: vector width, byte dot product, byte lookup and float16."""

from collections.abc import Sequence, Set
from typing import override

from overspill.backends.cpu.jit.ir_builder import F16, F32, I8, I16, I32, Operand, Value, make_ir_type

_ROUNDING_BIAS = 1.5 * 2**23  # Adding it leaves the nearest integer in a float's low bits.
_ROUNDING_BIAS_BITS = 0x4B400000
_EXPONENT_BIAS_GAP = 112  # float32's exponent bias minus float16's
_HALF_MAX = 65504.0
_HALF_MIN_NORMAL = 2.0**-14
_MAX_INPUT_MAGNITUDE = 127  # of an int8 activation

_LOG2_E = 1.4426950408889634
# ln 2 as the sum of a part with few significant bits, whose product with an exponent is exact, and the remainder.
_LN2_HIGH = 0.693359375
_LN2_LOW = -2.1219444005469e-4


class Isa:
    """The portable implementation, in generic vector operations. A subclass overrides what its CPUs do faster."""

    name = "portable"
    features: Set[str] = frozenset()  # LLVM's names of the CPU features that it requires
    lane_count = 4  # 32-bit lanes in a vector register
    register_count = 16
    has_fma_and_f16 = False  # fused multiply-add, and conversion to and from float16

    def multiply_bytes(self, partial_sum: Value | None, weights: Value, inputs: Value) -> Value:
        """Add each 32-bit lane's four products of unsigned `weights` bytes and signed `inputs` bytes to `partial_sum`.

        The partial sum's type depends on the ISA: pass it to `widen_sum` after at most `get_max_accumulations` calls.
        Here it is two 16-bit sums for each lane.
        """
        products = self._multiply_byte_pairs(weights, inputs)
        return products if partial_sum is None else partial_sum + products

    def get_max_accumulations(self, max_quant_value: int) -> int:
        """Return how many `multiply_bytes` a partial sum holds without overflow. 0 means that not even one is safe."""
        return 32767 // (2 * _MAX_INPUT_MAGNITUDE * max_quant_value)

    def widen_sum(self, partial_sum: Value) -> Value:
        """Convert a partial sum from `multiply_bytes` to one 32-bit integer for each lane."""
        pairs = partial_sum.bitcast(I32)
        return (pairs << 16).shift_right_signed(16) + pairs.shift_right_signed(16)

    def prepare_signed_bytes(self, weights: Value) -> list[Value]:
        """Return the operands that `multiply_signed_bytes` takes for these signed bytes."""
        return [weights]

    def multiply_signed_bytes(self, total: Value | None, weights: Sequence[Value], inputs: Value) -> Value:
        """Like `multiply_bytes`, for weights that are too large for it. `total` has one 32-bit sum for each lane."""
        products = self.widen_sum(self._multiply_signed_byte_pairs(weights, inputs))
        return products if total is None else total + products

    def get_tile_shape(self) -> tuple[int, int]:
        """Return the matmul register tile: its number of tokens, and its number of vectors of weight rows."""
        return self.register_count * 3 // 16, 2

    def pin_order(self, value: Value) -> Value:
        """Return `value`. An ISA with few registers also forces it to be computed after all values pinned earlier."""
        return value

    def lookup_bytes(self, words: Value, table: Sequence[int]) -> Value:
        """Replace each byte `b` of `words` by `table[b]`. The table has 16 entries, and every `b` is less than 16."""
        indices = words.bitcast(I8)
        # x86's byte shuffle works within each 128 bits, so the table is repeated in each.
        table_vector = indices.builder.make_constant_vector([*table] * (self.lane_count // 4), I8)
        return self._shuffle_table(table_vector, indices).bitcast(I32)

    def fma(self, left: Value, right: Operand, addend: Operand) -> Value:
        """Return `left * right + addend`, with one rounding if the ISA has FMA and with two otherwise."""
        if self.has_fma_and_f16:
            return left.call_math("fma", right, addend)
        return left * right + addend

    def from_half(self, halves: Value) -> Value:
        """Convert finite float16 values, given as 16-bit integers, to float32."""
        if self.has_fma_and_f16:
            return halves.bitcast(F16).to(F32)
        sign_and_magnitude = (halves.to(I32) << 13) & 0x8FFFE000
        return sign_and_magnitude.bitcast(F32) * 2.0**_EXPONENT_BIAS_GAP

    def to_half(self, floats: Value) -> Value:
        """Round to the nearest finite float16 values, with ties to even, and return them as 16-bit integers."""
        floats = floats.min(_HALF_MAX).max(-_HALF_MAX)
        if self.has_fma_and_f16:
            return floats.to(F16).bitcast(I16)
        magnitude = floats.call_math("fabs")
        bits = magnitude.bitcast(I32)
        normal_bits = (bits - (_EXPONENT_BIAS_GAP << 23) + 0xFFF + ((bits >> 13) & 1)) >> 13
        subnormal_bits = (magnitude + 0.5).bitcast(I32)  # The last bit of 0.5 has the weight of float16's, 2**-24.
        magnitude_bits = (magnitude < _HALF_MIN_NORMAL).select(subnormal_bits, normal_bits) & 0x7FFF
        sign_bit = (floats.bitcast(I32) >> 16) & 0x8000
        return (magnitude_bits | sign_bit).to(I16)

    def round_to_int(self, floats: Value) -> Value:
        """Round floats whose magnitude is less than 2**22 to the nearest 32-bit integers, with ties to even."""
        return (floats + _ROUNDING_BIAS).bitcast(I32) - _ROUNDING_BIAS_BITS

    def exp(self, x: Value) -> Value:
        """Return e**x with a relative error of about 1e-7. Below -80 it is 0, which avoids slow subnormal numbers.

        It writes x as `exponent * ln 2 + remainder`, and sums the Taylor series of e**remainder to degree 7.
        """
        clamped = x.max(-80.0).min(88.0)
        exponent = self.round_to_int(clamped * _LOG2_E)
        remainder = self.fma(exponent.to(F32), -_LN2_LOW, self.fma(exponent.to(F32), -_LN2_HIGH, clamped))
        series = remainder * (1 / 5040) + 1 / 720
        for coefficient in (1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
            series = self.fma(series, remainder, coefficient)
        underflows = x < -80.0
        power_of_two = ((exponent + 127) << 23).bitcast(F32)
        return underflows.select(0.0, series * power_of_two)

    def _multiply_byte_pairs(self, weights: Value, inputs: Value) -> Value:
        """Return, in each 16-bit lane, the sum of its two products of an unsigned weight and a signed input."""
        weights = weights.bitcast(I16)
        inputs = inputs.bitcast(I16)
        low_products = (weights & 255) * (inputs << 8).shift_right_signed(8)
        high_products = (weights >> 8) * inputs.shift_right_signed(8)
        return low_products + high_products

    def _multiply_signed_byte_pairs(self, weights: Sequence[Value], inputs: Value) -> Value:
        weight_pairs = weights[0].bitcast(I16)
        input_pairs = inputs.bitcast(I16)
        low_products = (weight_pairs << 8).shift_right_signed(8) * (input_pairs << 8).shift_right_signed(8)
        return low_products + weight_pairs.shift_right_signed(8) * input_pairs.shift_right_signed(8)

    def _shuffle_table(self, table: Value, indices: Value) -> Value:
        """Return `table[indices]` for byte vectors. Each bit of the indices halves the candidates."""
        candidates = [table.shuffle([index] * indices.lane_count) for index in range(16)]
        for bit_mask in (1, 2, 4, 8):
            is_clear = (indices & bit_mask).equals(0)
            pairs = zip(candidates[::2], candidates[1::2], strict=True)
            candidates = [is_clear.select(even, odd) for even, odd in pairs]
        return candidates[0]


class Neon(Isa):
    """The baseline of all 64-bit Arm CPUs."""

    name = "neon"
    features: Set[str] = frozenset({"neon"})
    register_count = 32
    has_fma_and_f16 = True

    @override
    def _shuffle_table(self, table: Value, indices: Value) -> Value:
        return indices.builder.call_intrinsic("llvm.aarch64.neon.tbl1.v16i8", indices.ir_value.type, table, indices)


class Avx2(Isa):
    name = "avx2"
    features: Set[str] = frozenset({"avx2", "fma", "f16c"})
    lane_count = 8
    has_fma_and_f16 = True

    @override
    def get_tile_shape(self) -> tuple[int, int]:
        return 2, 4

    @override
    def pin_order(self, value: Value) -> Value:
        return value.pin_order("x")  # any SSE or AVX register

    @override
    def widen_sum(self, partial_sum: Value) -> Value:
        ones = partial_sum.builder.make_constant(1, I16, 16)
        return partial_sum.builder.call_intrinsic("llvm.x86.avx2.pmadd.wd", make_ir_type(I32, 8), partial_sum, ones)

    @override
    def prepare_signed_bytes(self, weights: Value) -> list[Value]:
        """Return the weights and their magnitudes. Read as unsigned, the magnitude of -128 is right too."""
        signed = weights.bitcast(I8)
        return [weights, (signed < 0).select(0 - signed, signed).bitcast(I32)]

    @override
    def _multiply_signed_byte_pairs(self, weights: Sequence[Value], inputs: Value) -> Value:
        """One operand must be unsigned, so the weights' signs move to the inputs, which are never -128."""
        signed, magnitudes = weights
        signed_inputs = inputs.builder.call_intrinsic(
            "llvm.x86.avx2.psign.b", make_ir_type(I8, 32), inputs.bitcast(I8), signed.bitcast(I8)
        )
        return self._multiply_byte_pairs(magnitudes, signed_inputs)

    @override
    def _multiply_byte_pairs(self, weights: Value, inputs: Value) -> Value:
        return weights.builder.call_intrinsic(
            "llvm.x86.avx2.pmadd.ub.sw", make_ir_type(I16, 16), weights.bitcast(I8), inputs.bitcast(I8)
        )

    @override
    def _shuffle_table(self, table: Value, indices: Value) -> Value:
        return indices.builder.call_intrinsic("llvm.x86.avx2.pshuf.b", indices.ir_value.type, table, indices)


class _DotProductIsa(Isa):
    """An ISA with one instruction that adds a lane's four byte products to a 32-bit sum."""

    dot_intrinsic: str
    max_weight = 255

    @override
    def multiply_bytes(self, partial_sum: Value | None, weights: Value, inputs: Value) -> Value:
        partial_sum = partial_sum or weights.builder.make_constant(0, I32, self.lane_count)
        return weights.builder.call_intrinsic(
            self.dot_intrinsic, partial_sum.ir_value.type, partial_sum, weights.bitcast(I8), inputs.bitcast(I8)
        )

    @override
    def get_max_accumulations(self, max_quant_value: int) -> int:
        return 1 << 14 if max_quant_value <= self.max_weight else 0

    @override
    def widen_sum(self, partial_sum: Value) -> Value:
        return partial_sum


class NeonDot(_DotProductIsa, Neon):
    name = "neon-dot"
    features: Set[str] = Neon.features | {"dotprod"}
    dot_intrinsic = "llvm.aarch64.neon.sdot.v4i32.v16i8"
    max_weight = 127  # `sdot` reads the weights as signed.

    @override
    def multiply_signed_bytes(self, total: Value | None, weights: Sequence[Value], inputs: Value) -> Value:
        return self.multiply_bytes(total, weights[0], inputs)


class AvxVnni(_DotProductIsa, Avx2):
    name = "avx-vnni"
    features: Set[str] = Avx2.features | {"avxvnni"}
    dot_intrinsic = "llvm.x86.avx512.vpdpbusd.256"


class Avx512Vnni(_DotProductIsa):
    name = "avx512-vnni"
    features: Set[str] = Avx2.features | {"avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni"}
    lane_count = 16
    register_count = 32
    has_fma_and_f16 = True
    dot_intrinsic = "llvm.x86.avx512.vpdpbusd.512"

    @override
    def _shuffle_table(self, table: Value, indices: Value) -> Value:
        return indices.builder.call_intrinsic("llvm.x86.avx512.pshuf.b.512", indices.ir_value.type, table, indices)


# In order of preference: the first whose features the CPU has is used.
ISAS = {isa.name: isa for isa in (Avx512Vnni(), AvxVnni(), Avx2(), NeonDot(), Neon(), Isa())}
