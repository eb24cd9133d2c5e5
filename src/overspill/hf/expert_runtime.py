"""Owns the expert cache of a transformers model, and sizes it to the memory budget."""

import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from numbers import Real
from typing import Any

from overspill import platform
from overspill.array_types import Int64Array
from overspill.backends.cpu.expert_matmul import CpuExpertMatmul
from overspill.backends.expert_lease import LaunchExperts
from overspill.backends.interface import LayerRouting
from overspill.backends.specs.matmul import MlpWeights
from overspill.budget.free_memory import resolve_memory_budget
from overspill.budget.reserve import make_budget_error
from overspill.builder.expert_cache_builder import ExpertCacheBuilder
from overspill.config.load import LoadOptions
from overspill.errors import CorruptStoreError, InputError, OverspillError
from overspill.expert_cache.index import get_expert_tensors
from overspill.memory.arena import Arena
from overspill.packed_store.editor import StoreEditor, estimate_update_bytes
from overspill.paths import get_cache_directory
from overspill.sizes import MIB, round_up
from overspill.stats import to_dict
from overspill.storage.weight_source import WeightSource

_LIBRARY_BYTES = 640 * MIB  # Python, PyTorch, transformers, a tokenizer, and the activations of a short prompt.
_BASE_WORKSPACE_BYTES = 32 * MIB  # The part of _LIBRARY_BYTES that is for activations and KV.
_STALE_KV_MESSAGE = "another process has updated an expert: run this again from its prompt"


class ExpertRuntime:
    """The object at `model.overspill`. A step is one forward pass; any thread may run one, but one at a time."""

    def __init__(
        self,
        experts_by_layer: Mapping[int, Sequence[MlpWeights]],
        weight_source: WeightSource,
        options: LoadOptions,
        weight_bytes: int,
        notify: Callable[[str], None],
    ) -> None:
        """`weight_bytes` is the size of the weights other than experts, which transformers holds."""
        self._last_layer_index = max(experts_by_layer)
        layers = [experts_by_layer.get(layer_index, ()) for layer_index in range(self._last_layer_index + 1)]
        cache_builder = ExpertCacheBuilder(layers, weight_source, options)
        self.expert_index = cache_builder.index
        self._pins = cache_builder.pinned_experts
        thread_count = options.threads or platform.count_usable_cores()
        sample_matrices = [matrix for experts in experts_by_layer.values() for matrix in experts[0]]
        self.matmul = CpuExpertMatmul(self.expert_index.tables, thread_count, sample_matrices)
        self.editor = StoreEditor(weight_source)
        self.learning_rate = 0.0  # Positive only inside `sgd`.
        self.measure_kv_bytes: Callable[[], int] = lambda: 0

        self._budget_bytes = resolve_memory_budget(options.memory)
        self._is_budget_automatic = not options.memory
        self._weight_bytes = weight_bytes
        metadata_bytes = cache_builder.memory.metadata_bytes
        self._reserve_bytes = _LIBRARY_BYTES + metadata_bytes + weight_bytes + options.reserve_bytes
        min_expert_bytes = cache_builder.memory.compute_min_bytes(self._pins)
        self._min_arena_bytes = self.matmul.resident_bytes + min_expert_bytes
        self._training_bytes = 0

        self._lock = threading.RLock()
        self._previous_layer_index = self._last_layer_index
        self._sequence_count = 1

        self._arena = Arena(self._compute_arena_bytes(0))
        self.matmul.compile_kernels(get_cache_directory(options.cache_dir), notify)
        platform.release_library_pages()
        with ExitStack() as cleanup:
            cleanup.callback(self.editor.close)
            self.cache = cache_builder.build(self._arena, weight_source.open_reader(), cleanup)
            self.matmul.start_threads(self._arena, {}, cleanup)
            self.cache.pin_experts(self._pins)
            if options.prefetch and sum(self.expert_index.slot_bytes) <= self._arena.free_bytes:
                self.cache.preload_experts()
            self._finalizer = weakref.finalize(self, cleanup.pop_all().close)

    def close(self) -> None:
        """Clear and free the experts' memory. This also happens when the model is garbage-collected."""
        with self._lock:
            self._finalizer()

    def get_stats(self) -> dict[str, Any]:
        return {
            "budget_bytes": self._budget_bytes,
            "peak_rss_bytes": platform.get_peak_resident_bytes(),
            "weight_bytes": self._weight_bytes,
            "experts": to_dict(self.cache.get_stats()),
        }

    @contextmanager
    def sgd(self, learning_rate: float) -> Iterator[None]:
        """Inside this block, a backward pass applies one SGD step to each expert that it reaches, and stores it."""
        if not isinstance(learning_rate, Real) or not 0 < learning_rate < float("inf"):
            raise InputError(f"the learning rate must be a positive number, not {learning_rate!r:.60}")
        with self.editor.lock.acquire():
            update_bytes = max(
                estimate_update_bytes(get_expert_tensors(expert)) for expert in self.expert_index.experts
            )
            training_bytes = 3 * update_bytes  # The update's buffers, and float32 copies of an expert and its gradient.
            self._resize_arena(training_bytes)
            self.learning_rate = float(learning_rate)
            self._training_bytes = training_bytes
            try:
                yield
            finally:
                self.learning_rate = 0.0
                self._training_bytes = 0

    def begin_pass(self, sequence_count: int) -> None:
        """Start a new step even if the previous pass raised an error before its last layer."""
        with self._lock:
            self._sequence_count = sequence_count
            self._previous_layer_index = self._last_layer_index

    def run_forward(
        self, layer_index: int, routing: LayerRouting, launch: LaunchExperts, token_count: int, workspace_bytes: int
    ) -> Int64Array:
        """Run one layer's routed experts and return their versions.

        Experts are evicted first to leave memory for `workspace_bytes` and for transformers' KV cache.
        """
        with self._lock_cache():
            is_prefill = token_count > self._sequence_count
            is_new_step = layer_index <= self._previous_layer_index
            if is_new_step:
                has_new_weights = self.cache.refresh_weights() is not None
                if has_new_weights and not is_prefill:
                    raise OverspillError(_STALE_KV_MESSAGE)
            if is_new_step or is_prefill:  # In prefill, each layer adds a whole prompt's KV.
                extra_bytes = max(workspace_bytes + self.measure_kv_bytes() - _BASE_WORKSPACE_BYTES, 0)
                self._resize_arena(self._training_bytes + extra_bytes)
            if is_new_step:
                self.cache.begin_step(is_prefill=is_prefill)
            self._previous_layer_index = layer_index
            self.cache.run_experts(routing, launch)
            if layer_index == self._last_layer_index:
                self.cache.end_step()
            return self.cache.get_version_numbers(routing.expert_indices)

    def run_backward(self, routing: LayerRouting, launch: LaunchExperts, forward_versions: Int64Array) -> None:
        """Run one layer's backward pass. Its weight updates are committed together."""
        with self._lock_cache():
            if (self.cache.get_version_numbers(routing.expert_indices) != forward_versions).any():
                raise OverspillError("the experts have changed since this forward pass: run one backward pass for each")
            with self.editor.batch_updates() if self.learning_rate else nullcontext():
                self.cache.tier.run_experts(routing.expert_indices, launch, routing.get_token_fractions())
            if self.learning_rate:
                self.cache.refresh_weights()

    @contextmanager
    def _lock_cache(self) -> Iterator[None]:
        with self._lock:
            if not self._finalizer.alive:
                raise OverspillError("the model is closed: load it again")
            try:
                yield
            except CorruptStoreError as error:
                # A record also fails its check when another process has reused its space for a newer version.
                if self.cache.refresh_weights() is None:
                    raise
                raise OverspillError(_STALE_KV_MESSAGE) from error

    def _resize_arena(self, extra_bytes: int) -> None:
        with self._lock_cache():
            self._arena.set_capacity(self._compute_arena_bytes(extra_bytes))
            self.cache.evict_until_fits()

    def _compute_arena_bytes(self, extra_bytes: int) -> int:
        """Return the budget less the reserve and `extra_bytes`. Raise `BudgetError` if that is too small to run."""
        arena_bytes = self._budget_bytes - self._reserve_bytes - extra_bytes
        if arena_bytes >= self._min_arena_bytes:
            return arena_bytes
        min_budget_bytes = round_up(self._reserve_bytes + extra_bytes + self._min_arena_bytes, MIB)
        causes = []
        if extra_bytes:
            causes.append("this pass")
        if len(self._pins):
            causes.append(f"{len(self._pins)} pinned experts")
        raise make_budget_error(
            "memory", self._budget_bytes, min_budget_bytes, causes, is_automatic=self._is_budget_automatic
        )
