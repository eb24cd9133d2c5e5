"""Inkling's decoder layer, whose sublayers attend over the outputs of earlier blocks of layers for their inputs."""

from collections.abc import Sequence
from typing import NamedTuple

from overspill.backends.ops import Ops
from overspill.backends.specs.depth_attention import DepthQuery, MessageGate
from overspill.checkpoint import Tensor
from overspill.models.config_reader import ConfigReader
from overspill.models.layers.moe import SparseMoe
from overspill.models.layers.relative_attention import LayerCaches, RelativeAttention
from overspill.models.layers.short_conv import ShortConvolution
from overspill.models.weight_index import WeightIndex

GATE_NAMES = ("q", "k", "v", "ffn")  # A looped layer's message gates, one for each input of its sublayers.


class DepthQueries(NamedTuple):
    """A layer's learned queries, each [hidden_size]."""

    attention: Sequence[Tensor]  # One, or one each for the queries, keys and values. The first layer has none.
    feed_forward: Tensor
    messages: Sequence[Tensor]  # For each of `GATE_NAMES`, if the layer is looped.


class StateRanges(NamedTuple):
    """The indices of the depth states that one run of a layer uses."""

    attention: range  # What the attention's inputs attend over.
    feed_forward: range  # The same, and `output_index` if the layer starts a block.
    output_index: int  # The running sum of the outputs of the layer's block.
    messages: range | None  # The states that the loop's previous pass wrote.


class _SublayerInput(NamedTuple):
    query: Tensor | None
    norm_weight: Tensor
    gate: MessageGate | None  # Its query's `state_indices` are set for each pass.


class DepthLayer:
    """`states` is [tokens, depth states * hidden_size]. Each sublayer's output is convolved, and added to one state.

    Attributes:
        conv_state_bytes: The size of the recurrent state of one run of the layer.
    """

    def __init__(
        self, config: ConfigReader, weights: WeightIndex, queries: DepthQueries, moe: SparseMoe, *, is_sliding: bool
    ) -> None:
        hidden_size = config.get_int("hidden_size")
        self.attention = RelativeAttention(config, weights, is_sliding=is_sliding)
        self.moe = moe
        self._is_sliding = is_sliding
        self._epsilon = config.get_float("rms_norm_eps")
        self._attention_conv = ShortConvolution(
            config, weights, "attn_post_conv", hidden_size, self.attention.state_stop_bytes
        )
        self._feed_forward_conv = ShortConvolution(
            config, weights, "ffn_post_conv", hidden_size, self._attention_conv.state_stop_bytes
        )
        self.conv_state_bytes = self._feed_forward_conv.state_stop_bytes

        attention_queries: list[Tensor | None] = [*queries.attention] or [None]
        attention_queries *= 3 // len(attention_queries)
        norm_names = ["attn_norm"] * 3 if is_sliding else ["attn_q_inp_norm", "attn_k_inp_norm", "attn_v_inp_norm"]
        norm_weights = [weights.get_tensor(name, hidden_size) for name in (*norm_names, "ffn_norm")]
        gates = _read_gates(config, weights, queries.messages) if queries.messages else [None] * len(GATE_NAMES)
        inputs = list(map(_SublayerInput, [*attention_queries, queries.feed_forward], norm_weights, gates))
        self._attention_inputs = inputs[:-1]
        self._feed_forward_input = inputs[-1]

    def apply_attention[BufferT](
        self, ops: Ops[BufferT], states: BufferT, ranges: StateRanges, caches: LayerCaches, embeddings: BufferT
    ) -> None:
        """The first layer reads `embeddings` directly."""
        has_one_input = self._is_sliding and ranges.messages is None
        inputs = []
        for source in self._attention_inputs[: 1 if has_one_input else None]:
            if source.query is None:
                inputs.append(ops.rms_norm(embeddings, source.norm_weight, self._epsilon))
            else:
                inputs.append(self._read_input(ops, source, states, ranges.attention, ranges.messages))
        output = self.attention(ops, caches, inputs)  # [tokens, hidden_size]
        self._attention_conv(ops, caches.conv_index, output)
        ops.write_depth_state(states, ranges.output_index, output, accumulate=ranges.output_index in ranges.attention)

    def apply_feed_forward[BufferT](
        self, ops: Ops[BufferT], states: BufferT, ranges: StateRanges, caches: LayerCaches
    ) -> None:
        hidden_states = self._read_input(ops, self._feed_forward_input, states, ranges.feed_forward, ranges.messages)
        output = self.moe(ops, hidden_states)  # [tokens, hidden_size]
        self._feed_forward_conv(ops, caches.conv_index, output)
        ops.write_depth_state(states, ranges.output_index, output, accumulate=True)

    def predict_routing[BufferT](self, ops: Ops[BufferT], states: BufferT, state_indices: range) -> None:
        """Run the router early. The message gate is skipped, since it has more weights to read than the router."""
        self.moe.predict_routing(ops, self._read_input(ops, self._feed_forward_input, states, state_indices, None))

    def _read_input[BufferT](
        self,
        ops: Ops[BufferT],
        source: _SublayerInput,
        states: BufferT,
        state_indices: range,
        message_indices: range | None,
    ) -> BufferT:
        assert source.query
        gate = None
        if source.gate and message_indices:
            gate = source.gate._replace(query=source.gate.query._replace(state_indices=message_indices))
        query = DepthQuery(source.query, state_indices)
        return ops.attend_over_depth(states, query, source.norm_weight, self._epsilon, gate)


def _read_gates(config: ConfigReader, weights: WeightIndex, queries: Sequence[Tensor]) -> list[MessageGate | None]:
    hidden_size = config.get_int("hidden_size")
    rank = config.get_int("loop_gate_rank")
    return [
        MessageGate(
            DepthQuery(query, range(0)),
            down=weights.get_tensor(f"loop_{name}_ctrl_down", rank, 2 * hidden_size),
            forget=weights.get_tensor(f"loop_{name}_ctrl_forget", hidden_size, rank),
            gain=weights.get_tensor(f"loop_{name}_ctrl_gain", hidden_size, rank),
        )
        for name, query in zip(GATE_NAMES, queries, strict=True)
    ]
