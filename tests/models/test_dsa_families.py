"""DeepSeek-V3.2, GLM-5 and GLM-5.3-Flash. `test_families` and `test_converted_gguf` run their tiny variants too."""

import gguf
import numpy as np
import pytest
from safetensors.torch import save_file

from overspill import LLM
from overspill.errors import CheckpointError, UnsupportedError
from tests.support import tiny
from tests.support.gguf_editor import copy_gguf
from tests.support.gpu import open_decoder
from tests.support.model_variants import VARIANTS, build_variant, rewrite_checkpoint
from tests.support.near_ties import measure_error_with_near_ties

ARCHITECTURES = {"deepseek_v32": "deepseek32", "glm_moe_dsa": "glm-dsa", "glm5_next": "glm5-next"}


def generate_greedily(path):
    with LLM(path) as llm:
        return tiny.generate_uncached(llm, tiny.make_prompt(60), max_tokens=3, temperature=0)


def read_tensors(path):
    return {tensor.name: tensor.data for tensor in gguf.GGUFReader(path).tensors}


def list_cache_types(path):
    decoder, _ = open_decoder(path)
    return [spec.layer_type for spec in decoder.kv_cache_specs]


@pytest.mark.usefixtures("small_slabs")
@pytest.mark.parametrize("name", ["glm_moe_dsa", "glm5_next"])
def test_output_is_bit_identical_with_offloaded_kv_and_with_a_cached_prefix(convert_variant, name):
    path = convert_variant(name)
    prompt = tiny.make_prompt(190, seed=1)  # `test_converted_gguf` compares its output with transformers.
    with LLM(path) as llm:
        expected = tiny.generate_uncached(llm, prompt, temperature=0)
        llm.generate(prompt[:139], max_tokens=1)  # It ends within a group.
        reply = llm.generate(prompt, max_tokens=12, ignore_eos=True, temperature=0)
        assert reply.cached_tokens >= 128
        assert tiny.get_tokens_and_logprobs(reply) == expected
    with tiny.load_with_min_memory(path, context=256, prefill_chunk=45, kv_offload="layer") as llm:
        assert tiny.generate_uncached(llm, prompt, temperature=0) == expected
        assert llm.stats()["kv"]["bytes_read"] > 0


@pytest.mark.parametrize("name", ["deepseek_v32", "glm_moe_dsa"])
def test_seed_with_near_ties_in_the_indexer_matches_transformers(tmp_path, name):
    model = build_variant(name, seed=0)
    with LLM(tiny.save_safetensors(model, tmp_path)) as llm:
        for prompt_seed in (1, 190):  # The generic tests' prompts.
            assert measure_error_with_near_ties(llm, model, tiny.make_prompt(190, prompt_seed)) < 0.01


def test_glm5_next_with_the_tensor_names_of_transformers_gives_identical_output(tmp_path):
    model = build_variant("glm5_next")
    expected = generate_greedily(tiny.save_safetensors(model, tmp_path))
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    assert generate_greedily(tmp_path) == expected


def test_glm5_next_with_an_unbounded_gate_no_tail_and_a_shared_selection_matches_transformers(tmp_path):
    kda_config = VARIANTS["glm5_next"].config["linear_attn_config"] | {"gate_lower_bound": None, "safe_gate": False}
    model = build_variant(
        "glm5_next",
        linear_attn_config=kda_config,
        index_kpool_always_select_tail=False,
        layer_types=["linear_attention", "indexed_attention", "indexed_attention", "linear_attention"],
        indexer_types=["full", "full", "shared", "full"],
    )
    with LLM(tiny.save_safetensors(model, tmp_path)) as llm:
        assert tiny.measure_max_logprob_error(llm, model, tiny.make_prompt(40)) < 0.01


@pytest.mark.parametrize(
    "settings",
    [
        {"index_topk_pattern": "FSFS"},
        {"index_topk_pattern": ["full", "shared", "full", "shared"]},
        {"index_topk_pattern": None, "index_topk_freq": 2, "index_skip_topk_offset": 1},
    ],
)
def test_indexer_types_follow_from_a_pattern_or_a_frequency(tmp_path, settings):
    tiny.save_safetensors(build_variant("glm_moe_dsa"), tmp_path)
    rewrite_checkpoint(tmp_path, edit_config=lambda config: config | {"indexer_types": None} | settings)
    assert list_cache_types(tmp_path) == ["index", "sparse", "sparse"] * 2


def test_n_routed_experts_takes_precedence_over_a_stale_num_experts(tmp_path):
    model = build_variant("glm_moe_dsa")
    tiny.save_safetensors(model, tmp_path)
    decoder, _ = open_decoder(rewrite_checkpoint(tmp_path, edit_config=lambda config: config | {"num_experts": 256}))
    assert len(decoder.experts_by_layer[-1]) == model.config.n_routed_experts


def test_indexer_tensors_of_shared_layers_are_ignored(convert_variant, tmp_path):
    source_path = convert_variant("glm_moe_dsa")
    copied_tensors = {
        name.replace("blk.0", "blk.1"): (values, "F32")
        for name, values in read_tensors(source_path).items()
        if name.startswith("blk.0.indexer")
    }
    path = copy_gguf(source_path, tmp_path / "early.gguf", tensors=copied_tensors)
    assert list_cache_types(path) == list_cache_types(source_path)


def test_glm5next_spelling_with_merged_qkv_gives_identical_output(convert_variant, tmp_path):
    source_path = convert_variant("glm5_next")
    source_tensors = read_tensors(source_path)
    names = [f"blk.0.attn_{projection}.weight" for projection in "qkv"]
    merged_weight = np.concatenate([source_tensors[name] for name in names])
    path = copy_gguf(
        source_path,
        tmp_path / "merged.gguf",
        rename=lambda name: name.replace("glm5-next", "glm5next"),
        tensors=dict.fromkeys(names) | {"blk.0.attn_qkv.weight": (merged_weight, "F32")},
    )
    assert generate_greedily(path) == generate_greedily(source_path)


@pytest.mark.parametrize(
    ("name", "key", "value", "error_type", "message"),
    [
        ("deepseek_v32", "attention.indexer.top_k", 1 << 29, CheckpointError, "top_k is 536870912"),
        ("deepseek_v32", "attention.indexer.top_k", None, CheckpointError, "top_k is missing"),
        ("deepseek_v32", "attention.indexer.key_length", 48, UnsupportedError, "indexer heads of 48"),
        ("deepseek_v32", "attention.indexer.kpool", 4, UnsupportedError, "kpool 4"),
        ("deepseek_v32", "block_count", 1 << 29, CheckpointError, "block_count is 536870912"),
        ("glm_moe_dsa", "attention.indexer.types", [False] * 4, CheckpointError, "no earlier layer has an indexer"),
        ("glm_moe_dsa", "attention.indexer.types", [True] * 4, CheckpointError, r"no tensor blk\.1\.indexer"),
        ("glm_moe_dsa", "attention.indexer.types", [True], CheckpointError, "one value per layer"),
        ("glm5_next", "attention.indexer.kpool", 3, UnsupportedError, "index groups of 3 tokens"),
        ("glm5_next", "hyper_connection.count", 1 << 20, CheckpointError, "hyper_connection.count is"),
        ("glm5_next", "hyper_connection.sinkhorn_iterations", 1 << 29, CheckpointError, "sinkhorn_iterations is"),
        ("glm5_next", "kda.gate_lower_bound", float("nan"), CheckpointError, "lower bound is nan"),
        ("glm5_next", "linear_attention.head_count", 4, UnsupportedError, "layout of the ds4 engine"),
        ("glm5_next", "rope.dimension_count", 32, UnsupportedError, "rope.dimension_count 32"),
    ],
)
def test_invalid_or_unsupported_setting_is_named(convert_variant, tmp_path, name, key, value, error_type, message):
    metadata = {f"{ARCHITECTURES[name]}.{key}": value}
    path = copy_gguf(convert_variant(name), tmp_path / "model.gguf", metadata=metadata)
    with pytest.raises(error_type, match=message):
        open_decoder(path)
