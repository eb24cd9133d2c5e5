"""The `trace` option: what it records, the file's mode, existing files, write errors and concurrent writers."""

import json
import stat
import subprocess
import sys

import pytest
import torch

from overspill import LLM
from overspill.errors import InputError
from overspill.expert_cache.trace import read_trace
from tests.support import tiny

LAYER_COUNT = 3
OLDER_TRACE = '{"layers": [[1]]}\n'
RUN_WITH_FILE_SIZE_LIMIT = """
import resource, sys
from overspill import LLM
with LLM(sys.argv[1], trace=sys.argv[2]) as llm:
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
    print([len(llm.generate([1], max_tokens=40, ignore_eos=True).token_ids) for _ in range(2)])
"""


@pytest.fixture
def trace_path(tmp_path):
    return tmp_path / "trace"


def read_records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def compute_reference_routing(model, token_ids):
    """Return the expert ids that transformers selects, as [tokens, top_k] for each layer."""
    routing = []
    hooks = [
        layer.block_sparse_moe.router.register_forward_hook(lambda module, inputs, outputs: routing.append(outputs[2]))
        for layer in model.model.layers
    ]
    model(torch.tensor([token_ids]))
    for hook in hooks:
        hook.remove()
    return routing


@pytest.mark.usefixtures("small_slabs")
def test_trace_matches_the_routing_of_transformers(granite, moe_directory, trace_path):
    prompt = tiny.make_prompt(30)
    with LLM(moe_directory, trace=trace_path) as llm:
        output_ids, _ = tiny.generate_uncached(llm, prompt, 4)
    routing = compute_reference_routing(granite, prompt + output_ids)
    prefill_record, *decode_records = read_records(trace_path)

    assert decode_records == [
        {"layers": [sorted(expert_ids[position].tolist()) for expert_ids in routing], "phase": "decode"}
        for position in (30, 31, 32)
    ]
    expert_ids, token_counts = routing[0][:30].unique(return_counts=True)
    assert prefill_record["phase"] == "prefill"
    assert prefill_record["layers"][0] == expert_ids.tolist()
    assert prefill_record["experts"] == [12] * LAYER_COUNT
    assert prefill_record["shares"][0] == pytest.approx((token_counts / 30).tolist(), abs=1e-4)
    assert min(prefill_record["sizes"]) >= 3 * 64 * 256 * 4  # Three float32 matrices.


def test_path_that_is_another_file_or_unwritable_is_refused(moe_gguf, tmp_path):
    (tmp_path / "notes").write_text("not a trace")
    for path in (tmp_path / "notes", moe_gguf, tmp_path / "absent" / "trace"):
        with pytest.raises(InputError, match=path.name):
            LLM(moe_gguf, trace=path)
    assert (tmp_path / "notes").read_text() == "not a trace"


def test_older_trace_is_replaced_only_at_the_first_step(moe_gguf, trace_path):
    trace_path.write_text(OLDER_TRACE)
    with LLM(moe_gguf, trace=trace_path) as llm:
        assert trace_path.read_text() == OLDER_TRACE
        tiny.generate_uncached(llm, [1], 2)
    assert [len(record["layers"]) for record in read_records(trace_path)] == [LAYER_COUNT, LAYER_COUNT]


def test_trace_truncated_in_its_first_bytes_is_replaced(moe_gguf, trace_path):
    trace_path.write_text('{"lay')
    with LLM(moe_gguf, trace=trace_path) as llm:
        llm.generate([1], max_tokens=1)
    assert len(read_trace(trace_path).accesses) == LAYER_COUNT


@pytest.mark.parametrize("has_older_trace", [False, True])
def test_trace_is_readable_only_by_its_owner(moe_gguf, trace_path, has_older_trace):
    if has_older_trace:
        trace_path.write_text(OLDER_TRACE)
        trace_path.chmod(0o644)
    with LLM(moe_gguf, trace=trace_path) as llm:
        llm.generate([1], max_tokens=1)
    assert stat.S_IMODE(trace_path.stat().st_mode) == 0o600


@pytest.mark.skipif(sys.platform == "win32", reason="RLIMIT_FSIZE")
def test_write_error_ends_the_trace_at_a_complete_line_and_fails_no_request(moe_gguf, trace_path):
    command = [sys.executable, "-c", RUN_WITH_FILE_SIZE_LIMIT, moe_gguf, trace_path]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert process.stdout == "[40, 40]\n"
    assert process.stderr.count("File too large") == 1
    assert trace_path.read_text().endswith("}\n")
    assert len(read_trace(trace_path).accesses) == LAYER_COUNT * trace_path.read_text().count("\n")


@pytest.mark.skipif(sys.platform == "win32", reason="flock")
def test_second_writer_leaves_a_trace_in_use_intact(moe_gguf, trace_path, caplog):
    with LLM(moe_gguf, trace=trace_path) as first_llm, LLM(moe_gguf, trace=trace_path) as second_llm:
        tiny.generate_uncached(first_llm, [1], 5)
        expected = trace_path.read_text()
        tiny.generate_uncached(second_llm, [2], 2)
    assert trace_path.read_text() == expected
    assert "another model is writing" in caplog.text
