"""The result of memory planning: a budget for each device, and the limits that follow from them."""

from dataclasses import dataclass
from typing import NamedTuple

from overspill.errors import ContextError


class DeviceBudget(NamedTuple):
    """The memory that the process may use on one device."""

    total_bytes: int  # `--memory` or `--gpu-memory`.
    reserve_bytes: int  # Used outside the arena: the interpreter, libraries, the driver and request memory.
    expert_bytes: int  # Upper bound for cached experts. A long prompt or context leaves them less.

    @property
    def arena_bytes(self) -> int:
        """The capacity of the arena that weights, experts, KV and the workspace share."""
        return self.total_bytes - self.reserve_bytes


class HostTierPlan(NamedTuple):
    """The use of host memory when the model runs on a GPU."""

    budget: DeviceBudget
    prefix_cache_bytes: int  # Limit for prefix cache entries that were evicted from the GPU.
    swap_extent_count: int  # Limit for the extents of offloaded KV that stay in host memory.
    max_logit_rows: int  # Limit for the rows of logits that one step copies back to the host.


@dataclass(frozen=True)
class MemoryPlan:
    """An immutable division of the budgets. The `MemoryController` replaces it when a budget or the pins change."""

    compute: DeviceBudget  # The device that runs the model: the GPU if one is in use, otherwise the host.
    host_tier: HostTierPlan | None  # None unless a GPU is in use.
    # The weights that every token reads and a drafter's KV, on the compute device. On the CPU, also the row caches.
    weight_bytes: int
    min_expert_bytes: int  # The part of the compute arena that KV and the workspace never take from the experts.
    kv_capacity_bytes: int  # Limit for the KV that running sequences reserve between steps.
    kv_peak_bytes: int  # Limit for all KV, including the sliding-window blocks that exist only during a step.
    context_length: int  # Maximum tokens in a prompt and its output.
    context_remedy: str  # The advice in the error for a prompt that exceeds `context_length`.

    @property
    def host(self) -> DeviceBudget:
        """The budget of host memory, which is `compute` when the model runs on the CPU."""
        return self.host_tier.budget if self.host_tier else self.compute

    def make_context_error(self, prompt_token_count: int, *, is_lower_bound: bool = False) -> ContextError:
        length = f"at least {prompt_token_count}" if is_lower_bound else str(prompt_token_count)
        error = ContextError(
            f"the prompt of {length} tokens leaves no room for a reply in the context of {self.context_length} tokens: "
            f"{self.context_remedy}"
        )
        error.context_length = self.context_length
        error.prompt_token_count = prompt_token_count
        return error
