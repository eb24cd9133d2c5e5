"""Ops that pool groups of consecutive tokens into one vector."""

from typing import Protocol

from overspill.backends.specs.pooling import PoolingSpec


class PoolingOps[BufferT](Protocol):
    def pool_groups(self, spec: PoolingSpec, values: BufferT, gates: BufferT | None, /) -> BufferT:
        """Return [token, spec.width], where the row of each group's last token is that group's pooled vector.

        The other rows are partial results. `gates` is None if `spec` has no position bias.
        """
