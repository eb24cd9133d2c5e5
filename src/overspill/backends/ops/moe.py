"""Ops that route tokens to experts."""

from typing import Protocol

from overspill.backends.specs.moe import MoeSpec


class MoeOps[BufferT](Protocol):
    def routed_experts(self, moe: MoeSpec, x: BufferT, router_logits: BufferT, /) -> BufferT:
        """Return the weighted sum of the outputs of the experts that each token's router logits select."""

    def predict_routing(self, moe: MoeSpec, router_logits: BufferT, /) -> None:
        """Select a later layer's experts, only so that the expert cache can prefetch them. No buffer changes."""

    def add_shared_expert(self, output: BufferT, shared_output: BufferT, gate_logits: BufferT | None, /) -> None:
        """output += sigmoid(gate_logits) * shared_output, which may be modified. `gate_logits` is [token, 1].

        `output` is the result of the latest `routed_experts`, and no op may have read it.
        """
