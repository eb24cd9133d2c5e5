"""The decoder's layers, and the order in which they run."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Self, override

from overspill.backends.ops import Ops
from overspill.backends.specs.kv_cache import KvCacheSpec
from overspill.models.config_reader import ConfigReader
from overspill.models.layers.decoder_layer import DecoderLayer
from overspill.models.layers.moe import SparseMoe
from overspill.models.layers.residual import ResidualStreams
from overspill.models.weight_index import WeightIndex

type LayerBuilder = Callable[[ConfigReader, WeightIndex], DecoderLayer]


class LayerStack(ABC):
    """Everything between the token embedding and the output norm."""

    moe_by_layer: Sequence[SparseMoe | None]  # None for a layer that is dense or that does not run.
    written_width: int | None = None  # If `apply` calls `write_hidden_states`, the width of the rows that it passes.

    @property
    def layer_order(self) -> Sequence[int]:
        """The layer indices in the order in which a step runs them. A looped layer appears once for each pass."""
        return range(len(self.moe_by_layer))

    @abstractmethod
    def apply[BufferT](self, ops: Ops[BufferT], embeddings: BufferT) -> BufferT:
        """Map [tokens, hidden_size] to the rows of the tokens that need logits, [outputs, hidden_size]."""

    @abstractmethod
    def build_reduced_stack(self) -> Self:
        """Return a copy with as few layers as run the same kernels. `moe_by_layer` keeps its length."""


class SequentialStack(LayerStack):
    """Runs each `DecoderLayer` once, in order."""

    def __init__(
        self,
        config: ConfigReader,
        weights: WeightIndex,
        build_layer: LayerBuilder,
        streams: ResidualStreams | None = None,
        *,
        writes_streams: bool = False,
    ) -> None:
        """
        Args:
            build_layer: Called once per layer, with that layer's views of `config` and `weights`.
            streams: For a model with several residual streams.
            writes_streams: Whether the model's MTP head reads the streams, rather than the output norm's result.
        """
        self._streams = streams
        if streams and writes_streams:
            self.written_width = streams.stream_count * config.get_int("hidden_size")
        self._layers: list[DecoderLayer] = []
        self._cache_specs_by_layer: list[tuple[KvCacheSpec, ...]] = []
        for layer_index in range(config.layer_count):
            first_cache_index = len(config.kv_cache_specs)
            self._layers.append(build_layer(config.for_layer(layer_index), weights.for_layer(layer_index)))
            self._cache_specs_by_layer.append(tuple(config.kv_cache_specs[first_cache_index:]))
        self.moe_by_layer = [layer.moe for layer in self._layers]

    @override
    def apply[BufferT](self, ops: Ops[BufferT], embeddings: BufferT) -> BufferT:
        # [tokens, streams * hidden_size]
        hidden_states = self._streams.expand(ops, embeddings) if self._streams else embeddings
        for index, layer in enumerate(self._layers):
            with ops.scope():
                layer.apply_token_mixer(ops, hidden_states)
            if layer is self._layers[-1]:
                # Every layer has now written its KV, so only the tokens that need logits have to go further.
                hidden_states = ops.select_output_rows(hidden_states)  # [outputs, streams * hidden_size]
            if layer.moe:
                self._predict_routing(ops, hidden_states, first_index=index + 1)
            with ops.scope():
                layer.apply_feed_forward(ops, hidden_states)
        if self.written_width is not None:
            ops.write_hidden_states(hidden_states)
        return self._streams.collapse(ops, hidden_states) if self._streams else hidden_states

    @override
    def build_reduced_stack(self) -> Self:
        """Keep the first layer of each combination of KV cache specs and expert formats."""
        first_layer_by_type: dict[object, int] = {}
        for layer_index, moe in enumerate(self.moe_by_layer):
            expert_formats = tuple(matrix.format for matrix in moe.spec.experts[0]) if moe else ()
            first_layer_by_type.setdefault((self._cache_specs_by_layer[layer_index], expert_formats), layer_index)
        kept_indices = first_layer_by_type.values()

        reduced = copy.copy(self)
        reduced._layers = [self._layers[layer_index] for layer_index in kept_indices]
        reduced.moe_by_layer = [
            moe if layer_index in kept_indices else None for layer_index, moe in enumerate(self.moe_by_layer)
        ]
        return reduced

    def _predict_routing[BufferT](self, ops: Ops[BufferT], hidden_states: BufferT, first_index: int) -> None:
        """Run the routers of the layers from `first_index` early, so that their experts can be prefetched.

        The prediction is accurate because the hidden states change little from one layer to the next.
        """
        for layer in self._layers[first_index : first_index + ops.lookahead_layers]:
            if layer.moe:
                with ops.scope():
                    layer.moe.predict_routing(ops, layer.compute_router_input(ops, hidden_states))
