"""Steps in which the GPU's kernels have the CPU compute misses: those on disk or unpinned, and the CPU's share."""

import json
import random
import shutil
import threading
from unittest import mock

import numpy as np
import pytest

import overspill
from overspill import LLM
from overspill.backends.cpu.expert_service import CpuExpertService
from overspill.backends.cuda.ops import leased_experts
from overspill.builder import cpu_share, engine_builder
from overspill.errors import CorruptStoreError, OverspillError
from overspill.expert_cache.loader import ExpertLoader
from overspill.packed_store.manifest import RECORDS_FILE
from overspill.sizes import MIB
from tests.backends.cpu.test_leased_steps import list_expert_extents
from tests.support import tiny
from tests.support.gpu import (
    assert_same_output,
    assert_slots_are_consistent,
    generate_tokens,
    get_backend,
    load_on_gpu,
    set_expert_tiers,
)

pytestmark = pytest.mark.usefixtures("fast_gpu")
SAMPLING = {"temperature": 20, "seed": 0, "cache": False}  # Varied tokens route to varied experts.
PROMPT = tiny.make_prompt(1)


@pytest.fixture(scope="module")
def cpu_llm(moe_directory):
    with LLM(moe_directory, device="cpu") as llm:
        yield llm


@pytest.fixture
def simulated_gpu(fast_gpu):
    return fast_gpu or pytest.skip("it changes the simulated GPU")


def set_tiers(llm, *tiers):
    llm._engine.call_between_steps(lambda *_: set_expert_tiers(llm, *tiers))


def get_decisions(llm):
    experts = llm.stats()["experts"]
    counts = [tier[name] for tier in (experts, experts["warm"]) for name in ("hits", "misses", "evictions")]
    return counts, llm.expert_layers()


def run_random_workload(moe_directory, cpu_llm, seed):
    rng = random.Random(seed)
    with load_on_gpu(moe_directory, context=64, max_running=3, threads=rng.randint(1, 3)) as llm:
        for _ in range(2):
            set_tiers(llm, rng.choice([0.1, 0.2, 0.5]), rng.choice([0.2, 0.4, 0.7]), rng.choice([0, 2, 7]))
            prompts = [tiny.make_prompt(rng.choice([1, 2, 5]), rng.randrange(99)) for _ in range(rng.randint(1, 3))]
            outputs = generate_tokens(llm, prompts, 2, **SAMPLING), generate_tokens(cpu_llm, prompts, 2, **SAMPLING)
            for actual, expected in zip(*outputs, strict=True):
                assert_same_output(actual, expected)
            assert_slots_are_consistent(llm)
        return get_decisions(llm)


@pytest.mark.parametrize("seed", range(4))
def test_results_and_decisions_do_not_depend_on_timing(moe_directory, cpu_llm, gpu, seed):
    expected = run_random_workload(moe_directory, cpu_llm, seed)
    if gpu:
        gpu.timing_rng = random.Random(seed)
    assert run_random_workload(moe_directory, cpu_llm, seed) == expected


def test_swaps_keep_the_tiers_exclusive(moe_directory, cpu_llm):
    with load_on_gpu(moe_directory, context=64) as llm:
        set_tiers(llm, 0.2, 0.6)
        assert_same_output(*(generate_tokens(engine, PROMPT, 12, **SAMPLING) for engine in (llm, cpu_llm)))
        assert_slots_are_consistent(llm)
        stats = llm.stats()
        layers = llm.expert_layers()
    on_gpu, in_memory = (np.array([layer[name] for layer in layers]) for name in ("on_gpu", "in_memory"))
    assert stats["gpu"]["bytes_down"] > 0
    assert stats["experts"]["warm"]["misses"] > 0
    assert stats["experts"]["warm"]["hits"] + stats["experts"]["warm"]["misses"] >= stats["experts"]["misses"]
    assert (on_gpu & in_memory).sum() < on_gpu.sum() / 2


@pytest.mark.parametrize("share", [2, 4])
def test_cpu_computes_its_share_of_the_misses(moe_directory, cpu_llm, share):
    slot_counts = []
    with load_on_gpu(moe_directory, context=64) as llm:
        set_tiers(llm, 0.1, 1, share)
        slot_bytes = llm._experts.compute_cache.access_stats.size_bytes[0]
        for _ in range(2):
            assert_same_output(*(generate_tokens(engine, PROMPT, 1, **SAMPLING) for engine in (llm, cpu_llm)))
            stats = llm.stats()
            slot_counts.append((stats["experts"]["misses"], stats["gpu"]["bytes_up"] // slot_bytes))
            set_tiers(llm, 0, 1, share)
    miss_count, copy_count = np.diff(slot_counts, axis=0)[0]
    assert miss_count - copy_count == miss_count * share // 8 > 0


@pytest.mark.parametrize("prefetch", [True, False])
def test_cpu_prefetches_from_disk_unless_that_is_disabled(moe_directory, cpu_llm, prefetch):
    with load_on_gpu(moe_directory, context=64, prefetch=prefetch) as llm:
        set_tiers(llm, 0.1, 0.3)
        assert_same_output(*(generate_tokens(engine, PROMPT, 6, **SAMPLING) for engine in (llm, cpu_llm)))
        assert_slots_are_consistent(llm)
        assert (llm.stats()["experts"]["warm"]["prefetch_hits"] > 0) == prefetch


def test_used_experts_in_unpinned_memory_are_promoted_between_steps(moe_directory, cpu_llm, simulated_gpu):
    with load_on_gpu(moe_directory, context=64) as llm:
        generate_tokens(llm, PROMPT, 1)
        simulated_gpu.pinnable_bytes = 0
        set_tiers(llm, 0, 0)
        set_tiers(llm, 0.3, 1)
        miss_counts = []
        for _ in range(3):
            assert_same_output(*(generate_tokens(engine, PROMPT, 1, **SAMPLING) for engine in (llm, cpu_llm)))
            miss_counts.append(llm.stats()["experts"]["misses"])
            assert get_backend(llm)._model.expert_lookup == "service"
        assert_slots_are_consistent(llm)
    assert miss_counts[2] == miss_counts[1]


def test_corrupt_record_fails_only_its_step(moe_directory, cpu_llm, tmp_path):
    overspill.pack(moe_directory, tmp_path / "store")
    records_path = tmp_path / "store" / RECORDS_FILE
    intact_records = records_path.read_bytes()
    with load_on_gpu(tmp_path / "store", context=64) as llm:
        set_tiers(llm, 0.1, 0.2)
        generate_tokens(llm, tiny.make_prompt(1, seed=5), 1)
        with records_path.open("r+b") as file:
            for offset, size_bytes in list_expert_extents(tmp_path / "store", key_file=None):
                file.seek(offset + size_bytes // 2)
                file.write(b"damaged")
        with pytest.raises(CorruptStoreError, match="is damaged"):
            generate_tokens(llm, PROMPT, 3, **SAMPLING)
        with records_path.open("r+b") as file:
            file.write(intact_records)
        assert_slots_are_consistent(llm)
        assert_same_output(*(generate_tokens(engine, PROMPT, 2, **SAMPLING) for engine in (llm, cpu_llm)))


@pytest.fixture
def stalled_store(moe_directory, tmp_path, monkeypatch):
    """A store, and two events. Each read by the CPU's kernels sets the first, and then waits for the second."""
    overspill.pack(moe_directory, tmp_path / "store")
    is_reading = threading.Event()
    may_continue = threading.Event()
    finish_part = ExpertLoader._finish_part

    def stall_and_finish(*arguments):
        is_reading.set()
        assert may_continue.wait(120)
        finish_part(*arguments)

    monkeypatch.setattr(ExpertLoader, "_finish_part", stall_and_finish)
    return tmp_path / "store", is_reading, may_continue


def test_gpu_times_out_if_the_cpu_does_not_reply(stalled_store, cpu_llm, monkeypatch):
    store, _, may_continue = stalled_store
    max_poll_count = leased_experts.MAX_POLL_COUNT
    monkeypatch.setattr(leased_experts, "MAX_POLL_COUNT", 20)
    with load_on_gpu(store, context=64) as llm:
        backend = get_backend(llm)
        monkeypatch.setattr(llm._experts, "rank_victims", lambda: (backend.device.synchronize(), may_continue.set()))
        set_tiers(llm, 0.1, 0.2)
        with pytest.raises(OverspillError, match="timed out"):
            generate_tokens(llm, PROMPT, 1)
        assert_slots_are_consistent(llm)
        monkeypatch.setattr(leased_experts, "MAX_POLL_COUNT", max_poll_count)
        set_tiers(llm, 0.1, 0.2)
        assert_same_output(*(generate_tokens(engine, PROMPT, 2, **SAMPLING) for engine in (llm, cpu_llm)))


def test_cpu_times_out_if_the_gpu_posts_no_request(moe_directory, simulated_gpu, monkeypatch):
    monkeypatch.setattr("overspill.backends.cpu.expert_service._REQUEST_TIMEOUT_S", 0)
    with load_on_gpu(moe_directory, context=64) as llm:
        service = get_backend(llm)._service
        # The simulated GPU has not started, since nothing has waited for it.
        monkeypatch.setattr(llm._experts, "rank_victims", service.thread_pool.synchronize)
        set_tiers(llm, 0.1, 1, 4)
        with pytest.raises(OverspillError, match="timed out"):
            generate_tokens(llm, PROMPT, 1)
        assert_slots_are_consistent(llm)


def test_closing_ends_the_wait_of_the_gpu(stalled_store, monkeypatch):
    store, is_reading, may_continue = stalled_store
    cancel = CpuExpertService.cancel
    monkeypatch.setattr(CpuExpertService, "cancel", lambda service: (cancel(service), may_continue.set()))
    with load_on_gpu(store, context=64) as llm:
        set_tiers(llm, 0.1, 0.2)
        stream = llm.stream(PROMPT, max_tokens=3)
        assert is_reading.wait(120)
    with pytest.raises(OverspillError, match="closed"):
        stream.reply()


@pytest.mark.parametrize(
    ("cpu_gb_s", "link_gb_s", "expected_share"), [(20, 25, 0), (28, 25, 0), (50, 25, 2), (40, 12, 4), (1000, 1, 7)]
)
def test_share_grows_with_the_cpus_advantage_over_the_link(cpu_gb_s, link_gb_s, expected_share):
    assert cpu_share.compute_cpu_share(cpu_gb_s * 1e9, link_gb_s * 1e9) == expected_share


def test_share_is_measured_once_and_then_stored(moe_directory, cpu_llm, kernel_cache, tmp_path, monkeypatch):
    (tmp_path / "kernels").symlink_to(kernel_cache / "kernels")
    measured_rates = []
    monkeypatch.setattr(engine_builder, "load_cpu_share", cpu_share.load_cpu_share)
    monkeypatch.setattr(cpu_share, "compute_cpu_share", lambda *rates: measured_rates.append(rates) or 3)
    for _ in range(2):
        with load_on_gpu(moe_directory, gpu_kib=0, ram_kib=20000, context=64, cache_dir=tmp_path) as llm:
            assert get_backend(llm)._cpu_share == 3
            assert_same_output(*(generate_tokens(engine, PROMPT, 1, **SAMPLING) for engine in (llm, cpu_llm)))
    (rates,) = measured_rates
    assert min(rates) > MIB


@pytest.mark.parametrize(
    "host_fraction", [0.15, 0.9], ids=["host victims are the whole cache", "GPU's experts are copies"]
)
def test_gpu_keeps_admitting_while_some_experts_are_on_disk(moe_directory, host_fraction):
    with load_on_gpu(moe_directory, context=64) as llm:
        set_tiers(llm, 0.2, host_fraction)
        generate_tokens(llm, PROMPT, 1, cache=False)
        eviction_count = llm.stats()["experts"]["evictions"]
        for _ in range(5):
            generate_tokens(llm, tiny.make_prompt(1, seed=3), 1, cache=False)
        assert get_backend(llm)._model.expert_lookup == "service"
        assert llm.stats()["experts"]["evictions"] > eviction_count
        assert_slots_are_consistent(llm)


def test_failure_to_record_a_graph_returns_the_lent_slots(moe_directory, cpu_llm, monkeypatch):
    with load_on_gpu(moe_directory, context=64) as llm:
        set_tiers(llm, 0.2, 0.3)
        llm._experts.set_limits(host_bytes=2 * llm._experts.host_limit_bytes)  # The lease then has free slots.
        with monkeypatch.context() as patch:
            patch.setattr(CpuExpertService, "create_graph_builder", mock.Mock(side_effect=MemoryError))
            with pytest.raises(MemoryError):
                generate_tokens(llm, PROMPT, 1)
        assert_slots_are_consistent(llm)
        assert_same_output(*(generate_tokens(engine, PROMPT, 2, **SAMPLING) for engine in (llm, cpu_llm)))


def test_later_layers_may_route_to_more_experts(moe_directory, tmp_path):
    path = shutil.copytree(moe_directory, tmp_path / "model")
    config = json.loads((path / "config.json").read_text()) | {"num_experts_per_tok": [1, 8, 8]}
    (path / "config.json").write_text(json.dumps(config))
    with load_on_gpu(path, context=64) as llm, LLM(path, device="cpu") as cpu_llm:
        set_tiers(llm, 0.1, 0.75)
        assert_same_output(*(generate_tokens(engine, PROMPT, 2) for engine in (llm, cpu_llm)))
        assert_slots_are_consistent(llm)
