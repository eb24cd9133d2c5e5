"""Tile sizes and launch grids for kernels that process a [row, column] array in two-dimensional tiles."""

from typing import Any, NamedTuple, Self

from overspill.backends.cuda.kernels import elementwise
from overspill.backends.cuda.kernels.kernel_spec import CudaKernelLaunch, CudaKernelSpec, next_power_of_two
from overspill.backends.workspace import get_row_bytes
from overspill.sizes import FLOAT32_BYTES, ceil_div

TILE_VALUES = 1024
_VALUES_PER_WARP = 256
_MIN_WARP_COUNT = 4
_MAX_WARP_COUNT = 32


def get_row_stride(width: int) -> int:
    """Return the number of float32 values between the starts of two rows of a `Buffer`."""
    return get_row_bytes(width) // FLOAT32_BYTES


class RowKernel(NamedTuple):
    """A kernel whose first argument is its number of rows, and whose grid is (row tile, column tile)."""

    spec: CudaKernelSpec
    tile_rows: int
    column_tile_count: int

    @classmethod
    def from_function(cls, function: Any, width: int, *, needs_whole_rows: bool = False, **settings: Any) -> Self:
        """With `needs_whole_rows`, a row is never split between tiles, as a reduction over it requires."""
        tile_columns = next_power_of_two(width)
        if not needs_whole_rows:
            tile_columns = min(tile_columns, TILE_VALUES)
        tile_rows = max(TILE_VALUES // tile_columns, 1)
        warp_count = min(max(tile_columns // _VALUES_PER_WARP, _MIN_WARP_COUNT), _MAX_WARP_COUNT)
        spec = CudaKernelSpec.from_function(
            function, warp_count=warp_count, **settings, width=width, tile_rows=tile_rows, tile_columns=tile_columns
        )
        return cls(spec, tile_rows, ceil_div(width, tile_columns))

    @classmethod
    def for_copy(
        cls,
        width: int,
        source_row_stride: int,
        target_row_stride: int,
        *,
        source_width: int = 0,
        is_gather: bool = False,
    ) -> Self:
        """Copy rows of `width` 32-bit words. The arguments after the row count are: source, target, row indices.

        Words beyond `source_width`, if it is given, are written as zeros. Row indices are read only if `is_gather`.
        """
        return cls.from_function(
            elementwise.copy_rows,
            width,
            source_row_stride=source_row_stride,
            target_row_stride=target_row_stride,
            source_width=source_width or width,
            is_gather=is_gather,
        )

    def make_launch(self, row_count: int, *arguments: int) -> CudaKernelLaunch:
        grid = ceil_div(row_count, self.tile_rows), self.column_tile_count
        return CudaKernelLaunch(self.spec, grid, (row_count, *arguments))
