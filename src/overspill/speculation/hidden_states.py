"""Keeps the model's latest hidden states of a few sequences, from which an MTP head catches up."""

from dataclasses import dataclass

import numpy as np

from overspill.backends.interface import Float32Array
from overspill.sizes import FLOAT32_BYTES

RING_TOKENS = 256


@dataclass
class _Ring:
    rows: Float32Array  # [position % RING_TOKENS, width]
    positions: range = range(0)


class HiddenStateStore:
    """The first `max_sequence_count` sequences that ask get a ring buffer, until they are removed."""

    def __init__(self, width: int, max_sequence_count: int) -> None:
        self.max_row_count = max_sequence_count * RING_TOKENS
        self.max_bytes = self.max_row_count * width * FLOAT32_BYTES  # Outside the arena.
        self._width = width
        self._max_sequence_count = max_sequence_count
        self._rings: dict[int, _Ring] = {}  # By sequence id.

    def request_rows(self, sequence_id: int, positions: range, token_count: int) -> int:
        """See `Drafter.count_hidden_states`."""
        row_count = positions.stop - max(positions.start, token_count - RING_TOKENS)
        if row_count <= 0:
            return 0
        if sequence_id not in self._rings:
            if len(self._rings) == self._max_sequence_count:
                return 0
            self._rings[sequence_id] = _Ring(np.zeros((RING_TOKENS, self._width), np.float32))
        return row_count

    def store_rows(self, sequence_id: int, first_position: int, rows: Float32Array) -> None:
        ring = self._rings.get(sequence_id)
        if ring is None:  # The sequence was removed during the step.
            return
        stop = first_position + len(rows)
        start = ring.positions.start if first_position == ring.positions.stop else first_position
        ring.rows[np.arange(first_position, stop) % RING_TOKENS] = rows
        ring.positions = range(max(start, stop - RING_TOKENS), stop)

    def get_input_positions(self, sequence_id: int) -> range:
        """Return the positions for which `read_inputs` has a row."""
        ring = self._rings.get(sequence_id)
        if ring is None:
            return range(0)
        return range(ring.positions.start + 1 if ring.positions.start else 0, ring.positions.stop + 1)

    def read_inputs(self, sequence_id: int, positions: range) -> Float32Array:
        """Return the hidden state before each of `positions`, which is zero before the first token."""
        rows = self._rings[sequence_id].rows[np.arange(positions.start - 1, positions.stop - 1) % RING_TOKENS]
        if positions.start == 0:
            rows[0] = 0
        return rows

    def remove_sequence(self, sequence_id: int) -> None:
        if ring := self._rings.pop(sequence_id, None):
            ring.rows.fill(0)
