"""DeepSeek Sparse Attention (DSA), from DeepSeek-V3.2: MLA over the tokens that an indexer selects."""

from dataclasses import replace

from overspill.backends.ops import Ops
from overspill.backends.specs.attention import RopeSpec
from overspill.backends.specs.kv_cache import BLOCK_TOKENS, KvCacheSpec
from overspill.backends.specs.sparse_attention import IndexerSpec, SparseAttentionSpec
from overspill.models.config_reader import ConfigReader
from overspill.models.errors import make_invalid_model_error, make_unsupported_variant_error
from overspill.models.layers.attention import MAX_HEAD_SIZE
from overspill.models.layers.linear import Linear, MergedLinear
from overspill.models.layers.mla import MlaAttention, MlaProjections
from overspill.models.layers.pooling import GroupPooling
from overspill.models.weight_index import WeightIndex

_GGUF_KEYS = {
    "index_head_dim": ["attention.indexer.key_length"],
    "index_kpool": ["attention.indexer.kpool"],
    "index_kpool_always_select_tail": ["attention.indexer.kpool_select_tail"],
    "index_n_heads": ["attention.indexer.head_count"],
    "index_topk": ["attention.indexer.top_k"],
    "indexer_types": ["attention.indexer.types"],
}
_SAFETENSORS_NAMES = {
    "indexer.attn_q_b": "self_attn.indexer.wq_b",
    "indexer.attn_k": "self_attn.indexer.wk",
    "indexer.proj": "self_attn.indexer.weights_proj",
    "indexer.k_norm": "self_attn.indexer.k_norm",
    "indexer_compressor_gate": "self_attn.indexer.index_kpool_compress_gate",
    "indexer_compressor_ape": "self_attn.indexer.index_kpool_compress_ape",
}
# A full layer has an indexer, and a shared layer uses the selection of the last full one. GGUF stores booleans.
_FULL_LAYER_TYPES = ("full", "F", True)
_SHARED_LAYER_TYPES = ("shared", "S", False)
_MAX_LAYER_COUNT = 4096
_MAX_HEAD_COUNT = 256
_MAX_SELECTED_TOKENS = 1 << 16


class Indexer:
    """Scores the earlier tokens, or pooled groups of them, with small queries and one cached key for each.

    The original also rotates queries and keys by a Hadamard matrix and scales the scores, which changes no selection.
    """

    def __init__(
        self, config: ConfigReader, weights: WeightIndex, mla: MlaProjections, *, is_pooled: bool, is_shared: bool
    ) -> None:
        """With `is_shared`, later layers may use the selection."""
        head_count = config.get_int("index_n_heads", maximum=_MAX_HEAD_COUNT)
        head_size = config.get_int("index_head_dim", maximum=MAX_HEAD_SIZE)
        config.require_aligned_sizes("indexer heads", head_size)
        token_budget = config.get_int("index_topk", maximum=_MAX_SELECTED_TOKENS)
        group_size = config.get_int("index_kpool") if is_pooled else 1
        if BLOCK_TOKENS % group_size or token_budget % group_size:
            feature = f"index groups of {group_size} tokens, which must divide {BLOCK_TOKENS} and {token_budget}"
            raise make_unsupported_variant_error(config.path, feature)
        if mla.q_lora_rank is None:
            raise make_invalid_model_error(config.path, "its indexer needs a low-rank query projection (q_lora_rank)")

        self._rope = _build_indexer_rope(config, mla.rope, head_size)
        self._q_proj = Linear(weights, "indexer.attn_q_b", mla.q_lora_rank, head_count * head_size)
        self._k_norm_weight = weights.get_tensor("indexer.k_norm", head_size)
        self._k_norm_bias = weights.get_tensor("indexer.k_norm", head_size, suffix="bias")
        self._k_norm_epsilon = config.get_float("attention.layer_norm_epsilon", 1e-6)
        output_sizes = {"indexer.attn_k": head_size, "indexer.proj": head_count}
        self._pooling = None
        if is_pooled:
            output_sizes["indexer_compressor_gate"] = head_size
            position_bias = weights.get_tensor("indexer_compressor_ape", group_size, head_size)
            self._pooling = GroupPooling(config, head_size, group_size, position_bias)
        self._in_proj = MergedLinear(weights, config.get_int("hidden_size"), output_sizes)
        cache_index = config.register_kv_cache(KvCacheSpec.for_index(head_size, group_size))
        self.spec = IndexerSpec(cache_index, head_size, token_budget // group_size, group_size, is_shared)

    def __call__[BufferT](self, ops: Ops[BufferT], hidden_states: BufferT, q_latent: BufferT) -> None:
        """Compute the selection that later `attend_sparse` ops use. `q_latent` is [tokens, q_lora_rank]."""
        queries = self._q_proj(ops, q_latent)  # [tokens, heads * head_size]
        # keys and pooling gates: [tokens, head_size]; head_weights: [tokens, heads]
        keys, head_weights, *pooling_gates = self._in_proj(ops, hidden_states)
        ops.layer_norm(keys, self._k_norm_weight, self._k_norm_bias, self._k_norm_epsilon)
        if self._rope:
            ops.apply_rope(self._rope, self.spec.head_size, queries, keys)
        if self._pooling:
            keys = self._pooling(ops, keys, *pooling_gates)
        ops.select_groups(self.spec, queries, keys, head_weights)


class DsaAttention:
    """MLA over the selection of the layer's own `indexer` or, without one, over the latest selection."""

    def __init__(
        self, config: ConfigReader, mla: MlaProjections, indexer: Indexer | None, indexer_spec: IndexerSpec
    ) -> None:
        self._mla = mla
        self._indexer = indexer
        cache_spec = KvCacheSpec.for_sparse_attention(mla.key_size, indexer_spec, kv_dtype=config.kv_dtype)
        cache_index = config.register_kv_cache(cache_spec)
        includes_tail = indexer_spec.group_size > 1 and bool(config.get("index_kpool_always_select_tail", True))
        self._spec = SparseAttentionSpec(
            cache_index,
            mla.key_size,
            mla.scale,
            indexer_spec,
            mla.kv_lora_rank,
            includes_tail,
            kv_dtype=config.kv_dtype,
        )

    def __call__[BufferT](self, ops: Ops[BufferT], hidden_states: BufferT) -> BufferT:
        q_latent, compressed_kv = self._mla.project_down(ops, hidden_states)
        if self._indexer:  # It runs first, so that offloaded rows are read while the queries are computed.
            self._indexer(ops, hidden_states, q_latent)
        queries, keys = self._mla.compute_queries_and_keys(ops, q_latent, compressed_kv)
        return self._mla.project_output(ops, ops.attend_sparse(self._spec, queries, keys))


class DsaAttentionBuilder:
    """Builds a model's DSA layers in order, so that a shared layer finds the last full one."""

    def __init__(self, config: ConfigReader, weights: WeightIndex, *, is_pooled: bool = False) -> None:
        """This also maps DSA's GGUF keys in `config`, so it must be called before the layers are built.

        With `is_pooled`, the indexer selects groups of `index_kpool` tokens, and the model has no RoPE.
        """
        config.add_gguf_keys(_GGUF_KEYS)
        config.add_neutral_values({"index_kpool": (0, 1)})
        weights.add_safetensors_names(_SAFETENSORS_NAMES)
        self._is_pooled = is_pooled
        config.get_int("num_hidden_layers", maximum=_MAX_LAYER_COUNT)  # Bounds the loop over `layer_configs`.
        layer_configs = map(config.for_layer, range(config.layer_count))
        # This is one flag for the whole model, because the GPU's self-test may run any full layer before a shared one.
        self._has_shared_layers = not all(map(_is_full_layer, layer_configs))
        self._last_indexer: Indexer | None = None

    def build_attention(self, config: ConfigReader, weights: WeightIndex) -> DsaAttention:
        mla = MlaProjections(config, weights, has_rope=not self._is_pooled)
        if _is_full_layer(config):
            indexer = Indexer(config, weights, mla, is_pooled=self._is_pooled, is_shared=self._has_shared_layers)
            self._last_indexer = indexer
            return DsaAttention(config, mla, indexer, indexer.spec)
        if self._last_indexer is None:
            cause = f"layer {config.layer_index} shares a selection, but no earlier layer has an indexer"
            raise make_invalid_model_error(config.path, cause)
        _ignore_indexer_tensors(weights)
        return DsaAttention(config, mla, None, self._last_indexer.spec)

    def build_mtp_attention(self, config: ConfigReader, weights: WeightIndex) -> DsaAttention | MlaAttention:
        """An MTP layer shares no selection. Without an indexer, which llama.cpp does not need, it is dense."""
        if not self._is_pooled and not weights.has_tensor("indexer.attn_k"):
            return MlaAttention(config, weights)
        mla = MlaProjections(config, weights, has_rope=not self._is_pooled)
        indexer = Indexer(config, weights, mla, is_pooled=self._is_pooled, is_shared=False)
        return DsaAttention(config, mla, indexer, indexer.spec)


def _is_full_layer(config: ConfigReader) -> bool:
    """The type is in a list, in a string with one letter for each layer, or follows from `index_topk_freq`."""
    layer_type = config.get("indexer_types")
    if layer_type is None:
        layer_type = config.get("index_topk_pattern")
        if isinstance(layer_type, str) and not config.is_per_layer("index_topk_pattern"):
            layer_type = layer_type[config.layer_index : config.layer_index + 1]
    if layer_type is None:
        frequency = max(config.get_int("index_topk_freq", 1, minimum=0), 1)
        offset = config.get_int("index_skip_topk_offset", 2, minimum=0)
        return max(config.layer_index - offset + 1, 0) % frequency == 0
    if layer_type not in _FULL_LAYER_TYPES + _SHARED_LAYER_TYPES:
        raise make_unsupported_variant_error(config.path, f"the indexer type {layer_type!r:.40}")
    return layer_type in _FULL_LAYER_TYPES


def _build_indexer_rope(config: ConfigReader, mla_rope: RopeSpec | None, head_size: int) -> RopeSpec | None:
    """The indexer rotates the first dimensions of its heads by the frequencies of MLA, with its own pairing."""
    if mla_rope is None:
        return None
    rope_dim = 2 * len(mla_rope.frequencies)
    if rope_dim > head_size:
        cause = f"its indexer's heads have {head_size} dimensions, fewer than the {rope_dim} that RoPE rotates"
        raise make_invalid_model_error(config.path, cause)
    return replace(mla_rope, is_interleaved=bool(config.get("indexer_rope_interleave", False)))


def _ignore_indexer_tensors(weights: WeightIndex) -> None:
    """Early GLM-5.2 files copy the full layers' indexers into the shared layers, where no arithmetic uses them."""
    for name in _SAFETENSORS_NAMES:
        if name == "indexer.k_norm":
            weights.find_tensor(name, None)
            weights.find_tensor(name, None, suffix="bias")
        else:
            weights.find_tensor(name, None, None)
