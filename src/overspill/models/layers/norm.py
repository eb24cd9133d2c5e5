"""RMS normalisation."""

from overspill.backends.ops import Ops
from overspill.backends.specs.moe import GateFunction
from overspill.models.config_reader import ConfigReader
from overspill.models.weight_index import WeightIndex


class RmsNorm:
    """Computes `scale * (weight + offset) * x / rms(x)` over each group of `size` values in a row.

    `offset` is the `norm_offset` setting, which a family sets to 1 if its checkpoints store `weight - 1`.
    """

    def __init__(
        self,
        config: ConfigReader,
        weights: WeightIndex,
        weight_name: str | None,
        size: int | None = None,
        *,
        scale: float = 1.0,
    ) -> None:
        """`weight_name` is None for a norm without a weight. `size` defaults to the hidden size."""
        self._size = size or config.get_int("hidden_size")
        self._scale = scale
        self._weight = weights.get_tensor(weight_name, self._size) if weight_name else None  # [size]
        self._epsilon = config.get_float("rms_norm_eps", 1e-6)
        self._offset = config.require_value("norm_offset", 0, 1)

    def __call__[BufferT](self, ops: Ops[BufferT], inputs: BufferT) -> BufferT:
        """`inputs` and the output are [tokens, groups * size]."""
        return ops.rms_norm(inputs, self._weight, self._epsilon, self._scale, size=self._size, offset=self._offset)

    def apply_gated[BufferT](
        self, ops: Ops[BufferT], inputs: BufferT, gates: BufferT, activation: GateFunction
    ) -> BufferT:
        """Return the norm times `activation(gates)`. The norm must have a weight, and neither a scale nor an offset."""
        assert self._weight
        assert (self._scale, self._offset) == (1, 0)
        return ops.gated_rms_norm(inputs, self._weight, self._epsilon, gates, activation)
