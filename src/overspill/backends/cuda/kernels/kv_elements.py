"""Device functions that convert the elements of cached keys and values, in the layouts of `KvHeadLayout`.

A kernel that reads KV has the setting `INT8_PART_DIMS`, which is `KvHeadLayout.int8_part_dims` and so 0 for float16. It
dequantizes each tile to float16 as it loads it. Code for int8 goes under `if INT8_PART_DIMS:`, which
`kernel_digest` omits for float16.
"""

import triton.language as tl

from overspill.backends.cuda.kernels.kernel_spec import device_function
from overspill.backends.specs import kv_cache
from overspill.sizes import FLOAT32_BYTES

_BLOCK_TOKENS = tl.constexpr(kv_cache.BLOCK_TOKENS)
_MAX_KV_MAGNITUDE = tl.constexpr(kv_cache.MAX_KV_MAGNITUDE)
_INT8_MAX = tl.constexpr(kv_cache.INT8_MAX)
_MIN_INT8_SCALE = tl.constexpr(kv_cache.MIN_INT8_SCALE)
_TOKEN_SCALES_BYTES = tl.constexpr(kv_cache.PART_COUNT * FLOAT32_BYTES)
_ROW_SCALES_BYTES = tl.constexpr(kv_cache.ROW_SCALES_BYTES)
_ROUNDING_BIAS = tl.constexpr(1.5 * 2**23)  # Adding and subtracting it rounds to an integer, with ties to even.


@device_function
def clamp_to_half_range(values: tl.tensor) -> tl.tensor:
    """A NaN propagates."""
    return tl.clamp(values, -_MAX_KV_MAGNITUDE, _MAX_KV_MAGNITUDE, tl.PropagateNan.ALL)


@device_function
def load_clamped(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load float32 values and clamp them to float16's finite range."""
    return clamp_to_half_range(tl.load(pointers, mask, 0))


@device_function
def get_block_head(block: tl.tensor, kv_head: tl.tensor, HEAD_SIZE: tl.constexpr) -> tl.tensor:
    """`block` and the result are int8 pointers, as is every `head` below."""
    return block + kv_head * (_BLOCK_TOKENS * (2 * HEAD_SIZE + _TOKEN_SCALES_BYTES))


@device_function
def locate_in_block(head: tl.tensor, token: tl.tensor, HEAD_SIZE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Return the pointers to each token's key, value and two scales. A key's elements are a block's tokens apart."""
    scales = (head + _BLOCK_TOKENS * HEAD_SIZE).to(tl.pointer_type(tl.float32)) + token
    value = head + _BLOCK_TOKENS * (HEAD_SIZE + _TOKEN_SCALES_BYTES) + token * HEAD_SIZE
    return head + token, value, scales, scales + _BLOCK_TOKENS


@device_function
def locate_in_row(head: tl.tensor, HEAD_SIZE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Like `locate_in_block`, for a head in each token's row. A key's elements are adjacent."""
    scales = (head + HEAD_SIZE).to(tl.pointer_type(tl.float32))
    return head, head + (HEAD_SIZE + _ROW_SCALES_BYTES), scales, scales + 1


@device_function
def load_int8_keys(
    pointers: tl.tuple,
    token_mask: tl.tensor,
    dim: tl.tensor,
    DIM_STRIDE: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PART_DIMS: tl.constexpr,
) -> tl.tensor:
    """Return a float16 tile of keys. `pointers` is from a `locate` function, and broadcasts against `dim`."""
    key, _, first_scale, second_scale = pointers
    scales = tl.load(first_scale, token_mask, 0)
    if PART_DIMS < HEAD_SIZE:
        scales = tl.where(dim < PART_DIMS, scales, tl.load(second_scale, token_mask, 0))
    return _dequantize(key + dim * DIM_STRIDE, token_mask & (dim < HEAD_SIZE), scales)


@device_function
def load_int8_values(
    pointers: tl.tuple,
    token_mask: tl.tensor,
    dim: tl.tensor,
    KEY_DIM_STRIDE: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    LATENT_SIZE: tl.constexpr,
) -> tl.tensor:
    """Like `load_int8_keys`, for values."""
    _, value, _, second_scale = pointers
    if LATENT_SIZE:
        values = load_int8_keys(pointers, token_mask, dim, KEY_DIM_STRIDE, LATENT_SIZE, LATENT_SIZE)
    else:
        values = _dequantize(value + dim, token_mask & (dim < HEAD_SIZE), tl.load(second_scale, token_mask, 0))
    return values


@device_function
def _dequantize(elements: tl.tensor, mask: tl.tensor, scales: tl.tensor) -> tl.tensor:
    return (tl.load(elements, mask, 0).to(tl.float32) * scales).to(tl.float16)


@device_function
def store_int8_part(
    source: tl.tensor,
    target: tl.tensor,
    scale_target: tl.tensor,
    token_mask: tl.tensor,
    START_DIM: tl.constexpr,
    STOP_DIM: tl.constexpr,
    DIM_STRIDE: tl.constexpr,
    TILE_DIMS: tl.constexpr,
) -> None:
    """Quantize the dimensions `range(START_DIM, STOP_DIM)` of float32 `source`. The four tensors are [token, 1]."""
    maxima = tl.full(source.shape, 0, tl.float32)
    zeros_or_nans = tl.full(source.shape, 0, tl.float32)  # A NaN must reach the logits, through the scale.
    for first_dim in range(START_DIM, STOP_DIM, TILE_DIMS):
        dim = first_dim + tl.arange(0, TILE_DIMS)[None, :]
        magnitudes = tl.abs(load_clamped(source + dim, token_mask & (dim < STOP_DIM)))
        maxima = tl.maximum(maxima, tl.max(magnitudes, 1, keep_dims=True))
        zeros_or_nans += tl.sum(magnitudes * 0.0, 1, keep_dims=True)
    scales = tl.maximum(maxima / _INT8_MAX, _MIN_INT8_SCALE) + zeros_or_nans
    tl.store(scale_target, scales, token_mask)
    for first_dim in range(START_DIM, STOP_DIM, TILE_DIMS):
        dim = first_dim + tl.arange(0, TILE_DIMS)[None, :]
        mask = token_mask & (dim < STOP_DIM)
        rounded = load_clamped(source + dim, mask) / scales + _ROUNDING_BIAS - _ROUNDING_BIAS
        tl.store(target + dim * DIM_STRIDE, rounded.to(tl.int8), mask)
