"""Tiny variants of DeepSeek-V3.2, GLM-5.2 and GLM-5.3-Flash. See `model_variants`."""

import copy

import torch
import transformers

from tests.support import tiny
from tests.support.variants.base import MLA_CONFIG, YARN_CONFIG, Variant

# With this many heads, no score is exactly 0. transformers does not define which of two equal scores is selected.
DSA_CONFIG = MLA_CONFIG | {"index_n_heads": 32, "index_head_dim": 64, "index_topk": 24}
GLM5_NEXT_CONFIG = DSA_CONFIG | {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "indexed_attention", "linear_attention", "indexed_attention"],
    "mlp_layer_types": ["dense", "sparse", "sparse", "sparse"],
    "linear_attn_config": {"num_heads": 4, "head_dim": 64, "short_conv_kernel_size": 4, "gate_lower_bound": -0.5},
    "qk_rope_head_dim": 0,
    "mla_use_nope": True,
    "index_kpool": 4,
    "hc_sinkhorn_iters": 3,
    "swiglu_limit": 1.0,
    "rms_norm_eps": 0.05,  # Large, so that a norm with another epsilon is detected.
    "pad_token_id": None,
}
VISION_CONFIG = {
    "depth": 1,
    "hidden_size": 16,
    "num_heads": 2,
    "patch_size": 2,
    "out_hidden_size": tiny.BASE_CONFIG["hidden_size"],
    "intermediate_size": 16,
    "projection_intermediate_size": 16,
}


def build_glm5_next(model_type, seed=0, **overrides):
    """transformers has no class for this family's language model without the vision encoder."""
    torch.manual_seed(seed)
    text_config = copy.deepcopy(tiny.BASE_CONFIG | overrides)
    config = transformers.AutoConfig.for_model(model_type, text_config=text_config, vision_config=dict(VISION_CONFIG))
    model = transformers.AutoModelForImageTextToText.from_config(config, experts_implementation="eager").eval()
    return tiny.randomize_weights(model, model_type)


YARN_MSCALE_CONFIG = YARN_CONFIG | {"mscale": 1.0, "mscale_all_dim": 1.0}
# Rounding KV to float16 perturbs later layers' index scores by about 1e-5, and a GPU's by about 1e-3, so a near tie for
# the last selected token can resolve either way. With these seeds, the generic tests' prompts have no such tie.
# `test_dsa_families` compares a seed that has some.
VARIANTS = {
    "deepseek_v32": Variant(
        "deepseek_v32", DSA_CONFIG | {"seed": 84, "n_group": 4, "topk_group": 2, "rope_parameters": YARN_MSCALE_CONFIG}
    ),
    "glm_moe_dsa": Variant(
        "glm_moe_dsa",
        DSA_CONFIG | {"seed": 31, "num_hidden_layers": 4, "indexer_types": ["full", "shared", "full", "shared"]},
    ),
    "glm5_next": Variant("glm5_next", GLM5_NEXT_CONFIG, build_model=build_glm5_next),
}
