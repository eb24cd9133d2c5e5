"""A setting that changes a model's output is applied or rejected, never ignored."""

import re
import shutil
from dataclasses import replace

import gguf
import pytest

from overspill import LLM
from overspill.checkpoint.gguf_format import open_gguf
from overspill.errors import CheckpointError, UnsupportedError
from overspill.models.registry import build_model
from tests.support import tiny
from tests.support.model_variants import YARN_CONFIG, build_variant, rewrite_checkpoint

LINEAR_ROPE_CONFIG = {"rope_type": "linear", "factor": 4.0}
YARN_METADATA = {"rope.scaling.type": "yarn", "rope.scaling.factor": 8.0, "rope.scaling.original_context_length": 64}


@pytest.fixture(scope="module")
def llama_gguf(tmp_path_factory):
    return tiny.save_gguf(tiny.build_random_model("llama"), tmp_path_factory.mktemp("llama") / "model.gguf")


def save_llama_gguf(model, path, metadata):
    """Save `model` with the architecture `llama`. The keys of `metadata` lack the architecture prefix."""
    model.config.model_type = "llama"
    return tiny.save_gguf(model, path, metadata={f"llama.{key}": value for key, value in metadata.items()})


def save_mistral3_gguf(monkeypatch, model, path, metadata):
    """Save `model` with the architecture `mistral3`. The keys of `metadata` lack the architecture prefix."""
    writer_class = gguf.GGUFWriter
    monkeypatch.setattr(gguf, "GGUFWriter", lambda writer_path, _: writer_class(writer_path, "mistral3"))
    return tiny.save_gguf(model, path, metadata={f"mistral3.{key}": value for key, value in metadata.items()})


def save_with_config(model, directory, edit_config):
    return rewrite_checkpoint(tiny.save_safetensors(model, directory), edit_config=edit_config)


def build_with_metadata(gguf_path, metadata):
    checkpoint = open_gguf(gguf_path)
    return build_model(replace(checkpoint, config={**checkpoint.config, **metadata}))


@pytest.mark.parametrize(
    ("overrides", "metadata"),
    [
        ({"sliding_window": 32}, {"attention.sliding_window": 32}),
        (
            {"rope_parameters": YARN_CONFIG | {"truncate": False, "attention_factor": 1.6}},
            YARN_METADATA | {"rope.scaling.yarn_truncate": False, "rope.scaling.yarn_attn_factor": 1.6},
        ),
        (
            {"rope_parameters": YARN_CONFIG | {"mscale": 1.0, "mscale_all_dim": 1.0}},
            YARN_METADATA | {"rope.scaling.yarn_log_multiplier": 1.0},
        ),
    ],
    ids=["window", "yarn-attention-factor", "yarn-mscale"],
)
def test_llama_gguf_metadata_matches_transformers(tmp_path, overrides, metadata):
    model = tiny.build_random_model("mistral", **{"sliding_window": None} | overrides)
    with LLM(save_llama_gguf(model, tmp_path / "model.gguf", metadata)) as llm:
        assert tiny.measure_max_logprob_error(llm, model, tiny.make_prompt(70)) < 0.01


@pytest.mark.parametrize(
    ("rope_config", "metadata"),
    [
        (LINEAR_ROPE_CONFIG, {"rope.scaling.factor": 4.0}),
        (LINEAR_ROPE_CONFIG, {"rope.scale_linear": 4.0}),
        ({"rope_type": "default"}, {"rope.scaling.type": "", "rope.scaling.factor": 0.0}),  # Ollama's Mistral Small.
        (YARN_CONFIG, YARN_METADATA | {"rope.scaling.yarn_attn_factor": 0.878}),  # From a config's `attn_factor`.
        (
            YARN_CONFIG | {"mscale": 1.0, "mscale_all_dim": 1.0},
            YARN_METADATA | {"rope.scaling.yarn_log_multiplier": 1.0},
        ),
        (
            YARN_CONFIG | {"mscale": 1.0, "mscale_all_dim": 0.5, "beta_fast": 4.0, "beta_slow": 0.2},
            YARN_METADATA
            | {
                "rope.scaling.mscale": 1.0,
                "rope.scaling.mscale_all_dim": 0.5,
                "rope.scaling.beta_fast": 4.0,
                "rope.scaling.beta_slow": 0.2,
            },
        ),
    ],
)
def test_alternative_gguf_rope_keys_match_transformers(tmp_path, monkeypatch, rope_config, metadata):
    model = tiny.build_random_model("llama", rope_parameters={"rope_theta": 1e4} | rope_config)
    with LLM(save_mistral3_gguf(monkeypatch, model, tmp_path / "model.gguf", metadata)) as llm:
        assert tiny.measure_max_logprob_error(llm, model, tiny.make_prompt(70)) < 0.01


@pytest.mark.parametrize(("pattern", "expected_windows"), [(2, [32, 0, 32]), ([False, True, True], [0, 32, 32])])
def test_sliding_window_pattern_selects_the_sliding_layers(llama_gguf, pattern, expected_windows):
    metadata = {"llama.attention.sliding_window": 32, "llama.attention.sliding_window_pattern": pattern}
    model = build_with_metadata(llama_gguf, metadata)
    assert [spec.window_size for spec in model.kv_cache_specs] == expected_windows


@pytest.mark.parametrize(("rope_base", "expected_window"), [(1e4, 4096), (1e6, 0)], ids=["v0.1", "v0.2"])
def test_mistral_7b_v01_gets_the_window_that_its_gguf_omits(llama_gguf, rope_base, expected_window):
    checkpoint = open_gguf(llama_gguf)
    full_sizes = {32: 1024, 64: 4096, 256: 14336}  # Tiny size -> real size, of keys, hidden states and the MLP.
    tensors = {}
    for name, tensor in checkpoint.tensors.items():
        shape = tuple(full_sizes.get(size, size) for size in tensor.shape)
        for layer_index in range(32):
            layer_name = re.sub(r"^blk\.\d+", f"blk.{layer_index}", name)
            tensors[layer_name] = replace(tensor, name=layer_name, shape=shape)
    metadata = {
        "llama.block_count": 32,
        "llama.context_length": 32768,
        "llama.embedding_length": 4096,
        "llama.feed_forward_length": 14336,
        "llama.attention.head_count": 32,
        "llama.attention.head_count_kv": 8,
        "llama.rope.freq_base": rope_base,
    }
    model = build_model(replace(checkpoint, config={**checkpoint.config, **metadata}, tensors=tensors))
    assert {spec.window_size for spec in model.kv_cache_specs} == {expected_window}


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("llama.attn_logit_softcapping", 50.0),
        ("llama.attention.clamp_kqv", 8.0),
        ("llama.attention.max_alibi_bias", 8.0),
        ("llama.attention.rope_pattern", [True, False, True]),
        ("llama.embedding_scale", 12.0),
        ("llama.expert_gating_func", 2),
        ("llama.expert_weights_norm", False),
        ("llama.expert_weights_scale", 2.5),
        ("llama.hidden_activation", "relu"),
        ("llama.logit_scale", 8.0),
        ("llama.residual_scale", 0.22),
        ("llama.rope.scaling.yarn_ext_factor", 0.5),
        ("prism.hadamard.version", 1),
    ],
)
def test_unimplemented_gguf_setting_error_names_the_key(llama_gguf, key, value):
    with pytest.raises(UnsupportedError, match=key.removeprefix("llama.")):
        build_with_metadata(llama_gguf, {key: value})


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"rope.scaling_beta": 0.1}, "temperature_scale 0.1"),  # Ollama's Ministral 3.
        ({"attention.causal": False}, "attention.causal False"),
        ({"pooling_type": 3}, "pooling_type 3"),
    ],
)
def test_unsupported_mistral3_setting_error_names_the_value(tmp_path, monkeypatch, metadata, message):
    path = save_mistral3_gguf(monkeypatch, tiny.build_random_model("llama"), tmp_path / "model.gguf", metadata)
    with pytest.raises(UnsupportedError, match=message):
        LLM(path)


def test_gguf_setting_without_effect_is_accepted(llama_gguf):
    metadata = {"llama.expert_weights_scale": 1.0, "llama.attention.rope_pattern": [True] * 3, "llama.note": "text"}
    assert len(build_with_metadata(llama_gguf, metadata).kv_cache_specs) == 3


@pytest.mark.parametrize(
    ("overrides", "error_type", "message"),
    [
        ({"model_type": "mamba"}, UnsupportedError, "'mamba'.*granitemoe, llama"),
        ({"model_type": ["llama"]}, UnsupportedError, "family"),
        ({"quantization_config": {"quant_method": "awq"}}, UnsupportedError, "awq"),
        ({"quantization_config": {"group_size": 64, "bits": 4}}, UnsupportedError, "MLX"),
        ({"is_causal": False}, UnsupportedError, "is_causal False"),
        ({"hidden_act": "gelu"}, UnsupportedError, "gelu"),
        ({"rope_parameters": {"rope_type": "longrope"}}, UnsupportedError, "longrope"),
        ({"rope_parameters": 3}, CheckpointError, "rope_parameters is 3"),
        ({"num_hidden_layers": 2}, UnsupportedError, r"model\.layers\.2"),
        ({"num_hidden_layers": 10**9}, CheckpointError, r"no tensor layers\.3"),
        ({"hidden_size": 128}, CheckpointError, "shape"),
        ({"hidden_size": "64"}, CheckpointError, "hidden_size is '64'"),
        ({"num_attention_heads": None}, CheckpointError, "num_attention_heads is missing"),
        ({"num_key_value_heads": 3}, CheckpointError, "KV heads"),
        ({"num_experts_per_tok": 13}, CheckpointError, "num_experts_per_tok"),
        ({"rms_norm_eps": float("nan")}, CheckpointError, "rms_norm_eps"),
        ({"tie_word_embeddings": False}, CheckpointError, "lm_head"),
    ],
)
def test_invalid_or_unsupported_config_error_names_the_cause(moe_directory, tmp_path, overrides, error_type, message):
    directory = shutil.copytree(moe_directory, tmp_path / "model")
    rewrite_checkpoint(directory, edit_config=lambda config: config | overrides)
    with pytest.raises(error_type, match=message):
        LLM(directory)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [("gpt_oss", "layer_types", ["chunked_attention"] * 3), ("qwen3_5", "output_gate_type", "sigmoid")],
)
def test_unknown_layer_type_error_names_the_key(tmp_path, name, key, value):
    save_with_config(build_variant(name), tmp_path, lambda config: config | {key: value})
    with pytest.raises(UnsupportedError, match=key):
        LLM(tmp_path)


@pytest.mark.parametrize("type_key", ["rope_type", "type"])
def test_rope_scaling_overrides_rope_parameters(tmp_path, type_key):
    overrides = {
        "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
        "rope_scaling": {type_key: "yarn", "factor": 8.0, "original_max_position_embeddings": 64},
    }
    model = build_variant("qwen3", rope_parameters=YARN_CONFIG | {"rope_theta": 500.0})
    with LLM(save_with_config(model, tmp_path, lambda config: config | overrides)) as llm:
        assert tiny.measure_max_logprob_error(llm, model, tiny.make_prompt(70)) < 0.01


def test_top_level_original_context_takes_precedence_as_in_transformers(tmp_path):
    overrides = {"rope_parameters": YARN_CONFIG, "original_max_position_embeddings": 256}
    model = build_variant("qwen3", rope_parameters=YARN_CONFIG | {"original_max_position_embeddings": 256})
    with LLM(save_with_config(model, tmp_path, lambda config: config | overrides)) as llm:
        assert tiny.measure_max_logprob_error(llm, model, tiny.make_prompt(70)) < 0.01


@pytest.mark.parametrize(
    ("name", "overrides"), [("deepseek_v3", {"n_group": 8, "topk_group": 4}), ("glm4_moe_lite", {})]
)
def test_omitted_routing_settings_have_the_defaults_of_transformers(tmp_path, name, overrides):
    def remove_routing_settings(config):
        omitted_keys = ("n_group", "topk_group", "routed_scaling_factor")
        return {key: value for key, value in config.items() if key not in omitted_keys}

    model = build_variant(name, **overrides)
    with LLM(save_with_config(model, tmp_path, remove_routing_settings)) as llm:
        assert tiny.measure_max_logprob_error(llm, model, tiny.make_prompt(40)) < 0.01


def test_gemma_per_layer_config_ignores_a_key_with_5000_digits(tmp_path):
    def add_oversized_key(config):
        return config | {"per_layer_config": {"9" * 5000: {}} | config["per_layer_config"]}

    model = build_variant("gemma4")
    with LLM(save_with_config(model, tmp_path, add_oversized_key)) as llm:
        assert tiny.measure_max_logprob_error(llm, model, tiny.make_prompt(9)) < 0.01
