"""A tiny model of each family, with every feature that its published checkpoints use."""

import json

import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.support import tiny
from tests.support.variants import deepseek_v4, glm, inkling, qwen4
from tests.support.variants.base import GATED_DELTA_NET_CONFIG, MLA_CONFIG, MOE_CONFIG, YARN_CONFIG, Variant

GEMMA_CONFIG = {
    "head_dim": 32,
    "global_head_dim": 64,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "sliding_window": 40,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 4.0,
}
VARIANTS = {
    "granitemoe": Variant("granitemoe", {}),
    "qwen3": Variant("qwen3", {"head_dim": 32, "rope_parameters": YARN_CONFIG}),
    "qwen3_moe": Variant("qwen3_moe", MOE_CONFIG | {"head_dim": 64, "norm_topk_prob": True}, ("--fuse-qkv",)),
    "mistral": Variant("mistral", {"sliding_window": None, "head_dim": 48}),
    "mixtral": Variant("mixtral", {"num_local_experts": 8}),
    "olmoe": Variant("olmoe", {"num_experts": 12, "num_experts_per_tok": 3}),
    "qwen3_5": Variant("qwen3_5_text", GATED_DELTA_NET_CONFIG, ("--no-mtp",)),
    "qwen3_5_moe": Variant(
        "qwen3_5_moe_text",
        GATED_DELTA_NET_CONFIG | MOE_CONFIG | {"shared_expert_intermediate_size": 64},
        ("--no-mtp", "--fuse-gate-up-exps"),
    ),
    "gpt_oss": Variant("gpt_oss", {"num_local_experts": 12, "sliding_window": 70, "intermediate_size": 96}),
    "gemma4": Variant("gemma4_text", GEMMA_CONFIG),
    "gemma4_moe": Variant(
        "gemma4_text",
        GEMMA_CONFIG
        | {"enable_moe_block": True, "num_experts": 12, "top_k_experts": 3, "moe_intermediate_size": 96}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    ),
    "deepseek_v3": Variant(
        "deepseek_v3",
        MLA_CONFIG
        | {"n_group": 4, "topk_group": 2, "rope_parameters": YARN_CONFIG | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    ),
    "glm4_moe_lite": Variant(
        "glm4_moe_lite", MLA_CONFIG | {"num_attention_heads": 20, "num_key_value_heads": 20}, ("--no-mtp",)
    ),
    **qwen4.VARIANTS,
    **glm.VARIANTS,
    **deepseek_v4.VARIANTS,
    **inkling.VARIANTS,
}


def build_variant(name, **overrides):
    """Return the transformers model `VARIANTS[name]`, with random weights."""
    variant = VARIANTS[name]
    return variant.build_model(variant.model_type, **variant.config | overrides)


def rewrite_checkpoint(directory, edit_tensors=lambda tensors: tensors, edit_config=lambda config: config):
    """Replace the tensors and the config of a saved model by what the two functions return for them."""
    weights_path = directory / "model.safetensors"
    save_file(edit_tensors(load_file(weights_path)), weights_path, {"format": "pt"})
    config_path = directory / "config.json"
    config = json.loads(config_path.read_text())
    config_path.write_text(json.dumps(edit_config(config)))
    return directory


def save_mxfp4(directory):
    """Save gpt-oss in its published layout, with random MXFP4 experts. Return the equivalent float32 model."""
    reference = build_variant("gpt_oss")
    mxfp4_tensors = {}
    for name, weight in reference.state_dict().items():
        if name.endswith("_proj"):
            expert_count, column_count, row_count = weight.shape
            blocks = torch.randint(256, (expert_count, row_count, column_count // 32, 16), dtype=torch.uint8)
            scales = torch.randint(121, 124, blocks.shape[:-1], dtype=torch.uint8)
            mxfp4_tensors[f"{name}_blocks"] = blocks
            mxfp4_tensors[f"{name}_scales"] = scales
            weight.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))

    def replace_experts(tensors):
        return {name: tensor for name, tensor in tensors.items() if not name.endswith("_proj")} | mxfp4_tensors

    tiny.save_safetensors(reference, directory)
    rewrite_checkpoint(
        directory, replace_experts, lambda config: config | {"quantization_config": {"quant_method": "mxfp4"}}
    )
    return reference
