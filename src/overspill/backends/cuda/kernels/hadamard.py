"""The rotation of queries and keys for int8 KV. See `KvHeadLayout.block_rotation_dims`."""

import triton.language as tl

from overspill.backends.cuda.kernels.kernel_spec import get_float_pointer, kernel, wait_for_previous_kernel


@kernel
def apply_hadamard(
    group_count: tl.int64,
    source: tl.int64,
    target: tl.int64,
    GROUP_DIMS: tl.constexpr,
    NORMALIZER: tl.constexpr,
    TILE_GROUPS: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """Multiply float32 [group, GROUP_DIMS] by Sylvester's Hadamard matrix, of order up to 32, and by `NORMALIZER`."""
    wait_for_previous_kernel(DEPENDENT_LAUNCH)
    group = (tl.program_id(0).to(tl.int64) * TILE_GROUPS + tl.arange(0, TILE_GROUPS))[:, None]
    dim = tl.arange(0, GROUP_DIMS)
    bits = dim[:, None] & dim[None, :]  # An element of the matrix is negative if their count is odd.
    parity = (bits ^ (bits >> 1) ^ (bits >> 2) ^ (bits >> 3) ^ (bits >> 4)) & 1
    matrix = tl.where(parity == 1, -NORMALIZER, NORMALIZER)
    offsets = group * GROUP_DIMS + dim[None, :]
    values = tl.load(get_float_pointer(source) + offsets, group < group_count, 0)
    rotated = tl.sum(values[:, None, :] * matrix[None, :, :], 2)
    tl.store(get_float_pointer(target) + offsets, rotated, group < group_count)
