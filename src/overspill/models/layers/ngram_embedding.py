"""Qwen4's n-gram embeddings (PLE): table rows, addressed by hashes of the last tokens, are added to the streams."""

from overspill.backends.ops import Ops
from overspill.backends.specs.kv_cache import KvCacheSpec
from overspill.backends.specs.recurrence import MAX_CONV_WINDOW, ConvOptions, get_conv_state_bytes
from overspill.models.config_reader import ConfigReader
from overspill.models.layers.gated_residual import build_stream_norm
from overspill.models.layers.linear import MergedLinear
from overspill.models.layers.ngram_table import NgramTable
from overspill.models.weight_index import WeightIndex


class NgramEmbedding:
    """Each stream gates the embedding's value by how well it matches the embedding's key for that stream.

    The gated values, and a dilated convolution of their norm, are added to the streams.
    """

    def __init__(self, config: ConfigReader, weights: WeightIndex) -> None:
        self._table = NgramTable(config, weights)
        self._key_norm = build_stream_norm(config, weights, "ple_norm_key")
        self._query_norm = build_stream_norm(config, weights, "ple_norm_query")
        self._conv_norm = build_stream_norm(config, weights, "ple_norm_conv")
        hidden_size = self._key_norm.hidden_size
        width = self._key_norm.stream_count * hidden_size
        self._kv_proj = MergedLinear(weights, self._table.width, {"ple_key": width, "ple_value": hidden_size})

        dilation = config.get_int("ngram_size")
        tap_count = config.get_int("ple_conv_kernel_size", minimum=2, maximum=MAX_CONV_WINDOW // dilation)
        self._conv_weight = weights.get_tensor("ple_conv1d", width, tap_count).flatten()
        self._conv_options = ConvOptions(dilation=dilation)
        state_bytes = get_conv_state_bytes(width, tap_count, dilation)
        self._cache_index = config.register_kv_cache(KvCacheSpec.for_recurrent(state_bytes))

    def add_to_streams[BufferT](self, ops: Ops[BufferT], hidden_states: BufferT) -> None:
        """`hidden_states` are [tokens, streams * hidden_size], and change in place."""
        keys, values = self._kv_proj(ops, self._table(ops))  # [tokens, streams * hidden_size], [tokens, hidden_size]
        gated_values = ops.normalize_streams(self._key_norm, keys)  # Holds the keys until they are overwritten.
        with ops.scope():
            ops.gate_by_similarity(gated_values, ops.normalize_streams(self._query_norm, hidden_states), values)
        convolved = ops.normalize_streams(self._conv_norm, gated_values)
        ops.causal_conv1d(self._cache_index, convolved, self._conv_weight, self._conv_options)
        ops.add(hidden_states, gated_values, 1.0)
        ops.add(hidden_states, convolved, 1.0)
