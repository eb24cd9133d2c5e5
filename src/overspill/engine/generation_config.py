"""Determines a model's default sampling parameters, from its checkpoint or else from its publisher's recommendation."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from overspill.checkpoint import Checkpoint
from overspill.config.sampling import SamplingParams
from overspill.errors import CheckpointError, InputError

_FILTER_NAMES = ("top_k", "top_p", "min_p")
_GENERATION_CONFIG_KEYS = ("temperature", "repetition_penalty", "suppress_tokens", *_FILTER_NAMES)


class _PublishedDefaults(NamedTuple):
    family_pattern: str  # Matches all of a GGUF's general.architecture or of config.json's model_type.
    label_pattern: str  # Found in one of the checkpoint's _LABEL_KEYS values, ignoring case.
    sampling: Mapping[str, float]


# A `llama` or `deepseek2` GGUF may be any of several models, which only its name or pre-tokenizer distinguishes.
_LABEL_KEYS = (
    "general.name",
    "general.basename",
    "general.finetune",
    "general.base_model.0.name",
    "tokenizer.ggml.pre",
    "model_type",
    "_name_or_path",
)
_QWEN3 = "qwen3(_?moe)?"
_QWEN3_NEXT = "qwen3_?next"
_LLAMA = "llama|mistral3?"
# From each model's card or generation_config.json. The first match applies.
# Granite, OLMoE, SmolLM2, Mistral 7B and Mixtral have no entry and decode greedily.
_PUBLISHED_DEFAULTS = (
    _PublishedDefaults(_QWEN3, "coder", {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "repetition_penalty": 1.05}),
    _PublishedDefaults(_QWEN3, "instruct", {"temperature": 0.7, "top_p": 0.8, "top_k": 20}),
    _PublishedDefaults(f"{_QWEN3}|{_LLAMA}", r"deepseek.r1", {"temperature": 0.6, "top_p": 0.95}),
    _PublishedDefaults(_QWEN3, "", {"temperature": 0.6, "top_p": 0.95, "top_k": 20}),
    _PublishedDefaults(_QWEN3_NEXT, "coder", {"temperature": 1.0, "top_p": 0.95, "top_k": 40}),
    _PublishedDefaults(_QWEN3_NEXT, "thinking", {"temperature": 0.6, "top_p": 0.95, "top_k": 20}),
    _PublishedDefaults(_QWEN3_NEXT, "", {"temperature": 0.7, "top_p": 0.8, "top_k": 20}),
    _PublishedDefaults("qwen3_?5.*|qwen4.*", "", {"temperature": 1.0, "top_p": 0.95, "top_k": 20}),
    _PublishedDefaults("gpt[-_]?oss|deepseek(4|_v4)|inkling2.*", "", {"temperature": 1.0}),
    _PublishedDefaults("gemma4.*", "", {"temperature": 1.0, "top_p": 0.95, "top_k": 64}),
    _PublishedDefaults("deepseek2|glm4_moe_lite", "glm", {"temperature": 1.0, "top_p": 0.95}),
    _PublishedDefaults("deepseek(32|_v32)|glm(-|_moe_)dsa|glm5.?next.*", "", {"temperature": 1.0, "top_p": 0.95}),
    _PublishedDefaults("deepseek2|deepseek_v3", "", {"temperature": 0.6, "top_p": 0.95}),
    _PublishedDefaults(_LLAMA, "magistral", {"temperature": 0.7, "top_p": 0.95}),
    _PublishedDefaults(_LLAMA, "mistral.small|devstral", {"temperature": 0.15}),
    _PublishedDefaults(_LLAMA, "mistral.nemo", {"temperature": 0.3}),
    _PublishedDefaults("llama", r"(?<![a-z])llama.?v?[23]|^llama-bpe$", {"temperature": 0.6, "top_p": 0.9}),
)


def resolve_generation_config(checkpoint: Checkpoint) -> Mapping[str, Any]:
    """Return the checkpoint's generation config, completed with published defaults unless it says whether to sample.

    A generation_config.json always says so: without `do_sample` it means greedy. A GGUF does only with a temperature.
    """
    generation_config = checkpoint.generation_config
    is_complete = "temperature" in generation_config if checkpoint.format == "gguf" else bool(generation_config)
    if is_complete:
        return generation_config
    model_config = checkpoint.config
    labels = [str(model_config.get(key, "")) for key in _LABEL_KEYS]
    for defaults in _PUBLISHED_DEFAULTS:
        has_label = any(re.search(defaults.label_pattern, label, re.IGNORECASE) for label in labels)
        if has_label and re.fullmatch(defaults.family_pattern, checkpoint.architecture):
            return {**defaults.sampling, **generation_config}
    return generation_config


def read_eos_token_ids(checkpoint: Checkpoint) -> list[int]:
    """Return the end-of-sequence ids in the generation config, or else those in the model config."""
    value = checkpoint.generation_config.get("eos_token_id", checkpoint.config.get("eos_token_id"))
    candidates = value if isinstance(value, list) else [value]
    return [token_id for token_id in candidates if isinstance(token_id, int)]


def read_model_defaults(generation_config: Mapping[str, Any]) -> SamplingParams:
    """Convert a generation config to sampling parameters. Those that it does not set are None."""
    options = {name: generation_config.get(name) for name in _GENERATION_CONFIG_KEYS}
    if options["top_k"] == -1:  # vLLM's value for "all tokens".
        options["top_k"] = 0
    if "do_sample" in generation_config:
        if not generation_config["do_sample"]:
            options["temperature"] = 0.0
        elif options["temperature"] is None:
            options["temperature"] = 1.0
    try:
        return SamplingParams.from_dict(options)
    except InputError as error:
        raise CheckpointError(f"in the model's generation settings, {error}") from error


def apply_defaults(
    options: Mapping[str, Any], defaults: SamplingParams, params_class: type[SamplingParams] = SamplingParams
) -> SamplingParams:
    """Validate a caller's `options` as `params_class`, and take the unset parameters from `defaults`.

    If the caller sets top_k, top_p or min_p but no temperature, a greedy default becomes a temperature of 1.
    """
    requested = params_class.from_dict(options)
    inherited = {name: value for name, value in vars(defaults).items() if getattr(requested, name) is None}
    merged = replace(requested, **inherited)
    has_filter = any(getattr(requested, name) for name in _FILTER_NAMES)
    if has_filter and requested.temperature is None and not merged.temperature:
        return replace(merged, temperature=1.0)
    return merged
