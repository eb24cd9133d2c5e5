"""The `speculation` part of `LLM.stats()`."""

from dataclasses import dataclass

from overspill.stats import counter


@dataclass(kw_only=True)
class SpeculationStats:
    drafted_token_count: int = counter("drafted_tokens")  # Only those that a step verified.
    accepted_token_count: int = counter("accepted_tokens")
