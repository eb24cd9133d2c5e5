"""Tiny variants of the Inkling-2 families. See `model_variants`."""

import json

import torch

from tests.support import tiny
from tests.support.variants.base import Variant

# The thresholds are near typical values, so that some heads and activations are limited and others are not.
INKLING_CONFIG = {
    "vocab_size": len(tiny.VOCAB) + 30,
    "unpadded_vocab_size": len(tiny.VOCAB),
    "head_dim": 32,
    "swa_head_dim": 32,
    "swa_num_attention_heads": 3,
    "swa_num_key_value_heads": 1,
    "sliding_window_size": 40,
    "d_rel": 4,
    "rel_extent": 70,
    "log_scaling_n_floor": 20,
    "log_scaling_alpha": 0.2,
    "qk_l2_clip_threshold": 4.5,
    "rel_l2_clip_threshold": 2.0,
    "mlp_gate_softcap": 1.5,
    "mlp_up_softcap": 2.5,
    "final_logit_softcapping": 4.0,
    "intermediate_size": 96,
    "n_routed_experts": 16,
    "num_experts_per_tok": 3,
    "route_scale": 2.0,
    "layer_types": ["hybrid", "hybrid_sliding", "hybrid"],
    "n_layers_per_attn_res_block": 2,
}
# The loop has two blocks, since a message's query has no effect on a single depth state.
LOOP_CONFIG = {
    "num_hidden_layers": 4,
    "layer_types": ["hybrid_sliding", "hybrid_sliding", "hybrid", "hybrid_sliding"],
    "n_layers_per_attn_res_block": 1,
    "loop_layer_index_start": 1,
    "loop_layer_index_end": 3,
    "loop_num_passes": 2,
    "loop_gate_rank": 16,
}
LAYER_ORDER = [0, 1, 2, 1, 2, 3]  # With `LOOP_CONFIG`.
_DAMPED_WEIGHTS = ("weight_proj.weight", "forget_gate_proj.weight", "message_gate_proj.weight")


@torch.no_grad()
def build_inkling_model(model_type, **config):
    """Return a model on which every term has a clear effect, but which does not amplify rounding errors.

    Without the damping, transformers' own log-probabilities move by 0.01 if its embeddings change by one ulp.
    """
    model = tiny.build_random_model(model_type, **config)
    for name, weight in model.named_parameters():
        if name.endswith((".query", "relative_position_bias.proj")):
            weight.normal_(0, 0.5)
        elif name.endswith(_DAMPED_WEIGHTS):
            weight *= 0.3
        elif name.endswith("experts.down_proj"):
            weight *= 0.09
    return model


def convert_to_published_config(config):
    """Return transformers' text config under the names that the publisher's config.json has."""
    config = dict(config)
    for name, published_name in (
        ("conv_kernel_size", "sconv_kernel_size"),
        ("max_position_embeddings", "model_max_length"),
        ("moe_intermediate_size", "intermediate_size"),
    ):
        config[published_name] = config.pop(name)
    layer_types = config.pop("layer_types")
    config["local_layer_ids"] = [index for index, name in enumerate(layer_types) if name == "hybrid_sliding"]
    if "loop_num_passes" in config:
        config["loop_config"] = {
            "core_start": config.pop("loop_layer_index_start"),
            "core_end": config.pop("loop_layer_index_end"),
            "num_passes": config.pop("loop_num_passes"),
            "gate_rank": config.pop("loop_gate_rank"),
            "is_varloop": False,
        }
    return config


def write_published_config(directory):
    config_path = directory / "config.json"
    config_path.write_text(json.dumps(convert_to_published_config(json.loads(config_path.read_text()))))


VARIANTS = {
    name: Variant(f"{name}_text", config, build_model=build_inkling_model, prepare_for_converter=write_published_config)
    for name, config in (("inkling2", INKLING_CONFIG), ("inkling2_loop", INKLING_CONFIG | LOOP_CONFIG))
}
