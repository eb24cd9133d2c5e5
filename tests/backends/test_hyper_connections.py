"""Both back ends' mHC ops, against transformers."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4HyperConnection

from overspill.backends.specs.hyper_connections import HyperConnectionSpec
from tests.support.op_runner import load_ops

TOKEN_COUNT = 3
HIDDEN_SIZE = 96
# Large epsilons and few iterations, so that each of them changes the result.
SETTINGS = {"rms_norm_eps": 0.1, "hc_eps": 0.01, "hc_sinkhorn_iters": 3}


@pytest.mark.parametrize("device_name", ["cpu", "cuda"])
@pytest.mark.parametrize("stream_count", [3, 4])
@torch.no_grad()
def test_read_and_write_match_transformers(request, tmp_path, kernel_cache, device_name, stream_count):
    if device_name == "cuda":
        request.getfixturevalue("gpu")
    torch.manual_seed(0)
    reference = DeepseekV4HyperConnection(SimpleNamespace(hc_mult=stream_count, hidden_size=HIDDEN_SIZE, **SETTINGS))
    reference.fn.normal_(0, 0.1)
    reference.scale.normal_(1, 0.3)
    reference.base.normal_(0, 1)
    streams = torch.randn(1, TOKEN_COUNT, stream_count, HIDDEN_SIZE) * 0.5
    write_weights, mixing_weights, inputs = reference(streams)
    expected = write_weights.unsqueeze(-1) * inputs.unsqueeze(-2) + mixing_weights.mT @ streams

    def forward(ops, table, matrix, scales, biases):
        spec = HyperConnectionSpec(stream_count, scales, biases, *SETTINGS.values())
        hidden_states = ops.embed(table, 1.0)
        (coefficients,) = ops.linear(hidden_states, matrix)
        ops.write_streams(hidden_states, ops.read_streams(spec, hidden_states, coefficients), coefficients)
        return hidden_states

    arrays = [tensor.numpy() for tensor in (streams[0].flatten(1), reference.fn, reference.scale, reference.base)]
    weights = [("F32", array.tobytes(), array) for array in arrays]
    with load_ops(device_name, tmp_path, kernel_cache, forward, *weights) as run_ops:
        np.testing.assert_allclose(run_ops(range(TOKEN_COUNT)), expected[0].flatten(1), atol=1e-5)
