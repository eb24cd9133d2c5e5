"""Qwen4's variants, tensor layouts and published sizes. `test_families` and `test_converted_gguf` also run it."""

from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch

from overspill import LLM, pack
from overspill.backends.numerics import hash_forward
from overspill.checkpoint.gguf_format import open_gguf
from overspill.errors import CheckpointError, UnsupportedError
from overspill.models.config_reader import ConfigReader
from overspill.models.layers.ngram_table import read_ngram_hash
from overspill.models.registry import build_model, build_mtp_head
from tests.support import tiny
from tests.support.gguf_editor import copy_gguf
from tests.support.header_model import write_header_model
from tests.support.model_variants import VARIANTS, build_variant, rewrite_checkpoint
from tests.support.variants.qwen4 import build_qwen4

MERGED_TENSORS = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "hc_attn_down_inject": ("hc_attn_down", "hc_attn_inject"),
    "hc_ffn_down_inject": ("hc_ffn_down", "hc_ffn_inject"),
}

# Qwen4-35B-A3B, as unsloth's UD-Q4_K_XL describes it. Block 40 is the MTP block.
HEAD_VOCAB_SIZES = [
    10_000_000 + offset for offset in (19, 79, 103, 121, 139, 141, 169, 189, 223, 229, 247, 253, 261, 271, 303, 339)
]
PUBLISHED_METADATA = {
    "block_count": 41,
    "nextn_predict_layers": 1,
    "context_length": 1048576,
    "embedding_length": 2048,
    "attention.head_count": 16,
    "attention.head_count_kv": 2,
    "attention.key_length": 256,
    "attention.value_length": 256,
    "attention.indexer.head_count": 4,
    "attention.indexer.key_length": 128,
    "attention.indexer.top_k": 2048,
    "attention.compress_ratios": [0, 0, 0, 4] * 10 + [4],
    "rope.dimension_count": 64,
    "rope.freq_base": 1e7,
    "expert_count": 256,
    "expert_used_count": 8,
    "expert_feed_forward_length": 512,
    "ssm.conv_kernel": 4,
    "ssm.state_size": 128,
    "ssm.group_count": 16,
    "ssm.time_step_rank": 32,
    "ssm.inner_size": 4096,
    "hyper_connection.count": 4,
    "hyper_connection.low_rank": 256,
    "embedding_length_per_layer_input": 128,
    "ple.layers": [1],
    "ple.ngram_size": 3,
    "ple.heads_per_ngram": 8,
    "ple.conv_kernel": 4,
    "ple.eos_token_id": 248044,
    "ple.layer_multipliers": [23703573157769, 20109073645365, 8052911324071],
    "ple.head_offsets": [sum(HEAD_VOCAB_SIZES[:head_index]) for head_index in range(16)],
    "ple.head_vocab_sizes": HEAD_VOCAB_SIZES,
}
GLOBAL_TENSORS = {
    "token_embd.weight": ("IQ4_NL", 248320, 2048),
    "per_layer_token_embd.weight": ("IQ4_NL", 160003584, 128),
    "output.weight": ("Q6_K", 248320, 2048),
    "output_hc_norm.weight": ("F32", 8192),
    "output_hc_down.weight": ("Q8_0", 256, 8192),
    "output_hc_up.weight": ("Q8_0", 8192, 256),
    "blk.1.ple_key.weight": ("BF16", 8192, 2048),
    "blk.1.ple_value.weight": ("BF16", 2048, 2048),
    "blk.1.ple_conv1d.weight": ("F16", 8192, 4),
    **{f"blk.1.ple_norm_{name}.weight": ("F32", 8192) for name in ("key", "query", "conv")},
    "blk.40.nextn.eh_proj.weight": ("Q5_K", 2048, 4096),
    "blk.40.nextn.enorm.weight": ("F32", 2048),
    "blk.40.nextn.hnorm.weight": ("F32", 8192),
    "blk.40.nextn.hc_head_norm.weight": ("F32", 8192),
    "blk.40.nextn.hc_head_down.weight": ("Q5_K", 256, 8192),
    "blk.40.nextn.hc_head_up.weight": ("Q5_K", 8192, 256),
}
COMMON_TENSORS = {
    **{f"hc_{name}_norm.weight": ("F32", 8192) for name in ("attn", "ffn")},
    **{f"hc_{name}_down_inject.weight": ("Q8_0", 260, 8192) for name in ("attn", "ffn")},
    **{f"hc_{name}_up.weight": ("Q8_0", 8192, 256) for name in ("attn", "ffn")},
    "ffn_gate_inp.weight": ("F32", 256, 2048),
    "ffn_gate_exps.weight": ("Q4_K", 256, 512, 2048),
    "ffn_up_exps.weight": ("Q4_K", 256, 512, 2048),
    "ffn_down_exps.weight": ("Q5_K", 256, 2048, 512),
    "ffn_gate_inp_shexp.weight": ("F32", 2048),
    "ffn_gate_shexp.weight": ("Q8_0", 512, 2048),
    "ffn_up_shexp.weight": ("Q8_0", 512, 2048),
    "ffn_down_shexp.weight": ("Q8_0", 2048, 512),
}
DELTA_NET_TENSORS = {
    "attn_qkv_gate.weight": ("Q8_0", 12288, 2048),
    "ssm_beta_alpha.weight": ("Q8_0", 64, 2048),
    "ssm_conv1d.weight": ("F32", 8192, 4),
    "ssm_a": ("F32", 32),
    "ssm_dt.bias": ("F32", 32),
    "ssm_norm.weight": ("F32", 128),
    "ssm_out.weight": ("Q8_0", 2048, 4096),
}
ATTENTION_TENSORS = {
    "attn_q.weight": ("Q8_0", 8192, 2048),
    "attn_k.weight": ("Q8_0", 512, 2048),
    "attn_v.weight": ("Q8_0", 512, 2048),
    "attn_q_norm.weight": ("F32", 256),
    "attn_k_norm.weight": ("F32", 256),
    "attn_output.weight": ("Q8_0", 2048, 4096),
    "indexer.q_proj.weight": ("BF16", 512, 2048),
    "indexer.k_proj.weight": ("BF16", 128, 2048),
    "indexer.q_norm.weight": ("F32", 128),
    "indexer.k_norm.weight": ("F32", 128),
}


@pytest.fixture(scope="module")
def published_checkpoint(tmp_path_factory):
    tensors = dict(GLOBAL_TENSORS)
    for layer_index, ratio in enumerate(PUBLISHED_METADATA["attention.compress_ratios"]):
        layer_tensors = COMMON_TENSORS | (ATTENTION_TENSORS if ratio else DELTA_NET_TENSORS)
        tensors |= {f"blk.{layer_index}.{name}": entry for name, entry in layer_tensors.items()}
    path = tmp_path_factory.mktemp("qwen4") / "model.gguf"
    return open_gguf(write_header_model(path, "qwen4exp", PUBLISHED_METADATA, tensors))


def filter_tensors(checkpoint, should_keep):
    return replace(
        checkpoint, tensors={name: tensor for name, tensor in checkpoint.tensors.items() if should_keep(name)}
    )


def make_prompt_with_eos():
    """Return a prompt with an EOS token at the start, alone, and twice in a row: each resets the n-grams."""
    prompt = tiny.make_prompt(70)
    for position in (0, 30, 65, 66):
        prompt[position] = tiny.BASE_CONFIG["eos_token_id"]
    return prompt


def test_flash_next_with_other_sizes_matches_transformers(tmp_path):
    overrides = {
        "hc_count": 3,
        "hc_lowrank": 20,
        "indexer_compress_ratio": 2,
        "output_gate_type": None,
        "norm_topk_prob": False,
        "ple_layer_ids": [1],
        "ple_embed_dim": 96,
        "ple_conv_kernel_size": 3,
        "ngram_size": 4,
        "heads_per_ngram": 1,
        "seed": 7,
        "eos_token_id": [0, 5],
    }
    model = build_qwen4("qwen4_exp_text", **VARIANTS["qwen4_moe"].config | overrides)
    with LLM(tiny.save_safetensors(model, tmp_path)) as llm:
        assert tiny.measure_max_logprob_error(llm, model, make_prompt_with_eos()) < 0.01


@pytest.mark.usefixtures("small_slabs")
def test_multimodal_checkpoint_matches_transformers_with_experts_evicted_and_kv_offloaded(tmp_path):
    def edit_tensors(tensors):
        renamed = {name.replace("model.", "model.language_model.", 1): tensor for name, tensor in tensors.items()}
        return renamed | {name: torch.ones(3) for name in ("model.visual.pos_embed.weight", "mtp.fc_hidden.weight")}

    model = build_variant("qwen4_moe")
    tiny.save_safetensors(model, tmp_path)
    rewrite_checkpoint(tmp_path, edit_tensors, lambda config: {"model_type": "qwen4_moe", "text_config": config})
    prompt = make_prompt_with_eos() + tiny.make_prompt(200, seed=1)
    with tiny.load_with_min_memory(tmp_path, context=320, prefill_chunk=50, kv_offload="layer") as llm:
        assert tiny.measure_max_logprob_error(llm, model, prompt) < 0.01


@pytest.mark.parametrize("is_sharded", [True, False])
def test_fp8_table_with_one_scale_matches_transformers(tmp_path, is_sharded):
    table_name = "model.layers.2.ple.ple_embedding.ngram_embedding"
    scale = 0.01
    model = build_variant("qwen4_moe")
    table = model.get_submodule(table_name).weight.data
    quants = (table / scale).to(torch.float8_e4m3fn)
    table.copy_(quants.float() * scale)

    def replace_table(tensors):
        tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith(table_name)}
        tensors[f"{table_name}.weight_scale"] = torch.tensor([scale])
        if not is_sharded:
            return tensors | {f"{table_name}.weight": quants}
        shards = quants.tensor_split([100, 101, 300])
        return tensors | {f"{table_name}.shard_{index}.weight": shard.clone() for index, shard in enumerate(shards)}

    quantization_config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    tiny.save_safetensors(model, tmp_path)
    rewrite_checkpoint(tmp_path, replace_table, lambda config: config | {"quantization_config": quantization_config})
    with LLM(tmp_path) as llm:
        assert tiny.measure_max_logprob_error(llm, model, tiny.make_prompt(20)) < 0.01


def test_stored_hash_constants_that_differ_from_the_config_are_rejected(tmp_path):
    tiny.save_safetensors(build_variant("qwen4_moe"), tmp_path)
    rewrite_checkpoint(tmp_path, edit_config=lambda config: config | {"seed": 1})
    with pytest.raises(UnsupportedError, match="layer_multipliers"):
        LLM(tmp_path)
    with pytest.raises(UnsupportedError, match="layer_multipliers"):
        pack(tmp_path, tmp_path / "store")


def test_merged_and_split_projections_give_identical_output(convert_variant, tmp_path):
    """The converter writes one of the two layouts, depending on its version."""
    source_path = convert_variant("qwen4_moe")
    source_tensors = {tensor.name: tensor.data for tensor in gguf.GGUFReader(source_path).tensors}
    second_part_rows = {"attn_gate": 6 * 32, "ssm_alpha": 6, "hc_attn_inject": 4, "hc_ffn_inject": 4}
    tensors = {}
    for layer_index in range(3):
        for merged_stem, stems in MERGED_TENSORS.items():
            merged_name, *part_names = (f"blk.{layer_index}.{stem}.weight" for stem in (merged_stem, *stems))
            if merged_name in source_tensors:
                parts = np.split(source_tensors[merged_name], [-second_part_rows[stems[1]]])
                tensors[merged_name] = None
                tensors |= {name: (part, "F32") for name, part in zip(part_names, parts, strict=True)}
            elif part_names[0] in source_tensors:
                tensors[merged_name] = (np.concatenate([source_tensors[name] for name in part_names]), "F32")
                tensors |= dict.fromkeys(part_names)
    assert len(tensors) == 3 * 10
    prompt = make_prompt_with_eos()
    with LLM(source_path) as llm, LLM(copy_gguf(source_path, tmp_path / "other.gguf", tensors=tensors)) as other_llm:
        expected = tiny.generate_uncached(llm, prompt, temperature=0)
        assert tiny.generate_uncached(other_llm, prompt, temperature=0) == expected


def test_gguf_with_zero_compress_ratios_keeps_sparse_attention(convert_variant, tmp_path):
    metadata = {"qwen4exp.attention.compress_ratios": [0, 0, 0]}
    reference = build_variant("qwen4")
    with LLM(copy_gguf(convert_variant("qwen4"), tmp_path / "zero_ratios.gguf", metadata=metadata)) as llm:
        assert tiny.measure_max_logprob_error(llm, reference, tiny.make_prompt(70)) < 0.01


def test_header_with_published_sizes_opens(published_checkpoint):
    model = build_model(published_checkpoint)
    assert [len(experts) for experts in model.experts_by_layer] == [256] * 40
    assert sum(spec.token_bytes for spec in model.kv_cache_specs if spec.layer_type == "sparse") == 20_480
    assert sum(spec.token_bytes for spec in model.kv_cache_specs if spec.layer_type == "index") == 640


def test_config_json_gives_the_hash_constants_of_the_published_gguf(published_checkpoint):
    config = {
        "num_hidden_layers": 40,
        "ngram_size": 3,
        "heads_per_ngram": 8,
        "ngram_vocab_size_base": 10_000_000,
        "seed": 1234,
        "eos_token_id": 248044,
    }
    config_reader = ConfigReader(replace(published_checkpoint, format="safetensors", config=config))
    ngram_hash = read_ngram_hash(config_reader, vocab_size=248320)
    assert list(ngram_hash.multipliers) == PUBLISHED_METADATA["ple.layer_multipliers"]
    assert list(ngram_hash.head_vocab_sizes) == HEAD_VOCAB_SIZES
    assert list(ngram_hash.head_offsets) == PUBLISHED_METADATA["ple.head_offsets"]


def test_mtp_head_with_published_sizes_opens(published_checkpoint):
    head = build_mtp_head(build_model(published_checkpoint), published_checkpoint)
    assert head.hidden_state_width == 8192
    assert head.experts_by_layer[0][0].gate.name == "blk.40.ffn_gate_exps.weight"
    assert [spec.layer_type for spec in head.kv_cache_specs] == ["recurrent", "index", "sparse"]


def test_removing_the_mtp_block_leaves_the_model_unchanged(published_checkpoint):
    trunk = filter_tensors(published_checkpoint, lambda name: not name.startswith("blk.40."))
    assert hash_forward(build_model(trunk).forward) == hash_forward(build_model(published_checkpoint).forward)


def test_file_with_only_the_mtp_block_is_rejected(published_checkpoint):
    drafter = filter_tensors(published_checkpoint, lambda name: name.startswith(("blk.40.", "token_embd", "output.")))
    with pytest.raises(CheckpointError, match="only a multi-token prediction"):
        build_model(drafter)


@pytest.mark.parametrize(
    ("key", "value", "error_type", "message"),
    [
        ("hyper_connection.count", 1, CheckpointError, "hyper_connection.count is 1"),
        ("hyper_connection.low_rank", 128, CheckpointError, "shape"),
        ("attention.compress_ratios", 3, UnsupportedError, "groups of 3 tokens"),
        ("attention.indexer.top_k", 2047, CheckpointError, "budget of 2047 tokens"),
        ("attention.indexer.top_k", 1 << 29, CheckpointError, "top_k"),
        ("attention.sliding_window", 128, UnsupportedError, "sliding_window 128"),
        ("rope.dimension_count", 256, CheckpointError, "rotary dimension is 256"),
        ("ple.layers", [1, 2], UnsupportedError, "2 layers with n-gram"),
        ("ple.layers", [40], CheckpointError, "ple.layers"),
        ("ple.conv_kernel", 1000, CheckpointError, "ple.conv_kernel"),
        ("ple.eos_token_id", 248320, CheckpointError, "ple.eos_token_id"),
        ("ple.layer_multipliers", [3, 5], CheckpointError, "has 2 items"),
        ("ple.layer_multipliers", [1 << 62] * 3, CheckpointError, "ple.layer_multipliers"),
        ("ple.head_vocab_sizes", [0] * 16, CheckpointError, "ple.head_vocab_sizes"),
        ("ple.head_vocab_sizes", [10_000_339] * 16, CheckpointError, "overlap"),
        ("ple.head_offsets", list(range(0, 320_000_000, 20_000_000)), CheckpointError, "160003584 rows"),
    ],
)
def test_invalid_or_unsupported_header_error_names_the_cause(published_checkpoint, key, value, error_type, message):
    metadata = {**published_checkpoint.config, f"qwen4exp.{key}": value}
    with pytest.raises(error_type, match=message):
        build_model(replace(published_checkpoint, config=metadata))
