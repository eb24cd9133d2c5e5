"""The description of a tiny model, and the config values that several families share."""

from collections.abc import Callable
from typing import NamedTuple

from tests.support import tiny

YARN_CONFIG = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 64}
MOE_CONFIG = {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 96}
MLA_CONFIG = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 64,
    "q_lora_rank": 48,
    "qk_rope_head_dim": 32,
    "qk_nope_head_dim": 96,
    "v_head_dim": 64,
    "n_routed_experts": 40,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 96,
    "first_k_dense_replace": 1,
    "scoring_func": "sigmoid",
}
GATED_DELTA_NET_CONFIG = {
    "head_dim": 64,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
}


class Variant(NamedTuple):
    model_type: str
    config: dict  # Overrides of `tiny.BASE_CONFIG`.
    converter_flags: tuple[str, ...] = ()
    build_model: Callable = tiny.build_random_model
    prepare_for_converter: Callable | None = None  # Edits the saved directory, if the converter needs another layout.
    edit_converted: Callable | None = None  # Takes the converter's GGUF, and returns the path of an edited copy.
