"""Ops for attention over the tokens that an indexer selects."""

from typing import Protocol

from overspill.backends.specs.sparse_attention import IndexerSpec, SparseAttentionSpec


class SparseAttentionOps[BufferT](Protocol):
    def select_groups(
        self, spec: IndexerSpec, queries: BufferT, keys: BufferT, head_weights: BufferT | None, /
    ) -> None:
        """Write the index keys to their cache, and compute the selection that later `attend_sparse` calls use.

        A group's score is `sum(head_weights * relu(queries @ key))` over the heads. Each token selects the `spec.top_k`
        complete groups with the highest scores, and the earlier group on a tie. The selection is valid until the next
        call, and unless `spec.is_shared`, only within the enclosing `scope`.

        queries        [token, head, head_size]
        keys           [token, head_size]. Only the row of a group's last token is read
        head_weights   [token, head], or None for weights of 1
        """

    def attend_sparse(
        self,
        spec: SparseAttentionSpec,
        queries: BufferT,
        keys: BufferT | None,
        values: BufferT | None = None,
        window_keys: BufferT | None = None,
    ) -> BufferT:
        """Write the rows to their caches, and return one softmax attention over the selected rows and the window.

        The result is [token, head, value_size]. It is 0 for a token that has no row to attend to.

        keys          [token, KV head, head_size], or None without `spec.cache_index`. Of each `spec.tokens_per_row`
                      tokens, only the last one's row is read
        values        like `keys`, or None with `spec.latent_size`
        window_keys   [token, head_size], or None without `spec.window_size`
        """
