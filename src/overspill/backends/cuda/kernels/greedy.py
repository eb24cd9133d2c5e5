"""Greedy sampling on the GPU, so that a step returns two values for each row of logits."""

import triton.language as tl

from overspill.backends.cuda.kernels.kernel_spec import (
    get_float_pointer,
    get_pointer,
    kernel,
    wait_for_previous_kernel,
)

_MASKED = tl.constexpr(float("-inf"))
_INITIAL_MAX_LOGIT = tl.constexpr(-3e38)  # It is finite, so that a tile of masked logits changes nothing.


@kernel
def select_greedy_tokens(
    logits: tl.int64,
    out: tl.int64,
    VOCAB_SIZE: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """Write each row's first largest logit to `out`: its int32 token id, and then its float32 log-probability.

    The log-probability is not finite if the row has a NaN or its maximum is infinite. The grid is the rows.
    """
    wait_for_previous_kernel(DEPENDENT_LAUNCH)
    row = get_float_pointer(logits) + tl.program_id(0).to(tl.int64) * ROW_STRIDE
    max_logit = tl.full((), _INITIAL_MAX_LOGIT, tl.float32)
    exp_sum = tl.full((), 0, tl.float32)
    best_id = tl.full((), 0, tl.int32)
    for start in range(0, VOCAB_SIZE, TILE_COLUMNS):
        token_id = start + tl.arange(0, TILE_COLUMNS)
        values = tl.load(row + token_id, token_id < VOCAB_SIZE, _MASKED)
        tile_max = tl.max(values)
        best_id = tl.where(tile_max > max_logit, tl.min(tl.where(values == tile_max, token_id, VOCAB_SIZE)), best_id)
        new_max = tl.maximum(tile_max, max_logit)
        exp_sum = exp_sum * tl.exp(max_logit - new_max) + tl.sum(tl.exp(values - new_max))
        max_logit = new_max
    tl.store(get_pointer(out, tl.int32) + 2 * tl.program_id(0), best_id)
    tl.store(get_pointer(out, tl.float32) + 2 * tl.program_id(0) + 1, 0 - tl.log(exp_sum))
