"""Descriptions of weight matrices and gated MLPs."""

from typing import NamedTuple

from overspill.checkpoint.types import Tensor

# Two consecutive E2M1 values in each byte, low nibble first. With its `scales`, it is safetensors' MXFP4 or NVFP4.
PACKED_FP4 = "F4_E2M1"


class MlpWeights(NamedTuple):
    """The matrices of down @ (activation(gate @ x) * (up @ x)).

    If `gate` is `up`, that one tensor holds both matrices, with their rows interleaved.
    """

    gate: Tensor
    up: Tensor
    down: Tensor


class HeadMatrices(NamedTuple):
    """One matrix per head. `tensor` has `head_count` equal parts, and each head uses `rows` of its part."""

    tensor: Tensor  # [head * row, column]
    head_count: int
    rows: range
    is_transposed: bool = False  # Multiply by each matrix's transpose.
