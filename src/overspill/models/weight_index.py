"""Looks up a checkpoint's tensors under GGUF's names and validates their shapes, for safetensors or GGUF."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Self

from overspill.checkpoint import Checkpoint, Tensor
from overspill.checkpoint.types import RawTensor
from overspill.models import name_mapping
from overspill.models.config_reader import NO_LAYER
from overspill.models.errors import make_invalid_model_error, make_unsupported_variant_error
from overspill.models.scaled_tensors import CALIBRATION_SUFFIXES, ScaleResolver


class WeightIndex:
    """The tensors of a checkpoint's language model. It records which ones the layers use.

    A tensor is identified by a GGUF name without the layer prefix, such as `attn_q`, and a `suffix`, such as `weight`
    or `bias`. The view that `for_layer` returns adds the layer prefix. All views share their aliases and usage record.

    A matrix whose scales are other tensors is returned with them attached, and with its logical shape.
    """

    def __init__(self, checkpoint: Checkpoint, layer_count: int, mtp_layer_count: int) -> None:
        """`mtp_layer_count` multi-token prediction (MTP) layers follow the decoder's. Their tensors may stay unused."""
        self._path = checkpoint.path
        self._is_gguf = checkpoint.format == "gguf"
        self._layer_count = layer_count
        self._prefix = ""
        default_aliases = name_mapping.GGUF_TENSOR_ALIASES if self._is_gguf else name_mapping.SAFETENSORS_TENSOR_NAMES
        self._aliases: dict[str, Sequence[str]] = dict(default_aliases)
        self._tensors: dict[str, Tensor] = {}
        self._unused_names: set[str] = set()
        self._decoder_names: set[str] = set()
        self._unscaled_names: set[str] = set()
        self._scale_resolver = ScaleResolver(checkpoint, self._take_tensor)
        mtp_layers = range(layer_count, layer_count + mtp_layer_count)
        for full_name, tensor in checkpoint.tensors.items():
            name = name_mapping.MODEL_PREFIX_PATTERN.sub("", full_name)
            layer_match = name_mapping.LAYER_PREFIX_PATTERN.match(name)
            is_mtp_tensor = layer_match is not None and int(layer_match[1]) in mtp_layers
            self._tensors[name] = tensor
            if not name.endswith((*CALIBRATION_SUFFIXES, name_mapping.ROPE_FREQUENCIES_SUFFIX)):
                self._unused_names.add(tensor.name)
            if not is_mtp_tensor and not name_mapping.IGNORED_TENSOR_PATTERN.search(name):
                self._decoder_names.add(tensor.name)

    def for_layer(self, layer_index: int) -> Self:
        """Return a view that looks up the tensors of one layer, or those outside all layers for `NO_LAYER`."""
        if layer_index == NO_LAYER:
            return self._with_prefix("")
        return self._with_prefix(f"blk.{layer_index}." if self._is_gguf else f"layers.{layer_index}.")

    def for_mtp_layer(self, mtp_index: int) -> Self:
        """Return a view of one multi-token prediction layer. Looking a tensor up does not load it: only ops do."""
        for prefix in (f"mtp.layers.{mtp_index}.", f"mtp.{mtp_index}."):
            view = self._with_prefix(prefix)
            if not self._is_gguf and not view.is_empty:
                return view
        return self.for_layer(self._layer_count + mtp_index)

    def for_mtp_head(self) -> Self:
        """Return a view of the first MTP head's `nextn` tensors. Qwen's safetensors store them outside its layer."""
        layer_view = self.for_mtp_layer(0)
        return self._with_prefix("mtp.") if layer_view._prefix.startswith("mtp.layers.") else layer_view

    @property
    def is_empty(self) -> bool:
        """Whether no tensor has this view's prefix."""
        return not any(name.startswith(self._prefix) for name in self._tensors)

    def add_safetensors_names(self, names: Mapping[str, str | Sequence[str]]) -> None:
        """Map GGUF names to a family's names in safetensors, or to alternatives. This has no effect on a GGUF."""
        if not self._is_gguf:
            for gguf_name, aliases in names.items():
                self._aliases[gguf_name] = [aliases] if isinstance(aliases, str) else aliases

    def add_gguf_aliases(self, name: str, *aliases: str) -> None:
        """Look up `name` as the first of `aliases` that exists. This has no effect on a safetensors checkpoint."""
        if self._is_gguf:
            self._aliases[name] = aliases

    def exclude_gguf_scales(self, *names: str) -> None:
        """Declare that the `.scale` tensors of these GGUF weights have another meaning, so they are not attached."""
        if self._is_gguf:
            self._unscaled_names.update(names)

    def has_tensor(self, name: str, suffix: str = "weight") -> bool:
        return any(candidate in self._tensors for candidate in self._list_candidates(name, suffix, expert_id=0))

    def find_tensor(self, name: str, *shape: int | None, suffix: str = "weight", expert_id: int = 0) -> Tensor | None:
        """Return the tensor with exactly `shape`, or None if it is absent. A None in `shape` matches any size.

        Axes of size 1 are added or removed to match `shape`. The last axis must match as it is: quantisation blocks run
        along it, and MLX's incompatible layout differs only there. Any other mismatch raises `CheckpointError`.
        """
        candidates = self._list_candidates(name, suffix, expert_id)
        stored_name = next((candidate for candidate in candidates if candidate in self._tensors), None)
        if stored_name is None:
            return None
        tensor = self._tensors[stored_name]
        if suffix == "weight" and name not in self._unscaled_names:
            tensor = self._scale_resolver.attach_scales(stored_name, tensor)
        expected_shape = _resolve_shape(shape, tensor.shape)
        if _squeeze_outer_axes(tensor.shape) != _squeeze_outer_axes(expected_shape):
            cause = f"{tensor.name} has shape {tensor.shape}, but the model's config implies {expected_shape}"
            raise make_invalid_model_error(self._path, cause)
        self._unused_names.discard(tensor.name)
        return tensor if tensor.shape == expected_shape else replace(tensor, shape=expected_shape)

    def get_tensor(self, name: str, *shape: int | None, suffix: str = "weight", expert_id: int = 0) -> Tensor:
        """Like `find_tensor`, but raise `CheckpointError` if the tensor is absent."""
        tensor = self.find_tensor(name, *shape, suffix=suffix, expert_id=expert_id)
        if tensor is None:
            expected_name = self._list_candidates(name, suffix, expert_id)[0]
            raise make_invalid_model_error(self._path, f"it has no tensor {expected_name}")
        return tensor

    def get_integer_tensor(self, name: str, *shape: int | None) -> RawTensor:
        """Like `get_tensor`, for a table of I32 or I64 values. Kernels read it as stored, so it may be unaligned."""
        tensor = self.get_tensor(name, *shape)
        if tensor.format not in ("I32", "I64"):
            raise make_invalid_model_error(self._path, f"{tensor.name} is {tensor.format}, not I32 or I64")
        return RawTensor.from_tensor(tensor)

    def check_unused_tensors(self) -> None:
        """Raise `UnsupportedError` for a tensor that no layer looked up: without it, the output would be wrong."""
        self._require_used(self._decoder_names)

    def check_unused_mtp_tensors(self) -> None:
        """Like `check_unused_tensors`, for the tensors of the first MTP head."""
        layer_prefix = self.for_mtp_layer(0)._prefix
        head_prefix = self.for_mtp_head()._prefix
        self._require_used(
            {
                tensor.name
                for name, tensor in self._tensors.items()
                if name.startswith(layer_prefix if name.startswith("mtp.layers.") else head_prefix)
            }
        )

    def _require_used(self, full_names: set[str]) -> None:
        if unused_names := full_names & self._unused_names:
            raise make_unsupported_variant_error(self._path, f"the tensor {min(unused_names)!r:.100}")

    def _take_tensor(self, stored_name: str) -> Tensor | None:
        tensor = self._tensors.get(stored_name)
        if tensor:
            self._unused_names.discard(tensor.name)
        return tensor

    def _with_prefix(self, prefix: str) -> Self:
        view = copy.copy(self)
        view._prefix = prefix
        return view

    def _list_candidates(self, name: str, suffix: str, expert_id: int) -> list[str]:
        """Return the names that the tensor may have in the checkpoint, in order of preference."""
        endings = (".weight", "", ".weight_packed") if suffix == "weight" else (f".{suffix}", f"_{suffix}")
        stems = [alias.replace("{}", str(expert_id)) for alias in self._aliases.get(name, [name])]
        return [self._prefix + stem + ending for stem in stems for ending in endings]


def _resolve_shape(pattern: Sequence[int | None], actual_shape: tuple[int, ...]) -> tuple[int, ...]:
    """Replace each None in `pattern` by the actual size of that axis, or by 1 if the axis is missing or empty."""
    padded_shape = actual_shape + (1,) * len(pattern)
    return tuple(size or max(padded_shape[axis], 1) for axis, size in enumerate(pattern))


def _squeeze_outer_axes(shape: tuple[int, ...]) -> list[int]:
    """Remove the axes of size 1, except the last axis."""
    last_size = shape[-1] if shape else 1
    return [size for size in shape[:-1] if size != 1] + [last_size]
