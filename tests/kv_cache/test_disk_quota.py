"""`--disk` bounds persistent pages, temporary pages and offloaded KV together, for all processes."""

import shutil
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest

from overspill import LLM
from overspill.errors import ContextError, StorageError
from overspill.platform import UncachedFile
from overspill.sizes import GIB, KIB, MIB
from overspill.storage import disk_quota
from tests.kv_cache.conftest import LONG_CONTEXT_TOKENS
from tests.support.tiny import make_prompt

pytestmark = pytest.mark.usefixtures("small_slabs")
KV_MEMORY_BYTES = 160 * KIB
PAGE_BYTES = 3 * 64 * 128  # Of the tiny Granite: layers, tokens in a block, and bytes in a token.
IDLE_SCRIPT = """
import sys
from pathlib import Path
from overspill.kv_cache.prefix.storage_config import create_temporary_storage
page_store = create_temporary_storage(Path(sys.argv[1]), "1MiB").page_store
for index in range(200):
    page_store.write_page(str(index), bytes(32), [memoryview(bytes(8000))], float("inf"))
print(flush=True)
sys.stdin.read()
"""


def get_page_bytes(cache_dir):
    return sum(path.stat().st_size for path in cache_dir.glob("kv/*/*.kv"))


def get_used_bytes(cache_dir):
    return get_page_bytes(cache_dir) + sum(int(path.read_text() or 0) for path in cache_dir.glob("swap/*.claim"))


def persist_prompt(model, cache_dir, token_count, seed=0, **options):
    with LLM(model, cache_dir=cache_dir, persist=True, **options) as llm:
        return llm.generate(make_prompt(token_count, seed), max_tokens=1)


def set_free_bytes(monkeypatch, cache_dir, free_bytes):
    usage = shutil.disk_usage(cache_dir)._replace(free=free_bytes)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)


@contextmanager
def start_idle_process(cache_dir):
    """Start a process whose temporary pages fill a quota of 1 MiB."""
    command = [sys.executable, "-c", IDLE_SCRIPT, cache_dir]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline()
            assert get_used_bytes(cache_dir) > 0.99 * MIB
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize("persist", [True, False])
def test_quota_bounds_persistent_pages_and_offload_together(long_model, cache_dir, monkeypatch, caplog, persist):
    persist_prompt(long_model, cache_dir, 2500, disk=MIB)
    assert get_page_bytes(cache_dir) > 0.8 * MIB
    used_bytes = []
    original_write = UncachedFile.write

    def measure_and_write(*arguments):
        used_bytes.append(get_used_bytes(cache_dir))
        original_write(*arguments)

    monkeypatch.setattr(UncachedFile, "write", measure_and_write)
    with LLM(long_model, cache_dir=cache_dir, disk=MIB, persist=persist, kv_memory=KV_MEMORY_BYTES) as llm:
        assert len(llm.generate(make_prompt(llm.context - 9, 1), max_tokens=8, ignore_eos=True).token_ids) == 8
    assert 0.8 * MIB < max(used_bytes) <= MIB
    assert caplog.text.count("to make room for offloaded KV") == 1


def test_offload_reclaims_the_temporary_pages_of_an_idle_process(long_model, cache_dir):
    with (
        start_idle_process(cache_dir),
        LLM(long_model, cache_dir=cache_dir, disk=MIB, kv_memory=KV_MEMORY_BYTES) as llm,
    ):
        assert len(llm.generate(make_prompt(llm.context - 9), max_tokens=8, ignore_eos=True).token_ids) == 8
        assert get_used_bytes(cache_dir) <= MIB


def test_persist_reclaims_the_temporary_pages_of_an_idle_process(long_model, cache_dir):
    with start_idle_process(cache_dir):
        persist_prompt(long_model, cache_dir, 700, disk=MIB)
        assert get_used_bytes(cache_dir) <= MIB
        assert persist_prompt(long_model, cache_dir, 700, disk=MIB).cached_tokens == 640


def test_suspended_process_causes_an_error_without_a_path(long_model, cache_dir, monkeypatch):
    monkeypatch.setattr(disk_quota, "RECLAIM_TIMEOUT_S", 0.05)
    with start_idle_process(cache_dir) as process:
        psutil.Process(process.pid).suspend()
        llm = LLM(long_model, cache_dir=cache_dir, disk=MIB, kv_memory=KV_MEMORY_BYTES)
        with llm, pytest.raises(StorageError, match="no space for KV") as error:
            llm.generate(make_prompt(1000))
    assert str(cache_dir) not in str(error.value)


def test_offload_write_error_has_no_path(long_model, cache_dir, monkeypatch):
    def raise_io_error(*_):
        raise OSError(5, "Input/output error")

    monkeypatch.setattr(UncachedFile, "write", raise_io_error)
    with LLM(long_model, cache_dir=cache_dir, kv_offload="layer") as llm, pytest.raises(StorageError) as error:
        llm.generate(make_prompt(200))
    assert "Input/output error" in str(error.value)
    assert str(cache_dir) not in str(error.value)


def test_low_free_space_keeps_stored_pages_and_warns(long_model, cache_dir, monkeypatch, caplog):
    persist_prompt(long_model, cache_dir, 700)
    stored_bytes = get_page_bytes(cache_dir)
    set_free_bytes(monkeypatch, cache_dir, 100 * KIB)
    persist_prompt(long_model, cache_dir, 700, seed=1)
    assert get_page_bytes(cache_dir) == stored_bytes
    assert caplog.text.count("--persist cannot store") == 1
    assert "100 KiB free" in caplog.text
    assert persist_prompt(long_model, cache_dir, 700).cached_tokens == 640


def test_smaller_quota_reports_the_pages_that_it_removes(long_model, cache_dir, caplog):
    persist_prompt(long_model, cache_dir, 700)
    assert not caplog.text
    LLM(long_model, cache_dir=cache_dir, persist=True, disk=4 * PAGE_BYTES).close()
    assert "to fit --disk 96 KiB" in caplog.text


@pytest.mark.parametrize(
    ("free_bytes", "disk", "equivalent_disk"), [(GIB // 2, None, 0), (GIB + MIB, None, MIB), (MIB, GIB, MIB)]
)
def test_context_counts_only_the_free_space(
    long_model, cache_dir, monkeypatch, caplog, free_bytes, disk, equivalent_disk
):
    with LLM(long_model, cache_dir=cache_dir, kv_memory=KV_MEMORY_BYTES, disk=equivalent_disk) as llm:
        expected_context = llm.context
    set_free_bytes(monkeypatch, cache_dir, free_bytes)
    with LLM(long_model, cache_dir=cache_dir, kv_memory=KV_MEMORY_BYTES, disk=disk) as llm:
        assert llm.context == expected_context < LONG_CONTEXT_TOKENS
        assert caplog.text.count(f"The context is {expected_context} tokens") == 1
        assert len(llm.generate(make_prompt(llm.context - 9), max_tokens=8, ignore_eos=True).token_ids) == 8
        with pytest.raises(ContextError):
            llm.generate(make_prompt(llm.context))
