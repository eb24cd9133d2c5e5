"""Decode in a real engine whose cache is too small, where kernels admit, read and prefetch the experts."""

import json
import random
import shutil
import threading
import time

import pytest

import overspill
from overspill import LLM, OverspillError
from overspill.backends.cpu.expert_launcher import ExpertLauncher
from overspill.backends.cpu.expert_reader import CpuExpertReader
from overspill.backends.cpu.thread_pool import ThreadPool
from overspill.errors import CheckpointError, CorruptStoreError
from overspill.expert_cache.simulator import simulate_miss_rates
from overspill.expert_cache.trace import read_trace
from overspill.packed_store.manifest import RECORDS_FILE
from overspill.platform import AioQueue, UncachedFile
from tests.packed_store.helpers import list_expert_extents
from tests.support import tiny

pytestmark = pytest.mark.usefixtures("small_slabs")
PROMPT = [5]  # One token, so that there is no prefill.
SAMPLING = {"max_tokens": 40, "temperature": 3.0, "seed": 0}
CACHED_EXPERTS = 20  # Of 36.


@pytest.fixture(scope="module")
def expected_output(moe_directory):
    with LLM(moe_directory, threads=1) as llm:
        return tiny.generate_uncached(llm, PROMPT, **SAMPLING)


@pytest.fixture(autouse=True)
def forbid_host_lookup(monkeypatch):
    monkeypatch.setattr(ExpertLauncher, "run", lambda *arguments: pytest.fail("a step returned to Python at a layer"))


@pytest.fixture
def reader_threads(monkeypatch):
    monkeypatch.setattr(AioQueue, "try_open", lambda: None)


def load_with_small_cache(path, **options):
    """The limit is set before the first step, and after the preload that a sufficient budget starts."""
    llm = LLM(path, memory="1GiB", **options)
    experts = llm._experts

    def set_limit(_):
        for expert_index in range(len(experts.compute_cache.slot_table)):
            experts.compute_cache.discard_expert(expert_index)
        experts.set_limits(compute_bytes=CACHED_EXPERTS * experts.compute_cache.access_stats.size_bytes.item(0))
        experts.evict_until_fits()

    llm._engine.call_between_steps(set_limit)
    return llm


def get_decisions(llm):
    stats = llm.stats()["experts"]
    counts = {name: stats[name] for name in ("hits", "misses", "evictions", "prefetches", "prefetch_hits")}
    return counts, llm.expert_layers()


def test_step_is_one_submission_and_needs_python_for_no_whole_read(moe_directory, expected_output, monkeypatch):
    submissions = []
    byte_counts = []
    submit = ThreadPool.submit
    finish_part = CpuExpertReader._finish_part
    monkeypatch.setattr(ThreadPool, "submit", lambda *arguments: submissions.append(1) or submit(*arguments))
    monkeypatch.setattr(
        CpuExpertReader, "_finish_part", lambda *arguments: byte_counts.append(arguments[-1]) or finish_part(*arguments)
    )
    with load_with_small_cache(moe_directory) as llm:
        assert tiny.generate_uncached(llm, PROMPT, **SAMPLING) == expected_output
        stats = llm.stats()["experts"]
    assert len(submissions) == SAMPLING["max_tokens"]
    assert len(byte_counts) < stats["misses"] / 10  # Only a read that passes the end of the file is short.
    assert stats["evictions"] > 50
    assert 0 < stats["prefetch_hits"] < stats["prefetches"]


@pytest.mark.parametrize("thread_count", [2, 7])
def test_output_and_decisions_are_independent_of_threads_and_read_timing(
    moe_directory, expected_output, monkeypatch, thread_count
):
    with load_with_small_cache(moe_directory, threads=1) as llm:
        tiny.generate_uncached(llm, PROMPT, **SAMPLING)
        expected_decisions = get_decisions(llm)
    with load_with_small_cache(moe_directory, threads=thread_count) as llm:
        assert tiny.generate_uncached(llm, PROMPT, **SAMPLING) == expected_output
        assert get_decisions(llm) == expected_decisions

    rng = random.Random(thread_count)
    read_into = UncachedFile.read_into

    def read_late_and_short(file, target, offset):
        time.sleep(rng.choice([0, 0, 0.002]))
        return min(read_into(file, target, offset), rng.choice([8192, 1 << 30]))

    monkeypatch.setattr(AioQueue, "try_open", lambda: None)
    monkeypatch.setattr(UncachedFile, "read_into", read_late_and_short)
    with load_with_small_cache(moe_directory, threads=thread_count) as llm:
        assert tiny.generate_uncached(llm, PROMPT, **SAMPLING) == expected_output
        assert get_decisions(llm) == expected_decisions


def test_batch_gives_each_request_its_own_output(moe_directory):
    prompts = [[token_id] for token_id in range(5, 13)]
    with load_with_small_cache(moe_directory, threads=1) as llm:
        expected = [tiny.generate_uncached(llm, prompt, **SAMPLING) for prompt in prompts]
    with load_with_small_cache(moe_directory, threads=3) as llm:
        replies = llm.generate(prompts, ignore_eos=True, **SAMPLING)
    assert list(map(tiny.get_tokens_and_logprobs, replies)) == expected


@pytest.mark.parametrize("policy", ["next-use", "lfu"])
def test_replay_misses_exactly_as_the_engine_did(moe_directory, tmp_path, policy):
    trace_path = tmp_path / "trace"
    with load_with_small_cache(moe_directory, trace=trace_path, prefetch=False, expert_policy=policy) as llm:
        tiny.generate_uncached(llm, PROMPT, **SAMPLING)
        stats = llm.stats()["experts"]
    capacity_bytes = stats["entries"] * json.loads(trace_path.read_text().splitlines()[0])["sizes"][0]
    expected = stats["misses"] / (stats["hits"] + stats["misses"])
    assert simulate_miss_rates(read_trace(trace_path), policy, [capacity_bytes]) == [expected]


@pytest.mark.usefixtures("reader_threads")
def test_read_error_fails_the_request_but_not_the_engine(moe_directory, expected_output, monkeypatch):
    def raise_io_error(*arguments):
        raise OSError(5, "Input/output error")

    with load_with_small_cache(moe_directory, threads=3) as llm:
        with monkeypatch.context() as patch:
            patch.setattr(UncachedFile, "read_into", raise_io_error)
            with pytest.raises(CheckpointError, match=r"cannot read .*Input/output error"):
                llm.generate(PROMPT)
        assert llm.stats()["experts"]["entries"] == 0
        assert tiny.generate_uncached(llm, PROMPT, **SAMPLING) == expected_output


def test_write_to_the_checkpoint_fails_the_step_and_caches_nothing(moe_directory, tmp_path):
    directory = shutil.copytree(moe_directory, tmp_path / "model")
    with load_with_small_cache(directory) as llm:
        with (directory / "model.safetensors").open("r+b") as file:
            file.write(bytes(8))
        with pytest.raises(CheckpointError, match="changed while it was in use"):
            llm.generate(PROMPT, max_tokens=1)
        assert llm.stats()["experts"]["entries"] == 0


@pytest.mark.usefixtures("reader_threads")
def test_close_interrupts_a_step_that_waits_for_the_disk(moe_directory, monkeypatch):
    is_reading = threading.Event()
    read_into = UncachedFile.read_into

    def read_slowly(*arguments):
        is_reading.set()
        time.sleep(0.2)
        return read_into(*arguments)

    with load_with_small_cache(moe_directory, threads=3) as llm:
        monkeypatch.setattr(UncachedFile, "read_into", read_slowly)
        stream = llm.stream(PROMPT)
        assert is_reading.wait(30)
    with pytest.raises(OverspillError, match="closed"):
        stream.reply()


@pytest.mark.parametrize("uses_aio", [True, False])
@pytest.mark.parametrize("is_encrypted", [False, True])
def test_store_records_are_verified_before_use(
    moe_directory, expected_output, tmp_path, monkeypatch, is_encrypted, uses_aio
):
    if not uses_aio:
        monkeypatch.setattr(AioQueue, "try_open", lambda: None)
    overspill.keygen(tmp_path / "key")
    options = {"key_file": tmp_path / "key" if is_encrypted else None}
    store = tmp_path / "store"
    overspill.pack(moe_directory, store, **options)
    extents = list_expert_extents(store, **options)
    with load_with_small_cache(store, threads=3, **options) as llm:
        assert tiny.generate_uncached(llm, PROMPT, **SAMPLING) == expected_output
        with (store / RECORDS_FILE).open("r+b") as file:
            for offset, size_bytes in extents:
                file.seek(offset + size_bytes // 2)
                file.write(b"damaged")
        with pytest.raises(CorruptStoreError, match="is damaged"):
            tiny.generate_uncached(llm, PROMPT, **SAMPLING)
