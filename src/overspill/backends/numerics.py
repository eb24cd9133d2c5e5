"""Computes the numerics id, which identifies the code and the hardware that compute a model's KV cache.

Persisted KV is reused, and KV is transferred between workers, only under the same id. A stale hit would be a wrong
result, so the id errs towards changing. It covers:

| Part | Source |
|---|---|
| The device, the compiler's version and options, and the kernels' code | `Backend.get_numerics_id` |
| The model's ops, with their data flow, tensors, scalars and RoPE frequencies | A trace of `forward` |
| The KV layout and dtype | The `KvCacheSpec`s and `BLOCK_TOKENS` |
| Libraries that compute kernel inputs on the host | NumPy (RoPE tables, dequantized weights) and gguf (grids) |
| This package's own host code between the ops and the kernels | `NUMERICS_VERSION` |

No part contains an identifier or a comment from the source, or an option such as the budget or the thread count.

On the CPU, equal ids and weights give equal bits. On a GPU they give equal bits only for the same batches and expert
placement: the batch size selects the matmul and attention kernels, and the CPU computes some cache misses.

Token eviction is excluded too: a back end hashes the kernels that it would run without it. Only KV from before the
first eviction is cached or transferred, and that has the same bits either way. A prefill worker, which never evicts,
must have the same id as its decode worker.
"""

import contextlib
import dataclasses
import hashlib
import inspect
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, cast, get_args, get_origin

import numpy as np

from overspill.backends.cpu.jit.build_id import hash_package_sources
from overspill.backends.interface import Backend
from overspill.backends.ops import ForwardFunction, Ops
from overspill.backends.specs.kv_cache import BLOCK_TOKENS, KvCacheSpec
from overspill.checkpoint.types import Tensor

# Increment this when a change to host code alters the bits or the layout of KV: which kernels an op launches and with
# what arguments, how weights are converted as they load, or how RoPE tables are computed. For the CPU,
# tests/backends/test_numerics.py fails until that is done. No test checks the GPU's host code in that way.
NUMERICS_VERSION = 2

# An op is identified by its position, so that renaming it keeps the id.
_OP_POSITIONS = {
    name: (group_index, op_index)
    for group_index, group in enumerate(Ops.__bases__)
    for op_index, name in enumerate(name for name in vars(group) if not name.startswith("_"))
}


def compute_numerics_id(backend: Backend, forward: ForwardFunction, kv_cache_specs: Sequence[KvCacheSpec]) -> str:
    """Return the id as a hex digest. The back end's kernels must have been compiled."""
    parts = (
        NUMERICS_VERSION,
        backend.get_numerics_id(),
        hash_forward(forward),
        _describe_value(kv_cache_specs),
        BLOCK_TOKENS,
        np.__version__,
        hash_package_sources("gguf"),
    )
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def hash_forward(forward: ForwardFunction) -> str:
    """Return a hex digest of the ops that `forward` calls, in order and with their arguments."""
    tracer = _OpTracer()
    forward(cast("Ops[_TracedBuffer]", tracer))
    return tracer.digest.hexdigest()


class _TracedBuffer(NamedTuple):
    call_index: int
    result_index: int


class _OpTracer:
    """An implementation of `Ops` that only hashes each call."""

    lookahead_layers = 0  # Predicting later layers' routing changes no result.

    def __init__(self) -> None:
        self.digest = hashlib.sha256()
        self._call_count = 0
        self._signatures = {name: inspect.signature(getattr(Ops, name)) for name in _OP_POSITIONS}

    def __getattr__(self, op_name: str) -> Any:
        if op_name not in _OP_POSITIONS:
            raise AttributeError(f"Ops has no op named {op_name}")
        return partial(self._trace_call, op_name)

    def scope(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    # These two only choose a step's outputs, so the id is the same with and without a drafter.
    def write_hidden_states(self, x: _TracedBuffer) -> None:
        return

    def select_logit_rows(self, x: _TracedBuffer) -> _TracedBuffer:
        return x

    def linear(self, x: _TracedBuffer, *matrices: Tensor) -> list[_TracedBuffer]:
        result = self._trace_call("linear", x, *matrices)
        return [result._replace(result_index=index) for index in range(len(matrices))]

    def split_heads(self, x: _TracedBuffer, *sizes: int) -> list[_TracedBuffer]:
        result = self._trace_call("split_heads", x, *sizes)
        return [result._replace(result_index=index) for index in range(len(sizes))]

    def _trace_call(self, op_name: str, /, *args: Any, **kwargs: Any) -> Any:
        call = self._signatures[op_name].bind(None, *args, **kwargs)
        call.apply_defaults()
        arguments = _describe_value(list(call.arguments.values()))
        self.digest.update(f"{_OP_POSITIONS[op_name]}{arguments}".encode())
        self._call_count += 1
        return_type = self._signatures[op_name].return_annotation
        if get_origin(return_type) is tuple:
            return tuple(_TracedBuffer(self._call_count, index) for index in range(len(get_args(return_type))))
        return _TracedBuffer(self._call_count, 0)


def _describe_value(value: Any) -> str:
    """Describe an op's argument without class or field names. Raise `TypeError` rather than ignore an unknown type."""
    if isinstance(value, Tensor):
        # The file is omitted, so that a copy of the model has the same id. The callers identify the weights' contents.
        scales = value.is_scaled and _describe_value((value.scales, value.global_scales))
        return repr(
            (value.name, value.format, value.shape, value.offset, value.size_bytes, value.is_transposed, scales)
        )
    if value is None or isinstance(value, int | float | str | range):
        return repr(value)
    if isinstance(value, tuple | list):
        return f"({','.join(map(_describe_value, value))})"
    if dataclasses.is_dataclass(value):
        return _describe_value([getattr(value, field.name) for field in dataclasses.fields(value)])
    raise TypeError(f"the numerics id cannot describe an op's argument of type {type(value).__name__}")
