"""Qwen4's hyper-connections: several residual streams, which sublayers read and write through learned gates."""

from collections.abc import Callable

from overspill.backends.ops import Ops
from overspill.backends.specs.gated_residual import GatedResidualSpec, StreamNormSpec
from overspill.checkpoint import Tensor
from overspill.models.config_reader import ConfigReader
from overspill.models.weight_index import WeightIndex

_MAX_STREAM_COUNT = 16


class GatedResidual:
    """A `ResidualConnection`, defined by `GatedResidualSpec`. The sublayer has no other input norm."""

    def __init__(self, config: ConfigReader, weights: WeightIndex, name: str, *, has_injection: bool = True) -> None:
        """`name` is the prefix of the tensors' names. Without `has_injection`, only `read` may be called."""
        norm = build_stream_norm(config, weights, f"{name}_norm")
        width = norm.stream_count * norm.hidden_size
        rank = config.get_int("hc_lowrank")
        inject: Tensor | None
        if has_injection and weights.has_tensor(f"{name}_down_inject"):
            merged = weights.get_tensor(f"{name}_down_inject", rank + norm.stream_count, width)
            down = merged.slice_rows(0, rank)
            inject = merged.slice_rows(rank, norm.stream_count)
        else:
            down = weights.get_tensor(f"{name}_down", rank, width)
            inject = weights.get_tensor(f"{name}_inject", norm.stream_count, width) if has_injection else None
        self._spec = GatedResidualSpec(norm, down, weights.get_tensor(f"{name}_up", width, rank), inject)

    def read[BufferT](self, ops: Ops[BufferT], hidden_states: BufferT) -> BufferT:
        inputs, _ = ops.read_gated_streams(self._spec._replace(inject=None), hidden_states)
        return inputs

    def apply[BufferT](self, ops: Ops[BufferT], hidden_states: BufferT, sublayer: Callable[[BufferT], BufferT]) -> None:
        inputs, injection_weights = ops.read_gated_streams(self._spec, hidden_states)
        ops.inject_into_streams(hidden_states, sublayer(inputs), injection_weights)


class GatedStreams:
    """`ResidualStreams` that start as copies of the embedding, and end in a gated read that is also the output norm."""

    def __init__(self, config: ConfigReader, weights: WeightIndex, name: str = "output_hc") -> None:
        """`name` is the prefix of the names of the gated read's tensors."""
        self.stream_count = read_stream_count(config)
        self._mixer = GatedResidual(config, weights, name, has_injection=False)

    def expand[BufferT](self, ops: Ops[BufferT], embeddings: BufferT) -> BufferT:
        return ops.concat_heads(1, *[embeddings] * self.stream_count)

    def collapse[BufferT](self, ops: Ops[BufferT], hidden_states: BufferT) -> BufferT:
        return self._mixer.read(ops, hidden_states)


def read_stream_count(config: ConfigReader) -> int:
    return config.get_int("hc_count", minimum=2, maximum=_MAX_STREAM_COUNT)


def build_stream_norm(config: ConfigReader, weights: WeightIndex, weight_name: str) -> StreamNormSpec:
    stream_count = read_stream_count(config)
    hidden_size = config.get_int("hidden_size")
    config.require_aligned_sizes("residual streams", hidden_size)
    return StreamNormSpec(
        weights.get_tensor(weight_name, stream_count * hidden_size),
        stream_count,
        config.get_float("rms_norm_eps", 1e-6),
        config.require_value("norm_offset", 0, 1),
    )
