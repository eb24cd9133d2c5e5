"""Greedy sampling on the GPU."""

import math

import numpy as np
import pytest

from overspill import LLM
from overspill.backends.cuda import backend
from overspill.backends.cuda.ops import greedy
from overspill.backends.interface import SequenceChunk
from tests.support import tiny
from tests.support.gpu import assert_same_output, generate_tokens, load_on_gpu
from tests.support.op_runner import load_ops

pytestmark = pytest.mark.usefixtures("fast_gpu")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_kernel_selects_the_first_maximum_and_reports_invalid_rows(tmp_path, kernel_cache, monkeypatch):
    monkeypatch.setattr(greedy, "_MAX_TILE_COLUMNS", 64)
    logits = np.random.default_rng(0).normal(0, 5, (6, 160)).astype(np.float32)
    logits[1, [70, 71, 150]] = 30  # Ties within a tile and between tiles.
    logits[2, :128] = -np.inf
    logits[3, 100] = np.nan
    logits[4, 159] = np.inf
    logits[5] = -np.inf
    weights = "F32", logits.tobytes(), logits
    with load_ops("cuda", tmp_path, kernel_cache, lambda ops, table: ops.embed(table, 1.0), weights) as run_ops:
        chunk = SequenceChunk(range(6), 0, np.zeros((1, 1), np.int64), 6, is_greedy=True)
        tokens = run_ops.backend.run([chunk], None)
    for token, row in zip(tokens[:3], logits.astype(np.float64), strict=False):
        assert token.token_id == row.argmax()
        assert token.logprob == pytest.approx(row.max() - np.logaddexp.reduce(row), abs=1e-5)
    assert not any(math.isfinite(token.logprob) for token in tokens[3:])


@pytest.mark.parametrize(
    ("sampling", "is_greedy"),
    [
        ({}, True),
        ({"top_k": 3, "repetition_penalty": 1}, True),
        ({"temperature": 1, "seed": 1}, False),
        ({"top_logprobs": 2}, False),
        ({"logit_bias": {5: 100}}, False),
        ({"presence_penalty": 1}, False),
        ({"frequency_penalty": 1}, False),
        ({"repetition_penalty": 2}, False),
        ({"suppress_tokens": [5]}, False),
        ({"json_schema": {"type": "boolean"}}, False),
    ],
)
def test_only_plain_greedy_requests_skip_the_logits(moe_directory, monkeypatch, sampling, is_greedy):
    row_counts = []

    def count_and_read(buffer, row_count):
        row_counts.append(row_count)
        return greedy.read_greedy_tokens(buffer, row_count)

    monkeypatch.setattr(backend, "read_greedy_tokens", count_and_read)
    sampling = {"temperature": 0} | sampling
    with load_on_gpu(moe_directory, context=64) as llm, LLM(moe_directory, device="cpu") as cpu_llm:
        assert_same_output(*(generate_tokens(engine, tiny.make_prompt(1), 1, **sampling) for engine in (llm, cpu_llm)))
    assert row_counts == [1] * is_greedy
