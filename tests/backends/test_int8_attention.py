"""Both back ends' attention over int8 KV, in blocks and in sparse attention's rows, against NumPy."""

from contextlib import ExitStack, contextmanager
from functools import partial, reduce

import numpy as np
import pytest

from overspill.backends.cpu.jit.compiler import CpuTarget
from overspill.backends.cuda.ops import attention as cuda_attention_ops
from overspill.backends.interface import SequenceChunk
from overspill.backends.specs.attention import NO_ROPE, AttentionSpec
from overspill.backends.specs.kv_cache import KvCacheSpec
from overspill.backends.specs.sparse_attention import SparseAttentionSpec
from tests.backends.cpu.targets import HOST_TARGET, PORTABLE_TARGET
from tests.support.op_runner import load_ops

HEAD_COUNT = 4
TOKEN_COUNT = 140
BLOCK_COUNT = 3
NAN_TOKEN_ID = TOKEN_COUNT
SPECS = {
    "window": AttentionSpec(0, 40, 0.2, NO_ROPE, window_size=70, kv_dtype="int8"),
    "full": AttentionSpec(0, 64, 0.2, NO_ROPE, kv_dtype="int8"),
    "latent": AttentionSpec(0, 48, 0.2, NO_ROPE, latent_size=32, kv_dtype="int8"),
    "rows": SparseAttentionSpec(0, 32, 0.2, None, kv_dtype="int8"),
    "latent_rows": SparseAttentionSpec(0, 40, 0.2, None, latent_size=32, kv_dtype="int8"),
}


def get_kv_head_count(spec):
    return 1 if spec.latent_size else 2


def make_tables(spec):
    """Return queries, keys and values as [token id, head, dim]. Each token, head and part has its own magnitude."""
    rng = np.random.default_rng(0)
    queries = rng.normal(0, 1, (TOKEN_COUNT + 1, HEAD_COUNT, spec.head_size))
    kv_shape = 2, TOKEN_COUNT + 1, get_kv_head_count(spec)
    keys, values = rng.normal(0, 1, (*kv_shape, spec.head_size)) * 2 ** rng.uniform(-3, 1, (*kv_shape, 1))
    keys[..., : spec.latent_size] /= 4
    keys[5] = 0
    values[6] = 0
    keys[NAN_TOKEN_ID, :, -3] = np.nan
    return [table.astype(np.float32) for table in (queries, keys, values)]


def round_to_int8(part):
    scales = np.abs(part).max(axis=-1, keepdims=True) / np.float32(127)
    return np.rint(part / np.where(scales, scales, 1)) * scales.astype(np.float64)


def make_key_rotation(spec):
    """Return the block-diagonal Hadamard matrix of dense attention that is not latent, and otherwise the identity."""
    order = np.gcd(spec.head_size, 32) if isinstance(spec, AttentionSpec) and not spec.latent_size else 1
    factors = [np.array([[1, 1], [1, -1]]) / np.sqrt(2)] * int(np.log2(order))
    return reduce(np.kron, factors, np.eye(spec.head_size // order))


def compute_expected_outputs(spec):
    queries, keys, values = (table[:TOKEN_COUNT] for table in make_tables(spec))
    queries = queries @ make_key_rotation(spec)
    keys = keys @ make_key_rotation(spec)
    key_parts = np.split(keys, [spec.latent_size], axis=-1) if spec.latent_size else [keys]
    keys = np.concatenate([round_to_int8(part) for part in key_parts], axis=-1)
    values = keys[..., : spec.latent_size] if spec.latent_size else round_to_int8(values)
    queries = queries.reshape(TOKEN_COUNT, get_kv_head_count(spec), -1, spec.head_size)
    logits = spec.scale * np.einsum("qkhd,tkd->khqt", queries, keys)
    distances = np.subtract.outer(range(TOKEN_COUNT), range(TOKEN_COUNT))
    weights = np.exp(logits) * ((distances >= 0) & (distances < (spec.window_size or TOKEN_COUNT)))
    weights /= weights.sum(axis=-1, keepdims=True)
    return np.einsum("khqt,tkd->qkhd", weights, values).reshape(TOKEN_COUNT, -1)


def run_forward(spec, ops, *tensors):
    attend = ops.attend if isinstance(spec, AttentionSpec) else ops.attend_sparse
    return attend(spec, *(ops.embed(tensor, 1.0) for tensor in tensors))


def get_block_bytes(spec):
    kv_head_count = get_kv_head_count(spec)
    if isinstance(spec, AttentionSpec):
        return spec.get_cache_spec(kv_head_count).block_bytes
    row_size = spec.head_size * (1 if spec.latent_size else 2 * kv_head_count)
    return KvCacheSpec.for_sparse_attention(row_size, None, kv_dtype="int8", kv_head_count=kv_head_count).block_bytes


@contextmanager
def load_attention(device_name, directory, cache_dir, spec):
    """Yield a function that runs one chunk. The blocks are adjacent, so a write beyond one would corrupt another."""
    weights = [("F32", table.tobytes(), table.reshape(len(table), -1)) for table in make_tables(spec)]
    forward = partial(run_forward, spec)
    with load_ops(device_name, directory, cache_dir, forward, *weights) as run_ops, ExitStack() as cleanup:
        slab = run_ops.arena.allocate(BLOCK_COUNT * get_block_bytes(spec))
        cleanup.callback(run_ops.arena.free, slab)
        block_addresses = slab.address + np.arange(BLOCK_COUNT)[:, None] * get_block_bytes(spec)

        def run_chunk(start_position, token_ids):
            chunk = SequenceChunk(list(token_ids), start_position, block_addresses, 0)
            return run_ops.backend.run([chunk], None).copy()

        yield run_chunk


@pytest.mark.parametrize(
    ("spec_name", "target"),
    [
        *((name, HOST_TARGET) for name in SPECS),
        ("window", PORTABLE_TARGET),
        ("latent", HOST_TARGET._replace(isa="avx512-vnni")),  # The kernels use only generic vector operations.
        ("latent_rows", HOST_TARGET._replace(isa="neon")),
    ],
    ids=lambda value: getattr(value, "isa", value),
)
def test_cpu_matches_numpy_with_the_same_bits_in_any_chunk(tmp_path, kernel_cache, monkeypatch, spec_name, target):
    monkeypatch.setattr(CpuTarget, "detect_host", lambda: target)
    spec = SPECS[spec_name]
    with load_attention("cpu", tmp_path, kernel_cache, spec) as run_chunk:
        outputs = run_chunk(0, range(TOKEN_COUNT))
        np.testing.assert_allclose(outputs, compute_expected_outputs(spec), atol=1e-5)
        start = 0
        for stop in (1, 2, 63, 64, 65, 130, TOKEN_COUNT):
            run_chunk(start, range(TOKEN_COUNT - start))  # Other tokens fill the later slots, as rejected drafts do.
            np.testing.assert_array_equal(run_chunk(start, range(start, stop)), outputs[start:stop])
            start = stop
        assert np.isnan(run_chunk(TOKEN_COUNT, [NAN_TOKEN_ID])).all()


@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
def test_gpu_matches_numpy(tmp_path, kernel_cache, fast_gpu, monkeypatch, spec):
    if spec.latent_size:  # Several tiles of dimensions, as in real models.
        monkeypatch.setattr(cuda_attention_ops, "MAX_TILE_DIMS", 32)
    prompt_length = 66
    with load_attention("cuda", tmp_path, kernel_cache, spec) as run_chunk:
        outputs = np.concatenate([run_chunk(0, range(prompt_length)), run_chunk(prompt_length, [prompt_length])])
        np.testing.assert_allclose(outputs, compute_expected_outputs(spec)[: prompt_length + 1], atol=4e-3)
