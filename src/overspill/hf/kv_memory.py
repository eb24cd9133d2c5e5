"""Measures the KV cache that transformers allocates, so that it can be counted towards the memory budget."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import transformers
from transformers.modeling_layers import GradientCheckpointingLayer


class KvCacheMeter:
    """The model creates its cache inside `forward`, so the meter takes it from the decoder layers' arguments."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._cache: weakref.ref[Any] | None = None
        for module in model.modules():
            if isinstance(module, GradientCheckpointingLayer):
                module.register_forward_pre_hook(self._record_cache, with_kwargs=True)

    def measure_bytes(self) -> int:
        """Return the latest cache's size, plus its largest layer again, which is copied when a token is appended."""
        cache = self._cache() if self._cache else None
        layer_sizes = [_count_tensor_bytes(vars(layer)) for layer in getattr(cache, "layers", ())]
        return sum(layer_sizes) + max(layer_sizes, default=0)

    def _record_cache(self, _: object, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> None:
        for argument in (*arguments, *keywords.values()):
            if isinstance(argument, transformers.Cache):
                self._cache = weakref.ref(argument)


def _count_tensor_bytes(value: object) -> int:
    """Count storage bytes: a sliding window's tensor is a view, which keeps its whole storage allocated."""
    if isinstance(value, torch.Tensor):
        return value.untyped_storage().nbytes()
    return sum(map(_count_tensor_bytes, value.values())) if isinstance(value, dict) else 0
