"""The table of supported weight formats."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

from overspill.backends.quantization import codebooks, ggml_types
from overspill.backends.quantization.unpack_primitives import BlockLoader, FloatGroup, SubBlock, W, restore_column_order
from overspill.backends.specs.matmul import PACKED_FP4
from overspill.checkpoint.dtypes import FLOAT_DTYPES
from overspill.checkpoint.types import RawTensor, Tensor
from overspill.errors import UnsupportedError


@dataclass(frozen=True)
class WeightFormat:
    block_values: int
    block_bytes: int
    # The largest `q` in the format's `QuantGroup`s, which bounds integer sums. It is 0 for a float format, whose
    # matmul inputs are not quantized either.
    max_quant_value: int
    unpack: Callable[[BlockLoader[Any]], Iterator[SubBlock[Any]]]
    # In each run of this many words from `unpack`, word k has the columns k, k + stride, k + 2 * stride and so on. The
    # CPU's matmuls permute their inputs to match, which is far cheaper than permuting every row of weights.
    column_stride: int = 1

    @property
    def is_quantized(self) -> bool:
        return self.max_quant_value > 0

    def get_row_bytes(self, column_count: int) -> int:
        return column_count * self.block_bytes // self.block_values

    def unpack_in_order(self, block: BlockLoader[W]) -> Iterator[SubBlock[W]]:
        """Like `unpack`, but the bytes of the words are always consecutive columns."""
        for sub_block in self.unpack(block):
            if isinstance(sub_block, FloatGroup):
                yield sub_block
            else:
                yield [
                    group._replace(words=restore_column_order(block, group.words, self.column_stride))
                    for group in sub_block
                ]


WEIGHT_FORMATS = {
    "F32": WeightFormat(32, 128, 0, ggml_types.unpack_f32),
    "F16": WeightFormat(32, 64, 0, ggml_types.unpack_f16),
    "BF16": WeightFormat(32, 64, 0, ggml_types.unpack_bf16),
    "F8_E4M3": WeightFormat(32, 32, 0, ggml_types.unpack_f8_e4m3),
    "Q1_0": WeightFormat(128, 18, 1, ggml_types.unpack_q1_0, column_stride=8),
    "Q2_0": WeightFormat(64, 18, 3, ggml_types.unpack_q2_0, column_stride=4),
    "TQ1_0": WeightFormat(256, 54, 2, ggml_types.unpack_tq1_0),
    "TQ2_0": WeightFormat(256, 66, 3, ggml_types.unpack_tq2_0),
    "Q8_0": WeightFormat(32, 34, 255, ggml_types.unpack_q8_0),
    "Q4_0": WeightFormat(32, 18, 15, ggml_types.unpack_q4_0),
    "Q4_1": WeightFormat(32, 20, 15, ggml_types.unpack_q4_1),
    "Q5_0": WeightFormat(32, 22, 31, ggml_types.unpack_q5_0),
    "Q5_1": WeightFormat(32, 24, 31, ggml_types.unpack_q5_1),
    "Q2_K": WeightFormat(256, 84, 3, ggml_types.unpack_q2_k),
    "Q3_K": WeightFormat(256, 110, 7, ggml_types.unpack_q3_k),
    "Q4_K": WeightFormat(256, 144, 15, ggml_types.unpack_q4_k),
    "Q5_K": WeightFormat(256, 176, 31, ggml_types.unpack_q5_k),
    "Q6_K": WeightFormat(256, 210, 63, ggml_types.unpack_q6_k),
    "IQ1_S": WeightFormat(256, 50, 2, codebooks.unpack_iq1_s),
    "IQ1_M": WeightFormat(256, 56, 18, codebooks.unpack_iq1_m),
    "IQ2_XXS": WeightFormat(256, 66, 86, codebooks.unpack_iq2_xxs),
    "IQ2_XS": WeightFormat(256, 74, 86, codebooks.unpack_iq2_xs),
    "IQ2_S": WeightFormat(256, 82, 86, codebooks.unpack_iq2_s),
    "IQ3_XXS": WeightFormat(256, 98, 62, codebooks.unpack_iq3_xxs),
    "IQ3_S": WeightFormat(256, 110, 15, codebooks.unpack_iq3_s),
    "IQ4_NL": WeightFormat(32, 18, 240, codebooks.unpack_iq4_nl),
    "IQ4_XS": WeightFormat(256, 136, 240, codebooks.unpack_iq4_xs),
    "MXFP4": WeightFormat(32, 17, 24, codebooks.unpack_mxfp4),
    "NVFP4": WeightFormat(64, 36, 24, codebooks.unpack_nvfp4),
    PACKED_FP4: WeightFormat(32, 16, 24, codebooks.unpack_packed_fp4, column_stride=2),
}


def is_float_vector(tensor: Tensor) -> bool:
    """Whether kernels read the tensor as a padded row of float32 values."""
    return len(tensor.shape) == 1 and not isinstance(tensor, RawTensor)


def get_weight_format(matrix: Tensor) -> WeightFormat:
    """Return the format of a matrix's stored values, or raise `UnsupportedError`."""
    _require_format(matrix, FLOAT_DTYPES if matrix.is_transposed else WEIGHT_FORMATS)
    return WEIGHT_FORMATS[matrix.format]


def check_format(tensor: Tensor) -> None:
    """Raise `UnsupportedError` unless the tensor can be loaded for a kernel that reads it without separate scales."""
    if tensor.is_scaled:
        raise UnsupportedError(f"{tensor.name} has separate scales, which are supported only for linear layers")
    if isinstance(tensor, RawTensor):
        return
    _require_format(tensor, WEIGHT_FORMATS)
    if is_float_vector(tensor):  # It is dequantized when it loads, which a part of a block cannot be.
        weight_format = WEIGHT_FORMATS[tensor.format]
        block_count, remaining_values = divmod(tensor.shape[0], weight_format.block_values)
        if remaining_values or tensor.size_bytes != block_count * weight_format.block_bytes:
            _require_format(tensor, FLOAT_DTYPES)


def _require_format(tensor: Tensor, supported_formats: Collection[str]) -> None:
    if tensor.format not in supported_formats:
        raise UnsupportedError(
            f"{tensor.name} is {tensor.format}, which is not supported: use {', '.join(supported_formats)}"
        )
