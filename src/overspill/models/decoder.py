"""The decoder-only transformer that all families share: token embeddings, decoder layers, and the LM head."""

import copy
from collections.abc import Sequence
from typing import Self

from overspill.backends.ops import Ops
from overspill.backends.specs.matmul import MlpWeights
from overspill.models.config_reader import ConfigReader
from overspill.models.layer_stack import LayerBuilder, LayerStack, SequentialStack
from overspill.models.layers.embedding import TokenEmbedding
from overspill.models.layers.norm import RmsNorm
from overspill.models.weight_index import WeightIndex


class Decoder:
    """A causal language model, like a `...ForCausalLM` class in transformers.

    Attributes:
        kv_cache_specs: What the layers keep between steps, by cache index.
        kv_cache_layer_indices: The decoder layer that each cache belongs to, by cache index.
        experts_by_layer: The routed experts' weights, as [layer][expert id]. A dense layer has none.
        top_k: The most experts that a layer selects for one token, or 0 for a dense model.
        hidden_state_width: The width of the rows that `forward` passes to `write_hidden_states`, for an `MtpHead`.
        embed_tokens, norm, lm_head: The parts that an `MtpHead` may share.
    """

    def __init__(
        self,
        config: ConfigReader,
        weights: WeightIndex,
        layers: LayerBuilder | LayerStack,
        *,
        embedding_scale: float = 1.0,
        logit_scale: float = 1.0,
        has_output_norm: bool = True,
        vocab_size: int | None = None,
    ) -> None:
        """
        Args:
            layers: A stack, or the function that builds each layer of a `SequentialStack` with one residual stream.
            logit_scale: A factor that the output norm applies.
            has_output_norm: False if the stack's output is already normalised.
            vocab_size: For a checkpoint whose embedding and LM head are padded with rows that are not tokens.
        """
        config.require_value("is_causal", True)
        config.require_value("pooling_type", 0)  # Any other value marks an embedding model.
        hidden_size = config.get_int("hidden_size")
        may_tie_embeddings = config.is_gguf or config.get("tie_word_embeddings", False)
        is_tied = may_tie_embeddings and not weights.has_tensor("output")
        embedding_weight = weights.get_tensor("token_embd", None, hidden_size)
        self.embed_tokens = TokenEmbedding(embedding_weight, scale=embedding_scale, is_tied=is_tied)
        self.vocab_size = self.embed_tokens.weight.shape[0]
        self.max_position_embeddings = config.get_int("max_position_embeddings")

        self._stack = layers if isinstance(layers, LayerStack) else SequentialStack(config, weights, layers)
        self.kv_cache_specs = config.kv_cache_specs
        self.kv_cache_layer_indices = config.kv_cache_layer_indices
        self.experts_by_layer = _list_experts(self._stack)
        self.top_k = max((moe.spec.router.top_k for moe in self._stack.moe_by_layer if moe), default=0)
        self.hidden_state_width = self._stack.written_width or hidden_size

        self.norm = RmsNorm(config, weights, "output_norm", scale=logit_scale) if has_output_norm else None
        if is_tied:
            self.lm_head = self.embed_tokens.weight
        else:
            self.lm_head = weights.get_tensor("output", self.vocab_size, hidden_size)
        self._logit_soft_cap = config.get_optional_float("final_logit_softcapping")
        if vocab_size is not None:
            self._truncate_vocabulary(vocab_size)

    @property
    def layer_order(self) -> Sequence[int]:
        """See `LayerStack.layer_order`."""
        return self._stack.layer_order

    def forward[BufferT](self, ops: Ops[BufferT]) -> BufferT:
        """Record one step, and return the logits of the tokens that need them, as [outputs, vocab_size]."""
        hidden_states = self._stack.apply(ops, self.embed_tokens(ops))  # [outputs, hidden_size]
        if self.norm:
            hidden_states = self.norm(ops, hidden_states)
        if self._stack.written_width is None:
            ops.write_hidden_states(hidden_states)
        (logits,) = ops.linear(ops.select_logit_rows(hidden_states), self.lm_head)
        if self._logit_soft_cap:
            ops.soft_cap(logits, self._logit_soft_cap)
        return logits

    def build_reduced_model(self, max_vocab_size: int) -> Self:
        """Return a small model that runs the same kernels, for the GPU self-test.

        It keeps the first `max_vocab_size` tokens and a few layers. Layers keep their indices, so `kv_cache_specs` and
        `experts_by_layer` keep their lengths.
        """
        reduced = copy.copy(self)
        reduced._stack = self._stack.build_reduced_stack()
        reduced.experts_by_layer = _list_experts(reduced._stack)
        reduced._truncate_vocabulary(max_vocab_size)
        return reduced

    def _truncate_vocabulary(self, max_vocab_size: int) -> None:
        self.vocab_size = min(max_vocab_size, self.vocab_size)
        self.embed_tokens = self.embed_tokens.truncate_vocabulary(self.vocab_size)
        self.lm_head = self.lm_head.slice_rows(0, self.vocab_size)


def _list_experts(stack: LayerStack) -> list[Sequence[MlpWeights]]:
    return [moe.spec.experts if moe else () for moe in stack.moe_by_layer]
