"""Which batches predict experts for prefetch."""

import numpy as np
import pytest

from overspill.backends.batch_metadata import BatchShape
from overspill.backends.interface import ChunkPhase, SequenceChunk


def make_chunk(phase, token_count):
    return SequenceChunk([0] * token_count, 0, np.zeros((1, 1), np.int64), logit_count=token_count, phase=phase)


@pytest.mark.parametrize(
    ("batch", "expected_lookahead"),
    [
        ([make_chunk(ChunkPhase.DECODE, 1), make_chunk(ChunkPhase.DECODE, 1)], 2),
        ([make_chunk(ChunkPhase.DECODE, 4)], 2),
        ([make_chunk(ChunkPhase.PREFILL, 1)], 0),
        ([make_chunk(ChunkPhase.DECODE, 1), make_chunk(ChunkPhase.PREFILL, 1)], 0),
        ([make_chunk(ChunkPhase.DECODE, 1)._replace(logit_count=0)], 0),
    ],
    ids=["decode", "multi-token decode", "single-token prefill", "mixed", "no logits"],
)
def test_lookahead_depends_on_phase_and_not_on_chunk_length(batch, expected_lookahead):
    assert BatchShape.from_batch(batch, lookahead_layers=2).lookahead_layers == expected_lookahead
