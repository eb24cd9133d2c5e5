"""The sparse mixture-of-experts layer: a router, routed experts, and an optional shared expert."""

from collections.abc import Sequence
from typing import NamedTuple

from overspill.backends.ops import Ops
from overspill.backends.specs.matmul import MlpWeights
from overspill.backends.specs.moe import Activation, MoeSpec, RouterConfig, ScoreFunction
from overspill.models.config_reader import ConfigReader
from overspill.models.errors import make_invalid_model_error, make_unsupported_variant_error
from overspill.models.layers.linear import Linear, MergedLinear
from overspill.models.layers.mlp import GatedMlp, read_activation
from overspill.models.weight_index import WeightIndex

_MAX_EXPERT_COUNT = 4096
_GGUF_GATING_FUNCTIONS: dict[ScoreFunction, int] = {"sigmoid": 2, "sqrtsoftplus": 4}  # Values of `expert_gating_func`.


class MoeSizes(NamedTuple):
    hidden_size: int
    intermediate_size: int  # One expert's intermediate size.
    expert_count: int
    top_k: int


class SparseMoe:
    """Sums the weighted outputs of each token's `top_k` experts, and adds the shared expert if there is one."""

    def __init__(
        self,
        config: ConfigReader,
        weights: WeightIndex,
        router_config: RouterConfig | None = None,
        *,
        experts: Sequence[MlpWeights] | None = None,
        expert_biases: MlpWeights | None = None,
        activation: Activation | None = None,
    ) -> None:
        """
        Args:
            router_config: Defaults to softmax routing with renormalised top-k weights.
            experts: The experts' weights, for a family with a tensor layout of its own.
            expert_biases: For each projection, the biases of all experts as one flat vector.
            activation: Defaults to the config's `hidden_act`.
        """
        sizes = read_moe_sizes(config)
        router_config = router_config or RouterConfig(sizes.top_k)
        _check_expert_groups(config, router_config, sizes.expert_count)
        experts = experts or _find_expert_weights(weights, sizes)
        expert_formats = {tuple(matrix.format for matrix in expert) for expert in experts}
        if len(expert_formats) > 1:
            feature = f"experts of different formats within layer {config.layer_index}"
            raise make_unsupported_variant_error(config.path, feature)
        activation = activation or read_activation(config, is_routed=True)
        self.spec = MoeSpec(config.layer_index, router_config, experts, activation, expert_biases)
        self._router = Linear(weights, "ffn_gate_inp", sizes.hidden_size, sizes.expert_count)

        self._shared_expert = None
        self._gated_router = None  # The router and the shared expert's gate, as one op.
        if weights.has_tensor("ffn_gate_shexp"):
            self._shared_expert = GatedMlp(config, weights, "_shexp")
            if weights.has_tensor("ffn_gate_inp_shexp"):
                output_sizes = {"ffn_gate_inp": sizes.expert_count, "ffn_gate_inp_shexp": 1}
                self._gated_router = MergedLinear(weights, sizes.hidden_size, output_sizes)

    def __call__[BufferT](
        self, ops: Ops[BufferT], hidden_states: BufferT, router_input: BufferT | None = None
    ) -> BufferT:
        """`router_input` defaults to `hidden_states`. Both, and the output, are [tokens, hidden_size].

        A layer with a gated shared expert takes no other `router_input`.
        """
        if router_input is None:
            router_input = hidden_states
        gate_logits = None  # [tokens, 1]
        if self._gated_router:
            assert router_input is hidden_states
            router_logits, gate_logits = self._gated_router(ops, hidden_states)
        else:
            router_logits = self._router(ops, router_input)  # [tokens, expert_count]
        output = ops.routed_experts(self.spec, hidden_states, router_logits)
        if self._shared_expert:
            ops.add_shared_expert(output, self._shared_expert(ops, hidden_states), gate_logits)
        return output

    def predict_routing[BufferT](self, ops: Ops[BufferT], router_input: BufferT) -> None:
        """Run only the router, on an earlier layer's hidden states, so that the selected experts are prefetched."""
        ops.predict_routing(self.spec, self._router(ops, router_input))


def build_feed_forward(
    config: ConfigReader, weights: WeightIndex, *, norm_topk_prob: bool = True
) -> GatedMlp | SparseMoe:
    """Build an MoE with softmax routing if the layer has a router, and otherwise a dense MLP."""
    if not weights.has_tensor("ffn_gate_inp"):
        return GatedMlp(config, weights)
    router_config = RouterConfig(read_moe_sizes(config).top_k, renormalize=norm_topk_prob)
    return SparseMoe(config, weights, router_config)


def read_unbiased_router(config: ConfigReader, score_function: ScoreFunction) -> RouterConfig:
    """Return a router without a selection bias or groups. A checkpoint that names another score function is refused."""
    config.require_value("scoring_func", score_function)
    config.require_value("expert_gating_func", _GGUF_GATING_FUNCTIONS[score_function], 0)  # 0 means unset.
    return RouterConfig(
        read_moe_sizes(config).top_k,
        score_function,
        renormalize=bool(config.get("norm_topk_prob", not config.is_gguf)),
        scale=config.get_float("routed_scaling_factor", 1),
    )


def read_biased_router(
    config: ConfigReader, weights: WeightIndex, score_function: ScoreFunction = "sigmoid"
) -> RouterConfig:
    """Return DeepSeek-V3's kind of router, which selects by score plus a learned bias, within the best groups."""
    expert_count = read_moe_sizes(config).expert_count
    # A group is ranked by its two best experts, so it needs at least two.
    group_count = config.get_int("n_group", 1, maximum=max(expert_count // 2, 1))
    return read_unbiased_router(config, score_function)._replace(
        group_count=group_count,
        top_group_count=config.get_int("topk_group", group_count, maximum=group_count),
        selection_bias=weights.get_tensor("exp_probs_b", expert_count, suffix="bias"),
    )


def read_moe_sizes(config: ConfigReader) -> MoeSizes:
    intermediate_size_key = "moe_intermediate_size" if config.get("moe_intermediate_size") else "intermediate_size"
    intermediate_size = config.get_int(intermediate_size_key)
    hidden_size = config.get_int("hidden_size")
    expert_count = config.get_int("num_local_experts", maximum=_MAX_EXPERT_COUNT)
    top_k = config.get_int("num_experts_per_tok", maximum=expert_count)
    return MoeSizes(hidden_size, intermediate_size, expert_count, top_k)


def _check_expert_groups(config: ConfigReader, router_config: RouterConfig, expert_count: int) -> None:
    """Grouped routing needs groups of equal size, and at least `top_k` experts in the selected groups."""
    group_size, remainder = divmod(expert_count, router_config.group_count)
    if remainder or router_config.top_k > group_size * router_config.top_group_count:
        cause = (
            f"{router_config.top_k} experts per token cannot be selected from {router_config.top_group_count} of "
            f"{router_config.group_count} equal groups of its {expert_count} experts"
        )
        raise make_invalid_model_error(config.path, cause)


def _find_expert_weights(weights: WeightIndex, sizes: MoeSizes) -> list[MlpWeights]:
    """Return each expert's weights, from per-expert tensors, stacked tensors, or stacked with gate and up fused."""
    hidden_size, intermediate_size, expert_count, _ = sizes
    if not weights.has_tensor("ffn_down_exps"):
        return [
            MlpWeights(
                weights.get_tensor("ffn_gate_exp", intermediate_size, hidden_size, expert_id=expert_id),
                weights.get_tensor("ffn_up_exp", intermediate_size, hidden_size, expert_id=expert_id),
                weights.get_tensor("ffn_down_exp", hidden_size, intermediate_size, expert_id=expert_id),
            )
            for expert_id in range(expert_count)
        ]
    if weights.has_tensor("ffn_gate_up_exps"):
        gate_up_projs = weights.get_tensor("ffn_gate_up_exps", expert_count, 2 * intermediate_size, hidden_size)
        halves = [gate_up_proj.split(2) for gate_up_proj in gate_up_projs.unstack()]
        gate_projs = [gate_proj for gate_proj, _ in halves]
        up_projs = [up_proj for _, up_proj in halves]
    else:
        gate_projs = weights.get_tensor("ffn_gate_exps", expert_count, intermediate_size, hidden_size).unstack()
        up_projs = weights.get_tensor("ffn_up_exps", expert_count, intermediate_size, hidden_size).unstack()
    down_projs = weights.get_tensor("ffn_down_exps", expert_count, hidden_size, intermediate_size).unstack()
    return list(map(MlpWeights, gate_projs, up_projs, down_projs))
