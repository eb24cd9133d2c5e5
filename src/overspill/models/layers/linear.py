"""Linear layers. Each has a bias if the checkpoint has one."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from overspill.backends.ops import Ops
from overspill.checkpoint import Tensor
from overspill.models.weight_index import WeightIndex


class _Projection(NamedTuple):
    weight: Tensor  # [output_size, input_size]
    bias: Tensor | None  # [output_size]


class MergedLinear:
    """Several linear projections of the same input, such as Q, K and V, computed by one op."""

    def __init__(
        self,
        weights: WeightIndex,
        input_size: int,
        output_sizes: Mapping[str, int],
        merged_names: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        """
        Args:
            output_sizes: Maps each projection's tensor name to its output size.
            merged_names: Maps the name of a merged tensor to the projections whose rows it concatenates, in that order.
                Each is used if the checkpoint has it, and no earlier one holds any of its projections.
        """
        projections: dict[str, _Projection] = {}
        for merged_name, names in (merged_names or {}).items():
            if weights.has_tensor(merged_name) and projections.keys().isdisjoint(names):
                part_sizes = {name: output_sizes[name] for name in names}
                projections |= _split_projections(weights, merged_name, input_size, part_sizes)
        for name, output_size in output_sizes.items():
            if name not in projections:
                projections |= _split_projections(weights, name, input_size, {name: output_size})
        self._weights = [projections[name].weight for name in output_sizes]
        self._biases = [projections[name].bias for name in output_sizes]

    def __call__[BufferT](self, ops: Ops[BufferT], inputs: BufferT) -> list[BufferT]:
        """Map `inputs`, [tokens, input_size], to one [tokens, output_size] buffer per projection."""
        outputs = ops.linear(inputs, *self._weights)
        for output, bias in zip(outputs, self._biases, strict=True):
            if bias:
                ops.add_bias(output, bias)
        return outputs


class Linear:
    """One linear projection."""

    def __init__(self, weights: WeightIndex, name: str, input_size: int, output_size: int) -> None:
        self._projection = MergedLinear(weights, input_size, {name: output_size})

    def __call__[BufferT](self, ops: Ops[BufferT], inputs: BufferT) -> BufferT:
        """Map `inputs`, [tokens, input_size], to [tokens, output_size]."""
        (output,) = self._projection(ops, inputs)
        return output


def _split_projections(
    weights: WeightIndex, tensor_name: str, input_size: int, output_sizes: Mapping[str, int]
) -> dict[str, _Projection]:
    """Return the projections that are consecutive ranges of rows of the tensor `tensor_name`."""
    total_size = sum(output_sizes.values())
    weight = weights.get_tensor(tensor_name, total_size, input_size)
    bias = weights.find_tensor(tensor_name, total_size, suffix="bias")
    projections = {}
    first_row = 0
    for name, output_size in output_sizes.items():
        part_bias = bias.slice_rows(first_row, output_size) if bias else None
        projections[name] = _Projection(weight.slice_rows(first_row, output_size), part_bias)
        first_row += output_size
    return projections
