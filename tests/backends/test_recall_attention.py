"""Both back ends' attention with recall, against NumPy."""

from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import pytest

from overspill.backends.cpu.jit.compiler import CpuTarget
from overspill.backends.cuda.ops import recall as cuda_recall_ops
from overspill.backends.interface import SequenceChunk
from overspill.backends.specs.attention import NO_ROPE, AttentionSpec
from overspill.backends.specs.recall import RecallSpec
from tests.backends.cpu.targets import HOST_TARGET, PORTABLE_TARGET
from tests.backends.test_int8_attention import make_key_rotation, round_to_int8
from tests.support.op_runner import load_ops

HEAD_COUNT = 6
BLOCK_COUNT = 38
TOKEN_COUNT = 64 * BLOCK_COUNT
RECALL = RecallSpec(cache_index=1, block_count=5)
SPECS = {
    "full": AttentionSpec(0, 64, 0.2, NO_ROPE, recall=RECALL),
    "padded_int8": AttentionSpec(0, 40, 0.2, NO_ROPE, kv_dtype="int8", recall=RECALL),
    "latent_int8": AttentionSpec(0, 160, 0.1, NO_ROPE, latent_size=128, kv_dtype="int8", recall=RECALL),
}


def get_kv_head_count(spec):
    return 1 if spec.latent_size else 2


def make_tables(spec):
    """Return queries, keys and values as [token id, head, dim].

    The keys share an offset, which gives each query head's logits their own, and each block has another.
    """
    rng = np.random.default_rng(0)
    queries = rng.normal(0, 1, (TOKEN_COUNT, HEAD_COUNT, spec.head_size))
    keys, values = rng.normal(0, 0.5, (2, TOKEN_COUNT, get_kv_head_count(spec), spec.head_size))
    keys += rng.normal(0, 1, keys.shape[1:]) + rng.normal(0, 0.5, (BLOCK_COUNT, *keys.shape[1:])).repeat(64, axis=0)
    keys[..., 3] = 1  # Its step is 0.
    return [table.astype(np.float32) for table in (queries, keys, values)]


def compute_expected_outputs(spec, positions, key_dtype):
    """Return [position, KV head, output], and whether each selection is robust to rounding.

    `key_dtype` is the type to which the back end converts int8 keys. Its rounding can change a summary's 2-bit code.
    """
    queries, keys, values = make_tables(spec)
    values = keys[..., : spec.latent_size] if spec.latent_size else values
    rotation = make_key_rotation(spec) if spec.kv_dtype == "int8" else np.eye(spec.head_size)
    queries = (queries @ rotation).reshape(TOKEN_COUNT, get_kv_head_count(spec), -1, spec.head_size)
    keys = round_keys(spec, keys @ rotation).astype(key_dtype).astype(np.float64)
    blocks = keys.reshape(BLOCK_COUNT, 64, *keys.shape[1:])
    minima = blocks.min(axis=1, keepdims=True)
    steps = (blocks.max(axis=1, keepdims=True) - minima) / 4
    summaries = minima + steps * (((blocks - minima) / (steps + 1e-20)).astype(int).clip(0, 3) + 0.5)

    outputs = np.zeros((len(positions), keys.shape[1], queries.shape[2] * spec.value_size))
    is_robust = np.ones(outputs.shape[:2], bool)
    for index, kv_head in np.ndindex(is_robust.shape):
        position = positions[index]
        own_block = position // 64
        query = queries[position, kv_head]
        recalled_blocks = np.arange(own_block + 1)
        if own_block >= RECALL.block_count:
            products = (summaries[:own_block, :, kv_head] @ query.T).max(axis=1)  # [block, head]
            scores = spec.scale * (products - products[[0, -1]].max(axis=0)).max(axis=1)[1:-1]
            scores[-2:] += 1  # The recency bonus.
            order = np.argsort(-scores)
            recalled_blocks = [0, *(1 + order[:2]), own_block - 1, own_block]
            is_robust[index, kv_head] = scores[order[1]] - scores[order[2]] > 0.12
        tokens = np.flatnonzero(np.isin(np.arange(position + 1) // 64, recalled_blocks))
        weights = np.exp(spec.scale * query @ keys[tokens, kv_head].T)
        outputs[index, kv_head] = (weights @ values[tokens, kv_head] / weights.sum(axis=1, keepdims=True)).ravel()
    return outputs, is_robust


def round_keys(spec, keys):
    if spec.kv_dtype == "f16":
        return keys.astype(np.float16).astype(np.float64)
    parts = np.split(keys, [spec.latent_size], axis=-1) if spec.latent_size else [keys]
    return np.concatenate(list(map(round_to_int8, parts)), axis=-1)


def assert_matches_numpy(spec, positions, outputs, key_dtype):
    expected, is_robust = compute_expected_outputs(spec, positions, key_dtype)
    assert is_robust[np.array(positions) >= 64 * RECALL.block_count].mean() > 0.4
    np.testing.assert_allclose(outputs.reshape(expected.shape)[is_robust], expected[is_robust], atol=0.02)


def run_forward(spec, ops, *tensors):
    return ops.attend(spec, *(ops.embed(tensor, 1.0) for tensor in tensors))


@contextmanager
def load_attention(device_name, directory, cache_dir, spec):
    """Yield a function that runs one chunk. The blocks are adjacent, so a write beyond one would corrupt another."""
    weights = [("F32", table.tobytes(), table.reshape(len(table), -1)) for table in make_tables(spec)]
    kv_head_count = get_kv_head_count(spec)
    kv_bytes = spec.get_cache_spec(kv_head_count).block_bytes
    row_bytes = kv_bytes + spec.get_summary_cache_spec(kv_head_count).block_bytes
    with (
        load_ops(device_name, directory, cache_dir, partial(run_forward, spec), *weights, cache_count=2) as run_ops,
        ExitStack() as cleanup,
    ):
        slab = run_ops.arena.allocate(BLOCK_COUNT * row_bytes)
        cleanup.callback(run_ops.arena.free, slab)
        block_addresses = slab.address + np.arange(BLOCK_COUNT)[:, None] * row_bytes + [0, kv_bytes]

        def run_chunk(start_position, token_ids):
            chunk = SequenceChunk(list(token_ids), start_position, block_addresses, 0)
            return run_ops.backend.run([chunk], None).copy()

        yield run_chunk


@pytest.mark.parametrize(
    ("spec_name", "target"),
    [*((name, HOST_TARGET) for name in SPECS), ("latent_int8", PORTABLE_TARGET)],
    ids=lambda value: getattr(value, "isa", value),
)
def test_cpu_matches_numpy_with_the_same_bits_in_any_chunk(tmp_path, kernel_cache, monkeypatch, spec_name, target):
    monkeypatch.setattr(CpuTarget, "detect_host", lambda: target)
    spec = SPECS[spec_name]
    with load_attention("cpu", tmp_path, kernel_cache, spec) as run_chunk:
        outputs = run_chunk(0, range(TOKEN_COUNT))
        assert_matches_numpy(spec, range(0, TOKEN_COUNT, 7), outputs[::7], np.float32)
        start = 0
        for stop in (1, 63, 64, 319, 320, 321, 330, 1150, 1153, 1154, TOKEN_COUNT - 1, TOKEN_COUNT):
            # Other tokens complete the block, as rejected drafts do.
            run_chunk(start, range(64 - start % 64))
            np.testing.assert_array_equal(run_chunk(start, range(start, stop)), outputs[start:stop])
            start = stop


@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
def test_gpu_matches_numpy(tmp_path, kernel_cache, fast_gpu, monkeypatch, spec):
    """The interpreter is slow, so it computes a short prompt."""
    monkeypatch.setattr(cuda_recall_ops, "SPLIT_COUNT", 2 if fast_gpu else cuda_recall_ops.SPLIT_COUNT)
    prompt_length = 390 if fast_gpu else 2040
    with load_attention("cuda", tmp_path, kernel_cache, spec) as run_chunk:
        chunks = [range(prompt_length), range(prompt_length, prompt_length + 10), [prompt_length + 10]]
        outputs = np.concatenate([run_chunk(chunk[0], chunk) for chunk in chunks])
        assert_matches_numpy(spec, range(len(outputs)), outputs, np.float16)
