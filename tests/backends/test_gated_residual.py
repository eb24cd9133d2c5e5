"""Both back ends' ops for gated residual streams, against NumPy."""

from functools import partial

import numpy as np
import pytest

from overspill.backends.specs.gated_residual import GatedResidualSpec, StreamNormSpec
from tests.support.op_runner import load_ops, make_random_matrix

STREAM_COUNT = 3
HIDDEN_SIZE = 96
WIDTH = STREAM_COUNT * HIDDEN_SIZE
EPSILON = 1e-3
TOKEN_COUNT = 9
BATCHES = ([4], [8, 0], list(range(TOKEN_COUNT)))  # A GPU fuses the first, and uses tensor cores for the last.


@pytest.fixture(params=["cpu", "cuda"])
def load_on_device(request, tmp_path, kernel_cache):
    if request.param == "cuda":
        request.getfixturevalue("gpu")
    return partial(load_ops, request.param, tmp_path, kernel_cache)


def make_float_tensor(values):
    return "F32", values.astype(np.float32).tobytes(), values


def make_unit_gain_matrix(format_name, row_count, column_count, rng):
    """Return a matrix whose outputs are a few times as large as its inputs, so that no gate is constant."""
    if format_name == "F32":
        return make_float_tensor(rng.normal(0, 2 * column_count**-0.5, (row_count, column_count)))
    return format_name, *make_random_matrix(format_name, row_count, column_count, rng)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def normalize(streams, weight):
    """Map [token, stream, hidden_size] to the same shape."""
    factors = (np.mean(streams**2, -1, keepdims=True) + EPSILON) ** -0.5
    return streams * factors * (weight + 1).reshape(STREAM_COUNT, HIDDEN_SIZE)


@pytest.mark.parametrize(
    ("formats", "rank", "tolerance"), [(("F32", "F32", "F32"), 20, 2e-3), (("Q8_0", "Q8_0", "F32"), 64, 0.02)]
)
def test_reads_and_injection_match_numpy(load_on_device, formats, rank, tolerance):
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(TOKEN_COUNT, STREAM_COUNT, HIDDEN_SIZE)) * [[0.05], [1], [3]]
    weight = rng.normal(0, 0.3, WIDTH)
    shapes = (rank, WIDTH), (WIDTH, rank), (STREAM_COUNT, WIDTH)
    matrices = [make_unit_gain_matrix(name, *shape, rng) for name, shape in zip(formats, shapes, strict=True)]
    down, up, inject = (values for _, _, values in matrices)

    def read_streams(streams):
        normalized = normalize(streams, weight)
        rows = normalized.reshape(TOKEN_COUNT, WIDTH)
        low_rank = rows @ down.T / STREAM_COUNT
        gates = sigmoid(low_rank * sigmoid(low_rank) @ up.T).reshape(streams.shape)
        return (gates * normalized).mean(1), 2 * sigmoid(rows @ inject.T / STREAM_COUNT)

    mixed, injection_weights = read_streams(inputs)
    updated = inputs + injection_weights[:, :, None] * mixed[:, None]
    expected = np.hstack([read_streams(updated)[0], updated.reshape(TOKEN_COUNT, WIDTH)])

    def forward(ops, table, weight_tensor, *matrix_tensors):
        spec = GatedResidualSpec(StreamNormSpec(weight_tensor, STREAM_COUNT, EPSILON, 1), *matrix_tensors)
        streams = ops.embed(table, 1.0)
        with ops.scope():
            ops.inject_into_streams(streams, *ops.read_gated_streams(spec, streams))
        collapsed, _ = ops.read_gated_streams(spec._replace(inject=None), streams)
        return ops.concat_heads(1, collapsed, streams)

    table = make_float_tensor(inputs.reshape(TOKEN_COUNT, WIDTH))
    with load_on_device(forward, table, make_float_tensor(weight), *matrices) as run_ops:
        for token_ids in BATCHES:
            np.testing.assert_allclose(run_ops(token_ids), expected[token_ids], atol=tolerance)


def test_similarity_gate_matches_numpy(load_on_device):
    rng = np.random.default_rng(1)
    keys, queries = rng.normal(size=(2, TOKEN_COUNT, STREAM_COUNT, HIDDEN_SIZE))
    queries[4, 1] = 0  # The sign is 0.
    queries[4, 2] *= 1e-9  # The magnitude is below the minimum.
    values = rng.normal(size=(TOKEN_COUNT, HIDDEN_SIZE))
    weight = rng.normal(0, 0.3, WIDTH)
    similarity = (normalize(keys, weight) * queries).sum(-1, keepdims=True) / HIDDEN_SIZE**0.5
    gates = sigmoid(np.sign(similarity) * np.maximum(np.abs(similarity), 1e-6) ** 0.5)
    expected = (gates * values[:, None]).reshape(TOKEN_COUNT, WIDTH)

    def forward(ops, weight_tensor, *tables):
        key_rows, query_rows, value_rows = (ops.embed(table, 1.0) for table in tables)
        gated = ops.normalize_streams(StreamNormSpec(weight_tensor, STREAM_COUNT, EPSILON, 1), key_rows)
        ops.gate_by_similarity(gated, query_rows, value_rows)
        return gated

    tables = [make_float_tensor(array.reshape(TOKEN_COUNT, -1)) for array in (keys, queries, values)]
    with load_on_device(forward, make_float_tensor(weight), *tables) as run_ops:
        for token_ids in BATCHES:
            np.testing.assert_allclose(run_ops(token_ids), expected[token_ids], atol=1e-5)
