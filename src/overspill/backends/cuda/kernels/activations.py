"""Activation functions, for use within other kernels."""

from typing import Any

import triton.language as tl

from overspill.backends.cuda.kernels.kernel_spec import device_function
from overspill.backends.specs.moe import CLAMP_LIMIT, CLAMP_SLOPE, Activation, BoundedSwiglu

_CLAMP_LIMIT = tl.constexpr(CLAMP_LIMIT)
_CLAMP_SLOPE = tl.constexpr(CLAMP_SLOPE)
_GELU_CUBIC_COEFFICIENT = tl.constexpr(0.044715)
_GELU_SCALE = tl.constexpr(1.5957691216057308)  # 2 * sqrt(2 / pi), since (1 + tanh(u)) / 2 = sigmoid(2 * u)


def get_activation_settings(activation: Activation | None) -> dict[str, Any]:
    """Return the settings that a kernel passes to `apply_activation`. For None, `ACTIVATION` is empty."""
    if isinstance(activation, BoundedSwiglu):
        return {"activation": activation.bound, "gate_limit": activation.gate_limit, "up_limit": activation.up_limit}
    return {"activation": activation or "", "gate_limit": 0.0, "up_limit": 0.0}


@device_function
def sigmoid(x: tl.tensor) -> tl.tensor:
    """The exponent is limited to 80, so that `exp` cannot overflow. A NaN propagates."""
    return 1 / (1 + tl.exp(tl.where(x < -80, 80.0, -x)))


@device_function
def softplus(x: tl.tensor) -> tl.tensor:
    """Return log(1 + e**x). For a small t = e**-|x|, a series replaces log(1 + t), which would lose precision."""
    t = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0) + tl.where(t < 0.01, t * (1 - t * (0.5 - t / 3)), tl.log(1 + t))


@device_function
def apply_soft_cap(x: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    """Return LIMIT * tanh(x / LIMIT)."""
    return sigmoid(x * (2 / LIMIT)) * (2 * LIMIT) - LIMIT


@device_function
def apply_gate(gate: tl.tensor, x: tl.tensor, FUNCTION: tl.constexpr) -> tl.tensor:
    """Return `FUNCTION(gate) * x`. `GateFunction` defines each function."""
    if FUNCTION == "sigmoid":
        gate = sigmoid(gate)
    if FUNCTION == "silu":
        gate *= sigmoid(gate)
    if FUNCTION == "gelu":
        gate *= sigmoid((gate * gate * _GELU_CUBIC_COEFFICIENT + 1.0) * gate * _GELU_SCALE)
    if FUNCTION == "clamped":
        gate = tl.where(gate > _CLAMP_LIMIT, _CLAMP_LIMIT, gate)
        gate *= sigmoid(gate * _CLAMP_SLOPE)
        x = tl.clamp(x, -_CLAMP_LIMIT, _CLAMP_LIMIT, tl.PropagateNan.ALL) + 1
    return gate * x


@device_function
def apply_activation(
    gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr, GATE_LIMIT: tl.constexpr, UP_LIMIT: tl.constexpr
) -> tl.tensor:
    """Return the input of an MLP's down projection. The settings come from `get_activation_settings`."""
    if ACTIVATION == "clamp":
        gate = tl.where(gate > GATE_LIMIT, GATE_LIMIT, gate)
        result = gate * sigmoid(gate) * tl.clamp(up, -UP_LIMIT, UP_LIMIT, tl.PropagateNan.ALL)
    elif ACTIVATION == "soft_cap":
        result = apply_soft_cap(gate, GATE_LIMIT) * sigmoid(gate) * apply_soft_cap(up, UP_LIMIT)
    else:
        result = apply_gate(gate, up, ACTIVATION)
    return result
