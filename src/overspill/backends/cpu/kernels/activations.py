"""Activation functions, for use within other kernels."""

from overspill.backends.cpu.jit.ir_builder import Value
from overspill.backends.cpu.jit.isa import Isa
from overspill.backends.specs.moe import CLAMP_LIMIT, CLAMP_SLOPE, Activation

_GELU_CUBIC_COEFFICIENT = 0.044715
_GELU_SCALE = 1.5957691216057308  # 2 * sqrt(2 / pi), since (1 + tanh(u)) / 2 = sigmoid(2 * u)


def sigmoid(isa: Isa, x: Value) -> Value:
    return 1.0 / (isa.exp(x * -1.0) + 1.0)


def compute_double_atanh(ratio: Value) -> Value:
    """Return 2 * atanh(ratio), which is log((1 + ratio) / (1 - ratio)), for |ratio| <= 1/3. The series has 8 terms."""
    series = ratio * ratio * (1 / 15) + 1 / 13
    for denominator in range(11, 0, -2):
        series = series * (ratio * ratio) + 1 / denominator
    return ratio * series * 2.0


def softplus(isa: Isa, x: Value) -> Value:
    """Return log(1 + e**x), as max(x, 0) + 2 * atanh(t / (t + 2)) with t = e**-|x|."""
    exp_term = isa.exp(x.call_math("fabs") * -1.0)
    ratio = exp_term / (exp_term + 2.0)
    return x.max(0.0) + compute_double_atanh(ratio)


def apply_soft_cap(isa: Isa, x: Value, limit: float) -> Value:
    """Return limit * tanh(x / limit), computed as 2 * limit * sigmoid(2 * x / limit) - limit."""
    return sigmoid(isa, x * (2 / limit)) * (2 * limit) - limit


def apply_gate(isa: Isa, activation: Activation, gate: Value, x: Value) -> Value:
    """Return `activation(gate) * x`. `GateFunction` and `BoundedSwiglu` define each function."""
    match activation:
        case "identity":
            return gate * x
        case "sigmoid":
            return sigmoid(isa, gate) * x
        case "silu":
            return gate * sigmoid(isa, gate) * x
        case "gelu":
            return gate * sigmoid(isa, (gate * gate * _GELU_CUBIC_COEFFICIENT + 1.0) * gate * _GELU_SCALE) * x
        case "clamped":
            gate = gate.min(CLAMP_LIMIT)
            return gate * sigmoid(isa, gate * CLAMP_SLOPE) * (x.min(CLAMP_LIMIT).max(-CLAMP_LIMIT) + 1.0)
        case (bound, gate_limit, up_limit):  # A `BoundedSwiglu`, which is a list once it has been a kernel's setting.
            if bound == "soft_cap":
                return apply_soft_cap(isa, gate, gate_limit) * sigmoid(isa, gate) * apply_soft_cap(isa, x, up_limit)
            return apply_gate(isa, "silu", gate.min(gate_limit), x.min(up_limit).max(-up_limit))
