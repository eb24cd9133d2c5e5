"""The multi-token prediction (MTP) head: one more decoder layer, which drafts tokens from the model's hidden states."""

from collections.abc import Sequence
from typing import NamedTuple

from overspill.backends.ops import Ops
from overspill.backends.specs.matmul import MlpWeights
from overspill.checkpoint import Tensor
from overspill.errors import CheckpointError
from overspill.models.config_reader import ConfigReader
from overspill.models.decoder import Decoder
from overspill.models.errors import make_unsupported_variant_error
from overspill.models.layer_stack import LayerBuilder
from overspill.models.layers.embedding import TokenEmbedding
from overspill.models.layers.mtp_input import MtpInputProjection
from overspill.models.layers.norm import RmsNorm
from overspill.models.layers.residual import ResidualStreams
from overspill.models.weight_index import WeightIndex


class MtpTarget(NamedTuple):
    """The model that a head drafts for."""

    model: Decoder
    is_same_checkpoint: bool  # False if the head has a checkpoint of its own.


class MtpHead:
    """Maps the token at position p and the model's hidden state at p - 1 to logits for the token at p + 1.

    The hidden state that the head writes for position p stands in for the model's, as the input of its next draft step.
    Of a checkpoint with several MTP layers, only the first is used.

    Attributes:
        kv_cache_specs: The head's own caches, with cache indices from 0.
        kv_cache_layer_indices: For each cache, the index of the head's layer, which follows the model's last layer.
        layer_order: That index, once.
        experts_by_layer: One item, which continues the model's `experts_by_layer`. It is empty for a dense layer.
        top_k: The number of experts that the layer selects for one token, or 0 for a dense layer.
        hidden_state_width: The width of the rows that the head reads and writes. It equals the model's.
    """

    def __init__(
        self,
        config: ConfigReader,
        weights: WeightIndex,
        target: MtpTarget,
        build_layer: LayerBuilder,
        streams: ResidualStreams | None = None,
        *,
        has_joint_stream_norm: bool = False,
    ) -> None:
        """
        Args:
            streams: For a head whose hidden states are several residual streams. It collapses them for the LM head.
            has_joint_stream_norm: See `MtpInputProjection`.
        """
        model = target.model
        stream_count = streams.stream_count if streams else 1
        self.hidden_state_width = stream_count * config.get_int("hidden_size")
        self.vocab_size = model.vocab_size
        self.max_position_embeddings = model.max_position_embeddings
        _check_model_sizes(config, model, self.hidden_state_width)
        if weights.has_tensor("d2t"):
            raise make_unsupported_variant_error(config.path, "an MTP head with a reduced vocabulary (d2t)")

        head_weights = weights.for_mtp_head()
        own_embedding = _find_own_matrix(config, weights, target, "nextn.embed_tokens", "token_embd")
        self._embed_tokens = TokenEmbedding(own_embedding) if own_embedding else model.embed_tokens
        self._input_projection = MtpInputProjection(config, head_weights, stream_count, has_joint_stream_norm)
        self._layer = build_layer(config.for_layer(config.layer_count), weights.for_mtp_layer(0))
        self._streams = streams
        self._norm = model.norm
        if model.norm and head_weights.has_tensor("nextn.shared_head_norm"):
            self._norm = RmsNorm(config, head_weights, "nextn.shared_head_norm")
        self._lm_head = _find_own_matrix(config, weights, target, "nextn.shared_head_head", "output") or model.lm_head

        moe = self._layer.moe
        self.kv_cache_specs = config.kv_cache_specs
        self.kv_cache_layer_indices = config.kv_cache_layer_indices
        self.layer_order: Sequence[int] = [config.layer_count]
        self.experts_by_layer: list[Sequence[MlpWeights]] = [moe.spec.experts if moe else ()]
        self.top_k = moe.spec.router.top_k if moe else 0

    def forward[BufferT](self, ops: Ops[BufferT]) -> BufferT:
        """Record one step, and return the logits of the tokens that need them, as [outputs, vocab_size]."""
        previous_states = ops.read_hidden_states(self.hidden_state_width)  # [tokens, hidden_state_width]
        hidden_states = self._input_projection(ops, self._embed_tokens(ops), previous_states)
        with ops.scope():
            self._layer.apply_token_mixer(ops, hidden_states)
        hidden_states = ops.select_output_rows(hidden_states)  # [outputs, hidden_state_width]
        with ops.scope():
            self._layer.apply_feed_forward(ops, hidden_states)
        if self._streams:
            ops.write_hidden_states(hidden_states)
            hidden_states = self._streams.collapse(ops, hidden_states)  # [outputs, hidden_size]
        if self._norm:
            hidden_states = self._norm(ops, hidden_states)
        if not self._streams:
            ops.write_hidden_states(hidden_states)
        (logits,) = ops.linear(ops.select_logit_rows(hidden_states), self._lm_head)
        return logits


def _check_model_sizes(config: ConfigReader, model: Decoder, hidden_state_width: int) -> None:
    sizes_by_description = {
        "layer count": (config.layer_count, len(model.experts_by_layer)),
        "hidden size": (config.get_int("hidden_size"), model.lm_head.shape[1]),
        "hidden state width": (hidden_state_width, model.hidden_state_width),
    }
    for description, (head_size, model_size) in sizes_by_description.items():
        if head_size != model_size:
            raise make_mismatch_error(config, f"whose {description} is {head_size}, not {model_size}")


def make_mismatch_error(config: ConfigReader, difference: str) -> CheckpointError:
    return CheckpointError(f"{config.path} holds the multi-token prediction (MTP) head of a model {difference}")


def _find_own_matrix(
    config: ConfigReader, weights: WeightIndex, target: MtpTarget, name_in_head: str, name_in_model: str
) -> Tensor | None:
    """Return the head's own embedding or LM head, [vocab_size, hidden_size], or None if it shares the model's."""
    hidden_size = config.get_int("hidden_size")
    matrix = weights.for_mtp_head().find_tensor(name_in_head, None, hidden_size)
    # llama.cpp's converter copies the model's matrices into a head's own file. Loading them would only waste memory.
    copy = None if target.is_same_checkpoint else weights.find_tensor(name_in_model, None, hidden_size)
    for tensor in filter(None, (matrix, copy)):
        if (row_count := tensor.shape[0]) != target.model.vocab_size:
            raise make_mismatch_error(config, f"whose vocabulary size is {row_count}, not {target.model.vocab_size}")
    return matrix
