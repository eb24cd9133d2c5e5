"""Descriptions of sparse attention and of its indexer."""

from typing import NamedTuple

from overspill.backends.specs.kv_dtype import KvDtype
from overspill.checkpoint.types import Tensor


class IndexerSpec(NamedTuple):
    """One layer's indexer, which caches one key for each group of consecutive tokens."""

    cache_index: int
    head_size: int
    top_k: int  # The number of groups that a token selects.
    group_size: int = 1  # Tokens in a group. It divides `BLOCK_TOKENS`.
    is_shared: bool = False  # Later layers use the selection too, so it outlives the enclosing `scope`.


class SparseAttentionSpec(NamedTuple):
    """One layer's attention over selected KV rows, and optionally over a sliding window that has its own cache."""

    cache_index: int | None  # Of the KV rows. None means that the layer has only a window.
    head_size: int
    scale: float  # The factor on the logits.
    indexer: IndexerSpec | None  # That of the latest `select_groups`. None selects every row.
    latent_size: int = 0  # If nonzero, the values are this many leading dimensions of the keys. A window requires it.
    includes_tail: bool = False  # Also attend to the tokens after the last complete group.
    tokens_per_row: int = 1  # Above 1, a row is a compressed group, and an indexer must have this `group_size`.
    window_cache_index: int = 0
    window_size: int = 0  # The number of tokens, including the query's own. 0 means no window.
    sinks: Tensor | None = None  # [head] an extra logit that takes softmax weight and contributes no value.
    kv_dtype: KvDtype = "f16"  # Of the KV rows. int8 requires one token for each row, and no window.

    @property
    def value_size(self) -> int:
        return self.latent_size or self.head_size
