"""Describes a draft model to the back end and to the memory plan, and constructs its `ModelDrafter`."""

from collections.abc import Sequence
from contextlib import ExitStack

from overspill.backends.forward_pass import MAX_DRAFT_SEQUENCES
from overspill.backends.interface import DraftForward, ModelRunner
from overspill.backends.specs.matmul import MlpWeights
from overspill.builder.draft_loader import DraftModel
from overspill.expert_cache.index import get_expert_tensors
from overspill.expert_cache.manager import ExpertCache
from overspill.models.decoder import Decoder
from overspill.models.mtp import MtpHead
from overspill.speculation.draft_kv import DraftKvCache, DraftKvLayout, DraftKvSize
from overspill.speculation.draft_runner import DraftRunner
from overspill.speculation.drafter import DraftWork
from overspill.speculation.hidden_states import HiddenStateStore
from overspill.speculation.model_drafter import DrafterLimits, ModelDrafter

_KV_SIZES = (  # Smallest first.
    DraftKvSize(512, 1),
    DraftKvSize(1024, 2),
    DraftKvSize(2048, MAX_DRAFT_SEQUENCES),
    DraftKvSize(4096, MAX_DRAFT_SEQUENCES),
)
_MAX_KV_SURPLUS_FRACTION = 0.02  # Of what a budget has beyond the minimum, for more KV than the smallest size.


class DrafterBuilder:
    """The constructor allocates nothing.

    Attributes:
        experts_by_layer: The drafter's routed experts, as layers that follow the model's.
        host_reserve_bytes: Its memory outside the arenas.
        weight_bytes: What it adds to the back end's resident memory. `add_to_backend` sets it.
    """

    def __init__(self, draft: DraftModel, model: Decoder, max_running: int) -> None:
        network = draft.network
        self.is_mtp = isinstance(network, MtpHead)
        self.experts_by_layer: Sequence[Sequence[MlpWeights]] = network.experts_by_layer
        self.kv_layout = DraftKvLayout(network.kv_cache_specs)
        self.weight_bytes = 0
        self._network = network
        self._layer_index_offset = 0 if self.is_mtp else len(model.experts_by_layer)
        self._limits = DrafterLimits(min(network.vocab_size, model.vocab_size), network.max_position_embeddings)
        self._kv_sizes = [size._replace(sequence_count=min(size.sequence_count, max_running)) for size in _KV_SIZES]
        self.min_kv_size = self._kv_sizes[0]
        self._hidden_states = None
        if self.is_mtp:
            self._hidden_states = HiddenStateStore(model.hidden_state_width, min(max_running, MAX_DRAFT_SEQUENCES))
        self.host_reserve_bytes = self._hidden_states.max_bytes if self._hidden_states else 0
        self._work = DraftWork()

    def add_to_backend(self, backend: ModelRunner[ExpertCache]) -> None:
        network = self._network
        max_hidden_state_count = self._hidden_states.max_row_count if self._hidden_states else 0
        model_bytes = backend.resident_bytes
        tensors = backend.add_drafter(
            DraftForward(network.forward, len(network.kv_cache_specs), self._layer_index_offset, max_hidden_state_count)
        )
        self.weight_bytes = backend.resident_bytes - model_bytes
        first_layer_index = min(network.layer_order)
        for layer_index in network.layer_order:
            for expert in self.experts_by_layer[layer_index - first_layer_index][: network.top_k]:
                tensors += get_expert_tensors(expert)
        self._work = DraftWork(sum(tensor.size_bytes for tensor in tensors), len(network.layer_order))

    def choose_kv_size(self, surplus_bytes: int) -> DraftKvSize:
        """`surplus_bytes` is the compute device's budget, less the minimum for `min_kv_size`. It may be negative."""
        compute_bytes = self.kv_layout.compute_bytes
        max_bytes = compute_bytes(self.min_kv_size) + _MAX_KV_SURPLUS_FRACTION * max(surplus_bytes, 0)
        return max(size for size in self._kv_sizes if compute_bytes(size) <= max_bytes)

    def build(
        self, backend: ModelRunner[ExpertCache], expert_cache: ExpertCache, kv_size: DraftKvSize, cleanup: ExitStack
    ) -> ModelDrafter:
        """Allocate the KV on the compute device. `cleanup` erases and frees it."""
        kv_cache = DraftKvCache(self.kv_layout, kv_size, expert_cache.compute_cache.arena)
        cleanup.callback(kv_cache.close)
        return ModelDrafter(DraftRunner(backend, expert_cache), kv_cache, self._hidden_states, self._limits, self._work)
