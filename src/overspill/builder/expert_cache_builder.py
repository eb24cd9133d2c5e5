"""Constructs the expert cache, for the engine and for the transformers integration."""

from collections.abc import Sequence
from contextlib import ExitStack

from overspill.backends.specs.matmul import MlpWeights
from overspill.budget.expert_memory import ExpertMemoryEstimator
from overspill.config.load import LoadOptions
from overspill.eviction.access_stats import AccessStats
from overspill.eviction.policies import create_policy
from overspill.expert_cache.index import ExpertIndex
from overspill.expert_cache.loader import ExpertLoader
from overspill.expert_cache.manager import ExpertCache
from overspill.expert_cache.pins import parse_pins
from overspill.expert_cache.tier_factory import TierMemory, create_cache_tier
from overspill.expert_cache.trace_writer import TraceWriter
from overspill.memory.arena import Arena
from overspill.paths import expand_user_path
from overspill.storage.weight_reader import WeightReader
from overspill.storage.weight_source import WeightSource


class ExpertCacheBuilder:
    """The constructor validates the options and allocates no arena, so a budget can be checked before `build`."""

    def __init__(
        self,
        experts_by_layer: Sequence[Sequence[MlpWeights]],
        weight_source: WeightSource,
        options: LoadOptions,
        layer_order: Sequence[int] | None = None,
        draft_experts_by_layer: Sequence[Sequence[MlpWeights]] = (),
    ) -> None:
        """`layer_order` is that of `AccessStats`, for the model's layers.

        A drafter's layers are numbered after the model's, and a step starts with them. See `AccessRecorder`.
        """
        self.index = ExpertIndex([*experts_by_layer, *draft_experts_by_layer], weight_source)
        self._options = options
        layer_count = len(experts_by_layer)
        if any(draft_experts_by_layer):
            draft_layer_indices = range(layer_count, layer_count + len(draft_experts_by_layer))
            layer_order = [*draft_layer_indices, *(layer_order or range(layer_count))]
        self._access_stats = AccessStats(
            self.index.slot_bytes, self.index.layer_indices, layer_order=layer_order, first_draft_layer=layer_count
        )
        self.draft_expert_bytes = sum(self.index.slot_bytes[self._access_stats.get_step_keys(is_draft=True)])
        self._policy = create_policy(options.expert_policy, self._access_stats)
        self.pinned_experts = parse_pins(options.pin, self._access_stats)
        self.memory = ExpertMemoryEstimator(self._access_stats.size_bytes, self.index.estimate_scale_metadata_bytes())

    def build(
        self, arena: Arena, reader: WeightReader, cleanup: ExitStack, host_memory: TierMemory | None = None
    ) -> ExpertCache:
        """Return an empty cache in `arena`. Pass `host_memory` if `arena` is on a GPU.

        `cleanup` closes the cache and `reader`. The caller applies `pinned_experts`.
        """
        loader = ExpertLoader(self.index, reader)
        compute_memory = TierMemory(arena, self.index.tables.slot_addresses)
        tier = create_cache_tier(self._policy, loader, compute_memory, host_memory)
        cleanup.callback(tier.close)
        cleanup.callback(reader.close)  # Runs before `tier.close`, so that no read is in flight into a freed slot.
        trace_writer = None
        if self._options.trace:
            trace_writer = TraceWriter(expand_user_path(self._options.trace), self._access_stats)
            cleanup.callback(trace_writer.close)
        return ExpertCache(tier, loader, trace_writer, prefetch=self._options.prefetch)
