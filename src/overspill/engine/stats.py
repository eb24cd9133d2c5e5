"""The stats of the engine, and the schema of `LLM.stats()`."""

from dataclasses import dataclass

from overspill.backends.row_tables.stats import TableStats
from overspill.budget.stats import MemoryStats
from overspill.expert_cache.stats import ExpertCacheStats
from overspill.kv_cache.stats import KvCacheStats
from overspill.speculation.stats import SpeculationStats
from overspill.stats import counter, gauge


@dataclass(kw_only=True)
class EngineStats:
    step_count: int = counter("steps")
    failed_step_count: int = counter("failed_steps")
    computed_token_count: int = counter("computed_tokens")
    generated_token_count: int = counter("generated_tokens")


@dataclass(kw_only=True)
class EngineKvStats(KvCacheStats):
    """The KV cache's stats, where `waiting_count` includes the requests that have not reached the scheduler yet."""

    context_length: int = gauge("context")


@dataclass(kw_only=True)
class LlmStats(MemoryStats):
    """Everything that `LLM.stats()` reports."""

    peak_rss_bytes: int = gauge()
    experts: ExpertCacheStats
    tables: TableStats
    kv: EngineKvStats
    engine: EngineStats
    speculation: SpeculationStats
