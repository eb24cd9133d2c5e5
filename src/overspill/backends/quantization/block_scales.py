"""Applies a matrix's `scales`, which are a separate tensor, to the sub-blocks of any format."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from overspill.backends.quantization.unpack_primitives import SUB_BLOCK_SIZE, FloatGroup, QuantGroup, SubBlock, W
from overspill.checkpoint.dtypes import SCALE_BYTES
from overspill.checkpoint.types import Tensor


class ScaleLayout(NamedTuple):
    """What a kernel is specialized on to find a weight's scale. See `Scales`."""

    format: str
    scales_per_row: int
    block_rows: int
    block_columns: int  # 16, a multiple of 32, or the entire row
    first_row: int

    @property
    def scale_bytes(self) -> int:
        return SCALE_BYTES[self.format]

    @property
    def row_bytes(self) -> int:
        return self.scales_per_row * self.scale_bytes


def get_scale_layout(matrix: Tensor) -> ScaleLayout | None:
    scales = matrix.scales
    if scales is None:
        return None
    tensor = scales.tensor
    return ScaleLayout(tensor.format, tensor.shape[1], scales.block_rows, scales.block_columns, scales.first_row)


def apply_block_scales(
    sub_blocks: Iterable[SubBlock[W]], layout: ScaleLayout | None, load_scale: Callable[[int], W]
) -> Iterator[SubBlock[W]]:
    """Scale the sub-blocks of one quantization block. `load_scale` takes a column index within that block."""
    for index, sub_block in enumerate(sub_blocks):
        first_column = index * SUB_BLOCK_SIZE
        if layout is None:
            yield sub_block
        elif isinstance(sub_block, FloatGroup):
            scale = load_scale(first_column)
            yield FloatGroup(sub_block.values, scale if sub_block.scale is None else sub_block.scale * scale)
        else:
            groups = _split_into_halves(sub_block) if layout.block_columns < SUB_BLOCK_SIZE else sub_block
            group_columns = SUB_BLOCK_SIZE // len(groups)
            scaled_groups = []
            for group_index, group in enumerate(groups):
                scale = load_scale(first_column + group_index * group_columns)
                scaled_groups.append(QuantGroup(group.words, group.scale * scale, group.offset * scale))
            yield scaled_groups


def _split_into_halves(groups: list[QuantGroup[W]]) -> list[QuantGroup[W]]:
    (group,) = groups
    return [group._replace(words=group.words[:4]), group._replace(words=group.words[4:])]
