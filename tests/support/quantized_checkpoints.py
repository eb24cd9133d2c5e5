"""Saves tiny models in the published FP8 and FP4 safetensors layouts."""

import re
import shutil
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import transformers

from tests.support import tiny
from tests.support.model_variants import build_variant, rewrite_checkpoint
from tests.support.reference_formats import FP4_VALUES, dequantize, expand_block_scales

_PROJECTION_PATTERN = re.compile(r"_proj(_with_mqa)?\.weight$")
_FP8_MAX = 448.0


def _vary_scales(max_magnitudes):
    """Spread the scales out, so that a kernel that reads another block's scale gives a clearly different result."""
    return max_magnitudes * 2 ** (3 * torch.rand(max_magnitudes.shape))


def _get_block_maxima(weight, block_shape):
    return torch.nn.functional.max_pool2d(weight.abs()[None], block_shape, ceil_mode=True)[0]


def _expand(scales, block_shape, weight):
    return torch.from_numpy(expand_block_scales(scales.float().numpy(), block_shape, weight.shape))


def _round_up_to_e8m0(scales):
    return scales.log2().ceil().exp2().to(torch.float8_e8m0fnu)


def _quantize_fp8(weight, block_shape, scale_name, convert_scales=lambda scales: scales):
    """Return the stored tensors by suffix, and the dequantized weight. A None in `block_shape` is the entire axis."""
    block_shape = [min(block_size or size, size) for block_size, size in zip(block_shape, weight.shape, strict=True)]
    scales = convert_scales(_vary_scales(_get_block_maxima(weight, block_shape)) / _FP8_MAX)
    expanded_scales = _expand(scales, block_shape, weight)
    values = (weight / expanded_scales).clamp(-_FP8_MAX, _FP8_MAX).to(torch.float8_e4m3fn)
    return {"weight": values, scale_name: scales}, values.float() * expanded_scales


def _pack_fp4(weight, expanded_scales):
    """Return the packed codes, and the dequantized weight."""
    codes = np.abs((weight / expanded_scales).numpy()[..., None] - FP4_VALUES).argmin(-1).astype(np.uint8)
    packed = codes[:, ::2] | (codes[:, 1::2] << 4)
    return torch.from_numpy(packed), torch.from_numpy(dequantize(packed, "F4_E2M1")) * expanded_scales


def _quantize_nvfp4(weight, *, is_modelopt):
    global_scale = _vary_scales(weight.abs().max()) / (6 * _FP8_MAX)
    scales = (_get_block_maxima(weight, (1, 16)) / (6 * global_scale)).clamp(max=_FP8_MAX).to(torch.float8_e4m3fn)
    packed, values = _pack_fp4(weight, _expand(scales, (1, 16), weight) * global_scale)
    if is_modelopt:
        tensors = {"weight": packed, "weight_scale_2": global_scale, "input_scale": torch.tensor(0.3)}
    else:
        divisor = 1 / global_scale.reshape(1)
        tensors = {"weight_packed": packed, "weight_global_scale": divisor, "input_global_scale": torch.tensor([3.0])}
    return tensors | {"weight_scale": scales}, values


def _quantize_mxfp4(weight):
    scales = _round_up_to_e8m0(_get_block_maxima(weight, (1, 32)) / 6)
    packed, values = _pack_fp4(weight, _expand(scales, (1, 32), weight))
    return {"weight": packed.view(torch.int8), "scale": scales}, values


def _make_compressed_tensors_config(format_name, **weights):
    group = {"targets": ["Linear"], "weights": {"type": "float", "symmetric": True} | weights}
    return {"quant_method": "compressed-tensors", "format": format_name, "config_groups": {"group_0": group}}


class Scheme(NamedTuple):
    config: dict
    quantize: Callable
    quantize_expert: Callable | None = None  # Defaults to `quantize`.


SCHEMES = {
    "block_fp8": Scheme(
        {"quant_method": "fp8", "weight_block_size": [128, 128], "modules_to_not_convert": ["lm_head"]},
        partial(_quantize_fp8, block_shape=(128, 128), scale_name="weight_scale_inv"),
    ),
    "small_block_fp8": Scheme(
        {"quant_method": "fp8", "weight_block_size": [32, 32]},
        partial(_quantize_fp8, block_shape=(32, 32), scale_name="weight_scale_inv"),
    ),
    "channel_fp8": Scheme(
        _make_compressed_tensors_config("float-quantized", num_bits=8, strategy="channel"),
        partial(_quantize_fp8, block_shape=(1, None), scale_name="weight_scale", convert_scales=torch.Tensor.bfloat16),
    ),
    "tensor_fp8": Scheme(
        {"quant_method": "modelopt", "quant_algo": "FP8"},
        partial(_quantize_fp8, block_shape=(None, None), scale_name="weight_scale"),
    ),
    "modelopt_nvfp4": Scheme(
        {"quant_method": "modelopt", "quant_algo": "NVFP4"}, partial(_quantize_nvfp4, is_modelopt=True)
    ),
    "compressed_tensors_nvfp4": Scheme(
        _make_compressed_tensors_config("nvfp4-pack-quantized", num_bits=4, strategy="tensor_group", group_size=16),
        partial(_quantize_nvfp4, is_modelopt=False),
    ),
    "deepseek_v4": Scheme(
        {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]},
        partial(_quantize_fp8, block_shape=(128, 128), scale_name="scale", convert_scales=_round_up_to_e8m0),
        _quantize_mxfp4,
    ),
}


def save_quantized(variant_name, scheme_name, directory, name_part="", **overrides):
    """Save a variant, quantizing the projections that have `name_part` in their names. Return it in float32."""
    scheme = SCHEMES[scheme_name]
    model = build_variant(variant_name, **overrides).half().float()  # A conversion to F16 then loses nothing.
    tiny.save_safetensors(model, directory)
    dequantized = {}

    def quantize_tensors(tensors):
        for name in sorted(name for name in tensors if name_part in name and _PROJECTION_PATTERN.search(name)):
            quantize = scheme.quantize_expert if ".experts." in name and scheme.quantize_expert else scheme.quantize
            stored, dequantized[name] = quantize(tensors.pop(name))
            tensors |= {name.removesuffix("weight") + suffix: tensor for suffix, tensor in stored.items()}
        return tensors

    reference_directory = shutil.copytree(directory, directory.with_name(f"{directory.name}-float32"))
    rewrite_checkpoint(directory, quantize_tensors, lambda config: config | {"quantization_config": scheme.config})
    rewrite_checkpoint(reference_directory, lambda tensors: tensors | dequantized)
    return transformers.AutoModelForCausalLM.from_pretrained(reference_directory, experts_implementation="eager")
