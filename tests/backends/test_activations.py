"""Both back ends' bounded SwiGLU, against NumPy."""

import numpy as np
import pytest

from overspill.backends.specs.matmul import MlpWeights
from overspill.backends.specs.moe import BoundedSwiglu
from tests.support.op_runner import load_ops, make_random_matrix

GATE_LIMIT = 0.05
UP_LIMIT = 0.1


@pytest.mark.parametrize("device_name", ["cpu", "cuda"])
@pytest.mark.parametrize("bound", ["clamp", "soft_cap"])
def test_bounded_swiglu_matches_reference(request, tmp_path, kernel_cache, device_name, bound):
    if device_name == "cuda":
        request.getfixturevalue("gpu")
    rng = np.random.default_rng(0)
    matrices = [("F32", *make_random_matrix("F32", 64, 64, rng)) for _ in range(4)]
    inputs, gate_matrix, up_matrix, down_matrix = (values for _, _, values in matrices)
    gates = inputs[:3] @ gate_matrix.T
    ups = inputs[:3] @ up_matrix.T
    if bound == "clamp":
        gates = np.minimum(gates, GATE_LIMIT)
        products = gates * np.clip(ups, -UP_LIMIT, UP_LIMIT)
    else:
        products = GATE_LIMIT * np.tanh(gates / GATE_LIMIT) * UP_LIMIT * np.tanh(ups / UP_LIMIT)
    expected = (products / (1 + np.exp(-gates))) @ down_matrix.T

    def forward(ops, table, *weights):
        return ops.mlp(ops.embed(table, 1.0), MlpWeights(*weights), BoundedSwiglu(bound, GATE_LIMIT, UP_LIMIT))

    with load_ops(device_name, tmp_path, kernel_cache, forward, *matrices) as run_ops:
        np.testing.assert_allclose(run_ops(range(3)), expected, atol=1e-7)
