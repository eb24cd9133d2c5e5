"""Gated DeltaNet (Yang et al., 2024): linear attention with a fixed-size recurrent state per head."""

from overspill.backends.ops import Ops
from overspill.backends.specs.kv_cache import KvCacheSpec
from overspill.backends.specs.moe import GateFunction
from overspill.backends.specs.recurrence import DeltaRuleSpec, get_conv_state_bytes
from overspill.models.config_reader import ConfigReader
from overspill.models.errors import make_invalid_model_error
from overspill.models.layers.attention import MAX_HEAD_SIZE
from overspill.models.layers.linear import Linear, MergedLinear
from overspill.models.layers.norm import RmsNorm
from overspill.models.weight_index import WeightIndex
from overspill.sizes import FLOAT32_BYTES

_MAX_CONV_KERNEL_SIZE = 16


class GatedDeltaNet:
    """A short causal convolution, the gated delta rule, and a gated norm.

    The layer's state is float32: the convolution's last inputs, [kernel_size - 1, conv_dim], followed by the recurrent
    state, which is a [head_k_dim, head_v_dim] matrix for each value head.
    """

    def __init__(self, config: ConfigReader, weights: WeightIndex, output_gate: GateFunction = "silu") -> None:
        hidden_size = config.get_int("hidden_size")
        kernel_size = config.get_int("linear_conv_kernel_dim", maximum=_MAX_CONV_KERNEL_SIZE)
        v_head_count = config.get_int("linear_num_value_heads")
        k_head_count = config.get_int("linear_num_key_heads")
        head_k_dim = config.get_int("linear_key_head_dim", maximum=MAX_HEAD_SIZE)
        head_v_dim = config.get_int("linear_value_head_dim", config.get_int("ssm.inner_size", 1) // v_head_count)
        config.require_aligned_sizes("recurrent heads", head_k_dim, head_v_dim)
        config.require_value("hidden_act", "silu", "swish")
        if v_head_count % k_head_count:
            cause = f"its {v_head_count} value heads are not a multiple of its {k_head_count} key heads"
            raise make_invalid_model_error(config.path, cause)
        self._key_dim = k_head_count * head_k_dim
        self._value_dim = v_head_count * head_v_dim
        conv_dim = 2 * self._key_dim + self._value_dim

        self._in_proj = _InputProjection(weights, hidden_size, k_head_count, v_head_count, head_k_dim, head_v_dim)
        self._conv_weight = weights.get_tensor("ssm_conv1d", conv_dim, kernel_size).flatten()
        dt_bias_name = "ssm_dt.bias" if weights.has_tensor("ssm_dt.bias") else "ssm_dt"

        conv_state_bytes = get_conv_state_bytes(conv_dim, kernel_size)
        recurrent_state_bytes = head_k_dim * self._value_dim * FLOAT32_BYTES
        cache_index = config.register_kv_cache(KvCacheSpec.for_recurrent(conv_state_bytes + recurrent_state_bytes))
        # llama.cpp's converter stores -exp(A_log) in place of A_log, and reorders the value heads.
        self._spec = DeltaRuleSpec(
            cache_index,
            weights.get_tensor("ssm_a", v_head_count),
            weights.get_tensor(dt_bias_name, v_head_count),
            has_log_rates=not config.is_gguf,
            has_tiled_heads=bool(config.get("ssm.v_head_reordered", config.is_gguf)),
            key_size=head_k_dim,
            conv_state_bytes=conv_state_bytes,
        )
        # Unlike the model's other norms, this one stores its weight without an offset.
        self._norm = RmsNorm(config.with_overrides({"norm_offset": 0}), weights, "ssm_norm", head_v_dim)
        self._output_gate: GateFunction = output_gate
        self._out_proj = Linear(weights, "ssm_out", self._value_dim, hidden_size)

    def __call__[BufferT](self, ops: Ops[BufferT], hidden_states: BufferT) -> BufferT:
        # mixed_qkv: [tokens, conv_dim]; gates: [tokens, value_dim]; dt and beta: [tokens, value_heads]
        mixed_qkv, gates, dt, beta = self._in_proj(ops, hidden_states)
        ops.causal_conv1d(self._spec.cache_index, mixed_qkv, self._conv_weight)
        queries, keys, values = ops.split_heads(mixed_qkv, self._key_dim, self._key_dim, self._value_dim)
        ops.gated_delta_rule(self._spec, queries, keys, values, dt, beta)  # The output overwrites `values`.
        output = self._norm.apply_gated(ops, values, gates, self._output_gate)  # [tokens, value_dim]
        return self._out_proj(ops, output)  # [tokens, hidden_size]


class _InputProjection:
    """Projects the hidden states to the convolution's input, the output gates, dt and beta.

    The four matrices may be separate or concatenated in pairs. Qwen3-Next instead groups each pair's rows by key head:
    `ssm_in` as (query, key, values, gates), and `ssm_ba` as (betas, dts).
    """

    def __init__(
        self,
        weights: WeightIndex,
        hidden_size: int,
        k_head_count: int,
        v_head_count: int,
        head_k_dim: int,
        head_v_dim: int,
    ) -> None:
        self._group_head_count = v_head_count // k_head_count  # Value heads per key head.
        group_value_dim = self._group_head_count * head_v_dim
        self._qkvz_sizes = head_k_dim, head_k_dim, group_value_dim, group_value_dim
        self._has_grouped_qkvz = weights.has_tensor("ssm_in")
        self._has_grouped_ba = weights.has_tensor("ssm_ba")

        qkvz_dim = k_head_count * sum(self._qkvz_sizes)
        value_dim = v_head_count * head_v_dim
        if self._has_grouped_qkvz:
            output_sizes = {"ssm_in": qkvz_dim}
            merged_names = {}
        else:
            output_sizes = {"attn_qkv": qkvz_dim - value_dim, "attn_gate": value_dim}
            merged_names = {"attn_qkv_gate": ["attn_qkv", "attn_gate"]}
        if self._has_grouped_ba:
            output_sizes["ssm_ba"] = 2 * v_head_count
        else:
            output_sizes |= {"ssm_alpha": v_head_count, "ssm_beta": v_head_count}
            merged_names["ssm_beta_alpha"] = ["ssm_beta", "ssm_alpha"]
        self._projection = MergedLinear(weights, hidden_size, output_sizes, merged_names)

    def __call__[BufferT](self, ops: Ops[BufferT], hidden_states: BufferT) -> tuple[BufferT, BufferT, BufferT, BufferT]:
        outputs = self._projection(ops, hidden_states)
        if self._has_grouped_qkvz:
            queries, keys, values, gates = ops.split_heads(outputs[0], *self._qkvz_sizes)
            mixed_qkv = ops.concat_heads(1, queries, keys, values)
        else:
            mixed_qkv, gates = outputs[:2]
        if self._has_grouped_ba:
            beta, dt = ops.split_heads(outputs[-1], self._group_head_count, self._group_head_count)
        else:
            dt, beta = outputs[-2:]
        return mixed_qkv, gates, dt, beta
