"""Matrices whose scales are separate tensors, and the host's dequantizer, against independent dequantizers."""

import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from overspill.backends.cpu.jit.compiler import CpuTarget
from overspill.backends.quantization.host_dequantizer import dequantize_rows
from overspill.backends.specs.matmul import PACKED_FP4, HeadMatrices, MlpWeights
from overspill.errors import UnsupportedError
from overspill.models.scaled_tensors import add_scales
from overspill.sizes import ceil_div
from tests.backends.cpu.targets import PORTABLE_TARGET
from tests.support.op_runner import GGUF_FORMATS, load_ops, make_random_matrix
from tests.support.reference_formats import dequantize, expand_block_scales, round_to_format

GLOBAL_SCALE = 0.37
LAYOUTS = {  # The format of the values, that of the scales, and the block shape.
    "block_fp8": ("F8_E4M3", "F32", (128, 128)),
    "mxfp8": ("F8_E4M3", "F8_E8M0", (1, 32)),
    "channel_fp8": ("F8_E4M3", "BF16", (1, 1024)),
    "nvfp4": (PACKED_FP4, "F8_E4M3", (1, 16)),
    "mxfp4": (PACKED_FP4, "F8_E8M0", (1, 32)),
    "channel_q5_1": ("Q5_1", "F32", (1, 1024)),
}


@pytest.fixture(params=["cpu", "cuda"])
def device_name(request):
    if request.param == "cuda":
        request.getfixturevalue("gpu")
    return request.param


@pytest.fixture
def load_on_device(device_name, tmp_path, kernel_cache):
    return partial(load_ops, device_name, tmp_path, kernel_cache)


class ScaledMatrix:
    """Three `stored` weights for `load_ops`, and the `values` that they represent."""

    def __init__(self, layout_name, row_count, column_count, seed=0):
        rng = np.random.default_rng(seed)
        format_name, scale_format, self._block_shape = LAYOUTS[layout_name]
        packed, values = make_random_matrix(format_name, row_count, column_count, rng)
        scale_shape = list(map(ceil_div, values.shape, self._block_shape))
        scale_bytes, scales = round_to_format(2 ** rng.uniform(-8, -4, scale_shape), scale_format)
        global_bytes, global_scale = round_to_format(np.full((1, 1), GLOBAL_SCALE + seed), "F32")
        self.values = values * expand_block_scales(scales, self._block_shape, values.shape) * global_scale
        self.stored = [
            (format_name, packed, values),
            (scale_format, scale_bytes.tobytes(), scales),
            ("F32", global_bytes.tobytes(), global_scale),
        ]

    def join_tensors(self, values, scales, global_scale):
        return add_scales(Path(), add_scales(Path(), values, scales, self._block_shape), global_scale)


def make_inputs(token_count, column_count):
    """Return a table whose rows survive quantization to int8 exactly, as a weight for `load_ops`."""
    inputs = np.random.default_rng(9).integers(-127, 128, (token_count, column_count)).astype(np.float32)
    inputs[:, ::32] = 127
    return "F32", inputs.tobytes(), inputs


def assert_close(actual, expected, tolerance):
    np.testing.assert_allclose(actual, expected, atol=tolerance * np.abs(expected).max())


def check_sliced_linear(load_on_device, device_name, layout_name):
    """The slice starts inside a block, and ends in a partial panel. The last blocks are partial on both axes."""
    matrix = ScaledMatrix(layout_name, 190, 544)
    table = make_inputs(9, 544)
    expected = table[2] @ matrix.values[115:].T

    def forward(ops, table_tensor, *tensors):
        return ops.linear(ops.embed(table_tensor, 1.0), matrix.join_tensors(*tensors).slice_rows(115, 75))[0]

    with load_on_device(forward, table, *matrix.stored) as run_ops:
        full_batch = run_ops(range(9))
        one_token = run_ops([4])
    assert_close(one_token, expected[4:5], 1e-5)
    assert_close(full_batch, expected, 1e-5 if device_name == "cpu" else 2e-3)  # Tensor cores take float16.
    assert device_name == "cuda" or one_token.tobytes() == full_batch[4].tobytes()


@pytest.mark.parametrize("layout_name", LAYOUTS)
def test_linear_applies_the_scales_of_a_row_slice(load_on_device, device_name, layout_name):
    check_sliced_linear(load_on_device, device_name, layout_name)


def test_portable_instruction_set_applies_scales(tmp_path, kernel_cache, monkeypatch):
    monkeypatch.setattr(CpuTarget, "detect_host", lambda: PORTABLE_TARGET)
    check_sliced_linear(partial(load_ops, "cpu", tmp_path, kernel_cache), "cpu", "nvfp4")


@pytest.mark.parametrize("layout_name", ["block_fp8", "nvfp4"])
def test_embed_applies_scales(load_on_device, layout_name):
    matrix = ScaledMatrix(layout_name, 140, 160)
    token_ids = [139, 0, 127]
    with load_on_device(lambda ops, *tensors: ops.embed(matrix.join_tensors(*tensors), 2.0), *matrix.stored) as run_ops:
        np.testing.assert_allclose(run_ops(token_ids), 2 * matrix.values[token_ids], rtol=1e-6)


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("layout_name", ["block_fp8", "nvfp4"])
def test_per_head_linear_applies_scales_to_heads_that_start_inside_a_block(load_on_device, layout_name, is_transposed):
    matrix = ScaledMatrix(layout_name, 3 * 96, 160)
    heads = matrix.values.reshape(3, 96, 160)[:, 32:]  # [head, row, column]
    heads = heads if is_transposed else heads.swapaxes(1, 2)  # [head, input, output]
    table = make_inputs(5, 3 * heads.shape[1])
    expected = np.einsum("thi,hio->tho", table[2].reshape(5, 3, -1), heads).reshape(5, -1)

    def forward(ops, table_tensor, *tensors):
        matrices = HeadMatrices(matrix.join_tensors(*tensors), 3, range(32, 96), is_transposed)
        return ops.per_head_linear(ops.embed(table_tensor, 1.0), matrices)

    with load_on_device(forward, table, *matrix.stored) as run_ops:
        assert_close(run_ops(range(5)), expected, 2e-3)
        assert_close(run_ops([3]), expected[3:4], 2e-3)


def test_mlp_mixes_column_orders_and_scales(load_on_device):
    gate, up, down = (
        ScaledMatrix(layout_name, 64, 64, seed) for seed, layout_name in enumerate(["nvfp4", "channel_q5_1", "mxfp4"])
    )
    table = make_inputs(2, 64)
    gate_outputs = table[2] @ gate.values.T
    expected = (gate_outputs / (1 + np.exp(-gate_outputs)) * (table[2] @ up.values.T)) @ down.values.T

    def forward(ops, table_tensor, *tensors):
        weights = gate.join_tensors(*tensors[:3]), up.join_tensors(*tensors[3:6]), down.join_tensors(*tensors[6:])
        return ops.mlp(ops.embed(table_tensor, 1.0), MlpWeights(*weights), "silu")

    with load_on_device(forward, table, *gate.stored, *up.stored, *down.stored) as run_ops:
        assert_close(run_ops([0, 1]), expected, 0.02)


def test_op_that_would_drop_scales_is_refused(tmp_path, kernel_cache):
    matrix = ScaledMatrix("mxfp8", 2, 32)

    def forward(ops, *tensors):
        x = ops.embed(tensors[0], 1.0)
        ops.add_bias(x, replace(matrix.join_tensors(*tensors), shape=(32,)))
        return x

    with (
        pytest.raises(UnsupportedError, match="has separate scales"),
        load_ops("cpu", tmp_path, kernel_cache, forward, *matrix.stored),
    ):
        pass


@pytest.mark.parametrize("format_name", [*GGUF_FORMATS, PACKED_FP4])
def test_host_dequantizer_is_exact(format_name):
    packed, values = make_random_matrix(format_name, 5, 512, np.random.default_rng(3))
    stored_rows = np.frombuffer(packed, np.uint8).reshape(5, -1)
    np.testing.assert_array_equal(dequantize_rows(stored_rows, format_name), values)


def test_reference_dequantizers_match_those_of_llama_cpp(peer_source, tmp_path):
    """A child process imports that copy of `gguf`, which is newer than the installed one."""
    script = (
        "import sys, numpy as np; sys.path.insert(0, sys.argv[1]); import gguf\n"
        "rows = np.load('rows.npz')\n"
        "values = {name: gguf.dequantize(rows[name], gguf.GGMLQuantizationType[name]) for name in rows}\n"
        "np.savez('values.npz', **values)"
    )
    rng = np.random.default_rng(4)
    rows = {
        name: np.frombuffer(make_random_matrix(name, 3, 512, rng)[0], np.uint8).reshape(3, -1).copy()
        for name in ("Q1_0", "Q2_0", "F8_E4M3", "NVFP4")
    }
    np.savez(tmp_path / "rows.npz", **rows)
    subprocess.run([sys.executable, "-c", script, peer_source / "gguf-py"], cwd=tmp_path, check=True)
    with np.load(tmp_path / "values.npz") as values:
        for name, packed in rows.items():
            np.testing.assert_array_equal(dequantize(packed, name), values[name])


def test_quantized_vector_is_dequantized_when_it_loads(tmp_path, kernel_cache):
    table = make_inputs(1, 64)
    packed, values = make_random_matrix("Q8_0", 2, 32, np.random.default_rng(5))

    def forward(ops, table_tensor, bias):
        x = ops.embed(table_tensor, 1.0)
        ops.add_bias(x, bias.flatten())
        return x

    with load_ops("cpu", tmp_path, kernel_cache, forward, table, ("Q8_0", packed, values)) as run_ops:
        np.testing.assert_allclose(run_ops([0]), table[2] + values.reshape(1, -1), atol=1e-5)
