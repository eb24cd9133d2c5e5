"""Converts stored F32, F16 and BF16 values to and from float32."""

import numpy as np
from numpy.typing import NDArray

FLOAT_DTYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}  # NumPy has no bfloat16, so BF16 is held as raw bits.
SCALE_BYTES = {"F32": 4, "F16": 2, "BF16": 2, "F8_E4M3": 1, "F8_E8M0": 1}  # By the format of a `Scales` tensor.
_DROPPED_MANTISSA_BITS = {"F16": 13, "BF16": 16}  # Relative to float32.
_BF16_MAGNITUDE_MASK = 0x7FFF
_BF16_INFINITY_BITS = 0x7F80
_CHUNK_ELEMENT_COUNT = 1 << 16  # Bounds the size of temporary arrays.


def convert_to_float32(stored: memoryview, format_name: str, output: NDArray[np.float32]) -> None:
    values = np.frombuffer(stored, FLOAT_DTYPES[format_name]).reshape(output.shape)
    if format_name == "BF16":
        np.left_shift(values, 16, out=output.view(np.uint32), dtype=np.uint32)
    else:
        output[...] = values


def convert_from_float32(
    values: NDArray[np.float32], format_name: str, stored: memoryview, rng: np.random.Generator | None = None
) -> bool:
    """Write `values` to `stored`. Return False, with `stored` undefined, if a value is not finite in `format_name`.

    It rounds to nearest even. With `rng` it rounds stochastically, so that updates below the format's precision still
    accumulate on average.
    """
    flat_values = values.reshape(-1)
    flat_output = np.frombuffer(stored, FLOAT_DTYPES[format_name])
    for start in range(0, len(flat_values), _CHUNK_ELEMENT_COUNT):
        chunk = flat_values[start : start + _CHUNK_ELEMENT_COUNT]
        output = flat_output[start : start + _CHUNK_ELEMENT_COUNT]
        if not np.isfinite(chunk).all():  # Integer rounding could turn a NaN into a finite value.
            return False
        if rng and format_name in _DROPPED_MANTISSA_BITS:
            chunk = _round_stochastically(chunk, _DROPPED_MANTISSA_BITS[format_name], rng)
        if format_name == "BF16":
            output[:] = _round_to_bfloat16_bits(chunk)
            is_finite = (output & _BF16_MAGNITUDE_MASK) < _BF16_INFINITY_BITS
        else:
            with np.errstate(over="ignore"):
                output[:] = chunk
            is_finite = np.isfinite(output)
        if not is_finite.all():
            return False
    return True


def _round_stochastically(
    values: NDArray[np.float32], dropped_bit_count: int, rng: np.random.Generator
) -> NDArray[np.float32]:
    """Add uniform noise to the low `dropped_bit_count` bits of each value, and then clear those bits."""
    random_words = rng.bit_generator.random_raw(len(values) // 4 + 1).view(np.uint16)[: len(values)]
    noise = random_words >> (16 - dropped_bit_count)
    rounded_bits: NDArray[np.uint32] = (values.view(np.uint32) + noise) >> dropped_bit_count << dropped_bit_count
    return rounded_bits.view(np.float32)


def _round_to_bfloat16_bits(values: NDArray[np.float32]) -> NDArray[np.uint32]:
    bits = values.view(np.uint32)
    is_odd = (bits >> 16) & 1  # Ties round to even.
    return (bits + 0x7FFF + is_odd) >> 16
