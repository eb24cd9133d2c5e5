"""Steps that run as one CUDA graph: every expert is on the GPU, or kernels admit the misses from pinned RAM."""

import json
from unittest import mock

import numpy as np
import pytest

from overspill import LLM
from overspill.backends.cuda.driver import CudaDevice
from overspill.errors import CheckpointError, OverspillError
from overspill.expert_cache.loader import ExpertLoader
from overspill.sizes import KIB
from tests.support import tiny
from tests.support.gpu import (
    assert_same_output,
    assert_slots_are_consistent,
    generate_tokens,
    get_backend,
    limit_gpu_experts,
    load_on_gpu,
    set_expert_tiers,
)

pytestmark = pytest.mark.usefixtures("fast_gpu")
LAYER_COUNT = tiny.BASE_CONFIG["num_hidden_layers"]
TOP_K = tiny.GRANITE_CONFIG["num_experts_per_tok"]


def get_expert_lookup(llm):
    return get_backend(llm)._model.expert_lookup


@pytest.mark.parametrize(
    ("expert_lookup", "tiers"), [("resident", (1, 1)), ("admission", (0.3, 1)), ("service", (0.2, 0.3, 2))]
)
def test_decode_step_is_one_graph_and_one_wait(moe_directory, gpu, steps, expert_lookup, tiers):
    if not gpu:
        pytest.skip("only the simulated GPU counts calls")
    counts = []
    for step_index in (4, 6):
        steps.callbacks[step_index] = lambda: counts.append(gpu.counts.copy())
    with load_on_gpu(moe_directory, context=64, speculative="off") as llm:
        steps.callbacks[0] = lambda: set_expert_tiers(llm, *tiers)
        generate_tokens(llm, tiny.make_prompt(2), 7)
        assert get_expert_lookup(llm) == expert_lookup
        assert (llm.stats()["experts"]["decode"]["misses"] > 0) == (expert_lookup != "resident")
    increase = counts[1] - counts[0]
    assert increase["graphs"] == 2
    assert increase["compute waits"] == 2
    assert increase["upload waits"] == 0
    assert increase["kernels"] == 0


@pytest.mark.parametrize("expert_count", [24, 1])
def test_admission_gives_the_same_bits_as_a_resident_model(moe_gguf, expert_count):
    """The model has three slot sizes. With one slot, most misses find no victim and are read from pinned RAM."""
    sampling = {"temperature": 20, "seed": 0}  # Varied tokens route to varied experts.
    with load_on_gpu(moe_gguf, context=64) as llm:
        expected = generate_tokens(llm, tiny.make_prompt(1), 6, **sampling)
    with load_on_gpu(moe_gguf, gpu_kib=3000, context=64) as llm:
        limit_gpu_experts(llm, expert_count)
        assert_same_output(generate_tokens(llm, tiny.make_prompt(1), 6, **sampling), expected, tolerance=0)
        assert llm.stats()["experts"]["decode"]["misses"] > 0
        assert_slots_are_consistent(llm)


def test_step_with_more_experts_than_slots_reuses_slots(moe_directory):
    prompts = [tiny.make_prompt(1, seed) for seed in range(3)]
    with (
        load_on_gpu(moe_directory, gpu_kib=2000, max_running=3, context=64) as llm,
        LLM(moe_directory, device="cpu") as cpu_llm,
    ):
        limit_gpu_experts(llm, LAYER_COUNT * TOP_K + 1)
        for actual, expected in zip(generate_tokens(llm, prompts), generate_tokens(cpu_llm, prompts), strict=True):
            assert_same_output(actual, expected)
        stats = llm.stats()["experts"]
        assert get_expert_lookup(llm) == "admission"
        assert stats["decode"]["misses"] > stats["decode"]["steps"] * stats["entries"]
        assert_slots_are_consistent(llm)


def test_admission_keeps_pinned_experts_and_counts_every_access(moe_directory, tmp_path):
    trace_path = tmp_path / "trace.jsonl"
    with load_on_gpu(moe_directory, gpu_kib=2000, context=64, pin="1:0-3", trace=trace_path) as llm:
        limit_gpu_experts(llm, 16)
        generate_tokens(llm, tiny.make_prompt(1), 1)
        stats_before = llm.stats()
        generate_tokens(llm, tiny.make_prompt(1, seed=1), 6)
        stats_after = llm.stats()
        layers = llm.expert_layers()
        slot_bytes = llm._experts.compute_cache.access_stats.size_bytes[0]
    hit_count = stats_after["experts"]["hits"] - stats_before["experts"]["hits"]
    miss_count = stats_after["experts"]["misses"] - stats_before["experts"]["misses"]
    assert hit_count + miss_count == 6 * LAYER_COUNT * TOP_K
    assert stats_after["gpu"]["bytes_up"] - stats_before["gpu"]["bytes_up"] == miss_count * slot_bytes > 0
    assert layers[1]["on_gpu"][:4] == [1] * 4

    trace_records = map(json.loads, trace_path.read_text().splitlines())
    traced_steps = [record["layers"] for record in trace_records if "layers" in record]
    for layer_index, layer in enumerate(layers):
        traced_experts = [expert_id for step in traced_steps for expert_id in step[layer_index]]
        assert np.bincount(traced_experts, minlength=len(layer["uses"])).tolist() == layer["uses"]


def test_cpu_serves_requests_only_while_some_experts_are_only_on_disk(moe_directory):
    with load_on_gpu(moe_directory, gpu_kib=0, ram_kib=0, context=64) as llm:
        min_memory_bytes = llm.stats()["budget_bytes"]
    large_memory_bytes = min_memory_bytes + 20000 * KIB
    outputs = []
    lookups = []
    with load_on_gpu(moe_directory, gpu_kib=2000, ram_kib=20000, context=64) as llm:
        limit_gpu_experts(llm, 14)
        for memory_bytes in (large_memory_bytes, min_memory_bytes + 400 * KIB, large_memory_bytes):
            llm.set_memory(memory_bytes)
            limit_gpu_experts(llm, 14)
            outputs.append(generate_tokens(llm, tiny.make_prompt(2), 3, cache=False))
            lookups.append(get_expert_lookup(llm))
    assert lookups == ["admission", "service", "admission"]
    assert_same_output(outputs[1], outputs[0])
    assert_same_output(outputs[2], outputs[0], tolerance=0)


def test_partly_launched_step_stops_the_engine(moe_directory, monkeypatch):
    launch_kernel = CudaDevice._launch_kernel

    def fail_after_admission(device, launch):
        launch_kernel(device, launch)
        if launch.kernel.function.__name__ == "gated_matvec":
            raise MemoryError

    with load_on_gpu(moe_directory, gpu_kib=2000, context=64) as llm:
        limit_gpu_experts(llm, 14)
        monkeypatch.setattr(CudaDevice, "_launch_kernel", fail_after_admission)
        with pytest.raises(OverspillError, match="only partly launched"):
            generate_tokens(llm, tiny.make_prompt(1), 1)
        assert "restart the process" in llm.failure


def test_unreadable_expert_fails_no_step_that_does_not_route_to_it(moe_directory, monkeypatch):
    with LLM(moe_directory, device="cpu") as cpu_llm:
        expected = generate_tokens(cpu_llm, tiny.make_prompt(1), 2)
        unused_expert_index = cpu_llm.expert_layers()[0]["uses"].index(0)
    start_load = ExpertLoader.start_load
    failed_load = mock.Mock(wait=mock.Mock(side_effect=CheckpointError("unreadable")))

    def start_load_or_fail(loader, expert_index, *arguments):
        return failed_load if expert_index == unused_expert_index else start_load(loader, expert_index, *arguments)

    monkeypatch.setattr(ExpertLoader, "start_load", start_load_or_fail)
    with load_on_gpu(moe_directory, gpu_kib=2000, context=64) as llm:
        assert_same_output(generate_tokens(llm, tiny.make_prompt(1), 2), expected)
    assert failed_load.wait.called


def test_decode_launches_twelve_kernels_for_each_layer(moe_gguf, gpu, steps):
    if not gpu:
        pytest.skip("only the simulated GPU counts calls")
    with load_on_gpu(moe_gguf, context=64) as llm:
        steps.callbacks[0] = lambda: set_expert_tiers(llm, 0.3, 1, 2)
        generate_tokens(llm, tiny.make_prompt(1), 1, temperature=0)
    assert gpu.counts["gated_matvec"] == 2 * LAYER_COUNT
    assert gpu.counts["store_kv"] == 0
    # This model's heads are too narrow for `merge_splits` to encode them, which takes one more launch.
    assert gpu.counts["encode_inputs"] <= LAYER_COUNT
    other_count = gpu.counts["copy_rows"] + gpu.counts["encode_inputs"] + 4  # Embedding, first norm, head and sampling.
    assert gpu.counts["kernels"] - other_count == 12 * LAYER_COUNT
