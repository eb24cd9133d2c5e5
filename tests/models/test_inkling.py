"""Inkling-2's published layouts, its loop, and the engine's features on a model whose layers run several times."""

import json

import gguf
import numpy as np
import pytest
import torch
import transformers

from overspill import LLM
from overspill.builder.calibration import HardwareProfile
from overspill.builder.engine_builder import CpuEngineBuilder
from overspill.builder.estimator import build_cpu_report
from overspill.checkpoint.gguf_format import open_gguf
from overspill.config.load import LoadOptions
from overspill.errors import CheckpointError, InputError, UnsupportedError
from overspill.expert_cache.trace import read_trace
from overspill.models.registry import build_model
from tests.support import tiny
from tests.support.gguf_editor import copy_gguf
from tests.support.gpu import open_decoder
from tests.support.header_model import write_header_model
from tests.support.model_variants import build_variant, rewrite_checkpoint
from tests.support.variants.inkling import LAYER_ORDER, convert_to_published_config

MINI_METADATA = {
    "block_count": 24,
    "context_length": 1 << 20,
    "embedding_length": 2304,
    "vocab_size": 201024,
    "vocab_size_unpadded": 200058,
    "attention.head_count": [24] * 24,
    "attention.head_count_kv": [8] * 24,
    "attention.key_length": 128,
    "attention.key_length_swa": 128,
    "attention.layer_norm_rms_epsilon": 1e-6,
    "attention.sliding_window": 1024,
    "attention.sliding_window_pattern": ([True] * 5 + [False]) * 4,
    "attention.relative_length": 16,
    "attention.relative_extent": 1024,
    "attention.relative_clip": 8.0,
    "attention.qk_clip": 22.627417,
    "attention.log_scale_floor": 8192,
    "attention.log_scale_alpha": 0.1,
    "attn_res.block_size": 6,
    "shortconv.l_cache": 4,
    "expert_count": 128,
    "expert_used_count": 8,
    "expert_feed_forward_length": 1152,
    "expert_weights_scale": 8.0,
    "activation.situ_beta": 4.0,
    "activation.situ_linear_beta": 25.0,
    "final_logit_softcapping": 30.0,
    "loop.start": 6,
    "loop.end": 18,
    "loop.count": 3,
    "loop.gate_rank": 64,
    "loop.varying": False,
}


def list_mini_layer_tensors(layer_index):
    is_sliding = layer_index % 6 != 5
    tensors = {
        "attn_q": ("Q8_0", 3072, 2304),
        "attn_gate": ("Q8_0", 3072, 2304),
        "attn_output": ("Q8_0", 2304, 3072),
        "attn_rel": ("Q8_0", 384, 2304),
        "attn_sink_proj": ("Q8_0", 24, 2304),
        "attn_rel_bias": ("F32", 1024, 16),
        "attn_q_clip": ("F32", 24, 128),
        "attn_rel_clip": ("F32", 24, 16),
        "attn_post_conv": ("F32", 2304, 4),
        "ffn_post_conv": ("F32", 2304, 4),
        "ffn_res_query": ("F32", 2304),
        "ffn_norm": ("F32", 2304),
        "ffn_gate_inp": ("F32", 128, 2304),
        "ffn_gate_up_exps": ("Q4_K", 128, 2304, 2304),
        "ffn_down_exps": ("Q5_0", 128, 2304, 1152),
    }
    for name in ("attn_k", "attn_v"):
        tensors |= {name: ("Q8_0", 1024, 2304), f"{name}_conv": ("F32", 1024, 4)}
        if not is_sliding:
            tensors[f"{name}_conv_proj"] = ("Q8_0", 32, 2304)
    for name in ["attn_norm"] if is_sliding else ["attn_q_inp_norm", "attn_k_inp_norm", "attn_v_inp_norm"]:
        tensors[name] = ("F32", 2304)
    if layer_index > 0:
        tensors["attn_res_query"] = ("F32", 1 if is_sliding else 3, 2304)
    if 6 <= layer_index < 18:
        tensors["loop_msg_query"] = ("F32", 4, 2304)
        for name in ("q", "k", "v", "ffn"):
            tensors[f"loop_{name}_ctrl_down"] = ("F32", 64, 4608)
            tensors[f"loop_{name}_ctrl_gain"] = ("F32", 2304, 64)
            tensors[f"loop_{name}_ctrl_forget"] = ("F32", 2304, 64)
    return {f"{name}.weight": entry for name, entry in tensors.items()} | {"exp_probs_b.bias": ("F32", 128)}


def write_mini_header(path, metadata_changes=None):
    """Write a sparse GGUF with the sizes of Inkling-2-Mini."""
    tensors = {f"{name}.weight": ("Q6_K", 201024, 2304) for name in ("token_embd", "output")}
    tensors |= {f"{name}.weight": ("F32", 2304) for name in ("token_embd_norm", "output_norm", "output_res_query")}
    for layer_index in range(24):
        tensors |= {f"blk.{layer_index}.{name}": entry for name, entry in list_mini_layer_tensors(layer_index).items()}
    return write_header_model(path, "inkling2_loop", MINI_METADATA | (metadata_changes or {}), tensors)


@pytest.fixture(scope="module")
def loop_directory(tmp_path_factory):
    return tiny.save_safetensors(build_variant("inkling2_loop"), tmp_path_factory.mktemp("inkling"))


def test_header_with_published_sizes_opens(tmp_path):
    model = build_model(open_gguf(write_mini_header(tmp_path / "model.gguf")))
    assert model.vocab_size == 200058
    assert list(model.layer_order) == [*range(6), *[*range(6, 18)] * 3, *range(18, 24)]
    assert list(map(len, model.experts_by_layer)) == [128] * 24
    cache_types = [spec.layer_type for spec in model.kv_cache_specs]
    assert [cache_types.count(name) for name in ("full", "window", "recurrent")] == [8, 40, 48]
    assert model.build_reduced_model(256).layer_order == [0, 5, 6, 11]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"loop.count": 1 << 30}, "loop.count is 1073741824"),
        ({"loop.count": 100}, "a step runs 1212 layers"),
        ({"loop.start": 7}, "looped layers 7 to 17 are not whole blocks of 6"),
        ({"loop.end": 30}, "among its 24 layers"),
        ({"loop.end": 6}, "loop.end is 6"),
        ({"shortconv.l_cache": 1}, "shortconv.l_cache is 1"),
        ({"attention.relative_extent": 512}, "attn_rel_bias.weight has shape"),
        ({"attention.sliding_window_pattern": [True]}, "one value per layer"),
    ],
)
def test_invalid_header_error_names_the_cause(tmp_path, changes, message):
    with pytest.raises(CheckpointError, match=message):
        build_model(open_gguf(write_mini_header(tmp_path / "model.gguf", changes)))


@pytest.mark.parametrize("pass_count", [1, 3, 4])
def test_loop_over_blocks_of_two_layers_matches_transformers(tmp_path, pass_count):
    model = build_variant(
        "inkling2_loop",
        num_hidden_layers=7,
        layer_types=["hybrid_sliding", "hybrid"] * 3 + ["hybrid_sliding"],
        n_layers_per_attn_res_block=2,
        loop_layer_index_start=2,
        loop_layer_index_end=6,
        loop_num_passes=pass_count,
    )
    with LLM(tiny.save_safetensors(model, tmp_path)) as llm:
        assert tiny.measure_max_logprob_error(llm, model, tiny.make_prompt(20), max_tokens=3) < 0.01


def test_published_multimodal_layout_matches_transformers(tmp_path):
    def add_other_tensors(tensors):
        assert "model.llm.layers.1.controllers.attn.down_weight" in tensors
        return tensors | {name: torch.ones(3) for name in ("model.visual.proj_in.weight", "mtp.fuse_weight")}

    def wrap_config(config):
        text_config = convert_to_published_config(config)
        del text_config["model_type"]
        return {"model_type": "inkling2_loop", "text_config": text_config}

    model = build_variant("inkling2_loop")
    rewrite_checkpoint(tiny.save_safetensors(model, tmp_path), add_other_tensors, wrap_config)
    with LLM(tmp_path) as llm:
        assert tiny.measure_max_logprob_error(llm, model, tiny.make_prompt(90)) < 0.01


def test_published_nvfp4_and_mxfp8_experts_match_transformers(tmp_path):
    def quantize_experts(tensors):
        """Give layer 2 random MXFP8 experts, and the others random NVFP4 ones."""
        for name in [name for name in tensors if name.endswith(("w13_weight", "w2_weight"))]:
            expert_count, row_count, column_count = tensors[name].shape
            if ".layers.2." in name:
                tensors[name] = torch.randn(expert_count, row_count, column_count).to(torch.float8_e4m3fn)
                scale_shape = (expert_count, row_count, column_count // 32)
                tensors[f"{name}_scale"] = torch.randint(122, 125, scale_shape, dtype=torch.uint8)
            else:
                tensors[name] = torch.randint(256, (expert_count, row_count, column_count // 2), dtype=torch.uint8)
                scales = 50 + 100 * torch.rand(expert_count, row_count, column_count // 16)
                tensors[f"{name}_scale"] = scales.to(torch.float8_e4m3fn)
                tensors[f"{name}_amax"] = 0.3 + 0.4 * torch.rand(expert_count)
                tensors[f"{name}_outer_scale_denominator"] = torch.tensor([2688.0])
        return tensors

    rewrite_checkpoint(tiny.save_safetensors(build_variant("inkling2_loop"), tmp_path), quantize_experts)
    reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="eager")
    with LLM(tmp_path) as llm:
        # The tolerance is wider because the inputs to quantised weights are rounded to 8 bits.
        assert tiny.measure_max_logprob_error(llm, reference, tiny.make_prompt(5), max_tokens=1) < 0.1


def test_unimplemented_setting_is_refused_by_name(tmp_path):
    tiny.save_safetensors(build_variant("inkling2"), tmp_path)
    rewrite_checkpoint(tmp_path, edit_config=lambda config: config | {"use_value_norm_no_gamma": False})
    with pytest.raises(UnsupportedError, match="use_value_norm_no_gamma"):
        LLM(tmp_path)


def test_unsloth_layout_gives_identical_output(convert_variant, tmp_path):
    unsloth_names = {
        "inkling2_loop": "inkling2",
        "loop.count": "num_loops",
        "loop.start": "loop.core_start",
        "loop.end": "loop.core_end",
        "_q_ctrl": "_attn",
        "_ffn_ctrl": "_mlp",
        "_ctrl": "",
    }

    def rename_for_unsloth(name):
        for standard_name, unsloth_name in unsloth_names.items():
            name = name.replace(standard_name, unsloth_name)
        return name

    source_path = convert_variant("inkling2_loop")
    reader = gguf.GGUFReader(source_path)
    metadata = {"inkling2_loop.block_count": len(LAYER_ORDER)}
    for name in ("head_count", "head_count_kv", "sliding_window_pattern"):
        key = f"inkling2_loop.attention.{name}"
        metadata[key] = [reader.fields[key].contents()[layer_index] for layer_index in LAYER_ORDER]
    queries = {tensor.name: tensor.data for tensor in reader.tensors if "loop_msg_query" in tensor.name}
    tensors = dict.fromkeys(queries)
    for name, rows in (("loop_res_query", [0, 3]), ("loop_kv_res_query", [1, 2])):
        tensors[f"{name}.weight"] = (np.concatenate([queries[key][rows] for key in sorted(queries)]), "F32")
    unsloth_path = copy_gguf(source_path, tmp_path / "model.gguf", rename_for_unsloth, metadata, tensors)
    prompt = tiny.make_prompt(50)
    with LLM(unsloth_path) as unsloth_llm, LLM(source_path) as standard_llm:
        expected = tiny.generate_uncached(standard_llm, prompt, temperature=0)
        assert tiny.generate_uncached(unsloth_llm, prompt, temperature=0) == expected


@pytest.mark.parametrize("kv_offload", ["layer", 0.5])
def test_offload_and_prefix_hits_are_bit_identical(loop_directory, kv_offload):
    prompt = tiny.make_prompt(260)
    with LLM(loop_directory, threads=1) as llm:
        expected = tiny.generate_uncached(llm, prompt, temperature=0)
    with LLM(loop_directory, kv_offload=kv_offload, prefill_chunk=50, recovery="swap") as llm:
        replies = [llm.generate(prompt, max_tokens=12, ignore_eos=True, temperature=0) for _ in range(2)]
    assert replies[1].cached_tokens > 0
    assert list(map(tiny.get_tokens_and_logprobs, replies)) == [expected] * 2


def test_token_eviction_is_refused(loop_directory):
    with pytest.raises(InputError, match="position bias"):
        LLM(loop_directory, kv_budget=128)


@pytest.mark.usefixtures("small_slabs")
def test_plan_counts_the_misses_of_every_pass(loop_directory):
    builder = CpuEngineBuilder(*open_decoder(loop_directory), LoadOptions.from_dict({"context": 64}), 1 << 30, 0)
    report = build_cpu_report(builder, HardwareProfile(decode_s=1e-9, prefill_s=1e-9, disk_bytes_per_s=1e6))
    estimate = report["budgets"][0]
    miss_count = estimate["miss_rate"] * len(LAYER_ORDER) * builder.model.top_k
    read_s = miss_count * report["expert_bytes"] / report["experts"] / 1e6
    assert 1 / estimate["decode_tok_s"] == pytest.approx(read_s)


@pytest.mark.usefixtures("small_slabs")
def test_looped_experts_are_cached_once_and_traced_in_every_pass(tmp_path):
    """The loop has one layer, so that layer's routing is also predicted while its misses load."""
    layer_order = [0, 1, 1, 1, 2, 3]
    model = build_variant("inkling2_loop", loop_layer_index_end=2, loop_num_passes=3)
    directory = tiny.save_safetensors(model, tmp_path / "model")
    trace_path = tmp_path / "trace.jsonl"
    with tiny.load_with_min_memory(directory, spare_mib=1, context=64, trace=trace_path) as llm:
        assert tiny.measure_max_logprob_error(llm, model, tiny.make_prompt(5), max_tokens=7) < 0.01
        assert [layer["layer"] for layer in llm.expert_layers()] == [0, 1, 2, 3]
        decode_stats = llm.stats()["experts"]["decode"]
        assert llm._experts.access_clock == 7 * len(layer_order) - 1
    assert decode_stats["misses"] > 0
    assert decode_stats["hits"] + decode_stats["misses"] == 6 * len(layer_order) * model.config.num_experts_per_tok
    assert json.loads(trace_path.read_text().splitlines()[0])["order"] == layer_order
    trace = read_trace(trace_path)
    assert len(trace.layer_indices) == 4 * model.config.n_routed_experts
    assert [trace.layer_indices[access.expert_indices[0]] for access in trace.accesses] == layer_order * 7
