"""A batch's shape, which selects a graph, and the arrays from which that graph's kernels read the batch."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, Self

import numpy as np

from overspill.array_types import Float64Array, Int64Array
from overspill.backends.interface import ChunkPhase, Float32Array, SequenceChunk
from overspill.backends.specs.attention import RopeSpec
from overspill.sizes import ceil_div

TILE_TOKENS = 24  # The maximum length of a query tile. See `BatchMetadata`.
TILE_WORDS = 5
MAX_SMALL_STEP_TOKENS = 32
_SEQUENCE_WORDS = 4

# How kernels find a step's experts.
#   host:      the graph breaks at each MoE layer, and the host supplies the experts.
#   resident:  every expert is on the GPU, in a slot table that is uploaded before the step.
#   admission: kernels load missing experts and update the table: from pinned RAM on a GPU, from disk on the CPU.
#   service:   as admission on a GPU, and kernels have the CPU compute some misses. See `expert_mailbox`.
type ExpertLookup = Literal["host", "resident", "admission", "service"]


def is_decode_batch(batch: Sequence[SequenceChunk]) -> bool:
    """Whether every chunk is in the decode phase, and all tokens need logits, so that all reach the last layer."""
    return all(chunk.phase is ChunkPhase.DECODE and chunk.logit_count == len(chunk.token_ids) for chunk in batch)


def copy_input_hidden_states(batch: Sequence[SequenceChunk], rows: Float32Array) -> None:
    """Concatenate the chunks' `input_hidden_states` into `rows`, and fill the padding after each row with zeros."""
    first_row = 0
    for chunk in batch:
        assert chunk.input_hidden_states is not None, "the forward pass reads hidden states, but a chunk has none"
        chunk_rows = rows[first_row : first_row + len(chunk.token_ids)]
        width = chunk.input_hidden_states.shape[1]
        chunk_rows[:, :width] = chunk.input_hidden_states
        chunk_rows[:, width:] = 0
        first_row += len(chunk.token_ids)


class BatchShape(NamedTuple):
    """Everything about a batch that its graph depends on."""

    token_count: int
    tile_count: int
    sequence_count: int
    logit_count: int
    lookahead_layers: int = 0
    host_driven_tile_count: int = 0  # Tiles of the chunks that have an `attention_callback`.
    expert_lookup: ExpertLookup = "host"
    is_greedy: bool = False  # The graph ends by reducing each row of logits to a `GreedyToken`.
    hidden_state_count: int = 0
    extra_output_count: int = 0  # Tokens that need hidden states but no logits.
    is_draft: bool = False  # The graph runs the drafter.

    @property
    def is_small(self) -> bool:
        return self.token_count <= MAX_SMALL_STEP_TOKENS

    @property
    def is_recurring(self) -> bool:
        """Whether later steps are likely to have this size, unlike a short prompt's."""
        return self.is_small and (self.is_draft or self.logit_count == self.token_count)

    @property
    def output_count(self) -> int:
        return self.logit_count + self.extra_output_count

    @classmethod
    def from_batch(cls, batch: Sequence[SequenceChunk], lookahead_layers: int) -> Self:
        """`lookahead_layers` applies only if `is_decode_batch`."""
        token_count = 0
        tile_count = 0
        logit_count = 0
        hidden_state_count = 0
        output_count = 0
        host_driven_tile_count = 0
        for chunk in batch:
            chunk_tile_count = ceil_div(len(chunk.token_ids), TILE_TOKENS)
            token_count += len(chunk.token_ids)
            tile_count += chunk_tile_count
            logit_count += chunk.logit_count
            hidden_state_count += chunk.hidden_state_count
            output_count += chunk.output_count
            if chunk.attention_callback:
                host_driven_tile_count += chunk_tile_count
        if lookahead_layers and not is_decode_batch(batch):
            lookahead_layers = 0
        return cls(
            token_count,
            tile_count,
            len(batch),
            logit_count,
            lookahead_layers,
            host_driven_tile_count,
            hidden_state_count=hidden_state_count,
            extra_output_count=output_count - logit_count,
        )

    @classmethod
    def make_worst_case(cls, token_count: int, sequence_count: int) -> Self:
        """Return the shape of this size that needs the most workspace, with logits for one token of each sequence."""
        tile_count = token_count // TILE_TOKENS + sequence_count
        return cls(token_count, tile_count, sequence_count, logit_count=sequence_count, host_driven_tile_count=1)


class _RopeTable(NamedTuple):
    frequencies: Float32Array  # [pair]
    cos_sin: Float32Array  # [token, cosine or sine, pair]


class BatchMetadata:
    """Arrays at fixed addresses, which a graph's launches refer to and `write` refills before each step.

    A query tile is up to `TILE_TOKENS` consecutive tokens of one sequence. Its words are: its first row in the batch,
    its length, its first position, its first KV index, and the address of its sequence's block table. A sequence's
    words are the same without the KV index.
    """

    def __init__(self, shape: BatchShape) -> None:
        self.token_ids = np.zeros(shape.token_count, np.int32)
        self.tiles = np.zeros((shape.tile_count, TILE_WORDS), np.int64)  # Host-driven tiles come last.
        self.sequences = np.zeros((shape.sequence_count, _SEQUENCE_WORDS), np.int64)
        # For each token: the address of `StateSnapshot.addresses` if the state after that token is copied, or else 0.
        self.snapshot_tables = np.zeros(shape.token_count, np.int64)
        self.inverse_temperatures = np.ones(shape.token_count, np.float32)
        self.output_rows = np.zeros(shape.output_count, np.int32)
        # These two index the output rows.
        self.logit_rows = np.zeros(shape.logit_count, np.int32)
        self.hidden_state_rows = np.zeros(shape.hidden_state_count, np.int32)
        self._rope_tables: dict[tuple[RopeSpec, bool], _RopeTable] = {}
        self._retained_arrays: list[Int64Array] = []
        self._host_driven_tiles: dict[tuple[int, range], Int64Array] = {}

    def get_rope_table(self, rope: RopeSpec, divisors: Float32Array | None, *, is_shift: bool = False) -> Float32Array:
        """Return the [token, cosine or sine, pair] array that `write` fills for `rope`.

        The angles are those of each token's position, or with `is_shift`, those that rotate an already rotated query
        from its position to its KV index. `divisors` has the values of `rope.divisors`, if they are loaded.
        """
        if (rope, is_shift) not in self._rope_tables:
            frequencies = np.array(rope.frequencies, np.float32)
            if divisors is not None:
                frequencies /= divisors[: len(frequencies)]
            cos_sin = np.zeros((len(self.token_ids), 2, len(frequencies)), np.float32)
            self._rope_tables[rope, is_shift] = _RopeTable(frequencies, cos_sin)
        return self._rope_tables[rope, is_shift].cos_sin

    def retain_array(self, values: Int64Array) -> int:
        """Keep a contiguous form of `values` alive until the next step, and return its address."""
        values = np.ascontiguousarray(values, np.int64)
        self._retained_arrays.append(values)
        return values.ctypes.data

    def get_host_driven_tiles(self, chunk: SequenceChunk, first_row: int, positions: range) -> Int64Array:
        """Return the tiles for `positions` of the chunk at `first_row`, with 0 as their block table address."""
        key = first_row, positions
        if key not in self._host_driven_tiles:
            tiles = _make_tiles(chunk, first_row, positions, 0)
            self._host_driven_tiles[key] = np.array(tiles[::-1], np.int64)
        return self._host_driven_tiles[key]

    def write(self, batch: Sequence[SequenceChunk], get_table_address: Callable[[Int64Array], int]) -> None:
        """Describe `batch`. `get_table_address` gives the device address of a block table or a snapshot's table."""
        host_driven_tiles: list[tuple[int, ...]] = []
        in_graph_tiles: list[tuple[int, ...]] = []
        positions: list[int] = []
        kv_indices: list[int] = []
        self.snapshot_tables.fill(0)
        self._retained_arrays = []
        self._host_driven_tiles = {}
        for sequence_index, chunk in enumerate(batch):
            first_row = len(positions)
            token_count = len(chunk.token_ids)
            stop_row = first_row + token_count
            table_address = get_table_address(chunk.block_addresses)
            self.token_ids[first_row:stop_row] = chunk.token_ids
            self.sequences[sequence_index] = first_row, token_count, chunk.start_position, table_address
            for snapshot in chunk.snapshots:
                row = first_row + snapshot.position - 1 - chunk.start_position
                self.snapshot_tables[row] = get_table_address(snapshot.addresses)
            if chunk.inverse_temperatures is not None:
                self.inverse_temperatures[first_row:stop_row] = chunk.inverse_temperatures
            chunk_positions = range(chunk.start_position, chunk.start_position + token_count)
            tiles = host_driven_tiles if chunk.attention_callback else in_graph_tiles
            tiles.extend(_make_tiles(chunk, first_row, chunk_positions, table_address))
            positions += chunk_positions
            kv_indices += chunk_positions if chunk.kv_indices is None else chunk.kv_indices.tolist()
        # Later tiles attend to more blocks. Starting with them lets the threads finish at about the same time.
        self.tiles[:] = (host_driven_tiles + in_graph_tiles)[::-1]
        self._write_output_rows(batch)
        self._write_rope_tables(positions, kv_indices)

    def _write_output_rows(self, batch: Sequence[SequenceChunk]) -> None:
        output_rows: list[int] = []
        logit_rows: list[int] = []
        hidden_state_rows: list[int] = []
        stop_row = 0
        for chunk in batch:
            stop_row += len(chunk.token_ids)
            output_rows += range(stop_row - chunk.output_count, stop_row)
            logit_rows += range(len(output_rows) - chunk.logit_count, len(output_rows))
            hidden_state_rows += range(len(output_rows) - chunk.hidden_state_count, len(output_rows))
        self.output_rows[:] = output_rows
        self.logit_rows[:] = logit_rows
        self.hidden_state_rows[:] = hidden_state_rows

    def _write_rope_tables(self, positions: list[int], kv_indices: list[int]) -> None:
        for (rope, is_shift), (frequencies, cos_sin) in self._rope_tables.items():
            angles = _compute_angles(positions, frequencies, rope.position_stride)
            scale = rope.scale
            if is_shift:
                angles = _compute_angles(kv_indices, frequencies, rope.position_stride) - angles
                scale = 1  # The query was scaled when it was first rotated.
            cos_sin[:, 0] = scale * np.cos(angles)
            cos_sin[:, 1] = scale * np.sin(angles)


def _make_tiles(chunk: SequenceChunk, first_row: int, positions: range, table_address: int) -> list[tuple[int, ...]]:
    tiles: list[tuple[int, ...]] = []
    for position in positions[::TILE_TOKENS]:
        offset = position - chunk.start_position
        length = min(TILE_TOKENS, positions.stop - position)
        kv_index = position if chunk.kv_indices is None else chunk.kv_indices[offset]
        tiles.append((first_row + offset, length, position, kv_index, table_address))
    return tiles


def _compute_angles(positions: list[int], frequencies: Float32Array, position_stride: int) -> Float64Array:
    """Return [token, pair] radians. The product is rounded to float32, as it is when models are trained."""
    rounded_positions = np.array(positions) // position_stride * position_stride
    return np.outer(rounded_positions.astype(np.float32), frequencies).astype(np.float64)
