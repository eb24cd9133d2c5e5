"""`overspill replay`."""

import json

import pytest

from tests.support.cli import get_cli_error, run_cli


@pytest.fixture(scope="module")
def trace_path(moe_gguf, tmp_path_factory):
    path = tmp_path_factory.mktemp("trace") / "trace.jsonl"
    sampling_flags = ["--max-tokens", 80, "--temperature", 3, "--seed", 0, "--ignore-eos"]
    run_cli("run", moe_gguf, "Hi", *sampling_flags, "--trace", path, "--no-prefetch")
    return path


def test_belady_has_the_lowest_miss_rate_on_a_recorded_trace(trace_path):
    output = run_cli("replay", trace_path, "--capacity", "1.5MiB", "--expert-policy", "weighted:beta=1", "--json")
    result = json.loads(output.stdout)
    miss_rates = result["miss_rate"]
    assert miss_rates.keys() == {result["default"], "lru", "lfu", "hybrid", "weighted", "weighted:beta=1", "belady"}
    assert 0 < miss_rates["belady"] == min(miss_rates.values()) < max(miss_rates.values()) <= 1


def test_table_is_printed_and_plot_is_saved(trace_path, tmp_path):
    plot_path = tmp_path / "plot.png"
    assert "next-use (default)" in run_cli("replay", trace_path, "--plot", plot_path).stdout
    assert plot_path.read_bytes().startswith(b"\x89PNG")


def test_invalid_input_gets_a_one_line_error(trace_path, tmp_path):
    trace_without_sizes = tmp_path / "without_sizes"
    trace_without_sizes.write_text('{"layers": [[0, 9]]}')
    assert "must be a percentage" in get_cli_error("replay", trace_without_sizes, "--capacity", "1GiB")
    assert "holds no expert" in get_cli_error("replay", trace_path, "--capacity", "0.25%")
    assert "cannot read" in get_cli_error("replay", tmp_path / "missing")


def test_each_repeated_capacity_is_reported(trace_path):
    output = run_cli("replay", trace_path, "--capacity", "25%", "--capacity", "100%", "--json").stdout
    partial_result, full_result = map(json.loads, output.splitlines())
    assert partial_result["capacity"] == "25%"
    assert full_result["capacity"] == "100%"
    assert partial_result["miss_rate"]["lru"] > full_result["miss_rate"]["lru"] == full_result["miss_rate"]["belady"]


def test_repeated_policy_setting_is_rejected(trace_path):
    assert "'beta' is given twice" in get_cli_error("replay", trace_path, "--expert-policy", "weighted:beta=1,beta=2")
