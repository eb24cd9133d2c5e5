"""Kimi Delta Attention (KDA; Kimi Team, 2025): the gated delta rule with a decay for each key dimension."""

import math

from overspill.backends.ops import Ops
from overspill.backends.specs.kv_cache import KvCacheSpec
from overspill.backends.specs.recurrence import (
    MAX_CONV_WINDOW,
    ChannelDecay,
    ConvOptions,
    DeltaRuleSpec,
    get_conv_state_bytes,
)
from overspill.checkpoint import Tensor
from overspill.models.config_reader import ConfigReader
from overspill.models.errors import make_invalid_model_error
from overspill.models.layers.attention import MAX_HEAD_SIZE
from overspill.models.layers.linear import Linear, MergedLinear
from overspill.models.layers.norm import RmsNorm
from overspill.models.weight_index import WeightIndex
from overspill.sizes import FLOAT32_BYTES

_QKV_NAMES = ("attn_q", "attn_k", "attn_v")
_CONV_NAMES = ("ssm_conv1d_q", "ssm_conv1d_k", "ssm_conv1d_v")
_MIN_LOWER_BOUND = -1e30


class KimiDeltaAttention:
    """Short causal convolutions, the delta rule with a low-rank forget gate, and a norm with a low-rank output gate.

    The layer's state is float32: the last inputs of the query, key and value convolutions, followed by a
    [head_dim, head_dim] matrix for each head.
    """

    def __init__(self, config: ConfigReader, weights: WeightIndex) -> None:
        hidden_size = config.get_int("hidden_size")
        head_count = config.get_int("linear_num_heads")
        head_dim = config.get_int("linear_head_dim", maximum=MAX_HEAD_SIZE)
        kernel_size = config.get_int("linear_conv_kernel_dim", maximum=MAX_CONV_WINDOW)
        config.require_aligned_sizes("recurrent heads", head_dim)
        config.require_value("hidden_act", "silu", "swish")
        qkv_dim = head_count * head_dim

        output_sizes = dict.fromkeys(_QKV_NAMES, qkv_dim)
        output_sizes |= {"ssm_f_a": head_dim, "ssm_g_a": head_dim, "ssm_beta": head_count}
        self._in_proj = MergedLinear(weights, hidden_size, output_sizes, {"attn_qkv": _QKV_NAMES})
        self._f_b_proj = Linear(weights, "ssm_f_b", head_dim, qkv_dim)
        self._g_b_proj = Linear(weights, "ssm_g_b", head_dim, qkv_dim)
        self._o_norm = RmsNorm(config, weights, "ssm_norm", head_dim)
        self._o_proj = Linear(weights, "attn_output", qkv_dim, hidden_size)
        self._conv_weights = [weight.flatten() for weight in _find_conv_weights(weights, qkv_dim, kernel_size)]
        self._bytes_per_conv = get_conv_state_bytes(qkv_dim, kernel_size)

        conv_state_bytes = len(_CONV_NAMES) * self._bytes_per_conv
        recurrent_state_bytes = head_dim * qkv_dim * FLOAT32_BYTES
        cache_index = config.register_kv_cache(KvCacheSpec.for_recurrent(conv_state_bytes + recurrent_state_bytes))
        self._spec = DeltaRuleSpec(
            cache_index,
            weights.get_tensor("ssm_a", head_count),
            weights.get_tensor("ssm_dt", qkv_dim, suffix="bias"),
            has_log_rates=not config.is_gguf,  # llama.cpp's converter stores -exp(A_log) in place of A_log.
            has_tiled_heads=False,
            key_size=head_dim,
            conv_state_bytes=conv_state_bytes,
            channel_decay=ChannelDecay(_read_lower_bound(config)),
        )

    def __call__[BufferT](self, ops: Ops[BufferT], hidden_states: BufferT) -> BufferT:
        # queries, keys and values: [tokens, qkv_dim]; the two latents: [tokens, head_dim]; beta: [tokens, heads]
        queries, keys, values, forget_latent, gate_latent, beta = self._in_proj(ops, hidden_states)
        for conv_index, inputs in enumerate((queries, keys, values)):
            options = ConvOptions(state_offset_bytes=conv_index * self._bytes_per_conv)
            ops.causal_conv1d(self._spec.cache_index, inputs, self._conv_weights[conv_index], options)
        with ops.scope():
            dt = self._f_b_proj(ops, forget_latent)  # [tokens, qkv_dim]
            ops.gated_delta_rule(self._spec, queries, keys, values, dt, beta)
        gates = self._g_b_proj(ops, gate_latent)
        output = self._o_norm.apply_gated(ops, values, gates, "sigmoid")  # [tokens, qkv_dim]
        return self._o_proj(ops, output)  # [tokens, hidden_size]


def _find_conv_weights(weights: WeightIndex, qkv_dim: int, kernel_size: int) -> list[Tensor]:
    """Return the query, key and value convolutions' weights, each [qkv_dim, kernel_size], from three tensors or one."""
    if merged_weight := weights.find_tensor("ssm_conv1d", len(_CONV_NAMES) * qkv_dim, kernel_size):
        return merged_weight.split(len(_CONV_NAMES))
    return [weights.get_tensor(name, qkv_dim, kernel_size) for name in _CONV_NAMES]


def _read_lower_bound(config: ConfigReader) -> float | None:
    """Return the lower bound of the decay's logarithm, or None if it is unbounded."""
    lower_bound = config.get("linear_lower_bound", -math.inf)
    if lower_bound == -math.inf:
        return None
    if type(lower_bound) not in (int, float) or not _MIN_LOWER_BOUND < lower_bound <= 0:
        cause = f"its forget gate's lower bound is {lower_bound!r:.40}, not a number that is at most 0"
        raise make_invalid_model_error(config.path, cause)
    return float(lower_bound)
