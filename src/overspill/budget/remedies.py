"""Messages that suggest a larger `--memory`. The advice about offloaded KV is in `offload_advice`."""

from collections.abc import Callable

from overspill.budget.plan import DeviceBudget, MemoryPlan
from overspill.budget.reserve import REQUEST_BASE_BYTES, SUGGESTED_BUDGET_GRANULARITY_BYTES
from overspill.expert_cache.manager import ExpertCache
from overspill.sizes import MIB, format_size, round_up


def describe_thrashing(expert_cache: ExpertCache, host: DeviceBudget) -> str | None:
    thrashing = expert_cache.detect_thrashing()
    if not thrashing:
        return None
    if expert_cache.host_limit_bytes < host.expert_bytes:  # The free memory monitor has lowered the limit.
        remedy = f"The machine is short of memory: freeing {format_size(thrashing.missing_bytes)}"
    else:
        budget_bytes = round_up(host.total_bytes + thrashing.missing_bytes, SUGGESTED_BUDGET_GRANULARITY_BYTES)
        remedy = "--memory " + format_size(budget_bytes).replace(" ", "")
    return f"Experts are thrashing: {thrashing.disk_read_rate:.0%} are read from disk. {remedy} would about halve that."


def describe_request_remedy(
    plan: MemoryPlan, missing_bytes: int, max_context_length: int, convert_to_flag_bytes: Callable[[int], int] | None
) -> str:
    """Return the advice for a request that needs `missing_bytes` more than the request memory pool can ever have."""
    # `REQUEST_BASE_BYTES` is a margin for the later stages of the request.
    budget_bytes = round_up(plan.host.total_bytes + missing_bytes + REQUEST_BASE_BYTES, MIB)
    if convert_to_flag_bytes:
        budget_bytes = convert_to_flag_bytes(budget_bytes)
    flags = f"--memory {budget_bytes // MIB}MiB"
    if plan.context_length < max_context_length:  # A longer context would take the new memory.
        flags += f" --context {plan.context_length}"
    return f"send a smaller request, or use {flags}"
