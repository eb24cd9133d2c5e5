"""Ops that look up rows of a table."""

from typing import Protocol

from overspill.backends.specs.tables import NgramHash
from overspill.checkpoint.types import Tensor


class TableOps[BufferT](Protocol):
    def embed(self, table: Tensor, scale: float, /) -> BufferT:
        """Return `scale` times the rows of `table` for the batch's token ids."""

    def embed_from_disk(self, table: Tensor, scale: float, /) -> BufferT:
        """Like `embed`, but `table` is not resident: each step reads its rows. Call it once for a table."""

    def embed_ngrams(self, parts: tuple[Tensor, ...], ngram_hash: NgramHash, /) -> BufferT:
        """Return the rows that the n-grams ending at each token hash to, as [token, head * row width].

        The table is the concatenated rows of `parts`, and is read as in `embed_from_disk`.
        """
