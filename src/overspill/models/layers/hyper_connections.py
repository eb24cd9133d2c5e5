"""Manifold-constrained hyper-connections (mHC; Xie et al., 2025): residual streams that mix at every sublayer."""

from collections.abc import Callable

from overspill.backends.ops import Ops
from overspill.backends.specs.hyper_connections import HyperConnectionSpec
from overspill.models.config_reader import ConfigReader
from overspill.models.layers.norm import RmsNorm
from overspill.models.weight_index import WeightIndex

_GGUF_KEYS = {
    "hc_mult": ["hyper_connection.count"],
    "hc_sinkhorn_iters": ["hyper_connection.sinkhorn_iterations"],
    "hc_eps": ["hyper_connection.epsilon"],
}
_NAME_SUFFIXES = ("fn", "base", "scale")
# GGUF name -> the published name, and then transformers'.
_SAFETENSORS_NAMES = {
    **{f"output_hc_{suffix}": [f"hc_head_{suffix}", f"hc_head.hc_{suffix}"] for suffix in _NAME_SUFFIXES},
    **{f"hc_attn_{suffix}": [f"hc_attn_{suffix}", f"attn_hc.{suffix}"] for suffix in _NAME_SUFFIXES},
    **{f"hc_ffn_{suffix}": [f"hc_ffn_{suffix}", f"ffn_hc.{suffix}"] for suffix in _NAME_SUFFIXES},
}
_MAX_STREAM_COUNT = 8
_MAX_ITERATION_COUNT = 1000
_PART_COUNT = 3  # Read, write and mixing.


class HyperConnection:
    """One sublayer's `ResidualConnection`. The tensors are `NAME_fn`, `NAME_scale` and `NAME_base`."""

    def __init__(self, config: ConfigReader, weights: WeightIndex, name: str, norm_name: str) -> None:
        self._projection = _StreamProjection(config, weights, name, is_read_only=False)
        self._norm = RmsNorm(config, weights, norm_name)

    def read[BufferT](self, ops: Ops[BufferT], hidden_states: BufferT) -> BufferT:
        inputs, _ = self._projection.read_streams(ops, hidden_states)
        return self._norm(ops, inputs)

    def apply[BufferT](self, ops: Ops[BufferT], hidden_states: BufferT, sublayer: Callable[[BufferT], BufferT]) -> None:
        inputs, coefficients = self._projection.read_streams(ops, hidden_states)
        ops.write_streams(hidden_states, sublayer(self._norm(ops, inputs)), coefficients)


class HyperConnectionStreams:
    """`ResidualStreams` that start as copies of the embeddings, and end as their mean or as a learned weighted sum."""

    def __init__(self, config: ConfigReader, weights: WeightIndex, *, has_learned_head: bool) -> None:
        """This also maps mHC's GGUF keys and tensor names, so it must be called before the layers are built."""
        config.add_gguf_keys(_GGUF_KEYS)
        weights.add_safetensors_names(_SAFETENSORS_NAMES)
        config.require_value("hyper_connection.single_pass", False)
        self._hidden_size = config.get_int("hidden_size")
        config.require_aligned_sizes("residual streams", self._hidden_size)
        self.stream_count = _read_stream_count(config)
        self._head = _StreamProjection(config, weights, "output_hc", is_read_only=True) if has_learned_head else None

    def expand[BufferT](self, ops: Ops[BufferT], embeddings: BufferT) -> BufferT:
        return ops.concat_heads(1, *[embeddings] * self.stream_count)

    def collapse[BufferT](self, ops: Ops[BufferT], hidden_states: BufferT) -> BufferT:
        if self._head:
            weighted_sum, _ = self._head.read_streams(ops, hidden_states)
            return weighted_sum
        mean, *other_streams = ops.split_heads(hidden_states, *[self._hidden_size] * self.stream_count)
        for stream in other_streams:
            ops.add(mean, stream, 1.0)
        ops.add(mean, mean, 1 / self.stream_count - 1)  # Divides the sum by the stream count.
        return mean


class _StreamProjection:
    """The projection of a token's streams from which its coefficients follow."""

    def __init__(self, config: ConfigReader, weights: WeightIndex, name: str, *, is_read_only: bool) -> None:
        stream_count = _read_stream_count(config)
        logit_count = stream_count if is_read_only else (2 + stream_count) * stream_count
        iteration_count = config.get_int("hc_sinkhorn_iters", 20, maximum=_MAX_ITERATION_COUNT)
        self._matrix = weights.get_tensor(f"{name}_fn", logit_count, stream_count * config.get_int("hidden_size"))
        self._spec = HyperConnectionSpec(
            stream_count,
            scales=weights.get_tensor(f"{name}_scale", 1 if is_read_only else _PART_COUNT),
            biases=weights.get_tensor(f"{name}_base", logit_count),
            norm_epsilon=config.get_float("rms_norm_eps", 1e-6),
            epsilon=config.get_float("hc_eps", 1e-6),
            iteration_count=0 if is_read_only else iteration_count,
        )

    def read_streams[BufferT](self, ops: Ops[BufferT], hidden_states: BufferT) -> tuple[BufferT, BufferT]:
        """Return the weighted sum of the streams, [tokens, hidden_size], and the coefficients for `write_streams`."""
        (coefficients,) = ops.linear(hidden_states, self._matrix)
        return ops.read_streams(self._spec, hidden_states, coefficients), coefficients


def build_hyper_connections(config: ConfigReader, weights: WeightIndex) -> tuple[HyperConnection, HyperConnection]:
    """Return the `connections` of a `DecoderLayer`."""
    token_mixer_connection = HyperConnection(config, weights, "hc_attn", "attn_norm")
    feed_forward_connection = HyperConnection(config, weights, "hc_ffn", "ffn_norm")
    return token_mixer_connection, feed_forward_connection


def _read_stream_count(config: ConfigReader) -> int:
    return config.get_int("hc_mult", 4, minimum=2, maximum=_MAX_STREAM_COUNT)
