"""Builds a transformers model whose experts stay on disk until they are used."""

import logging
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from functools import partial
from typing import Any

import torch
import transformers
from transformers.integrations.moe import ExpertsInterface

from overspill.checkpoint import Checkpoint, Tensor
from overspill.config.load import LoadOptions
from overspill.errors import CheckpointError, InputError, UnsupportedError
from overspill.hf.expert_runtime import ExpertRuntime
from overspill.hf.experts_function import ExpertLayerHandle, forward_experts
from overspill.hf.kv_memory import KvCacheMeter
from overspill.hf.tensors import get_read_dtype, get_stored_dtype, read_state_dict
from overspill.hf.weight_mapping import ExpertModuleSpec, find_expert_modules, get_layer_indices
from overspill.packed_store import open_model

_LOG = logging.getLogger("overspill")
_SUPPORTED_OPTIONS = (
    "memory",
    "reserve",
    "threads",
    "expert_policy",
    "pin",
    "prefetch",
    "trace",
    "cache_dir",
    "key_file",
)


def from_pretrained(
    model: str | os.PathLike[str],
    *,
    dtype: torch.dtype | str | None = None,
    attn_implementation: str | None = None,
    notify: Callable[[str], None] = _LOG.info,
    **options: Any,
) -> Any:
    """Load a transformers model for the CPU, with its experts cached under the `memory` budget.

    The result also has `stats()`, and `overspill`, its `ExpertRuntime`. `options` are the load options that concern
    experts; those that concern KV or the GPU raise `InputError`.
    """
    load_options = _parse_options(options)
    checkpoint, weight_source = open_model(model, load_options.key_file, _check_config, notify, _check_format)
    _check_format(checkpoint)
    model_class, config = _resolve_model_class(checkpoint.path)
    with torch.device("meta"):
        meta_model = model_class(config)
        specs, other_tensors = find_expert_modules(meta_model, checkpoint.tensors)
    model_dtype = _resolve_dtype(dtype, specs[0].experts[0].down)
    specs_by_layer = dict(zip(get_layer_indices(specs), specs, strict=True))

    experts_by_layer = {layer_index: spec.experts for layer_index, spec in specs_by_layer.items()}
    weight_bytes = sum(_estimate_load_bytes(tensor, model_dtype) for tensor in other_tensors)
    runtime = ExpertRuntime(experts_by_layer, weight_source, load_options, weight_bytes, notify)
    try:
        state_dict = _make_placeholders(meta_model, specs, model_dtype)
        state_dict |= read_state_dict(other_tensors, weight_source, model_dtype)
        ExpertsInterface.register("overspill", forward_experts)
        hf_model, loading_info = model_class.from_pretrained(
            None,
            config=config,
            state_dict=state_dict,
            output_loading_info=True,
            attn_implementation=attn_implementation,
            experts_implementation="overspill",
            dtype=model_dtype,
        )
        if loading_info["missing_keys"]:
            raise CheckpointError(f"{checkpoint.path} has no tensor for {min(loading_info['missing_keys'])}")
        for layer_index, spec in specs_by_layer.items():
            layer = ExpertLayerHandle(runtime, layer_index, spec.experts)
            _replace_parameters(hf_model.get_submodule(spec.module_name), spec, layer)
        if checkpoint.generation_config:
            hf_model.generation_config = transformers.GenerationConfig.from_pretrained(checkpoint.path)
    except BaseException:
        runtime.close()
        raise

    runtime.measure_kv_bytes = KvCacheMeter(hf_model).measure_bytes
    hf_model.base_model.register_forward_pre_hook(partial(_begin_pass, runtime), with_kwargs=True)
    hf_model.overspill = runtime
    hf_model.stats = runtime.get_stats
    hf_model.save_pretrained = _reject_save
    return hf_model


def _begin_pass(runtime: ExpertRuntime, _: object, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> None:
    """Report the batch size. Experts modules get flattened tokens, in which batched decode looks like prefill."""
    inputs = (*arguments[:1], keywords.get("input_ids"), keywords.get("inputs_embeds"))
    sequence_count = next((len(tensor) for tensor in inputs if tensor is not None), 1)
    runtime.begin_pass(sequence_count)


def _parse_options(options: Mapping[str, Any]) -> LoadOptions:
    for name in options.keys() - _SUPPORTED_OPTIONS:
        if name in ("device", "gpu_memory"):
            raise InputError(f"{name} does not apply, because overspill.hf runs on the CPU")
        if name in {option.name for option in fields(LoadOptions)}:
            raise InputError(f"{name} does not apply, because overspill.hf leaves KV and batching to transformers")
        raise InputError(
            f"there is no option {name!r}: use dtype, attn_implementation, {', '.join(_SUPPORTED_OPTIONS)}"
        )
    return LoadOptions.from_dict(options)


def _check_config(config: Mapping[str, Any]) -> None:
    if config.get("quantization_config"):
        raise UnsupportedError("the model is quantized, and overspill.hf needs float weights")
    model_type = config.get("model_type")
    if str(model_type) not in transformers.CONFIG_MAPPING:
        raise UnsupportedError(
            f"transformers {transformers.__version__} lacks the model type {model_type!r:.60}, "
            "and code from a checkpoint is never run"
        )


def _check_format(checkpoint: Checkpoint) -> bool:
    """Raise for a GGUF. The result tells `open_model` to download the weights."""
    if checkpoint.format == "gguf":
        raise UnsupportedError(f"{checkpoint.path} is a GGUF, and overspill.hf needs safetensors")
    return True


def _resolve_model_class(directory: os.PathLike[str]) -> tuple[Any, Any]:
    """Return the class that saved the checkpoint, or else the causal LM class for its config, and the config."""
    config = transformers.AutoConfig.from_pretrained(directory, trust_remote_code=False)
    for name in config.architectures or ():
        model_class = getattr(transformers, str(name), None)
        if isinstance(model_class, type) and issubclass(model_class, transformers.PreTrainedModel):
            return model_class, config
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise UnsupportedError(f"{directory} names no architecture that transformers has")
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], config


def _resolve_dtype(requested: torch.dtype | str | None, expert_matrix: Tensor) -> torch.dtype:
    dtype: torch.dtype | None
    if requested in (None, "auto"):
        dtype = get_stored_dtype(expert_matrix)
    else:
        dtype = getattr(torch, str(requested).removeprefix("torch."), None)
    if dtype is None or dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise InputError(f"dtype must be float32, float16 or bfloat16, not {requested!r:.60}")
    return dtype


def _estimate_load_bytes(tensor: Tensor, model_dtype: torch.dtype) -> int:
    """Return the size of the tensor as read, plus that of transformers' copy if it has to convert it."""
    dtypes = {model_dtype, get_read_dtype(tensor, model_dtype)}
    return math.prod(tensor.shape) * sum(dtype.itemsize for dtype in dtypes)


def _make_placeholders(
    meta_model: Any, specs: Sequence[ExpertModuleSpec], dtype: torch.dtype
) -> dict[str, torch.Tensor]:
    """Return zero-stride tensors for the expert parameters, which transformers would otherwise initialize at random."""
    names = [f"{spec.module_name}.{name}" for spec in specs for name in spec.parameter_names]
    return {name: torch.zeros((), dtype=dtype).expand(meta_model.get_parameter(name).shape) for name in names}


def _replace_parameters(module: Any, spec: ExpertModuleSpec, layer: ExpertLayerHandle) -> None:
    """Replace the placeholders by meta tensors, which keep the shape and dtype but cannot be read as weights."""
    for name in spec.parameter_names:
        meta_tensor = getattr(module, name).detach().to("meta")
        delattr(module, name)
        setattr(module, name, meta_tensor)
    module.overspill_layer = layer


def _reject_save(*arguments: Any, **keywords: Any) -> None:
    raise UnsupportedError("save_pretrained would omit the experts: use `overspill export` on the model's store")
