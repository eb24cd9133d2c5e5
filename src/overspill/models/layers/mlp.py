"""The dense gated MLP (SwiGLU or GeGLU)."""

from overspill.backends.ops import Ops
from overspill.backends.specs.matmul import MlpWeights
from overspill.backends.specs.moe import Activation, BoundedSwiglu
from overspill.models.config_reader import ConfigReader
from overspill.models.errors import make_unsupported_variant_error
from overspill.models.weight_index import WeightIndex


class GatedMlp:
    """Computes `down_proj(activation(gate_proj(x)) * up_proj(x))`."""

    def __init__(self, config: ConfigReader, weights: WeightIndex, name_suffix: str = "") -> None:
        """`name_suffix` follows each tensor's name: `_shexp` selects the shared expert of an MoE layer."""
        hidden_size = config.get_int("hidden_size")
        gate_proj = weights.get_tensor(f"ffn_gate{name_suffix}", None, hidden_size)
        intermediate_size = gate_proj.shape[0]
        up_proj = weights.get_tensor(f"ffn_up{name_suffix}", intermediate_size, hidden_size)
        down_proj = weights.get_tensor(f"ffn_down{name_suffix}", hidden_size, intermediate_size)
        self._weights = MlpWeights(gate_proj, up_proj, down_proj)
        self._activation = read_activation(config)

    def __call__[BufferT](self, ops: Ops[BufferT], hidden_states: BufferT) -> BufferT:
        """`hidden_states` and the output are [tokens, hidden_size]."""
        return ops.mlp(hidden_states, self._weights, self._activation)


def enable_swiglu_limits(config: ConfigReader) -> None:
    """Make every MLP that is built from `config` clamp its gate and up projections, as `BoundedSwiglu` does.

    A family must ask for this, since others use the same settings for different arithmetic. A limit of 0 means none.
    """
    routed_limits = config.get("swiglu_clamp_exp" if config.is_gguf else "swiglu_limit")
    dense_limits = config.get("swiglu_clamp_shexp", routed_limits) if config.is_gguf else routed_limits
    config.set_defaults(routed_swiglu_limit=routed_limits, dense_swiglu_limit=dense_limits)


def read_activation(config: ConfigReader, *, is_routed: bool = False) -> Activation:
    """Return the activation of a layer's routed experts, or else of its dense MLP or shared expert."""
    hidden_act = config.require_value("hidden_act", "silu", "swish", "gelu_pytorch_tanh")
    is_gelu = hidden_act == "gelu_pytorch_tanh"
    limit = config.get_optional_float("routed_swiglu_limit" if is_routed else "dense_swiglu_limit")
    if limit is None:
        return "gelu" if is_gelu else "silu"
    if is_gelu:
        raise make_unsupported_variant_error(config.path, f"a SwiGLU limit with hidden_act {hidden_act!r}")
    return BoundedSwiglu("clamp", limit, limit)
