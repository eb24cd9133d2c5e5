"""Descriptions of routers, experts and their activation functions."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from overspill.backends.specs.matmul import MlpWeights
from overspill.checkpoint.types import Tensor

# The function of the gate that multiplies a value. `gelu` is the tanh approximation. `clamped` is gpt-oss's
# gate * sigmoid(CLAMP_SLOPE * gate) * (value + 1), with gate <= CLAMP_LIMIT and abs(value) <= CLAMP_LIMIT.
type GateFunction = Literal["identity", "sigmoid", "silu", "gelu", "clamped"]
CLAMP_LIMIT = 7.0
CLAMP_SLOPE = 1.702


class BoundedSwiglu(NamedTuple):
    """SwiGLU whose gate and up projections are limited. By `bound`:

    "clamp"      silu(min(gate, gate_limit)) * clip(up, -up_limit, up_limit)
    "soft_cap"   cap(gate, gate_limit) * sigmoid(gate) * cap(up, up_limit), where cap(x, L) = L * tanh(x / L)
    """

    bound: Literal["clamp", "soft_cap"]
    gate_limit: float
    up_limit: float


type Activation = GateFunction | BoundedSwiglu  # How an MLP combines its gate and up projections.
type ScoreFunction = Literal["softmax", "sigmoid", "sqrtsoftplus"]  # It maps a router's logits to scores.
EXPERT_ID_BYTES = {"I32": 4, "I64": 8}  # By the format of `RouterConfig.token_experts`.


class RouterConfig(NamedTuple):
    """How a router's logits select `top_k` experts and their weights."""

    top_k: int
    score_function: ScoreFunction = "softmax"
    renormalize: bool = True  # Rescale the selected scores to sum to 1.
    scale: float = 1.0  # A final factor on the weights.
    group_count: int = 1
    top_group_count: int = 1  # Experts are selected from this many groups, ranked by the sum of their two best scores.
    selection_bias: Tensor | None = None  # [expert] added to the scores for selection only. Not with softmax.
    expert_scales: Tensor | None = None  # [expert] factors on the weights.
    # [token id, top_k] expert ids, which replace selection by score (hash routing). Not with softmax. An expert that a
    # row repeats is computed once, with the sum of its weights, and an invalid id makes the token's weights NaN.
    token_experts: Tensor | None = None

    def get_kernel_settings(self) -> dict[str, Any]:
        """Return the compile-time settings of either back end's `select_experts` kernel."""
        return {
            "top_k": self.top_k,
            "score_function": self.score_function,
            "renormalize": self.renormalize,
            "scale": self.scale,
            "group_count": self.group_count,
            "top_group_count": self.top_group_count,
            "has_bias": self.selection_bias is not None,
            "has_expert_scales": self.expert_scales is not None,
            "expert_id_bytes": EXPERT_ID_BYTES[self.token_experts.format] if self.token_experts else 0,
        }


class MoeSpec(NamedTuple):
    """One layer's router and routed experts."""

    layer_index: int
    router: RouterConfig
    experts: Sequence[MlpWeights]  # All have the same formats and shapes.
    activation: Activation
    biases: MlpWeights | None  # Each is a flattened [expert, output] vector.
