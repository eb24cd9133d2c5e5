"""The projection through which a multi-token prediction (MTP) head combines a token with the previous hidden state."""

from overspill.backends.ops import Ops
from overspill.models.config_reader import ConfigReader
from overspill.models.layers.linear import Linear
from overspill.models.layers.norm import RmsNorm
from overspill.models.weight_index import WeightIndex


class MtpInputProjection:
    """Computes `eh_proj(concat(enorm(embedding), hnorm(stream)))` for each residual stream.

    Some safetensors checkpoints store the two halves of `eh_proj`'s columns separately, as `e_proj` and `h_proj`.
    """

    def __init__(self, config: ConfigReader, weights: WeightIndex, stream_count: int, has_joint_norm: bool) -> None:
        """With `has_joint_norm`, `hnorm` normalises all streams as one vector, rather than each by itself."""
        hidden_size = config.get_int("hidden_size")
        config.require_aligned_sizes("an MTP head with hidden states", hidden_size)
        self._stream_sizes = [hidden_size] * stream_count
        self._embedding_norm = RmsNorm(config, weights, "nextn.enorm")
        self._hidden_norm = RmsNorm(config, weights, "nextn.hnorm", sum(self._stream_sizes) if has_joint_norm else None)
        self._embedding_proj = None
        if weights.has_tensor("nextn.e_proj"):
            self._embedding_proj = Linear(weights, "nextn.e_proj", hidden_size, hidden_size)
            self._stream_proj = Linear(weights, "nextn.h_proj", hidden_size, hidden_size)
        else:
            self._stream_proj = Linear(weights, "nextn.eh_proj", 2 * hidden_size, hidden_size)

    def __call__[BufferT](self, ops: Ops[BufferT], embeddings: BufferT, hidden_states: BufferT) -> BufferT:
        """Map `embeddings` and `hidden_states`, [tokens, streams * hidden_size], to the shape of the latter."""
        embeddings = self._embedding_norm(ops, embeddings)
        hidden_states = self._hidden_norm(ops, hidden_states)
        has_several_streams = len(self._stream_sizes) > 1
        streams = ops.split_heads(hidden_states, *self._stream_sizes) if has_several_streams else [hidden_states]
        if self._embedding_proj:
            projected_embeddings = self._embedding_proj(ops, embeddings)
            outputs = [self._stream_proj(ops, stream) for stream in streams]
            for output in outputs:
                ops.add(output, projected_embeddings, 1.0)
        else:
            outputs = [self._stream_proj(ops, ops.concat_heads(1, embeddings, stream)) for stream in streams]
        return ops.concat_heads(1, *outputs) if has_several_streams else outputs[0]
