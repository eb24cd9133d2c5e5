"""The statistics that `LLM.stats()` reports under `kv`."""

from dataclasses import dataclass

from overspill.stats import counter, gauge


@dataclass(kw_only=True)
class KvCacheStats:
    """Counters start when the model loads. A string argument is the public key, which is otherwise the field name."""

    cached_tokens: int = counter()  # Found in the prefix cache when sequences first started.
    preemption_count: int = counter("preemptions")
    restored_tokens: int = counter()  # Tokens of preempted sequences whose KV was kept or loaded back.
    recomputed_tokens: int = counter()  # Tokens of preempted sequences that were prefilled again.
    evicted_tokens: int = counter()  # Dropped by token eviction.
    running_count: int = gauge("running")
    waiting_count: int = gauge("waiting")  # Includes the preempted sequences.
    preempted_count: int = gauge("preempted")
    allocated_bytes: int = gauge("held_bytes")
    peak_bytes: int = gauge()
    block_count: int = gauge("blocks")  # References from sequences to blocks. Each layer has its own blocks.
    prefix_entry_count: int = gauge("pages")
    prefix_eviction_count: int = counter("evictions")
    swap_file_bytes: int = gauge("offloaded_bytes")
    bytes_written: int = counter()
    bytes_read: int = counter()
    group_read_count: int = counter("groups_read")  # Selected groups of sparse attention that were read from disk.
    group_hit_count: int = counter("group_hits")  # Those that were offloaded, but found in a group cache.
    stall_s: float = counter(default=0.0)  # Time that attention waited for offloaded blocks.
    disk_failure_count: int = counter("disk_failures")
