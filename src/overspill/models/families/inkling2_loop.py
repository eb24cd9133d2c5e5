"""Inkling-2: attention over depth and a relative position bias. Inkling-2-Mini also loops over its middle layers.

Safetensors have the publisher's layout. A looped GGUF has llama.cpp's layout, or Unsloth's, in which the architecture
is `inkling2`, the block count and per-layer lists include every pass, and the message queries are those of safetensors.
"""

from overspill.backends.specs.matmul import MlpWeights
from overspill.backends.specs.moe import BoundedSwiglu
from overspill.checkpoint import Tensor
from overspill.models.config_reader import NO_LAYER, ConfigReader
from overspill.models.decoder import Decoder
from overspill.models.errors import make_invalid_model_error
from overspill.models.layers.depth_layer import GATE_NAMES, DepthLayer, DepthQueries
from overspill.models.layers.moe import SparseMoe, read_biased_router, read_moe_sizes, read_unbiased_router
from overspill.models.looped_stack import LoopedStack, LoopSchedule
from overspill.models.weight_index import WeightIndex

_MAX_RUN_COUNT = 256  # Of layers in one step.
_FULL_ATTENTION_PERIOD = 6  # For a config.json that lists no layer types.
_GGUF_KEYS = {
    "conv_kernel_size": ["shortconv.l_cache"],
    "d_rel": ["attention.relative_length"],
    "log_scaling_alpha": ["attention.log_scale_alpha"],
    "log_scaling_n_floor": ["attention.log_scale_floor"],
    "loop_gate_rank": ["loop.gate_rank"],
    "loop_layer_index_end": ["loop.end", "loop.core_end"],
    "loop_layer_index_start": ["loop.start", "loop.core_start"],
    "loop_num_passes": ["loop.count", "num_loops"],
    "mlp_gate_softcap": ["activation.situ_beta"],
    "mlp_up_softcap": ["activation.situ_linear_beta"],
    "n_layers_per_attn_res_block": ["attn_res.block_size"],
    "qk_l2_clip_threshold": ["attention.qk_clip"],
    "rel_extent": ["attention.relative_extent"],
    "rel_l2_clip_threshold": ["attention.relative_clip"],
    "swa_head_dim": ["attention.key_length_swa"],
    "unpadded_vocab_size": ["vocab_size_unpadded"],
}
_PER_LAYER_GGUF_SETTINGS = (
    "attention.sliding_window_pattern",
    "moe_intermediate_size",
    "num_attention_heads",
    "num_experts_per_tok",
    "num_key_value_heads",
)
# transformers' defaults for the settings that no tensor's shape implies, and that are the same in every release.
_CONFIG_JSON_DEFAULTS = {
    "final_logit_softcapping": 30.0,
    "log_scaling_alpha": 0.1,
    "mlp_gate_softcap": 4.0,
    "mlp_up_softcap": 25.0,
    "qk_l2_clip_threshold": 512**0.5,
    "rel_l2_clip_threshold": 8.0,
    "rms_norm_eps": 1e-6,
    "route_scale": 8.0,
}
# The name that layers read -> the name in the publisher's config.json.
_CONFIG_JSON_NAMES = {
    "conv_kernel_size": "sconv_kernel_size",
    "max_position_embeddings": "model_max_length",
    "routed_scaling_factor": "route_scale",
    "sliding_window": "sliding_window_size",
}
_LOOP_CONFIG_NAMES = {
    "loop_gate_rank": "gate_rank",
    "loop_layer_index_end": "core_end",
    "loop_layer_index_start": "core_start",
    "loop_num_passes": "num_passes",
}
_FIXED_CONFIG_JSON_VALUES = {
    "attn_res_normalize_values": True,
    "final_norm_pre_affine": False,
    "inference_moe_w13_interleaved": True,
    "n_shared_experts": 0,
    "pre_norm_pre_affine": False,
    "use_value_norm_no_gamma": True,
}
_SAFETENSORS_NAMES = {
    "token_embd": ["embed"],
    "token_embd_norm": ["embed_norm"],
    "output": ["unembed", "lm_head"],
    "output_res_query": ["attn_res.output_query"],
    "loop_res_query": ["middle_cycle_cross_pass_queries"],
    "loop_kv_res_query": ["middle_cycle_cross_pass_kv_queries"],
    "attn_norm": ["attn_norm"],
    "attn_q_inp_norm": ["q_input_norm"],
    "attn_k_inp_norm": ["k_input_norm"],
    "attn_v_inp_norm": ["v_input_norm"],
    "attn_q": ["attn.wq_du"],
    "attn_k": ["attn.wk_dv"],
    "attn_v": ["attn.wv_dv"],
    "attn_gate": ["attn.gate_attn"],
    "attn_output": ["attn.wo_ud"],
    "attn_sink_proj": ["attn.attn_sink_proj"],
    "attn_rel": ["attn.wr_du"],
    "attn_rel_bias": ["attn.rel_logits_proj.proj"],
    "attn_q_clip": ["attn.q_l2_clip.scale"],
    "attn_rel_clip": ["attn.rel_l2_clip.scale"],
    "attn_k_conv": ["attn.k_sconv", "attn.k_sconv.static_w"],
    "attn_v_conv": ["attn.v_sconv", "attn.v_sconv.static_w"],
    "attn_k_conv_proj": ["attn.k_sconv.weight_proj"],
    "attn_v_conv_proj": ["attn.v_sconv.weight_proj"],
    "attn_post_conv": ["attn_sconv"],
    "ffn_norm": ["mlp_norm"],
    "ffn_post_conv": ["mlp_sconv"],
    # `mlp.gate.bias` is the selection bias. The router has its full name, so that this is not found as its own bias.
    "ffn_gate_inp": ["mlp.gate.weight"],
    "exp_probs_b": ["mlp.gate"],
    "ffn_gate_up_exps": ["mlp.experts.w13_weight"],
    "ffn_down_exps": ["mlp.experts.w2_weight"],
}
_PUBLISHED_GATE_NAMES = dict(zip(GATE_NAMES, ("attn", "k", "v", "mlp"), strict=True))


def build_decoder(config: ConfigReader, weights: WeightIndex) -> Decoder:
    config.add_gguf_keys(_GGUF_KEYS)
    if not config.is_gguf:
        config = _normalize_config_json(config)
    config.set_defaults(norm_topk_prob=True)
    config.require_aligned_sizes("hidden states", config.get_int("hidden_size"))
    _add_tensor_names(weights)

    schedule = _read_schedule(config)
    if _counts_every_pass(config):
        config = _remove_repeated_layers(config, schedule)
    layers = [
        _build_layer(config.for_layer(layer_index), weights.for_layer(layer_index), schedule.looped_layers)
        for layer_index in range(schedule.layer_count)
    ]
    stack = LoopedStack(config, weights, layers, schedule)
    return Decoder(config, weights, stack, has_output_norm=False, vocab_size=config.get_int("unpadded_vocab_size"))


def _normalize_config_json(config: ConfigReader) -> ConfigReader:
    """Return a view with the names that layers read, from the publisher's config.json or from transformers'."""
    for name, value in _FIXED_CONFIG_JSON_VALUES.items():
        config.require_value(name, value)
    config.set_defaults(**_CONFIG_JSON_DEFAULTS)
    loop_config = config.get_dict("loop_config")
    overrides = {name: config.get(published_name) for name, published_name in _CONFIG_JSON_NAMES.items()}
    overrides |= {name: loop_config.get(published_name) for name, published_name in _LOOP_CONFIG_NAMES.items()}
    return config.with_overrides({name: value for name, value in overrides.items() if value is not None})


def _add_tensor_names(weights: WeightIndex) -> None:
    weights.add_safetensors_names(_SAFETENSORS_NAMES)
    for gate_name, published_name in _PUBLISHED_GATE_NAMES.items():
        for part in ("down", "forget", "gain"):
            name = f"loop_{gate_name}_ctrl_{part}"
            weights.add_gguf_aliases(name, name, f"loop_{published_name}_{part}")
            weights.add_safetensors_names({name: f"controllers.{published_name}.{part}_weight"})


def _counts_every_pass(config: ConfigReader) -> bool:
    """Return whether the checkpoint is a GGUF in Unsloth's layout."""
    return config.is_gguf and config.get("num_loops") is not None and config.get("loop.count") is None


def _read_schedule(config: ConfigReader) -> LoopSchedule:
    block_size = config.get_int("n_layers_per_attn_res_block")
    pass_count = config.get_int("loop_num_passes", 1, maximum=_MAX_RUN_COUNT)
    has_loop = pass_count > 1 or bool(config.get("loop_layer_index_end"))
    looped_layers = range(0)
    if has_loop:
        start = config.get_int("loop_layer_index_start")
        looped_layers = range(start, config.get_int("loop_layer_index_end", minimum=start + 1))
    schedule = LoopSchedule(config.layer_count, block_size, looped_layers, pass_count)
    if _counts_every_pass(config):
        schedule = schedule._replace(layer_count=config.layer_count - schedule.repeated_layer_count)

    if looped_layers.stop > schedule.layer_count or looped_layers.start % block_size or looped_layers.stop % block_size:
        cause = (
            f"its looped layers {looped_layers.start} to {looped_layers.stop - 1} are not whole blocks of "
            f"{block_size} among its {schedule.layer_count} layers"
        )
        raise make_invalid_model_error(config.path, cause)
    run_count = schedule.layer_count + schedule.repeated_layer_count
    if run_count > _MAX_RUN_COUNT:
        cause = f"a step runs {run_count} layers, but the limit is {_MAX_RUN_COUNT}"
        raise make_invalid_model_error(config.path, cause)
    return schedule


def _remove_repeated_layers(config: ConfigReader, schedule: LoopSchedule) -> ConfigReader:
    """Return a view whose per-layer lists lack the items of the passes after the first."""
    start = schedule.looped_layers.stop
    stop = start + schedule.repeated_layer_count
    lists = {name: config.get(name) for name in _PER_LAYER_GGUF_SETTINGS if config.is_per_layer(name)}
    return config.with_overrides({name: values[:start] + values[stop:] for name, values in lists.items()})


def _build_layer(config: ConfigReader, weights: WeightIndex, looped_layers: range) -> DepthLayer:
    is_sliding = _is_sliding(config)
    queries = _read_depth_queries(config, weights, looped_layers, attention_query_count=1 if is_sliding else 3)
    return DepthLayer(config, weights, queries, _build_moe(config, weights), is_sliding=is_sliding)


def _is_sliding(config: ConfigReader) -> bool:
    if config.is_gguf:
        return bool(config.require_value("attention.sliding_window_pattern", False, True))
    if layer_type := config.require_value("layer_types", None, "hybrid", "hybrid_sliding"):
        return bool(layer_type == "hybrid_sliding")
    if config.is_per_layer("local_layer_ids"):
        return config.layer_index in config.get_int_list("local_layer_ids", minimum=0)
    return (config.layer_index + 1) % _FULL_ATTENTION_PERIOD != 0


def _read_depth_queries(
    config: ConfigReader, weights: WeightIndex, looped_layers: range, attention_query_count: int
) -> DepthQueries:
    hidden_size = config.get_int("hidden_size")
    layer_index = config.layer_index
    if config.is_gguf:
        query_weights = weights
        attention_name = "attn_res_query"
        feed_forward_name = "ffn_res_query"
    else:
        query_weights = weights.for_layer(NO_LAYER)
        attention_name = f"attn_res.attn_queries.{layer_index - 1}"
        feed_forward_name = f"attn_res.mlp_queries.{layer_index}"
    attention_queries = []
    if layer_index > 0:
        attention_queries = query_weights.get_tensor(attention_name, attention_query_count, hidden_size).unstack()
    return DepthQueries(
        attention_queries,
        query_weights.get_tensor(feed_forward_name, hidden_size),
        _read_message_queries(config, weights, looped_layers) if layer_index in looped_layers else [],
    )


def _read_message_queries(config: ConfigReader, weights: WeightIndex, looped_layers: range) -> list[Tensor]:
    """Return a query for each of `GATE_NAMES`, from the layer's own tensor or from two tensors for all layers."""
    hidden_size = config.get_int("hidden_size")
    model_weights = weights.for_layer(NO_LAYER)
    if config.is_gguf and not model_weights.has_tensor("loop_res_query"):
        return weights.get_tensor("loop_msg_query", len(GATE_NAMES), hidden_size).unstack()

    def get_query_pair(name: str) -> list[Tensor]:
        tensor = model_weights.get_tensor(name, 2 * len(looped_layers), hidden_size)
        return tensor.slice_rows(2 * looped_layers.index(config.layer_index), 2).unstack()

    query, feed_forward_query = get_query_pair("loop_res_query")
    return [query, *get_query_pair("loop_kv_res_query"), feed_forward_query]


def _build_moe(config: ConfigReader, weights: WeightIndex) -> SparseMoe:
    if weights.has_tensor("exp_probs_b", "bias"):
        router_config = read_biased_router(config, weights)
    else:
        router_config = read_unbiased_router(config, "sigmoid")
    activation = BoundedSwiglu("soft_cap", config.get_float("mlp_gate_softcap"), config.get_float("mlp_up_softcap"))
    experts = None
    if not config.is_gguf:
        hidden_size, intermediate_size, expert_count, _ = read_moe_sizes(config)
        config.require_aligned_sizes("experts", intermediate_size)
        gate_up_projs = weights.get_tensor(
            "ffn_gate_up_exps", expert_count, 2 * intermediate_size, hidden_size
        ).unstack()
        down_projs = weights.get_tensor("ffn_down_exps", expert_count, hidden_size, intermediate_size).unstack()
        # Gate and up rows are interleaved, which `MlpWeights` expresses by having the same tensor for both.
        experts = list(map(MlpWeights, gate_up_projs, gate_up_projs, down_projs))
    return SparseMoe(config, weights, router_config, experts=experts, activation=activation)
