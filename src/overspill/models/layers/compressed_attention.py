"""DeepSeek-V4's attention, over a sliding window and over KV rows that each compress a group of tokens."""

from dataclasses import replace
from typing import NamedTuple

from overspill.backends.ops import Ops
from overspill.backends.specs.attention import RopeSpec
from overspill.backends.specs.kv_cache import BLOCK_TOKENS, KvCacheSpec
from overspill.backends.specs.matmul import HeadMatrices
from overspill.backends.specs.sparse_attention import IndexerSpec, SparseAttentionSpec
from overspill.models.config_reader import ConfigReader
from overspill.models.errors import make_invalid_model_error, make_unsupported_variant_error
from overspill.models.layers.attention import MAX_HEAD_SIZE
from overspill.models.layers.linear import Linear, MergedLinear
from overspill.models.layers.norm import RmsNorm
from overspill.models.layers.pooling import GroupPooling
from overspill.models.layers.rope import build_rope_spec
from overspill.models.weight_index import WeightIndex

_MAX_HEAD_COUNT = 1024
_MAX_SELECTED_ROWS = 1 << 14  # The limit of both the indexer's `top_k` and the window.


class Compression(NamedTuple):
    """How a layer compresses the KV of all tokens, beside the window that it keeps uncompressed."""

    group_size: int
    # Compressed sparse attention (CSA) has overlapping groups, of which an indexer selects a few. Heavily compressed
    # attention (HCA) attends to all its groups.
    is_sparse: bool


class CompressedAttention:
    """Multi-query attention in which a row is both the key and the value, with low-rank queries and outputs.

    RoPE rotates the last dimensions of each head. Since that rotates the values too, the output is rotated back by the
    query's position, which leaves only relative positions in it.
    """

    def __init__(self, config: ConfigReader, weights: WeightIndex, compression: Compression | None) -> None:
        hidden_size = config.get_int("hidden_size")
        head_count = config.get_int("num_attention_heads", maximum=_MAX_HEAD_COUNT)
        head_size = config.get_int("head_dim", maximum=MAX_HEAD_SIZE)
        q_lora_rank = config.get_int("q_lora_rank")
        config.require_value("num_key_value_heads", 1)
        config.require_value("attention.value_length", head_size)

        rope = build_rope_spec(config, weights, head_size, is_interleaved=True)
        self._rope = _move_rope_to_last_dims(config, rope, head_size)
        self._inverse_rope = replace(self._rope, frequencies=tuple(-frequency for frequency in rope.frequencies))
        self._q_a_and_kv_proj = MergedLinear(weights, hidden_size, {"attn_q_a": q_lora_rank, "attn_kv": head_size})
        self._q_a_norm = RmsNorm(config, weights, "attn_q_a_norm", q_lora_rank)
        self._q_b_proj = Linear(weights, "attn_q_b", q_lora_rank, head_count * head_size)
        self._q_b_norm = RmsNorm(config, weights, None, head_size)
        self._kv_norm = RmsNorm(config, weights, "attn_kv_a_norm", head_size)
        self._output_proj = _GroupedOutputProjection(config, weights, head_count, head_size)

        self._indexer = None
        self._compressor = None
        indexer_spec = None
        cache_index = None
        if compression:
            if compression.is_sparse:
                self._indexer = _Indexer(config, weights, compression, rope)
                indexer_spec = self._indexer.spec
            self._compressor = _Compressor(config, weights, "attn_compressor", head_size, compression, self._rope)
            cache_spec = KvCacheSpec.for_sparse_attention(head_size, indexer_spec, compression.group_size)
            cache_index = config.register_kv_cache(cache_spec)
        window_size = config.get_int("sliding_window", maximum=_MAX_SELECTED_ROWS)
        self._spec = SparseAttentionSpec(
            cache_index,
            head_size,
            scale=head_size**-0.5,
            indexer=indexer_spec,
            latent_size=head_size,
            tokens_per_row=compression.group_size if compression else 1,
            window_cache_index=config.register_kv_cache(KvCacheSpec.for_latent_window(head_size, window_size)),
            window_size=window_size,
            sinks=weights.get_tensor("attn_sinks", head_count),
        )

    def __call__[BufferT](self, ops: Ops[BufferT], hidden_states: BufferT) -> BufferT:
        """`hidden_states` and the output are [tokens, hidden_size]."""
        head_size = self._spec.head_size
        query_latent, window_rows = self._q_a_and_kv_proj(ops, hidden_states)
        window_rows = self._kv_norm(ops, window_rows)  # [tokens, head_size]
        query_latent = self._q_a_norm(ops, query_latent)  # [tokens, q_lora_rank]
        if self._indexer:  # It comes first, so that reading its rows from disk overlaps the projections below.
            self._indexer.select_groups(ops, hidden_states, query_latent)
        queries = self._q_b_norm(ops, self._q_b_proj(ops, query_latent))  # [tokens, heads * head_size]
        ops.apply_rope(self._rope, head_size, queries, window_rows)
        compressed_rows = self._compressor(ops, hidden_states) if self._compressor else None
        output = ops.attend_sparse(self._spec, queries, compressed_rows, window_keys=window_rows)
        ops.apply_rope(self._inverse_rope, head_size, output)
        return self._output_proj(ops, output)


class _Compressor:
    """Pools each group of tokens into one row, which is normalised, and rotated by the group's first position."""

    def __init__(
        self,
        config: ConfigReader,
        weights: WeightIndex,
        name: str,
        row_size: int,
        compression: Compression,
        rope: RopeSpec,
    ) -> None:
        """The tensors are `NAME_kv`, `NAME_gate`, `NAME_ape` (the position bias) and `NAME_norm`."""
        group_size = compression.group_size
        projection_size = 2 * row_size if compression.is_sparse else row_size
        output_sizes = {f"{name}_kv": projection_size, f"{name}_gate": projection_size}
        position_bias = weights.get_tensor(f"{name}_ape", group_size, projection_size)
        self._kv_and_gate_proj = MergedLinear(weights, config.get_int("hidden_size"), output_sizes)
        self._pooling = GroupPooling(config, row_size, group_size, position_bias, is_overlapping=compression.is_sparse)
        self._norm = RmsNorm(config, weights, f"{name}_norm", row_size)
        self._rope = replace(rope, position_stride=group_size)
        self._row_size = row_size

    def __call__[BufferT](self, ops: Ops[BufferT], hidden_states: BufferT) -> BufferT:
        """Return [tokens, row_size]. A group's row is that of its last token."""
        values, gates = self._kv_and_gate_proj(ops, hidden_states)
        rows = self._norm(ops, self._pooling(ops, values, gates))
        ops.apply_rope(self._rope, self._row_size, rows)
        return rows


class _Indexer:
    """Selects the compressed rows that each token attends to, by keys from a smaller compressor of its own."""

    def __init__(self, config: ConfigReader, weights: WeightIndex, compression: Compression, rope: RopeSpec) -> None:
        group_size = compression.group_size
        if BLOCK_TOKENS % group_size:
            feature = f"indexer groups of {group_size} tokens rather than a divisor of {BLOCK_TOKENS}"
            raise make_unsupported_variant_error(config.path, feature)
        head_count = config.get_int("index_n_heads", maximum=_MAX_HEAD_COUNT)
        head_size = config.get_int("index_head_dim", maximum=MAX_HEAD_SIZE)
        top_k = config.get_int("index_topk", maximum=_MAX_SELECTED_ROWS)
        self._rope = _move_rope_to_last_dims(config, rope, head_size)
        self._q_b_proj = Linear(weights, "indexer.attn_q_b", config.get_int("q_lora_rank"), head_count * head_size)
        self._weights_proj = Linear(weights, "indexer.proj", config.get_int("hidden_size"), head_count)
        self._compressor = _Compressor(config, weights, "indexer_compressor", head_size, compression, self._rope)
        cache_index = config.register_kv_cache(KvCacheSpec.for_index(head_size, group_size))
        self.spec = IndexerSpec(cache_index, head_size, top_k, group_size)

    def select_groups[BufferT](self, ops: Ops[BufferT], hidden_states: BufferT, query_latent: BufferT) -> None:
        """The model's constant factors on the scores are omitted, since they do not change the selection."""
        queries = self._q_b_proj(ops, query_latent)  # [tokens, heads * head_size]
        ops.apply_rope(self._rope, self.spec.head_size, queries)
        keys = self._compressor(ops, hidden_states)  # [tokens, head_size]
        head_weights = self._weights_proj(ops, hidden_states)  # [tokens, heads]
        ops.select_groups(self.spec, queries, keys, head_weights)


class _GroupedOutputProjection:
    """Projects each group of heads to `o_lora_rank` values, and all groups' results to the hidden size."""

    def __init__(self, config: ConfigReader, weights: WeightIndex, head_count: int, head_size: int) -> None:
        group_count = config.get_int("o_groups", maximum=head_count)
        if head_count % group_count:
            cause = f"its {head_count} attention heads cannot form {group_count} equal output groups"
            raise make_invalid_model_error(config.path, cause)
        rank = config.get_int("o_lora_rank")
        config.require_aligned_sizes("output groups", rank)
        matrices = weights.get_tensor("attn_output_a", group_count * rank, head_count // group_count * head_size)
        self._o_a_matrices = HeadMatrices(matrices, group_count, range(rank))
        self._o_b_proj = Linear(weights, "attn_output_b", group_count * rank, config.get_int("hidden_size"))

    def __call__[BufferT](self, ops: Ops[BufferT], attention_output: BufferT) -> BufferT:
        """Map [tokens, heads * head_size] to [tokens, hidden_size]."""
        return self._o_b_proj(ops, ops.per_head_linear(attention_output, self._o_a_matrices))


def _move_rope_to_last_dims(config: ConfigReader, rope: RopeSpec, head_size: int) -> RopeSpec:
    rotary_dim = 2 * len(rope.frequencies)
    if rotary_dim > head_size:
        cause = f"its rotary dimension is {rotary_dim}, which exceeds a head size of {head_size}"
        raise make_invalid_model_error(config.path, cause)
    config.require_aligned_sizes("heads and rotary parts", head_size, rotary_dim)
    return replace(rope, first_dim=head_size - rotary_dim)
