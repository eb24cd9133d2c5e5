"""Reports accesses to the policy, so that any number of draft steps count as the start of the model's next step."""

from collections.abc import Sequence

import numpy as np

from overspill.array_types import Float64Array, Int64Array
from overspill.eviction.policies import Policy
from overspill.expert_cache.trace import LayerAccess, split_accesses

_NO_EXPERTS = np.zeros(0, np.int64)


class AccessRecorder:
    """The policy sees one access for each of a drafter's layers: the union of its decode accesses since the last step.

    So draft steps never advance the logical clock, and never invalidate the scores that were computed for the model's
    next step. A drafter's prefill accesses are not reported.
    """

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._access_stats = policy.ledger
        self._first_draft_key = policy.ledger.get_step_keys(is_draft=True).start
        self._draft_experts = _NO_EXPERTS  # Sorted, and not yet reported.

    def record_access(self, expert_indices: Int64Array, token_fractions: Float64Array | None) -> None:
        """See `Policy.record_access`."""
        if expert_indices.item(0) < self._first_draft_key:
            self.flush_draft_accesses()
            self._policy.record_access(expert_indices, token_fractions)
        elif token_fractions is None:
            self._draft_experts = np.union1d(self._draft_experts, expert_indices)

    def record_decode_step(self, expert_indices: Int64Array, access_bounds: Sequence[int]) -> Int64Array:
        """See `Policy.record_decode_step`. Return `expert_indices`, and any that draft steps had deferred."""
        if len(expert_indices) and expert_indices.item(0) >= self._first_draft_key:
            self._draft_experts = np.union1d(self._draft_experts, expert_indices)
            return expert_indices
        if draft_count := len(self._draft_experts):
            access_bounds = [*self._find_draft_bounds()[:-1], *(draft_count + bound for bound in access_bounds)]
            expert_indices = np.concatenate([self._draft_experts, expert_indices])
            self.discard_draft_accesses()
        self._policy.record_decode_step(expert_indices, access_bounds)
        return expert_indices

    def list_draft_accesses(self) -> list[LayerAccess]:
        """Return the accesses that will be reported before the model's next one."""
        return list(split_accesses(self._draft_experts, self._find_draft_bounds()))

    def flush_draft_accesses(self) -> None:
        if len(self._draft_experts):
            self.record_decode_step(_NO_EXPERTS, [0])

    def discard_draft_accesses(self) -> None:
        self._draft_experts = _NO_EXPERTS

    def _find_draft_bounds(self) -> list[int]:
        """Return the index at which each layer starts in `_draft_experts`, and then their count."""
        return sorted(set(self._draft_experts.searchsorted(self._access_stats.layer_offsets).tolist()))
