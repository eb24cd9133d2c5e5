"""The kernel that pools groups of consecutive tokens. The state's layout is that of `cpu/kernels/pooling.py`."""

import triton.language as tl

from overspill.backends.cuda.kernels.kernel_spec import (
    device_function,
    get_float_pointer,
    get_pointer,
    kernel,
    wait_for_previous_kernel,
)
from overspill.backends.cuda.kernels.recurrence import load_sequence, load_snapshot_address


@device_function
def _store_state(
    pointers: tl.tensor,
    mask: tl.tensor,
    weighted_sum: tl.tensor,
    weight_sum: tl.tensor,
    max_logit: tl.tensor,
    INPUT_WIDTH: tl.constexpr,
    IS_GATED: tl.constexpr,
) -> None:
    tl.store(pointers, weighted_sum, mask)
    if IS_GATED:
        tl.store(pointers + INPUT_WIDTH, weight_sum, mask)
        tl.store(pointers + 2 * INPUT_WIDTH, max_logit, mask)


@device_function
def _start_next_group(accumulator: tl.tensor, is_group_end: tl.tensor) -> tl.tensor:
    """At a group's end, move the first half of `accumulator`, [half, channel], to the second half, and clear it."""
    half = tl.arange(0, accumulator.shape[0])[:, None]
    first_half = tl.sum(tl.where(half == 0, accumulator, 0.0), 0)[None, :]
    return tl.where(is_group_end, tl.where(half == 0, 0.0, first_half), accumulator)


@kernel
def pool_groups(
    sequences: tl.int64,
    snapshots: tl.int64,
    cache_index: tl.int64,
    values: tl.int64,
    gates: tl.int64,
    position_bias: tl.int64,
    out: tl.int64,
    WIDTH: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    IS_GATED: tl.constexpr,
    IS_OVERLAPPING: tl.constexpr,
    SPAN_TOKENS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """Write the pooled vector of each token's group, as far as that token, to `out`, which is [row, WIDTH].

    `values` and `gates` are [row, input channel], and `position_bias` is [GROUP_SIZE, input channel].

    A sequence's chunk is divided into spans of `SPAN_TOKENS`, a whole number of groups, from the start of its first
    group. The grid is (sequences, channel tiles, spans), and may omit the last span. Only the first span reads the
    state and only the last writes it, so program 0 computes both, in order. With overlapping groups, a span starts by
    accumulating the last group of the previous span, which must have at least two groups.
    """
    HALF_COUNT: tl.constexpr = 2 if IS_OVERLAPPING else 1
    INPUT_WIDTH: tl.constexpr = HALF_COUNT * WIDTH
    half = tl.arange(0, HALF_COUNT)[:, None]
    channel = tl.program_id(1) * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS)[None, :]
    column = half * WIDTH + channel  # [half, channel]
    zeros = 0 * column
    mask = channel + zeros < WIDTH
    wait_for_previous_kernel(DEPENDENT_LAUNCH)
    start_row, stop_row, state = load_sequence(sequences, cache_index)
    start_position = tl.load(get_pointer(sequences, tl.int64) + tl.program_id(0) * 4 + 2)
    base_row = start_row - start_position % GROUP_SIZE
    last_span = (stop_row - 1 - base_row) // SPAN_TOKENS
    span = tl.program_id(2).to(tl.int64)
    stop_span = tl.where(span == 0, last_span + 1, tl.minimum(span + 1, last_span))
    state_pointers = get_float_pointer(state) + column
    while span < stop_span:
        span_row = base_row + span * SPAN_TOKENS
        span_stop_row = tl.minimum(span_row + SPAN_TOKENS, stop_row)
        row = tl.maximum(span_row - (HALF_COUNT - 1) * GROUP_SIZE, start_row)
        state_mask = mask & (span + zeros == 0)
        weighted_sum = tl.load(state_pointers, state_mask, 0)
        weight_sum = tl.full(column.shape, GROUP_SIZE, tl.float32)
        max_logit = tl.full(column.shape, 0, tl.float32)
        if IS_GATED:
            weight_sum = tl.load(state_pointers + INPUT_WIDTH, state_mask, 0)
            max_logit = tl.load(state_pointers + 2 * INPUT_WIDTH, state_mask, 0)
        while row < span_stop_row:
            index_in_group = (row - base_row) % GROUP_SIZE
            token_values = tl.load(get_float_pointer(values) + row * INPUT_WIDTH + column, mask, 0)
            if IS_GATED:
                logits = tl.load(get_float_pointer(gates) + row * INPUT_WIDTH + column, mask, 0)
                logits += tl.load(get_float_pointer(position_bias) + index_in_group * INPUT_WIDTH + column, mask, 0)
                previous_max = tl.where(weight_sum == 0, logits, max_logit)
                max_logit = tl.maximum(logits, previous_max)
                previous_scale = tl.exp(previous_max - max_logit)
                weight = tl.exp(logits - max_logit)
                weighted_sum = weighted_sum * previous_scale + token_values * weight
                weight_sum = weight_sum * previous_scale + weight
            else:
                weighted_sum += token_values
            row_mask = mask & (row + zeros >= span_row)
            out_pointers = get_float_pointer(out) + row * WIDTH + channel + zeros
            tl.store(out_pointers, weighted_sum / weight_sum, row_mask & (half == HALF_COUNT - 1))
            is_group_end = index_in_group + zeros == GROUP_SIZE - 1
            weighted_sum = _start_next_group(weighted_sum, is_group_end)
            if IS_GATED:
                weight_sum = _start_next_group(weight_sum, is_group_end)
                max_logit = _start_next_group(max_logit, is_group_end)
            snapshot = load_snapshot_address(snapshots, row, cache_index)
            if snapshot > 0:
                snapshot_pointers = get_float_pointer(snapshot) + column
                _store_state(snapshot_pointers, row_mask, weighted_sum, weight_sum, max_logit, INPUT_WIDTH, IS_GATED)
            row += 1
        tl.debug_barrier()  # Another thread may still be reading the state that this one overwrites.
        if span == last_span:
            _store_state(state_pointers, mask, weighted_sum, weight_sum, max_logit, INPUT_WIDTH, IS_GATED)
        span = tl.maximum(span + 1, last_span)
