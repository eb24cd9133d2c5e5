"""Ops for Qwen4's gated residual streams, which are one buffer of [token, stream, hidden_size]."""

from typing import Protocol

from overspill.backends.specs.gated_residual import GatedResidualSpec, StreamNormSpec


class GatedResidualOps[BufferT](Protocol):
    def normalize_streams(self, spec: StreamNormSpec, streams: BufferT, /) -> BufferT:
        """Return the RMS norm of each stream."""

    def read_gated_streams(self, spec: GatedResidualSpec, streams: BufferT, /) -> tuple[BufferT, BufferT]:
        """Return a sublayer's input, [token, hidden_size], and the injection weights, [token, stream].

        The weights are undefined if `spec.inject` is None.
        """

    def inject_into_streams(self, streams: BufferT, output: BufferT, injection_weights: BufferT, /) -> None:
        """streams[token, stream] += injection_weights[token, stream] * output[token]"""

    def gate_by_similarity(self, keys: BufferT, queries: BufferT, values: BufferT, /) -> None:
        """keys[token, stream] = sigmoid(sign(s) * sqrt(max(abs(s), MIN_SIMILARITY))) * values[token].

        `s` is the dot product of that stream's key and query, divided by `sqrt(hidden_size)`.
        """
