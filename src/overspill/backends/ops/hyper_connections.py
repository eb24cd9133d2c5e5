"""Ops for manifold-constrained hyper-connections (mHC)."""

from typing import Protocol

from overspill.backends.specs.hyper_connections import HyperConnectionSpec


class HyperConnectionOps[BufferT](Protocol):
    def read_streams(self, spec: HyperConnectionSpec, streams: BufferT, coefficients: BufferT, /) -> BufferT:
        """Return the sum of `streams`, [token, stream, hidden_size], under the read weights.

        `coefficients` holds the projection of `streams`. Its write and mixing logits are replaced by their weights.
        """

    def write_streams(self, streams: BufferT, output: BufferT, coefficients: BufferT, /) -> None:
        """streams = mixing.T @ streams + outer(write, output), with `coefficients` as `read_streams` left them."""
