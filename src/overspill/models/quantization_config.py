"""Checks the `quantization_config` of a safetensors model, which can be done before its weights are downloaded.

The tensors themselves determine each matrix's format, so lists such as `modules_to_not_convert` need not be read.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from overspill.errors import UnsupportedError
from overspill.models.config_reader import flatten_text_config

_DEFAULT_FP8_BLOCK_SHAPE = (128, 128)
_MODELOPT_ALGORITHMS = (
    None,  # Only the KV cache is quantised.
    "FP8",
    "FP8_PB_WO",
    "FP8_PER_CHANNEL_PER_TOKEN",
    "MXFP8",
    "NVFP4",
    "W4A16_NVFP4",
    "MIXED_PRECISION",  # `quantized_layers` has each layer's algorithm.
)


def check_quantization(config: Mapping[str, Any], *, is_gpt_oss: bool) -> None:
    """Raise `UnsupportedError` unless the weights are floats, FP8, MXFP4 or NVFP4."""
    quantization = _get_mapping(flatten_text_config(config), "quantization_config")
    if is_gpt_oss and quantization.get("quant_method") == "mxfp4":  # That method is gpt-oss's own tensor layout.
        return
    for name in _find_unsupported_methods(quantization):
        raise UnsupportedError(f"{name} quantisation is not supported: use a GGUF of this model")


def read_fp8_block_shape(config: Mapping[str, Any]) -> tuple[int, int]:
    """Return the rows and the columns of the weights that share a scale in block FP8."""
    match _get_mapping(flatten_text_config(config), "quantization_config").get("weight_block_size"):
        case [int(row_count), int(column_count)] if row_count > 0 and column_count > 0:
            return row_count, column_count
        case _:
            return _DEFAULT_FP8_BLOCK_SHAPE


def _find_unsupported_methods(quantization: Mapping[str, Any]) -> Iterator[str]:
    if not quantization:
        return
    match quantization.get("quant_method"):
        case "fp8" | "mxfp8":
            if quantization.get("fmt") not in (None, "e4m3"):
                yield f"FP8 {quantization['fmt']!r:.40}"
        case "compressed-tensors":
            yield from _find_unsupported_schemes(quantization)
        case None if "bits" in quantization:
            yield "MLX's"
        case None if "quant_algo" not in quantization:
            yield "unnamed"
        case None | "modelopt" | "modelopt_mixed" | "modelopt_fp4":
            for layer in (quantization, *_list_mappings(quantization, "quantized_layers")):
                if layer.get("quant_algo") not in _MODELOPT_ALGORITHMS:
                    yield f"ModelOpt's {layer['quant_algo']!r:.40}"
        case method:
            yield f"{method!r:.40}"


def _find_unsupported_schemes(quantization: Mapping[str, Any]) -> Iterator[str]:
    """Yield the parts of a compressed-tensors config that are not plain FP8 or FP4."""
    if quantization.get("transform_config"):
        yield "compressed-tensors' rotated (transform_config)"
    if _get_mapping(quantization, "sparsity_config").get("format", "dense") != "dense":
        yield "compressed-tensors' sparse"
    for group in _list_mappings(quantization, "config_groups"):
        weights = _get_mapping(group, "weights")
        if weights and (weights.get("type") != "float" or weights.get("num_bits") not in (4, 8)):
            yield f"compressed-tensors' {weights.get('num_bits')!r:.20}-bit {weights.get('type')!r:.20}"


def _get_mapping(config: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    value = config.get(key)
    return value if isinstance(value, Mapping) else {}


def _list_mappings(config: Mapping[str, Any], key: str) -> list[Mapping[str, Any]]:
    return [value for value in _get_mapping(config, key).values() if isinstance(value, Mapping)]
