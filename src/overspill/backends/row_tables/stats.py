"""The `tables` part of `LLM.stats()`. Each field is a public key."""

from dataclasses import dataclass

from overspill.stats import counter, gauge


@dataclass(kw_only=True)
class TableStats:
    requested_row_count: int = counter("rows")
    hit_count: int = counter("hits")  # Requested rows that needed no read in their own step.
    bytes_read: int = counter()
    stall_s: float = counter()  # The engine thread waited for reads, and completed them.
    host_s: float = counter()  # Its other work: hashing, cache lookups, submitting reads and copying rows.
    allocated_bytes: int = gauge("held_bytes")
    total_bytes: int = gauge()
