"""The kernel that limits the L2 norm of each head, as `HeadClip` defines it."""

import math

from overspill.backends.batch_metadata import TILE_WORDS
from overspill.backends.cpu.jit.ir_builder import F32, I32, I64, Value, Variable
from overspill.backends.cpu.jit.kernel_spec import TaskBuilder
from overspill.backends.cpu.kernels.activations import compute_double_atanh
from overspill.backends.specs.attention import CLIP_EPSILON
from overspill.backends.workspace import ROW_ALIGNMENT, get_row_bytes

_MANTISSA_BITS = 23
_EXPONENT_BIAS = 127


def clip_heads(
    task: TaskBuilder,
    tiles: Value,
    x: Value,
    weight: Value,
    *,
    head_count: int,
    head_size: int,
    max_norm: float,
    has_weight: bool,
    log_scale: float,
    log_scale_floor: int,
) -> None:
    """Clip `x`, [row, head, head_size], in place. A task computes one of the query `tiles` of `BatchMetadata`."""
    lane_count = math.gcd(head_size, ROW_ALIGNMENT)
    tile = tiles + task.task_index * (8 * TILE_WORDS)
    first_row, token_count, first_position = ((tile + 8 * word).load(I64) for word in range(3))
    with task.for_range(0, token_count) as token:
        row = x + (first_row + token) * get_row_bytes(head_count * head_size)
        position_factor = task.make_constant(1, F32)
        if log_scale:
            length_ratio = (first_position + token + 1).to(F32) / log_scale_floor
            position_factor += _compute_logarithm(length_ratio.max(1.0)) * log_scale

        def load_weighted(offset: Value) -> Value:
            values = (row + offset).load(F32, lane_count)
            return values * (weight + offset).load(F32, lane_count) if has_weight else values

        with task.for_range(0, 4 * head_count * head_size, 4 * head_size) as head_offset:
            square_sums = Variable(task.make_constant(0, F32, lane_count))
            with task.for_range(head_offset, head_offset + 4 * head_size, 4 * lane_count) as offset:
                values = load_weighted(offset)
                square_sums.value = task.isa.fma(values, values, square_sums.value)
            norm = square_sums.value.sum().call_math("sqrt")
            factor = (max_norm / (norm + CLIP_EPSILON)).min(1.0) * position_factor
            with task.for_range(head_offset, head_offset + 4 * head_size, 4 * lane_count) as offset:
                (row + offset).store(load_weighted(offset) * factor)


def _compute_logarithm(x: Value) -> Value:
    """Return the natural logarithm of a scalar x >= 1.

    With x = m * 2**e and 1 <= m < 2, it is e * log(2) + 2 * atanh((m - 1) / (m + 1)).
    """
    bits = x.bitcast(I32)
    exponent = (bits >> _MANTISSA_BITS) - _EXPONENT_BIAS
    mantissa = (bits - (exponent << _MANTISSA_BITS)).bitcast(F32)
    return exponent.to(F32) * math.log(2) + compute_double_atanh((mantissa - 1.0) / (mantissa + 1.0))
