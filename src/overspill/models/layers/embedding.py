"""The token embedding."""

import copy
from typing import Self

from overspill.backends.ops import Ops
from overspill.backends.specs.tables import is_larger_than_row_cache, is_readable_by_row
from overspill.checkpoint import Tensor


class TokenEmbedding:
    def __init__(self, weight: Tensor, *, scale: float = 1.0, is_tied: bool = False) -> None:
        """`is_tied` means that the LM head uses the same matrix, which is then resident anyway."""
        self.weight = weight  # [vocab_size, hidden_size]
        self._scale = scale
        self._is_on_disk = not is_tied and is_larger_than_row_cache(self.weight) and is_readable_by_row(self.weight)

    def __call__[BufferT](self, ops: Ops[BufferT]) -> BufferT:
        """Return the embeddings of the batch's tokens, as [tokens, hidden_size]."""
        if self._is_on_disk:
            return ops.embed_from_disk(self.weight, self._scale)
        return ops.embed(self.weight, self._scale)

    def truncate_vocabulary(self, vocab_size: int) -> Self:
        """Return a copy that has only the first `vocab_size` tokens."""
        truncated = copy.copy(self)
        truncated.weight = self.weight.slice_rows(0, vocab_size)
        return truncated
