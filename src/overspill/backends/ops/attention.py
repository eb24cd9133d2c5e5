"""Ops for rotary position embeddings and dense attention."""

from typing import Protocol

from overspill.backends.specs.attention import AttentionSpec, HeadClip, RopeSpec


class AttentionOps[BufferT](Protocol):
    def apply_rope(self, rope: RopeSpec, head_size: int, *buffers: BufferT) -> None:
        """Apply the rotary position embedding to each head of every buffer."""

    def attend(
        self,
        spec: AttentionSpec,
        queries: BufferT,
        keys: BufferT,
        values: BufferT,
        /,
        *,
        bias_coefficients: BufferT | None = None,
        sink_logits: BufferT | None = None,
    ) -> BufferT:
        """Write the keys and values to the layer's KV cache, and return causal attention within each sequence.

        Args:
            bias_coefficients: [token, head, rank], which `spec.position_bias` requires.
            sink_logits: [token, head], instead of `spec.sinks`.
        """

    def clip_heads(self, x: BufferT, clip: HeadClip) -> None:
        """Limit the norm of each head. `x` has a row for every token of the step."""
