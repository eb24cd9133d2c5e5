"""Numbers a model's experts, and records each one's tensors in the checkpoint and their layout in a cache slot."""

from collections.abc import Sequence

import numpy as np

from overspill.backends.interface import ExpertTables
from overspill.backends.quantization.block_scales import get_scale_layout
from overspill.backends.specs.matmul import MlpWeights
from overspill.checkpoint import Tensor
from overspill.errors import UnsupportedError
from overspill.storage.weight_source import WeightSource

# Python objects, measured at their peak, rounded up.
_BYTES_PER_SCALES = 512
_BYTES_PER_SCALE_TENSOR = 1024  # Its entry in the checkpoint, and any calibration tensor beside it.


class ExpertIndex:
    """Lists by expert index, which counts through the experts of layer 0, then of layer 1, and so on.

    A slot holds an expert's tensors exactly as the reads leave them, so the `WeightSource` determines its layout.
    """

    def __init__(self, experts_by_layer: Sequence[Sequence[MlpWeights]], weight_source: WeightSource) -> None:
        """A dense layer has an empty entry in `experts_by_layer`."""
        self.experts: list[MlpWeights] = []
        self.layer_indices: list[int] = []
        first_expert_index: dict[int, int] = {}
        for layer_index, layer_experts in enumerate(experts_by_layer):
            if layer_experts:
                _check_scale_layouts(layer_index, layer_experts)
                first_expert_index[layer_index] = len(self.experts)
                self.experts += layer_experts
                self.layer_indices += [layer_index] * len(layer_experts)

        self.slot_bytes: list[int] = []
        # Byte offsets within a slot, as [gate/up/down, expert, values/scales].
        matrix_offsets = np.zeros((len(MlpWeights._fields), len(self.experts), 2), np.int64)
        for expert_index, expert in enumerate(self.experts):
            tensors = get_expert_tensors(expert)
            slot_bytes, tensor_offsets = weight_source.get_slot_layout(tensors)
            self.slot_bytes.append(slot_bytes)
            offset_by_id = dict(zip(map(id, tensors), tensor_offsets, strict=True))
            matrix_offsets[:, expert_index] = [
                (offset_by_id[id(matrix)], offset_by_id[id(matrix.scales.tensor if matrix.scales else matrix)])
                for matrix in expert
            ]
        slot_table = np.zeros(len(self.experts), np.int64)
        self.tables = ExpertTables(slot_table, matrix_offsets, first_expert_index, self.slot_bytes)

    def estimate_scale_metadata_bytes(self) -> int:
        """Return the host memory that describes the experts' separate scales, which is outside the arena."""
        tensor_names = [
            scales.tensor.name
            for expert in self.experts
            for matrix in expert
            for scales in (matrix.scales, *matrix.global_scales)
            if scales
        ]
        return _BYTES_PER_SCALES * len(tensor_names) + _BYTES_PER_SCALE_TENSOR * len(set(tensor_names))


def get_expert_tensors(expert: MlpWeights) -> list[Tensor]:
    """Return the expert's matrices, each followed by its `scales` if any. A fused gate and up appears once."""
    matrices = expert[1:] if expert.gate is expert.up else expert
    tensors: list[Tensor] = []
    for matrix in matrices:
        tensors += (matrix, matrix.scales.tensor) if matrix.scales else (matrix,)
    return tensors


def _check_scale_layouts(layer_index: int, experts: Sequence[MlpWeights]) -> None:
    """One kernel computes all of a layer's experts."""
    if len({tuple(map(get_scale_layout, expert)) for expert in experts}) > 1:
        raise UnsupportedError(f"the experts of layer {layer_index} have scales of different formats or block sizes")
