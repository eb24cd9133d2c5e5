"""Kernels for attention over depth, as `DepthQuery` and `MessageGate` define it. A tile holds complete rows."""

import triton.language as tl

from overspill.backends.cuda.kernels.activations import apply_soft_cap
from overspill.backends.cuda.kernels.attention import INITIAL_MAX_LOGIT
from overspill.backends.cuda.kernels.elementwise import compute_norm_factor, get_tile_indices
from overspill.backends.cuda.kernels.kernel_spec import get_float_pointer, kernel, wait_for_previous_kernel
from overspill.backends.specs.depth_attention import STATE_NORM_EPSILON

_STATE_NORM_EPSILON = tl.constexpr(STATE_NORM_EPSILON)


@kernel
def attend_over_depth(
    row_count: tl.int64,
    states: tl.int64,
    state_count: tl.int64,
    query: tl.int64,
    out: tl.int64,
    normalized_out: tl.int64,
    norm_weight: tl.int64,
    STATES_ROW_STRIDE: tl.constexpr,
    LOGIT_SCALE: tl.constexpr,
    EPSILON: tl.constexpr,
    IS_GATED: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """Attend over each row's `state_count` consecutive states, and write the result's weighted RMS norm to `out`.

    With `IS_GATED`, write the result itself to `out`, and its unweighted norm to `normalized_out`, whose row stride is
    `2 * WIDTH`.
    """
    row, column = get_tile_indices(TILE_ROWS, TILE_COLUMNS)
    mask = (row < row_count) & (column < WIDTH)
    wait_for_previous_kernel(DEPENDENT_LAUNCH)
    scaled_query = tl.load(get_float_pointer(query) + column, column < WIDTH, 0) * LOGIT_SCALE
    result = tl.full((TILE_ROWS, TILE_COLUMNS), 0, tl.float32)
    max_logit = tl.full((TILE_ROWS, 1), INITIAL_MAX_LOGIT, tl.float32)
    exp_sum = tl.full((TILE_ROWS, 1), 0, tl.float32)
    state_index = state_count * 0  # a run-time 0 with the type of the loop's bound
    while state_index < state_count:
        state_pointers = get_float_pointer(states) + row * STATES_ROW_STRIDE + state_index * WIDTH + column
        state = tl.load(state_pointers, mask, 0)
        state *= compute_norm_factor(state, _STATE_NORM_EPSILON, 1.0, WIDTH)
        logit = tl.sum(state * scaled_query, 1)[:, None]
        new_max = tl.maximum(logit, max_logit)
        weight = tl.exp(logit - new_max)
        rescale_factor = tl.exp(max_logit - new_max)
        result = result * rescale_factor + state * weight
        exp_sum = exp_sum * rescale_factor + weight
        max_logit = new_max
        state_index += 1
    result /= exp_sum
    normalized = result * compute_norm_factor(result, EPSILON, 1.0, WIDTH)
    if IS_GATED:
        tl.store(get_float_pointer(normalized_out) + row * (2 * WIDTH) + column, normalized, mask)
    else:
        result = normalized * tl.load(get_float_pointer(norm_weight) + column, column < WIDTH, 0)
    tl.store(get_float_pointer(out) + row * WIDTH + column, result, mask)


@kernel
def gate_message(
    row_count: tl.int64,
    x: tl.int64,
    message: tl.int64,
    forget_logits: tl.int64,
    gain_logits: tl.int64,
    norm_weight: tl.int64,
    EPSILON: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """Replace `x` by the weighted RMS norm of `(1 - tanh(forget_logits)) * x + tanh(gain_logits) * message`."""
    row, column = get_tile_indices(TILE_ROWS, TILE_COLUMNS)
    mask = (row < row_count) & (column < WIDTH)
    index = row * WIDTH + column
    wait_for_previous_kernel(DEPENDENT_LAUNCH)
    forget = apply_soft_cap(tl.load(get_float_pointer(forget_logits) + index, mask, 0), 1.0)
    gain = apply_soft_cap(tl.load(get_float_pointer(gain_logits) + index, mask, 0), 1.0)
    result = (1 - forget) * tl.load(get_float_pointer(x) + index, mask, 0)
    result += gain * tl.load(get_float_pointer(message) + index, mask, 0)
    weights = tl.load(get_float_pointer(norm_weight) + column, column < WIDTH, 0)
    result = result * compute_norm_factor(result, EPSILON, 1.0, WIDTH) * weights
    tl.debug_barrier()  # Another thread may still be reading the value that this one overwrites.
    tl.store(get_float_pointer(x) + index, result, mask)
