"""Both back ends' sparse attention ops, against NumPy."""

from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest

from overspill.backends.cpu.jit.compiler import CpuTarget
from overspill.backends.cuda import graph_builder
from overspill.backends.cuda.ops import attention as cuda_attention_ops
from overspill.backends.cuda.ops import sparse_attention as cuda_ops
from overspill.backends.interface import KvBlockRange, SequenceChunk
from overspill.backends.specs.kv_cache import BLOCK_TOKENS, KvCacheSpec
from overspill.backends.specs.sparse_attention import IndexerSpec, SparseAttentionSpec
from overspill.memory.arena import MemoryRange
from overspill.sizes import ceil_div
from tests.backends.cpu.targets import HOST_TARGET, PORTABLE_TARGET
from tests.support.op_runner import load_ops

INDEX_CACHE, ROW_CACHE, WINDOW_CACHE = range(3)
INDEX_HEAD_COUNT = 6
INDEX_HEAD_SIZE = 32
TABLE_ROW_COUNT = 1500


class SparseAttentionCase(NamedTuple):
    spec: SparseAttentionSpec
    head_count: int
    kv_head_count: int = 1
    has_head_weights: bool = True
    has_sinks: bool = False

    @property
    def row_size(self):
        return self.kv_head_count * self.spec.head_size * (1 if self.spec.latent_size else 2)


def make_indexer(top_k, group_size, is_shared=False):
    return IndexerSpec(INDEX_CACHE, INDEX_HEAD_SIZE, top_k, group_size, is_shared)


def make_latent_spec(indexer, cache_index=ROW_CACHE, **fields):
    return SparseAttentionSpec(cache_index, 40, 0.3, indexer, latent_size=32, **fields)


WINDOW = {"window_cache_index": WINDOW_CACHE, "window_size": 70}
CASES = {
    "pooled_gqa": SparseAttentionCase(
        SparseAttentionSpec(ROW_CACHE, 32, 0.3, make_indexer(37, 4), includes_tail=True), 12, 2, has_head_weights=False
    ),
    # The scale makes logits differ by hundreds, so that the CPU replaces its reference logits often.
    "shared_latent": SparseAttentionCase(
        make_latent_spec(make_indexer(100, 1, is_shared=True))._replace(scale=8.0), 20
    ),
    "pooled_latent_without_tail": SparseAttentionCase(make_latent_spec(make_indexer(3, 16)), 3),
    "selected_compressed": SparseAttentionCase(
        make_latent_spec(make_indexer(9, 4), tokens_per_row=4, **WINDOW), 4, has_sinks=True
    ),
    "all_compressed": SparseAttentionCase(make_latent_spec(None, tokens_per_row=128, **WINDOW), 4, has_sinks=True),
    "window_only": SparseAttentionCase(make_latent_spec(None, cache_index=None, **WINDOW), 4, has_sinks=True),
}


def make_tables(case):
    """Return each input as [token id, width]. Index inputs are small integers, so scores are exact and often tie."""
    rng = np.random.default_rng(5)
    kv_width = case.kv_head_count * case.spec.head_size
    normal_widths = {
        "queries": case.head_count * case.spec.head_size,
        "keys": kv_width,
        "values": kv_width,
        "window_keys": kv_width,
    }
    integer_widths = {
        "index_queries": INDEX_HEAD_COUNT * INDEX_HEAD_SIZE,
        "index_keys": INDEX_HEAD_SIZE,
        "head_weights": INDEX_HEAD_COUNT,
    }
    tables = {name: rng.integers(-16, 17, (TABLE_ROW_COUNT, width)) / 8 for name, width in normal_widths.items()}
    tables |= {name: rng.integers(-1, 2, (TABLE_ROW_COUNT, width)) for name, width in integer_widths.items()}
    tables["sinks"] = rng.normal(2, 1, case.head_count)
    return {name: table.astype(np.float32) for name, table in tables.items()}


def select_expected_rows(case, tables, token_ids, position):
    spec = case.spec
    row_count = (position + 1) // spec.tokens_per_row
    if spec.indexer is None:
        return np.arange(0 if spec.cache_index is None else row_count)
    group_size = spec.indexer.group_size
    index_keys = tables["index_keys"][token_ids[group_size - 1 : position + 1 : group_size]]  # [group, dim]
    index_queries = tables["index_queries"][token_ids[position]].reshape(INDEX_HEAD_COUNT, -1)
    head_weights = tables["head_weights"][token_ids[position]] if case.has_head_weights else np.ones(INDEX_HEAD_COUNT)
    scores = head_weights @ np.maximum(index_queries @ index_keys.T, 0)
    selected_groups = np.argsort(-scores, kind="stable")[: spec.indexer.top_k]
    row_groups = np.arange(row_count) * spec.tokens_per_row // group_size
    is_tail = (row_groups == len(scores)) & spec.includes_tail
    return np.flatnonzero(np.isin(row_groups, selected_groups) | is_tail)


def compute_expected_output(case, tables, token_ids, position):
    spec = case.spec
    row_ids = token_ids[(select_expected_rows(case, tables, token_ids, position) + 1) * spec.tokens_per_row - 1]
    window_ids = token_ids[max(position + 1 - spec.window_size, 0) : position + 1]
    kv_shape = -1, case.kv_head_count, spec.head_size
    keys = np.concatenate([tables["keys"][row_ids], tables["window_keys"][window_ids]]).reshape(kv_shape)
    values = keys[..., : spec.latent_size] if spec.latent_size else tables["values"][row_ids].reshape(kv_shape)
    queries = tables["queries"][token_ids[position]].reshape(case.kv_head_count, -1, spec.head_size)
    logits = spec.scale * np.einsum("khd,rkd->khr", queries.astype(np.float64), keys)
    sinks = tables["sinks"].reshape(case.kv_head_count, -1, 1) if case.has_sinks else -np.inf
    log_sums = np.logaddexp(np.logaddexp.reduce(logits, axis=-1, keepdims=True), sinks)
    return np.einsum("khr,rkd->khd", np.exp(logits - log_sums), values).ravel()


def run_forward(case, names, ops, *tensors):
    tensors = dict(zip(names, tensors, strict=True))
    spec = case.spec._replace(sinks=tensors["sinks"] if case.has_sinks else None)

    def embed(name, is_used=True):
        return ops.embed(tensors[name], 1.0) if is_used else None

    def select_groups():
        head_weights = embed("head_weights", case.has_head_weights)
        ops.select_groups(spec.indexer, embed("index_queries"), embed("index_keys"), head_weights)

    if spec.indexer and spec.indexer.is_shared:
        with ops.scope():
            select_groups()
    elif spec.indexer:
        select_groups()
    keys = embed("keys", spec.cache_index is not None)
    values = embed("values", not spec.latent_size)
    return ops.attend_sparse(spec, embed("queries"), keys, values, embed("window_keys", spec.window_size))


class Sequence:
    """Random tokens, with blocks for all three caches. The blocks are not in address order."""

    def __init__(self, case, arena, cleanup, length, seed):
        self.token_ids = np.random.default_rng(seed).integers(0, TABLE_ROW_COUNT, length)
        spec = case.spec
        cache_specs = [
            KvCacheSpec.for_index(INDEX_HEAD_SIZE, spec.indexer.group_size if spec.indexer else 1),
            KvCacheSpec.for_sparse_attention(case.row_size, spec.indexer, spec.tokens_per_row),
            KvCacheSpec.for_latent_window(spec.head_size, spec.window_size),
        ]
        block_count = ceil_div(length, BLOCK_TOKENS)
        self.block_addresses = np.zeros((block_count, len(cache_specs)), np.int64)
        for cache_index, cache_spec in enumerate(cache_specs):
            slab = arena.allocate(block_count * cache_spec.block_bytes)
            cleanup.callback(arena.free, slab)
            self.block_addresses[::-1, cache_index] = slab.address + np.arange(block_count) * cache_spec.block_bytes
        self._is_offloadable = cache_specs[ROW_CACHE].is_offloadable
        self._row_bytes = 2 * case.row_size
        self._tokens_per_row = spec.tokens_per_row
        self._case = case
        self._arena = arena
        self.selected_rows = {}  # By position, from `attend_by_row`.

    def upload_blocks(self, tables, token_count):
        """Fill the GPU's caches as if the first `token_count` tokens had run, with NaN for the others."""
        case = self._case
        is_written = np.arange(len(self.block_addresses) * BLOCK_TOKENS) < token_count
        token_ids = np.resize(self.token_ids, len(is_written))

        def get_rows(name):
            rows = np.where(is_written[:, None], tables[name][token_ids], np.nan).astype(np.float16)
            return rows.reshape(len(self.block_addresses), BLOCK_TOKENS, -1)

        group_size = case.spec.indexer.group_size if case.spec.indexer else 1
        kv_shape = len(self.block_addresses), BLOCK_TOKENS, case.kv_head_count, -1
        kv_names = ["keys"] if case.spec.latent_size else ["keys", "values"]
        kv_rows = np.concatenate([get_rows(name).reshape(kv_shape) for name in kv_names], axis=-1)
        tokens_per_row = min(self._tokens_per_row, BLOCK_TOKENS)
        caches = {
            INDEX_CACHE: get_rows("index_keys")[:, group_size - 1 :: group_size].swapaxes(1, 2),
            ROW_CACHE: kv_rows[:, tokens_per_row - 1 :: tokens_per_row],
            WINDOW_CACHE: get_rows("window_keys")[..., : case.spec.head_size],
        }
        for cache_index, blocks in caches.items():
            for address, block in zip(self.block_addresses[:, cache_index].tolist(), blocks, strict=True):
                data = np.ascontiguousarray(block)
                self._arena.copy(address, data.ctypes.data, data.nbytes).wait()

    def make_chunk(self, positions, attend=None):
        """`attend` is one of the two methods below, and makes the chunk host-driven."""
        chunk = SequenceChunk(self.token_ids[positions].tolist(), positions.start, self.block_addresses, 0)
        if attend is None or not self._is_offloadable:
            return chunk

        def run_attention(cache_index, runner):
            assert cache_index == ROW_CACHE
            runner.store_kv(positions, KvBlockRange(0, self.block_addresses[:, ROW_CACHE]))
            attend(self, runner, positions)

        block_addresses = self.block_addresses.copy()
        block_addresses[:, ROW_CACHE] = 0
        return chunk._replace(block_addresses=block_addresses, attention_callback=run_attention)

    def attend_by_block(self, runner, positions):
        def attend(runner):
            for start in range(0, ceil_div(positions.stop, BLOCK_TOKENS), 2):
                runner.attend_blocks(
                    positions, None, KvBlockRange(start, self.block_addresses[start : start + 2, ROW_CACHE])
                )

        runner.run_parallel(attend, positions, 1)

    def attend_by_row(self, runner, positions):
        for position in positions:
            self.selected_rows[position] = rows = runner.get_selected_rows(position)
            block_indices, offsets = np.divmod((rows + 1) * self._tokens_per_row - 1, BLOCK_TOKENS)
            addresses = (
                self.block_addresses[block_indices, ROW_CACHE] + offsets // self._tokens_per_row * self._row_bytes
            )
            for blocks in (range(1), range(1, len(self.block_addresses))):
                runner.attend_rows(position, blocks, addresses, MemoryRange(0, 0))


@contextmanager
def load_case(device_name, directory, cache_dir, case):
    """Yield the tables, a function that creates a `Sequence`, and one that runs chunks as a step."""
    tables = make_tables(case)
    weights = [("F32", table.tobytes(), table) for table in tables.values()]
    forward = partial(run_forward, case, list(tables))
    with (
        load_ops(device_name, directory, cache_dir, forward, *weights, cache_count=3) as run_ops,
        ExitStack() as cleanup,
    ):
        make_sequence = partial(Sequence, case, run_ops.arena, cleanup)
        yield tables, make_sequence, lambda *batch: run_ops.backend.run(batch, None).copy()


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_cpu_matches_numpy_with_the_same_bits_in_any_batch(tmp_path, kernel_cache, case):
    length = 1400
    with load_case("cpu", tmp_path, kernel_cache, case) as (tables, make_sequence, run_step):
        sequence = make_sequence(length, seed=0)
        outputs = run_step(sequence.make_chunk(range(length)))
        for position in [*range(160), *range(160, length, 7)]:
            expected = compute_expected_output(case, tables, sequence.token_ids, position)
            np.testing.assert_allclose(outputs[position], expected, atol=1e-4, err_msg=f"position {position}")

        neighbor = make_sequence(3, seed=1)
        for attend in (None, Sequence.attend_by_block, Sequence.attend_by_row):
            sequence = make_sequence(length, seed=0)
            start = 0
            for stop in (1, 2, 31, 255, 256, 257, 1350, 1351, 1377, length):
                is_supported = attend is not Sequence.attend_by_row or stop - start < 50
                chunk = sequence.make_chunk(range(start, stop), attend if is_supported else None)
                actual = run_step(neighbor.make_chunk(range(3)), chunk)[3:]
                np.testing.assert_array_equal(actual, outputs[start:stop])
                start = stop
        assert bool(sequence.selected_rows) == bool(case.spec.indexer)
        for position, rows in sequence.selected_rows.items():
            np.testing.assert_array_equal(rows, select_expected_rows(case, tables, sequence.token_ids, position))


@pytest.mark.parametrize(
    "target",
    [PORTABLE_TARGET, HOST_TARGET._replace(isa="avx512-vnni"), HOST_TARGET._replace(isa="neon")],
    ids=lambda target: target.isa,
)
def test_cpu_matches_numpy_with_other_register_tiles(tmp_path, kernel_cache, monkeypatch, target):
    """The kernels use only generic vector operations, so this CPU can run the tiles of any instruction set."""
    monkeypatch.setattr(CpuTarget, "detect_host", lambda: target)
    case = CASES["pooled_gqa"]
    with load_case("cpu", tmp_path, kernel_cache, case) as (tables, make_sequence, run_step):
        sequence = make_sequence(500, seed=0)
        outputs = run_step(sequence.make_chunk(range(500)))
        np.testing.assert_array_equal(run_step(sequence.make_chunk(range(499, 500))), outputs[499:])
        expected = [
            compute_expected_output(case, tables, sequence.token_ids, position) for position in range(0, 500, 9)
        ]
        np.testing.assert_allclose(outputs[::9], expected, atol=1e-4)


def test_gpu_matches_numpy_when_every_axis_has_several_tiles(tmp_path, kernel_cache, fast_gpu, monkeypatch):
    for name in ("MAX_TILE_DIMS", "_MAX_VALUE_TILE_DIMS"):
        monkeypatch.setattr(cuda_attention_ops, name, 16)
    monkeypatch.setattr(cuda_ops, "_MAX_TILE_HEADS", 16)
    monkeypatch.setattr("overspill.backends.cuda.ops.top_k._MAX_MERGE_TILE_ITEMS", 16)
    case = SparseAttentionCase(make_latent_spec(make_indexer(130, 1)), 20)
    with load_case("cuda", tmp_path, kernel_cache, case) as (tables, make_sequence, run_step):
        sequence = make_sequence(700, seed=0)
        sequence.upload_blocks(tables, 699)
        (output,) = run_step(sequence.make_chunk(range(699, 700)))
        np.testing.assert_allclose(output, compute_expected_output(case, tables, sequence.token_ids, 699), atol=5e-3)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_gpu_matches_numpy(tmp_path, kernel_cache, fast_gpu, monkeypatch, case):
    """The interpreter is too slow to prefill a long context, so the earlier tokens' blocks are uploaded."""
    case = case._replace(spec=case.spec._replace(scale=0.3))  # The GPU rounds scaled queries to float16.
    monkeypatch.setattr(graph_builder, "SMALL_BATCH_TOKENS", 2)
    steps = [
        (range(1), None),
        (range(147, 149), Sequence.attend_by_block),
        (range(1022, 1025), None),
        (range(1025, 1026), Sequence.attend_by_row),
    ]
    with load_case("cuda", tmp_path, kernel_cache, case) as (tables, make_sequence, run_step):
        sequence = make_sequence(1026, seed=0)
        for positions, attend in steps:
            sequence.upload_blocks(tables, positions.start)
            outputs = run_step(sequence.make_chunk(positions, attend))
            expected = [compute_expected_output(case, tables, sequence.token_ids, position) for position in positions]
            np.testing.assert_allclose(outputs, expected, atol=5e-3, err_msg=str(positions))
