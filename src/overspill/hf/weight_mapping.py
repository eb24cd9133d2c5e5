"""Maps a transformers model's expert parameters to checkpoint tensors, using transformers' own conversion rules."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from overspill.backends.specs.matmul import MlpWeights
from overspill.checkpoint import Tensor
from overspill.checkpoint.dtypes import FLOAT_DTYPES
from overspill.errors import CheckpointError, UnsupportedError

# The checkpoint tensors of one parameter, by the converter pattern that matched them (None if none did).
type _TensorsByPattern = dict[str | None, list[Tensor]]


class ExpertModuleSpec(NamedTuple):
    """One experts module of the model, and where its weights are in the checkpoint."""

    module_name: str
    parameter_names: list[str]  # The module's parameters that `experts` replaces.
    experts: list[MlpWeights]  # `gate` is `up` if the input projection is a single matrix.


def find_expert_modules(model: Any, tensors: Mapping[str, Tensor]) -> tuple[list[ExpertModuleSpec], list[Tensor]]:
    """Return the experts modules of a model on the meta device, and the other checkpoint tensors that it loads."""
    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    state_dict = model.state_dict()

    sources: dict[str, _TensorsByPattern] = defaultdict(lambda: defaultdict(list))
    for name in sorted(tensors, key=dot_natural_key):
        target, pattern = rename_source_key(name, renamings, converters, model.base_model_prefix, state_dict)
        if target in state_dict:
            sources[target][pattern].append(tensors[name])
        elif name in state_dict:
            sources[name][None].append(tensors[name])

    specs = []
    for module_name, module in model.named_modules():
        if not (hasattr(module, "has_gate") and hasattr(module, "is_transposed")):
            continue
        parameter_names = ["gate_up_proj" if module.has_gate else "up_proj", "down_proj"]
        full_names = [f"{module_name}.{name}" for name in parameter_names]
        input_matrices, (down_matrices,) = (
            _resolve_matrices(name, sources.pop(name, {}), converters, state_dict[name].shape, module)
            for name in full_names
        )
        experts = list(map(MlpWeights, input_matrices[0], input_matrices[-1], down_matrices))
        specs.append(ExpertModuleSpec(module_name, parameter_names, experts))
    if not specs:
        raise UnsupportedError(f"{type(model).__name__} has no experts behind transformers' experts interface")

    other_tensors = [tensor for source in sources.values() for matches in source.values() for tensor in matches]
    return specs, other_tensors


def get_layer_indices(specs: list[ExpertModuleSpec]) -> list[int]:
    """Return the layer index in each module's name, or 0, 1, 2, ... if those are not strictly increasing."""
    matches = [re.search(r"\.(\d+)\.", spec.module_name) for spec in specs]
    layer_indices = [int(match[1]) if match else 0 for match in matches]
    if layer_indices == sorted(set(layer_indices)):
        return layer_indices
    return list(range(len(specs)))


def _resolve_matrices(
    parameter_name: str, source: _TensorsByPattern, converters: list[Any], shape: tuple[int, ...], module: Any
) -> list[list[Tensor]]:
    """Return a parameter's matrices as [projection][expert], each of shape [rows, columns].

    The parameter is the projections concatenated by rows: gate and up if the checkpoint stores them separately.
    """
    if not source:
        raise CheckpointError(
            f"the checkpoint has no tensor for {parameter_name}, and overspill.hf cannot share experts between modules"
        )
    converter = next((rule for rule in converters if source.keys() & rule.source_patterns), None)
    patterns = converter.source_patterns if converter else [None]
    projections = [_split_by_expert(source.get(pattern, [])) for pattern in patterns]

    is_transposed = module.is_transposed
    for operation in converter.operations if converter else ():
        operation_name = type(operation).__name__
        match operation_name, vars(operation):
            case "Transpose", {"dim0": 1, "dim1": 2, "check_dims": only_if_shape_differs}:
                is_transposed ^= not only_if_shape_differs or projections[0][0].shape != shape[1:]
            case ("MergeModulelist", {"dim": 0}) | ("Concatenate", {"dim": 1}) if not module.is_transposed:
                pass
            case _:
                raise UnsupportedError(
                    f"transformers builds {parameter_name} with {operation_name}, so it cannot be read in place"
                )
    if is_transposed:
        projections = [
            [replace(matrix, shape=matrix.shape[::-1], is_transposed=True) for matrix in matrices]
            for matrices in projections
        ]
    _check_matrices(parameter_name, projections, shape, module)
    return projections


def _split_by_expert(tensors: list[Tensor]) -> list[Tensor]:
    is_stacked = len(tensors) == 1 and len(tensors[0].shape) == 3
    return tensors[0].unstack() if is_stacked else tensors


def _check_matrices(parameter_name: str, projections: list[list[Tensor]], shape: tuple[int, ...], module: Any) -> None:
    expert_count = shape[0]
    row_count, column_count = reversed(shape[1:]) if module.is_transposed else shape[1:]
    expected_shape = (row_count // len(projections), column_count)
    for matrices in projections:
        if len(matrices) != expert_count or any(matrix.shape != expected_shape for matrix in matrices):
            raise CheckpointError(f"the checkpoint's tensors do not match {parameter_name}, of shape {tuple(shape)}")

    formats = {matrix.format for matrices in projections for matrix in matrices}
    if len(formats) > 1 or formats - FLOAT_DTYPES.keys():
        raise UnsupportedError(
            f"{parameter_name} is {' and '.join(sorted(formats))}, "
            f"but overspill.hf needs one of {', '.join(FLOAT_DTYPES)}"
        )
