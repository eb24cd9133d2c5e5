"""Both back ends' causal convolution, against NumPy."""

import numpy as np
import pytest

from overspill.backends.interface import SequenceChunk, StateSnapshot
from overspill.backends.specs.recurrence import ConvOptions, get_conv_state_bytes
from tests.support.op_runner import load_ops

TOKEN_COUNT = 14
SNAPSHOT_POSITION = 7
SECOND_CHUNK_POSITION = 11
CHANNEL_COUNT = 288
HEAD_COUNT = 3
TAP_COUNT = 4


def compute_reference(inputs, static_weights, dynamic_weights, options):
    if options.has_lag_major_weights:
        weights = static_weights.reshape(TAP_COUNT, CHANNEL_COUNT).T  # [channel, lag]
    else:
        weights = static_weights.reshape(CHANNEL_COUNT, TAP_COUNT)[:, ::-1]
    if dynamic_weights is not None:
        head_weights = dynamic_weights.reshape(TOKEN_COUNT, HEAD_COUNT, TAP_COUNT)
        weights = weights + head_weights.repeat(CHANNEL_COUNT // HEAD_COUNT, axis=1)  # [token, channel, lag]
    result = np.zeros_like(inputs)
    for lag in range(TAP_COUNT):
        delayed_inputs = np.pad(inputs, ((lag * options.dilation, 0), (0, 0)))[:TOKEN_COUNT]
        result += weights[..., lag] * delayed_inputs
    if options.has_activation:
        result /= 1 + np.exp(-result)
    return result if options.residual_scale is None else (inputs + result) * options.residual_scale


@pytest.mark.parametrize("device_name", ["cpu", "cuda"])
@pytest.mark.parametrize(
    ("options", "is_dynamic"),
    [
        (ConvOptions(dilation=3), False),
        (ConvOptions(256, has_activation=False, residual_scale=0.3, has_lag_major_weights=True), True),
    ],
)
def test_convolution_continues_from_its_state_and_from_a_snapshot(
    request, tmp_path, kernel_cache, device_name, options, is_dynamic
):
    if device_name == "cuda":
        request.getfixturevalue("gpu")
    rng = np.random.default_rng(0)
    inputs = rng.standard_normal((TOKEN_COUNT, CHANNEL_COUNT), np.float32)
    static_weights = rng.standard_normal(CHANNEL_COUNT * TAP_COUNT, np.float32)
    dynamic_weights = rng.standard_normal((TOKEN_COUNT, HEAD_COUNT * TAP_COUNT), np.float32)
    expected = compute_reference(inputs, static_weights, dynamic_weights if is_dynamic else None, options)

    def forward(ops, input_table, static_tensor, dynamic_table):
        x = ops.embed(input_table, 1.0)
        ops.causal_conv1d(0, x, static_tensor, options, ops.embed(dynamic_table, 1.0) if is_dynamic else None)
        return x

    weights = [("F32", array.tobytes(), array) for array in (inputs, static_weights, dynamic_weights)]
    with load_ops(device_name, tmp_path, kernel_cache, forward, *weights) as run_ops:

        def assert_chunk_matches(start, stop, state_address, *snapshots):
            chunk = SequenceChunk(range(start, stop), start, np.array([[state_address]]), 0, snapshots)
            np.testing.assert_allclose(run_ops.backend.run([chunk], None), expected[start:stop], atol=1e-5)

        state_bytes = options.state_offset_bytes + get_conv_state_bytes(CHANNEL_COUNT, TAP_COUNT, options.dilation)
        slab = run_ops.arena.allocate(2 * state_bytes)
        snapshot_address = slab.address + state_bytes
        snapshot = StateSnapshot(SNAPSHOT_POSITION, np.array([snapshot_address]))
        assert_chunk_matches(0, SECOND_CHUNK_POSITION, slab.address, snapshot)
        assert_chunk_matches(SECOND_CHUNK_POSITION, TOKEN_COUNT, slab.address)
        assert_chunk_matches(SNAPSHOT_POSITION, TOKEN_COUNT, snapshot_address)
        run_ops.arena.free(slab)
