"""The kernel that expands a `PositionBias` to a bias for each query and distance, which `paged_attention` reads."""

import triton.language as tl

from overspill.backends.cuda.kernels.elementwise import get_tile_indices
from overspill.backends.cuda.kernels.kernel_spec import get_float_pointer, kernel, wait_for_previous_kernel


@kernel
def compute_position_biases(
    query_count: tl.int64,
    coefficients: tl.int64,
    table: tl.int64,
    out: tl.int64,
    HEAD_COUNT: tl.constexpr,
    RANK: tl.constexpr,
    COEFFICIENTS_ROW_STRIDE: tl.constexpr,
    RANK_STRIDE: tl.constexpr,
    DISTANCE_STRIDE: tl.constexpr,
    EXTENT: tl.constexpr,
    TILE_QUERIES: tl.constexpr,
    TILE_DISTANCES: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """Multiply `coefficients`, [row, head, RANK], by `table` to give `out`, [row * head, EXTENT].

    The grid is (tiles of queries, tiles of distances).
    """
    query_index, distance = get_tile_indices(TILE_QUERIES, TILE_DISTANCES)
    query_offset = query_index // HEAD_COUNT * COEFFICIENTS_ROW_STRIDE + query_index % HEAD_COUNT * RANK
    wait_for_previous_kernel(DEPENDENT_LAUNCH)
    biases = tl.full((TILE_QUERIES, TILE_DISTANCES), 0, tl.float32)
    for index in range(RANK):
        coefficient = tl.load(get_float_pointer(coefficients) + query_offset + index, query_index < query_count, 0)
        table_pointers = get_float_pointer(table) + index * RANK_STRIDE + distance * DISTANCE_STRIDE
        biases += coefficient * tl.load(table_pointers, distance < EXTENT, 0)
    mask = (query_index < query_count) & (distance < EXTENT)
    tl.store(get_float_pointer(out) + query_index * EXTENT + distance, biases, mask)
