"""Decides whether a drafter that the user did not ask for is worth its memory."""

from overspill.budget.plan import MemoryPlan

_MAX_EXPERT_MEMORY_LOSS = 0.03


def is_drafter_affordable(
    plan: MemoryPlan, drafter_plan: MemoryPlan, total_expert_bytes: int, drafter_total_expert_bytes: int
) -> bool:
    """Compare the plans of one budget, and the sizes of all experts, without the drafter and with it.

    The drafter must not shorten the context. In a tier that holds all the model's experts, its own must fit too. In any
    other, its experts stay only while they are used, so only its fixed memory counts, which must be a small fraction.
    """
    if drafter_plan.context_length < plan.context_length:
        return False
    for size_bytes, drafter_size_bytes in zip(_list_cache_sizes(plan), _list_cache_sizes(drafter_plan), strict=True):
        if size_bytes >= total_expert_bytes:
            return drafter_size_bytes >= drafter_total_expert_bytes
        if drafter_size_bytes < (1 - _MAX_EXPERT_MEMORY_LOSS) * size_bytes:
            return False
    return True


def _list_cache_sizes(plan: MemoryPlan) -> list[int]:
    """Return the experts' memory on the compute device, and with a GPU, then that of both tiers together."""
    sizes = [plan.compute.expert_bytes]
    if plan.host_tier:
        sizes.append(plan.compute.expert_bytes + plan.host.expert_bytes)
    return sizes
