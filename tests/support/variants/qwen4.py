"""Tiny variants of the qwen4 families. See `model_variants`."""

import functools
import json
import re
import sys
from unittest import mock

from safetensors.numpy import load_file, save_file

from tests.support import tiny
from tests.support.gguf_editor import copy_gguf
from tests.support.variants.base import GATED_DELTA_NET_CONFIG, MOE_CONFIG, Variant

MLP_NAME_PATTERN = re.compile(r"model\.layers\.(\d+)\.mlp\.(gate|up|down)_proj")
SHARED_MOE_CONFIG = MOE_CONFIG | {"shared_expert_intermediate_size": 64}
QWEN4_CONFIG = GATED_DELTA_NET_CONFIG | {
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "output_gate_type": "sigmoid",
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
    "hc_count": 4,
    "hc_lowrank": 32,
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 16,
    "indexer_compress_ratio": 4,
}
NGRAM_CONFIG = {
    "ple_layer_ids": [3],  # Counted from 1.
    "ple_embed_dim": 128,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 100,
    "split_ngram_parts": 4,
}


def build_qwen4(model_type, **overrides):
    """Return a model whose indexer selects the earlier group on a tie, which ReLU makes common."""
    model = tiny.build_random_model(model_type, **overrides)
    module = sys.modules[type(model).__module__]
    select_stably = functools.partial(module.select_topk_indices, deterministic=True)
    model.forward = mock.patch.object(module, "select_topk_indices", select_stably)(model.forward)
    return model


def use_flash_next_config(directory):
    """Describe the model as Flash-Next's first config.json does, which is all that llama.cpp 1.0.0 converts correctly.

    That converter knows no other architecture name, and no `indexed_attention`. An unknown `model_type` stops
    transformers from renaming the layer types for it.
    """
    path = directory / "config.json"
    config = json.loads(path.read_text().replace("indexed_attention", "full_attention"))
    config.setdefault("ple_layer_ids", [])
    path.write_text(json.dumps(config | {"architectures": ["Qwen4ExpForCausalLM"], "model_type": "unknown"}))


def withhold_dense_mlps(directory):
    """Also move the dense MLPs, which llama.cpp 1.0.0 cannot name and later releases copy unchanged, to a side file."""
    use_flash_next_config(directory)
    weights_path = directory / "model.safetensors"
    tensors = load_file(weights_path)
    mlp_tensors = {
        MLP_NAME_PATTERN.sub(r"blk.\1.ffn_\2", name): tensors.pop(name)
        for name in list(tensors)
        if MLP_NAME_PATTERN.match(name)
    }
    save_file(tensors, weights_path, {"format": "pt"})
    save_file(mlp_tensors, directory.with_suffix(".mlp"))


def restore_dense_mlps(gguf_path):
    tensors = {name: (values, "F32") for name, values in load_file(gguf_path.with_suffix(".mlp")).items()}
    return copy_gguf(gguf_path, gguf_path.with_stem("dense"), tensors=tensors)


VARIANTS = {
    "qwen4": Variant("qwen4_text", QWEN4_CONFIG, ("--no-mtp",), build_qwen4, withhold_dense_mlps, restore_dense_mlps),
    "qwen4_moe": Variant(
        "qwen4_moe_text",
        QWEN4_CONFIG | SHARED_MOE_CONFIG | NGRAM_CONFIG | {"num_experts": 20},
        ("--no-mtp",),
        build_qwen4,
        use_flash_next_config,
    ),
    "qwen3_next": Variant("qwen3_next", GATED_DELTA_NET_CONFIG | SHARED_MOE_CONFIG, ("--no-mtp",)),
}
