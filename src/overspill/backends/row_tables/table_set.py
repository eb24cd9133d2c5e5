"""All of a model's tables that stay on disk."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import fields

from overspill.backends.interface import ChunkPhase, SequenceChunk
from overspill.backends.quantization.registry import get_weight_format
from overspill.backends.row_tables.row_indices import TokenSpan
from overspill.backends.row_tables.stats import TableStats
from overspill.backends.row_tables.table import RowReaderFactory, RowTable
from overspill.backends.specs.tables import NgramHash, is_readable_by_row
from overspill.backends.workspace import ROW_ALIGNMENT
from overspill.checkpoint.types import Tensor
from overspill.checkpoint.validation import make_checkpoint_error
from overspill.errors import UnsupportedError
from overspill.memory.arena import Arena
from overspill.sizes import round_up


class TableSet:
    """Dry runs register the tables, so their memory is known before `open` allocates it."""

    def __init__(self, owner: "TableSet | None" = None) -> None:
        self._owner = owner
        self._tables: dict[tuple[tuple[Tensor, ...], NgramHash | None], RowTable] = {}

    @property
    def host_bytes(self) -> int:
        """The arena memory of the row caches and their staging."""
        return round_up(sum(table.memory_bytes for table in self._tables.values()), Arena.granularity_bytes)

    def create_subset(self) -> "TableSet":
        """Return a set for the tables that one forward function reads. This set owns, opens and counts them."""
        return TableSet(self)

    def get_table(self, parts: tuple[Tensor, ...], ngram_hash: NgramHash | None) -> RowTable:
        """Return the table of the concatenated rows of `parts`. Every step must call its `copy_rows` once."""
        key = parts, ngram_hash
        if key not in self._tables:
            _check_table(parts, ngram_hash)
            self._tables[key] = self._owner.get_table(*key) if self._owner else RowTable(*key)
        return self._tables[key]

    def open(self, host_arena: Arena, create_reader: RowReaderFactory, cleanup: ExitStack) -> None:
        """Allocate the caches and open the readers. `cleanup` closes the readers, and then clears the memory."""
        if not self._tables:
            return
        slab = host_arena.allocate(self.host_bytes)
        cleanup.callback(host_arena.free, slab)
        address = slab.address
        for table in self._tables.values():
            table.open(address, create_reader)
            cleanup.callback(table.close)
            address += table.memory_bytes

    def start_reads(self, batch: Sequence[SequenceChunk]) -> None:
        """Start reading a step's rows. A prefill chunk's next tokens, as many as it has, are read during the step."""
        if not self._tables:
            return
        spans = []
        upcoming_spans = []
        for chunk in batch:
            spans.append(TokenSpan(chunk.token_ids, chunk.start_position, chunk.sequence_token_ids))
            if chunk.phase is ChunkPhase.PREFILL:
                stop_position = chunk.start_position + len(chunk.token_ids)
                if token_ids := chunk.sequence_token_ids[stop_position : stop_position + len(chunk.token_ids)]:
                    upcoming_spans.append(TokenSpan(token_ids, stop_position, chunk.sequence_token_ids))
        for table in self._tables.values():
            table.start_reads(spans, upcoming_spans)

    def raise_deferred_error(self) -> None:
        for table in self._tables.values():
            if table.deferred_error:
                raise table.deferred_error

    def get_stats(self) -> TableStats:
        """Return the sums over all tables. Any thread may call it."""
        names = [field.name for field in fields(TableStats)]
        return TableStats(
            **{name: sum(getattr(table.stats, name) for table in self._tables.values()) for name in names}
        )


def _check_table(parts: Sequence[Tensor], ngram_hash: NgramHash | None) -> None:
    first = parts[0]
    get_weight_format(first)  # Raises for an unsupported format.
    for part in parts:
        reason = None
        if not is_readable_by_row(part):
            reason = "is transposed or has scales for its rows or blocks, which a table that is read by row cannot have"
        elif _get_row_type(part) != _get_row_type(first):
            reason = f"differs from {first.name!r:.100} in its format, width or scale, although they form one table"
        elif ngram_hash and part.shape[1] % ROW_ALIGNMENT:
            reason = f"has rows of {part.shape[1]} values, which is not a multiple of {ROW_ALIGNMENT}"
        if reason:
            raise make_checkpoint_error(part.file.path, f"tensor {part.name!r:.100} {reason}", UnsupportedError)


def _get_row_type(part: Tensor) -> object:
    return part.format, part.shape[1:], [(scales.tensor, scales.is_divisor) for scales in part.global_scales]
