"""Both back ends' ops, against NumPy and gguf's dequantizer."""

from functools import partial

import numpy as np
import pytest

from overspill.backends.specs.attention import RopeSpec
from overspill.backends.specs.matmul import MlpWeights
from tests.support.op_runner import GGUF_FORMATS, SCALE_OFFSETS, load_ops, make_random_matrix


@pytest.fixture(params=["cpu", "cuda"])
def load_on_device(request, tmp_path, kernel_cache):
    if request.param == "cuda":
        request.getfixturevalue("gpu")
    return partial(load_ops, request.param, tmp_path, kernel_cache)


def assert_rows_are_close(actual, expected, relative_tolerance):
    errors = np.linalg.norm(actual - expected, axis=1)
    assert (errors < relative_tolerance * np.linalg.norm(expected, axis=1)).all()


@pytest.mark.parametrize("format_name", GGUF_FORMATS)
def test_embed_matches_dequantized_rows(load_on_device, format_name):
    packed, values = make_random_matrix(format_name, 9, 768, np.random.default_rng(2))
    token_ids = [8, 0, 3]
    with load_on_device(lambda ops, table: ops.embed(table, 2.0), (format_name, packed, values)) as run_ops:
        np.testing.assert_allclose(run_ops(token_ids), 2 * values[token_ids], atol=1e-6 * np.abs(values).max())


@pytest.mark.parametrize(
    "format_name", ["F32", "F16", "BF16", "Q8_0", "Q4_K", "Q6_K", "IQ2_XXS", "Q2_0", "NVFP4", "F8_E4M3"]
)
def test_linear_matches_dequantized_weights_at_each_batch_size(load_on_device, format_name):
    rng = np.random.default_rng(1)
    column_count = 768 if format_name in SCALE_OFFSETS else 77
    packed_inputs, inputs = make_random_matrix("F32", 70, column_count, rng)
    packed_weights, weights = make_random_matrix(format_name, 41, column_count, rng)

    def forward(ops, table, matrix):
        return ops.linear(ops.embed(table, 1.0), matrix)[0]

    with load_on_device(forward, ("F32", packed_inputs, inputs), (format_name, packed_weights, weights)) as run_ops:
        for token_ids in ([69, 3], range(9), range(70)):
            assert_rows_are_close(run_ops(token_ids), inputs[list(token_ids)] @ weights.T, 0.02)


@pytest.mark.parametrize("formats", [("Q4_K", "Q4_K", "Q6_K"), ("Q5_K", "BF16", "F16")])
def test_mlp_matches_dequantized_weights(load_on_device, formats):
    rng = np.random.default_rng(3)
    matrices = [(format_name, *make_random_matrix(format_name, 256, 256, rng)) for format_name in ("F32", *formats)]
    inputs, gate, up, down = (values for _, _, values in matrices)
    gate_outputs = inputs[:64] @ gate.T
    expected = (gate_outputs / (1 + np.exp(-gate_outputs)) * (inputs[:64] @ up.T)) @ down.T

    def forward(ops, table, *weights):
        return ops.mlp(ops.embed(table, 1.0), MlpWeights(*weights), "silu")

    with load_on_device(forward, *matrices) as run_ops:
        assert np.linalg.norm(run_ops(range(64)) - expected) < 0.02 * np.linalg.norm(expected)


def test_rope_divides_its_frequencies_by_the_loaded_divisors(load_on_device):
    token_count = 5
    pair_count = 16
    packed_inputs, inputs = make_random_matrix("F32", token_count, 2 * pair_count, np.random.default_rng(4))
    frequencies = 0.7 ** np.arange(pair_count)
    divisors = np.linspace(1, 8, pair_count).astype(np.float16)
    angles = np.outer(np.arange(token_count), frequencies / divisors)
    expected = (inputs[:, :pair_count] + 1j * inputs[:, pair_count:]) * np.exp(1j * angles)

    def forward(ops, table, divisor_tensor):
        x = ops.embed(table, 1.0)
        ops.apply_rope(RopeSpec(tuple(frequencies), False, divisor_tensor), 2 * pair_count, x)
        return x

    with load_on_device(forward, ("F32", packed_inputs, inputs), ("F16", divisors.tobytes(), divisors)) as run_ops:
        np.testing.assert_allclose(run_ops(range(token_count)), np.hstack([expected.real, expected.imag]), atol=1e-6)
