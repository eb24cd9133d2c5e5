"""The key of a prefix cache entry."""

from typing import NamedTuple

from overspill.kv_cache.block_table import BlockTableIndex


class PrefixEntryKey(NamedTuple):
    """Identifies an entry, and says where its blocks belong in a block table.

    An entry is either one complete block of every layer with the same window size, or a snapshot: the partial blocks
    and recurrent states of all layers at one position. An entry in encrypted form is called a page.
    """

    block_hash: str
    hash_key: bytes  # The secret under which `block_hash` was computed. The page's cipher key derives from it.
    table_cells: BlockTableIndex
    end_position: int
    recompute_token_count: int  # The tokens that must be computed again if the entry is lost.
