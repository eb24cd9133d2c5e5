"""Both back ends' group pooling, against NumPy."""

import numpy as np
import pytest

from overspill.backends.interface import SequenceChunk, StateSnapshot
from overspill.backends.specs.pooling import PoolingSpec
from tests.support.op_runner import load_ops

WIDTH = 64
TOKEN_COUNT = 75
STATE_BYTES = 4096
SNAPSHOT_POSITION = 42


def pool_reference(values, gates, position_bias, group_size, is_overlapping):
    """Return [group, WIDTH] for the complete groups."""
    group_count = len(values) // group_size
    values = values[: group_count * group_size].reshape(group_count, group_size, -1).astype(np.float64)
    if gates is None:
        return values.mean(axis=1)
    logits = gates[: group_count * group_size].reshape(values.shape).astype(np.float64) + position_bias
    if is_overlapping:
        previous_values = np.roll(values[..., :WIDTH], 1, axis=0)
        previous_logits = np.roll(logits[..., :WIDTH], 1, axis=0)
        previous_logits[0] = -np.inf
        values = np.concatenate([previous_values, values[..., WIDTH:]], axis=1)
        logits = np.concatenate([previous_logits, logits[..., WIDTH:]], axis=1)
    weights = np.exp(logits - logits.max(axis=1, keepdims=True))
    return (weights * values).sum(axis=1) / weights.sum(axis=1)


def make_chunk(positions, state_address, snapshots=()):
    """A token's id is its position."""
    return SequenceChunk(positions, positions.start, np.array([[state_address]]), 0, snapshots)


@pytest.mark.parametrize("device_name", ["cpu", "cuda"])
@pytest.mark.parametrize(
    ("group_size", "is_gated", "is_overlapping"), [(4, False, False), (36, True, False), (4, True, True)]
)
def test_pooling_matches_reference_across_chunks_batches_and_snapshots(
    request, tmp_path, kernel_cache, device_name, group_size, is_gated, is_overlapping
):
    if device_name == "cuda":
        request.getfixturevalue("gpu")
    rng = np.random.default_rng(0)
    input_width = 2 * WIDTH if is_overlapping else WIDTH
    values = rng.normal(0, 1, (TOKEN_COUNT, input_width)).astype(np.float32)
    gates = rng.normal(0, 2, values.shape).astype(np.float32)
    gates[:, :8] -= 200  # Without the largest logit subtracted, these channels would underflow, and the next overflow.
    gates[:, 8:16] += 200
    position_bias = rng.normal(0, 1, (group_size, input_width)).astype(np.float32)
    expected = pool_reference(values, gates if is_gated else None, position_bias, group_size, is_overlapping)

    def forward(ops, value_table, gate_table, bias_tensor):
        spec = PoolingSpec(0, WIDTH, group_size, bias_tensor.flatten() if is_gated else None, is_overlapping)
        return ops.pool_groups(spec, ops.embed(value_table, 1.0), ops.embed(gate_table, 1.0) if is_gated else None)

    weights = [("F32", array.tobytes(), array) for array in (values, gates, position_bias)]
    with load_ops(device_name, tmp_path, kernel_cache, forward, *weights) as run_ops:

        def run_batch(*chunks):
            return run_ops.backend.run(chunks, None).copy()

        slab = run_ops.arena.allocate(3 * STATE_BYTES)
        whole_state, chunked_state, snapshot_state = range(slab.address, slab.address + 3 * STATE_BYTES, STATE_BYTES)
        snapshot = StateSnapshot(SNAPSHOT_POSITION, np.array([snapshot_state]))
        first_rows = run_batch(
            make_chunk(range(3), chunked_state), make_chunk(range(TOKEN_COUNT), whole_state, [snapshot])
        )
        later_rows = [
            run_batch(make_chunk(positions, chunked_state))
            for positions in (range(3, 4), range(4, 7), range(7, 70), range(70, TOKEN_COUNT))
        ]
        resumed_rows = run_batch(make_chunk(range(SNAPSHOT_POSITION, 50), snapshot_state))
        run_ops.arena.free(slab)

    whole_rows = first_rows[3:]
    np.testing.assert_allclose(whole_rows[group_size - 1 :: group_size], expected, atol=5e-5)
    np.testing.assert_array_equal(np.concatenate([first_rows[:3], *later_rows]), whole_rows)
    np.testing.assert_array_equal(resumed_rows, whole_rows[SNAPSHOT_POSITION:50])
    assert np.isfinite(whole_rows).all()
