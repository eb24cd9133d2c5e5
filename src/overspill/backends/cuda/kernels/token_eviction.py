"""The kernels for token eviction. `attention` defines their KV blocks, tiles and softmax states."""

import triton.language as tl

from overspill.backends.cuda.kernels.attention import (
    MASKED,
    STATE_TAIL_WORDS,
    compute_logits,
    load_keys_pointer,
    merge_softmax,
)
from overspill.backends.cuda.kernels.kernel_spec import (
    device_function,
    get_float_pointer,
    get_pointer,
    kernel,
    wait_for_previous_kernel,
)
from overspill.backends.cuda.kernels.kv_elements import get_block_head, locate_in_block
from overspill.backends.specs import kv_cache

_BLOCK_TOKENS = tl.constexpr(kv_cache.BLOCK_TOKENS)


@kernel
def accumulate_scores(
    block_addresses: tl.int64,
    first_block: tl.int64,
    first_row: tl.int64,
    token_count: tl.int64,
    first_kv_index: tl.int64,
    scores: tl.int64,
    noise: tl.int64,
    states: tl.int64,
    split_stride: tl.int64,
    queries: tl.int64,
    inverse_temperatures: tl.int64,
    KV_HEAD_COUNT: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    INT8_PART_DIMS: tl.constexpr,
    SCALE: tl.constexpr,
    HAS_GUMBEL_NOISE: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    TILE_QUERIES: tl.constexpr,
    TILE_DIMS: tl.constexpr,
    VALUE_TILE_DIMS: tl.constexpr,
    VALUE_TILE_COUNT: tl.constexpr,
    SPLIT_COUNT: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """Add the attention weights of `token_count` rows from `first_row` to `scores`, averaged over query heads.

    Logits are recomputed, and normalized with the `states` that `paged_attention` has finished. The rows' KV indices
    start at `first_kv_index`. The grid is (blocks, KV heads).

    block_addresses   int64: the addresses of consecutive blocks, from the block with the index `first_block`
    scores, noise     float32 [KV head, token in these blocks]
    """
    wait_for_previous_kernel(DEPENDENT_LAUNCH)
    list_index = tl.program_id(0)
    kv_head = tl.program_id(1)
    offset_in_block = tl.arange(0, _BLOCK_TOKENS)
    keys = load_keys_pointer(block_addresses + 8 * list_index, kv_head, HEAD_SIZE, INT8_PART_DIMS)
    score_index = (kv_head * tl.num_programs(0) + list_index) * _BLOCK_TOKENS + offset_in_block
    block_scores = tl.load(get_float_pointer(scores) + score_index)
    first_query = token_count * 0  # a run-time 0 with the type of the loop's bound
    while first_query < token_count * GROUP_SIZE:
        query_index = first_query + tl.arange(0, TILE_QUERIES)
        token = tl.minimum(query_index // GROUP_SIZE, token_count - 1)
        head = kv_head * GROUP_SIZE + query_index % GROUP_SIZE
        query_pointers = get_float_pointer(queries) + (first_row + token) * ROW_STRIDE + head * HEAD_SIZE
        logits = compute_logits(query_pointers, keys, SCALE, HEAD_SIZE, TILE_DIMS, INT8_PART_DIMS)
        state = get_float_pointer(states)
        head_index = (first_row + token) * (KV_HEAD_COUNT * GROUP_SIZE) + head
        softmax = (
            state + head_index * (VALUE_TILE_COUNT * (VALUE_TILE_DIMS + STATE_TAIL_WORDS)) + VALUE_TILE_DIMS
        )  # From value tile 0.
        if HAS_GUMBEL_NOISE:
            logits += tl.load(get_float_pointer(noise) + score_index)[None, :]
            logits *= tl.load(get_float_pointer(inverse_temperatures) + first_row + token)[:, None]
            softmax += 2
        max_logit, exp_sum = merge_softmax(softmax, split_stride, SPLIT_COUNT)
        query_mask = (query_index < token_count * GROUP_SIZE)[:, None]
        last_visible_slot = (first_kv_index + token - (first_block + list_index) * _BLOCK_TOKENS)[:, None]
        is_visible = query_mask & (last_visible_slot >= offset_in_block[None, :])
        weights = tl.exp(tl.where(is_visible, logits, MASKED) - max_logit[:, None])
        block_scores += tl.sum(weights / (exp_sum * GROUP_SIZE)[:, None], 0)
        first_query += TILE_QUERIES
    tl.store(get_float_pointer(scores) + score_index, block_scores)


@device_function
def _copy_int8_tokens(
    entry: tl.tensor, token_mask: tl.tensor, dim: tl.tensor, HEAD_SIZE: tl.constexpr, LATENT_SIZE: tl.constexpr
) -> None:
    """`entry` points to rows of `copies`. The programs of all dimension tiles write the same scales."""
    source_head = get_block_head(get_pointer(tl.load(entry + 1), tl.int8), tl.load(entry), HEAD_SIZE)
    target_head = get_block_head(get_pointer(tl.load(entry + 2), tl.int8), tl.load(entry), HEAD_SIZE)
    key, value, first_scale, second_scale = locate_in_block(source_head, tl.load(entry + 3), HEAD_SIZE)
    key_target, value_target, first_target, second_target = locate_in_block(target_head, tl.load(entry + 4), HEAD_SIZE)
    mask = token_mask & (dim < HEAD_SIZE)
    tl.store(key_target + dim * _BLOCK_TOKENS, tl.load(key + dim * _BLOCK_TOKENS, mask), mask)
    if not LATENT_SIZE:
        tl.store(value_target + dim, tl.load(value + dim, mask), mask)
    tl.store(first_target, tl.load(first_scale, token_mask), token_mask)
    tl.store(second_target, tl.load(second_scale, token_mask), token_mask)


@kernel
def copy_kv_tokens(
    copy_count: tl.int64,
    copies: tl.int64,
    HEAD_SIZE: tl.constexpr,
    LATENT_SIZE: tl.constexpr,
    INT8_PART_DIMS: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_DIMS: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """Copy one token's key, value and scales for each row of `copies`.

    A row is five 64-bit integers: a KV head, the addresses of the source and target blocks, and the slot within each.
    The grid is (tiles of copies, dimension tiles).
    """
    wait_for_previous_kernel(DEPENDENT_LAUNCH)
    index = (tl.program_id(0) * TILE_TOKENS + tl.arange(0, TILE_TOKENS))[:, None]
    dim = (tl.program_id(1) * TILE_DIMS + tl.arange(0, TILE_DIMS))[None, :]
    entry = get_pointer(copies, tl.int64) + tl.minimum(index, copy_count - 1) * 5
    mask = (index < copy_count) & (dim < HEAD_SIZE)
    if INT8_PART_DIMS:
        _copy_int8_tokens(entry, index < copy_count, dim, HEAD_SIZE, LATENT_SIZE)
    else:
        head_offset = tl.load(entry) * (2 * _BLOCK_TOKENS * HEAD_SIZE)
        source = get_pointer(tl.load(entry + 1), tl.float16) + head_offset
        target = get_pointer(tl.load(entry + 2), tl.float16) + head_offset
        source_slot = tl.load(entry + 3)
        target_slot = tl.load(entry + 4)
        target_key = target + dim * _BLOCK_TOKENS + target_slot
        tl.store(target_key, tl.load(source + dim * _BLOCK_TOKENS + source_slot, mask), mask)
        if not LATENT_SIZE:
            target_value = target + (_BLOCK_TOKENS + target_slot) * HEAD_SIZE + dim
            tl.store(target_value, tl.load(source + (_BLOCK_TOKENS + source_slot) * HEAD_SIZE + dim, mask), mask)
