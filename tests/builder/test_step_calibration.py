"""The calibration runs at a model's first start, within its budget, and later starts reuse it."""

import json

import pytest

from overspill import LLM
from overspill.builder.step_calibration import StepCalibrator
from tests.support import tiny
from tests.support.gpu import assert_same_output, generate_tokens, load_on_gpu
from tests.support.kv_leaks import assert_no_kv_leaks
from tests.support.speculation import MEASURE_CALIBRATION

pytestmark = pytest.mark.usefixtures("small_slabs")
PROMPT = tiny.make_prompt(9)


@pytest.fixture(autouse=True)
def cache_dir(monkeypatch, tmp_path, kernel_cache):
    monkeypatch.setattr(StepCalibrator, "load_calibration", MEASURE_CALIBRATION)
    (tmp_path / "kernels").symlink_to(kernel_cache / "kernels")
    return tmp_path


def read_calibration(cache_dir):
    (path,) = (cache_dir / "speculation").iterdir()
    return path, json.loads(path.read_text())


def test_calibration_in_the_smallest_budget_leaks_no_memory_and_changes_no_counters(state_variant, cache_dir):
    directory, reference_llm = state_variant
    llm = tiny.load_with_min_memory(directory, cache_dir=cache_dir, context=64)
    stats = llm.stats()
    assert (stats["engine"]["steps"], stats["experts"]["misses"], stats["kv"]["peak_bytes"]) == (0, 0, 0)
    assert tiny.generate_uncached(llm, PROMPT) == tiny.generate_uncached(reference_llm, PROMPT)
    assert_no_kv_leaks(llm)
    _, calibration = read_calibration(cache_dir)
    assert calibration["token_counts"][:2] == [1, 2]


def test_later_starts_reuse_the_calibration_unless_it_is_damaged(moe_gguf, cache_dir):
    LLM(moe_gguf, device="cpu", cache_dir=cache_dir).close()
    path, first = read_calibration(cache_dir)
    LLM(moe_gguf, device="cpu", cache_dir=cache_dir).close()
    assert read_calibration(cache_dir) == (path, first)
    for damaged in ("", "[]", json.dumps(first | {"durations_s": [0]}), json.dumps(first | {"disk_s_per_byte": "x"})):
        path.write_text(damaged)
        LLM(moe_gguf, device="cpu", cache_dir=cache_dir).close()
        assert path.read_text() != damaged


@pytest.mark.parametrize(("factor", "is_replaced"), [(1.5, False), (3, True), (1 / 3, True)])
def test_disks_rate_is_replaced_only_if_it_has_changed_much(moe_gguf, cache_dir, monkeypatch, factor, is_replaced):
    calibrations = []
    for disk_s_per_byte in (1e-9, factor * 1e-9):
        monkeypatch.setattr(StepCalibrator, "_measure_disk", lambda _, rate=disk_s_per_byte: rate)
        tiny.load_with_min_memory(moe_gguf, cache_dir=cache_dir).close()
        calibrations.append(read_calibration(cache_dir)[1])
    assert calibrations[1] == calibrations[0] | ({"disk_s_per_byte": factor * 1e-9} if is_replaced else {})


def test_nothing_is_measured_without_speculation(moe_gguf, cache_dir):
    LLM(moe_gguf, device="cpu", cache_dir=cache_dir, speculative="off").close()
    assert not (cache_dir / "speculation").exists()


@pytest.mark.usefixtures("fast_gpu")
def test_calibration_on_a_gpu_measures_the_link(moe_gguf, reference_llm, cache_dir):
    with load_on_gpu(moe_gguf, gpu_kib=0, ram_kib=0, cache_dir=cache_dir) as llm:
        assert_same_output(generate_tokens(llm, PROMPT), generate_tokens(reference_llm, PROMPT))
    assert read_calibration(cache_dir)[1]["link_s_per_byte"] > 0
