"""The sampling defaults and suppressed tokens that a checkpoint gives or implies."""

import json
import shutil
from pathlib import Path

import pytest

from overspill import LLM
from overspill.checkpoint import Checkpoint
from overspill.engine.generation_config import apply_defaults, read_model_defaults, resolve_generation_config
from overspill.errors import CheckpointError
from tests.support import tiny

QWEN3_THINKING = {"temperature": 0.6, "top_p": 0.95, "top_k": 20}
QWEN3_INSTRUCT = {"temperature": 0.7, "top_p": 0.8, "top_k": 20}


def resolve_for_file(checkpoint_format, model_config, generation_config):
    return resolve_generation_config(Checkpoint(checkpoint_format, Path("model"), model_config, generation_config, {}))


@pytest.mark.parametrize(
    ("architecture", "name", "expected"),
    [
        ("qwen3moe", "Qwen3-30B-A3B", QWEN3_THINKING),
        ("qwen3", "Qwen3 4B Instruct 2507", QWEN3_INSTRUCT),
        ("qwen3moe", "Qwen3-Coder-30B-A3B-Instruct", QWEN3_INSTRUCT | {"repetition_penalty": 1.05}),
        ("qwen35moe", "", {"temperature": 1.0, "top_p": 0.95, "top_k": 20}),
        ("qwen4exp", "", {"temperature": 1.0, "top_p": 0.95, "top_k": 20}),
        ("qwen3next", "Qwen3-Next-80B-A3B-Instruct", QWEN3_INSTRUCT),
        ("qwen3next", "Qwen3-Next-80B-A3B-Thinking", QWEN3_THINKING),
        ("qwen3next", "Qwen3-Coder-Next", {"temperature": 1.0, "top_p": 0.95, "top_k": 40}),
        ("deepseek32", "", {"temperature": 1.0, "top_p": 0.95}),
        ("glm-dsa", "", {"temperature": 1.0, "top_p": 0.95}),
        ("glm5-next", "", {"temperature": 1.0, "top_p": 0.95}),
        ("deepseek4", "", {"temperature": 1.0}),
        ("inkling2_loop", "", {"temperature": 1.0}),
        ("gpt-oss", "", {"temperature": 1.0}),
        ("gemma4", "", {"temperature": 1.0, "top_p": 0.95, "top_k": 64}),
        ("deepseek2", "DeepSeek R1", {"temperature": 0.6, "top_p": 0.95}),
        ("deepseek2", "Glm-4.7-Flash", {"temperature": 1.0, "top_p": 0.95}),
        ("llama", "Meta Llama 3.1 8B Instruct", {"temperature": 0.6, "top_p": 0.9}),
        ("llama", "Mistral-Small-3.2-24B-Instruct-2506", {"temperature": 0.15}),
        ("llama", "SmolLM2 135M Instruct", {}),
        ("granitemoe", "Granite 3.1 1b A400M Instruct", {}),
    ],
)
def test_gguf_without_sampling_keys_gets_the_published_defaults(architecture, name, expected):
    assert resolve_for_file("gguf", {"general.architecture": architecture, "general.name": name}, {}) == expected


@pytest.mark.parametrize(
    ("checkpoint_format", "generation_config", "expected"),
    [
        ("gguf", {"temperature": 0.0}, {"temperature": 0.0}),
        ("gguf", {"top_k": 5}, QWEN3_THINKING | {"top_k": 5}),
        ("safetensors", {"eos_token_id": 0}, {"eos_token_id": 0}),
        ("safetensors", {}, QWEN3_THINKING),
    ],
)
def test_checkpoint_settings_override_the_published_defaults(checkpoint_format, generation_config, expected):
    model_config = {"general.architecture" if checkpoint_format == "gguf" else "model_type": "qwen3"}
    assert resolve_for_file(checkpoint_format, model_config, generation_config) == expected


@pytest.mark.parametrize(
    ("generation_config", "options", "expected_temperature"),
    [
        ({}, {}, None),
        ({}, {"top_p": 0.9}, 1.0),
        ({"do_sample": True}, {}, 1.0),
        ({"do_sample": False, "temperature": 0.6}, {}, 0.0),
        ({"temperature": 0.6, "top_k": -1}, {"top_p": 0.9}, 0.6),
        ({"temperature": 0.6}, {"temperature": 0, "top_k": 5}, 0.0),
    ],
)
def test_caller_options_override_the_model_defaults(generation_config, options, expected_temperature):
    assert apply_defaults(options, read_model_defaults(generation_config)).temperature == expected_temperature


def test_invalid_model_default_raises_checkpoint_error():
    with pytest.raises(CheckpointError, match="top_p"):
        read_model_defaults({"top_p": "high"})


def test_llm_samples_with_the_published_defaults(tmp_path):
    metadata = {"general.name": "Llama 3.2 1B"}
    path = tiny.save_gguf(tiny.build_random_model("llama"), tmp_path / "model.gguf", metadata=metadata)
    with LLM(path) as llm:
        by_default, explicit, greedy = (
            llm.generate(tiny.make_prompt(5), max_tokens=20, seed=1, ignore_eos=True, **sampling).token_ids
            for sampling in ({}, {"temperature": 0.6, "top_p": 0.9}, {"temperature": 0})
        )
    assert by_default == explicit != greedy


@pytest.mark.parametrize("checkpoint_format", ["gguf", "safetensors"])
def test_suppressed_tokens_are_never_generated(granite, moe_directory, tmp_path, checkpoint_format):
    suppressed_ids = [7, 10**6]  # Ids outside the vocabulary are ignored.
    if checkpoint_format == "gguf":
        metadata = {"tokenizer.ggml.suppress_tokens": suppressed_ids}
        path = tiny.save_gguf(granite, tmp_path / "model.gguf", metadata=metadata)
    else:
        path = shutil.copytree(moe_directory, tmp_path / "model")
        (path / "generation_config.json").write_text(json.dumps({"suppress_tokens": suppressed_ids}))
    with LLM(path) as llm:
        for temperature in (0, 1):
            reply = llm.generate(tiny.make_prompt(5), max_tokens=1, logit_bias={7: 100, 8: 60}, temperature=temperature)
            assert reply.token_ids == [8]
