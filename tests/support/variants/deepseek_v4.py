"""A tiny DeepSeek-V4, and its checkpoint in the layout that DeepSeek publishes. See `model_variants`."""

import json

import gguf
import torch
from safetensors.torch import load_file, save_file

from tests.support import tiny
from tests.support.gguf_editor import copy_gguf
from tests.support.reference_formats import FP4_VALUES
from tests.support.variants.base import Variant

# DeepSeek's own config.json keys. transformers accepts them, but saves others, and llama.cpp's converter needs these.
PUBLISHED_CONFIG = {
    "compress_ratios": [0, 4, 128],
    "num_hash_layers": 1,
    "qk_rope_head_dim": 32,
    "rope_scaling": {"type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64},
}
CONFIG = PUBLISHED_CONFIG | {
    "intermediate_size": 96,  # An alias of the next key.
    "moe_intermediate_size": 96,
    "num_key_value_heads": 1,
    "head_dim": 128,
    "q_lora_rank": 64,
    "o_groups": 2,
    "o_lora_rank": 32,
    "sliding_window": 20,
    "compress_rope_theta": 900.0,
    "index_n_heads": 16,  # With fewer heads, ReLU would make many scores tie at 0.
    "index_head_dim": 64,
    "index_topk": 5,
    "n_routed_experts": 24,
    "num_experts_per_tok": 3,
    "swiglu_limit": 1.5,
    "hc_sinkhorn_iters": 3,
}

_FP4_VALUES = torch.from_numpy(FP4_VALUES)
_FP4_BLOCK_SIZE = 32
_E8M0_BIAS = 127
# Where the names that `save_pretrained` writes differ from the published ones.
_PUBLISHED_NAME_PARTS = {
    "model.": "",
    "embed_tokens": "embed",
    "lm_head": "head",
    "hc_head.hc_": "hc_head_",
    "attn.norm": "attn.kv_norm",
}


def build_model(model_type, **overrides):
    """Return a random model whose routed experts have only values that FP4 represents exactly."""
    model = tiny.build_random_model(model_type, **overrides)
    config = model.config
    for name, weight in model.state_dict().items():
        if name.endswith("tid2eid"):
            weight.copy_(torch.rand(config.vocab_size, config.n_routed_experts).topk(weight.shape[1]).indices)
        elif ".experts." in name:
            codes, exponents = _quantize_to_fp4(weight)
            weight.copy_(_FP4_VALUES[codes] * 2.0 ** exponents.repeat_interleave(_FP4_BLOCK_SIZE, -1))
    return model


def rewrite_as_published(directory):
    """Give a saved model DeepSeek's tensor names and config keys, and its FP4 experts."""
    tensors = {}
    for name, tensor in load_file(directory / "model.safetensors").items():
        for saved_part, published_part in _PUBLISHED_NAME_PARTS.items():
            name = name.replace(saved_part, published_part)
        if ".experts." in name:
            codes, exponents = _quantize_to_fp4(tensor)
            tensors[name] = (codes[:, 0::2] | codes[:, 1::2] << 4).to(torch.uint8).view(torch.int8)
            scales = (exponents + _E8M0_BIAS).to(torch.uint8).view(torch.float8_e8m0fnu)
            tensors[name.replace(".weight", ".scale")] = scales
        else:
            tensors[name] = tensor
    save_file(tensors, directory / "model.safetensors", {"format": "pt"})

    config = json.loads((directory / "config.json").read_text())
    for key in ("layer_types", "mlp_layer_types", "compress_rates", "rope_parameters", "partial_rotary_factor"):
        del config[key]
    quantization = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    config |= PUBLISHED_CONFIG | {"expert_dtype": "fp4", "quantization_config": quantization}
    (directory / "config.json").write_text(json.dumps(config))
    return directory


def dequantize_experts(gguf_path):
    """Return a copy with F32 experts. The converter writes only MXFP4, whose inputs Overspill rounds to 8 bits."""
    experts = {
        tensor.name: (gguf.dequantize(tensor.data, tensor.tensor_type), "F32")
        for tensor in gguf.GGUFReader(gguf_path).tensors
        if "_exps" in tensor.name
    }
    return copy_gguf(gguf_path, gguf_path.with_stem(f"{gguf_path.stem}-f32"), tensors=experts)


def _quantize_to_fp4(weight):
    """Return each value's code and each block's exponent. Quantizing the result again loses nothing."""
    blocks = weight.unflatten(-1, (-1, _FP4_BLOCK_SIZE))
    exponents = (blocks.abs().amax(-1) / _FP4_VALUES.max()).log2().ceil()
    scaled_blocks = blocks / 2.0 ** exponents[..., None]
    codes = (scaled_blocks[..., None] - _FP4_VALUES).abs().argmin(-1)
    return codes.flatten(-2), exponents


VARIANTS = {
    "deepseek_v4": Variant(
        "deepseek_v4",
        CONFIG,
        build_model=build_model,
        prepare_for_converter=rewrite_as_published,
        edit_converted=dequantize_experts,
    ),
}
