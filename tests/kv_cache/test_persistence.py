"""KV pages on disk: their confidentiality, what counts as a hit after a restart, and the disk quota."""

import math
import os
import shutil
import subprocess
import sys
import time
from contextlib import closing, nullcontext
from pathlib import Path
from unittest import mock

import psutil
import pytest
from filelock import FileLock

from overspill import LLM, platform
from overspill.errors import InputError
from overspill.kv_cache.prefix.directory_backend import remove_all_pages
from overspill.kv_cache.prefix.page_store import EncryptedPageStore
from overspill.kv_cache.prefix.ring_file_backend import RingFileBackend
from overspill.kv_cache.prefix.storage_config import create_temporary_storage
from overspill.kv_cache.transfer import view_blocks
from overspill.sizes import GIB, MIB
from overspill.storage import disk_quota
from tests.support.cli import run_cli
from tests.support.tiny import generate_uncached, get_tokens_and_logprobs, make_prompt

PAGE_BYTES = 3 * 64 * 128  # Of the tiny Granite: layers, tokens in a block, and bytes in a token.
PROMPT = make_prompt(300)
# It evicts pages for ever, and prints a line after each request once it has evicted enough to fill its quota.
EVICTING_SCRIPT = """
import random, sys
from overspill import LLM
model, cache_dir, disk, persist = sys.argv[1:]
with LLM(model, cache_dir=cache_dir, disk=disk, persist=persist == "True", kv_memory="2MiB", recovery="swap") as llm:
    while True:
        llm.generate(random.choices(range(1, 200), k=500), max_tokens=1)
        if llm.stats()["kv"]["evictions"] > 60:
            print(flush=True)
"""


def generate_with_persist(model, cache_dir, tenant="", **options):
    """Load `model` with `persist=True`, generate from `PROMPT`, and close it."""
    with LLM(model, cache_dir=cache_dir, persist=True, **options) as llm:
        return llm.generate(PROMPT, max_tokens=5, ignore_eos=True, tenant=tenant)


def list_page_files(cache_dir):
    return [path for path in cache_dir.glob("kv/*/*") if path.is_file()]


def read_page_files(cache_dir):
    return {path: path.read_bytes() for path in list_page_files(cache_dir)}


def get_page_bytes(cache_dir):
    return sum(path.stat().st_size for path in list_page_files(cache_dir))


def get_unnamed_swap_bytes(process_id):
    """Return the size of a process's open files in the swap directory that have no name."""
    size_bytes = 0
    for descriptor_path in Path(f"/proc/{process_id}/fd").iterdir():
        target = str(descriptor_path.readlink()) if descriptor_path.is_symlink() else ""
        if "/swap/" in target and target.endswith("(deleted)"):
            size_bytes += descriptor_path.stat().st_size
    return size_bytes


def test_prefix_survives_a_restart_and_is_not_rewritten(state_variant, cache_dir):
    directory, _ = state_variant
    first_reply = generate_with_persist(directory, cache_dir)
    first_files = read_page_files(cache_dir)
    second_reply = generate_with_persist(directory, cache_dir)
    assert first_reply.cached_tokens == 0
    assert second_reply.cached_tokens >= 256
    assert get_tokens_and_logprobs(second_reply) == get_tokens_and_logprobs(first_reply)
    assert read_page_files(cache_dir) == first_files


def test_pages_are_encrypted_and_all_files_are_private(moe_gguf, cache_dir):
    with LLM(moe_gguf, cache_dir=cache_dir, persist=True) as llm:
        llm.generate(make_prompt(200), max_tokens=1)
        plaintext_samples = [
            bytes(block[:16])
            for entry in llm._kv.prefix_cache.entries.values()
            for block in view_blocks(llm._kv.pool.get_ranges(entry.block_ids))
        ]
    stored_data = b"".join(read_page_files(cache_dir).values())
    assert len(stored_data) > 4 * PAGE_BYTES
    assert not any(sample in stored_data for sample in plaintext_samples)
    key_file = Path(os.environ["XDG_CONFIG_HOME"], "overspill", "key")
    for path in (key_file, cache_dir / "kv", *list_page_files(cache_dir)):
        assert path.stat().st_mode & 0o077 == 0


def test_other_key_tenant_or_numerics_gets_no_hit(moe_gguf, cache_dir, tmp_path, monkeypatch):
    key_file = tmp_path / "key"
    generate_with_persist(moe_gguf, cache_dir, key_file=key_file)
    assert generate_with_persist(moe_gguf, cache_dir, key_file=tmp_path / "other_key").cached_tokens == 0
    assert generate_with_persist(moe_gguf, cache_dir, tenant="b", key_file=key_file).cached_tokens == 0

    reencoded_key_file = tmp_path / "reencoded_key"
    reencoded_key_file.write_text(key_file.read_text().upper(), "utf-8-sig", newline="\r\n")
    assert generate_with_persist(moe_gguf, cache_dir, key_file=reencoded_key_file).cached_tokens == 256

    monkeypatch.setattr("numpy.__version__", "0")
    assert generate_with_persist(moe_gguf, cache_dir, key_file=key_file).cached_tokens == 0


def test_invalid_key_file_is_rejected_and_not_modified(moe_gguf, cache_dir, tmp_path):
    text_file = tmp_path / "notes"
    text_file.write_text("my password")
    for key_file, message in ((text_file, "64 hex"), (tmp_path, "cannot use"), (cache_dir / "kv" / "key", "beside")):
        with pytest.raises(InputError, match=message):
            generate_with_persist(moe_gguf, cache_dir, key_file=key_file)
    assert text_file.read_text() == "my password"


def test_changed_config_or_weights_at_the_same_path_get_no_hit(moe_directory, cache_dir, tmp_path):
    model = shutil.copytree(moe_directory, tmp_path / "model")
    generate_with_persist(model, cache_dir)
    config_file = model / "config.json"
    config_file.write_text(config_file.read_text().replace('"residual_multiplier": 0.6', '"residual_multiplier": 0.5'))
    assert generate_with_persist(model, cache_dir).cached_tokens == 0

    weights_file = model / "model.safetensors"
    original_status = weights_file.stat()
    weights_file.write_bytes(weights_file.read_bytes()[:-4] + bytes(4))
    os.utime(weights_file, ns=(original_status.st_atime_ns, original_status.st_mtime_ns))
    assert generate_with_persist(model, cache_dir).cached_tokens == 0


@pytest.mark.parametrize("corruption", ["bit_flip", "truncated", "empty", "other_page", "version"])
def test_corrupt_page_is_a_miss_and_is_replaced(moe_gguf, cache_dir, corruption):
    first_reply = generate_with_persist(moe_gguf, cache_dir)
    # The start of a prefix is its most recently used page.
    _, _, third_page, _, first_page = sorted(list_page_files(cache_dir), key=lambda path: path.stat().st_mtime_ns)
    data = third_page.read_bytes()
    corrupt_data = {
        "bit_flip": data[:999] + bytes([data[999] ^ 1]) + data[1000:],
        "truncated": data[:-1],
        "empty": b"",
        "other_page": first_page.read_bytes(),
        "version": data[:4] + b"\2" + data[5:],
    }
    third_page.write_bytes(corrupt_data[corruption])
    second_reply = generate_with_persist(moe_gguf, cache_dir)
    assert second_reply.cached_tokens == 128
    assert get_tokens_and_logprobs(second_reply) == get_tokens_and_logprobs(first_reply)
    assert generate_with_persist(moe_gguf, cache_dir).cached_tokens == 256


def test_quota_covers_all_models_and_keeps_the_start_of_the_latest_prefix(moe_gguf, moe_directory, cache_dir):
    quota_bytes = int(3.5 * PAGE_BYTES)
    for model in (moe_gguf, moe_directory):
        generate_with_persist(model, cache_dir, disk=quota_bytes)
        assert 0 < get_page_bytes(cache_dir) <= quota_bytes
    assert generate_with_persist(moe_directory, cache_dir, disk=quota_bytes).cached_tokens == 192
    assert generate_with_persist(moe_directory, cache_dir, disk=PAGE_BYTES // 2).cached_tokens == 0
    assert not list_page_files(cache_dir)


def test_full_drive_stores_no_pages_and_fails_no_request(moe_gguf, reference_llm, cache_dir, monkeypatch):
    usage = shutil.disk_usage(cache_dir)._replace(free=GIB // 2)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    reply = generate_with_persist(moe_gguf, cache_dir)
    assert get_tokens_and_logprobs(reply) == generate_uncached(reference_llm, PROMPT, 5)
    assert not list_page_files(cache_dir)


def test_ram_backed_directory_gets_no_pages_by_default(cache_dir, monkeypatch):
    assert create_temporary_storage(cache_dir, disk=None).page_store is not None
    mount = psutil.disk_partitions(all=True)[0]._replace(mountpoint=str(cache_dir.parent), fstype="tmpfs")
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: [mount])
    assert platform.is_ram_backed(cache_dir)
    assert create_temporary_storage(cache_dir, disk=None).page_store is None


@pytest.mark.parametrize("persist", [True, False])
def test_quota_holds_for_two_processes_and_after_they_are_killed(moe_gguf, cache_dir, persist):
    quota_bytes = 20 * PAGE_BYTES
    command = [sys.executable, "-c", EVICTING_SCRIPT, moe_gguf, cache_dir, str(quota_bytes), str(persist)]
    for _ in range(2):
        children = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(2)]
        try:
            assert all(child.stdout.readline() for child in children)
            for child in children:
                psutil.Process(child.pid).suspend()
            time.sleep(0.1)
            used_bytes = get_page_bytes(cache_dir) + sum(get_unnamed_swap_bytes(child.pid) for child in children)
            assert quota_bytes / 2 < used_bytes <= quota_bytes
        finally:
            for child in children:
                child.kill()
                child.communicate()
    if not persist:
        assert sum(path.stat().st_size for path in cache_dir.glob("swap/*")) < 100


def test_cli_persists_lists_and_clears_pages(moe_gguf, cache_dir):
    run_arguments = ["run", moe_gguf, "ab " * 100, "--max-tokens", 2, "--persist", "--cache-dir", cache_dir]
    assert "192 cached" not in run_cli(*run_arguments).stderr
    assert "192 cached" in run_cli(*run_arguments).stderr
    (line,) = run_cli("cache", "list", "--cache-dir", cache_dir).stdout.splitlines()
    assert line.startswith("moe.gguf-")
    assert "96 KiB\t4 pages" in line
    assert "Removed 96 KiB" in run_cli("cache", "clear", "--cache-dir", cache_dir).stderr
    assert not list_page_files(cache_dir)
    assert run_cli("cache", "list", "--cache-dir", cache_dir).stdout == ""


def test_unrelated_files_in_the_page_directory_are_not_removed(moe_gguf, cache_dir):
    (cache_dir / "kv" / "screens").mkdir(parents=True)
    user_files = [cache_dir / "kv" / name for name in ("screens/main.kv", "screens/film.part", "used", "lock")]
    for path in user_files:
        path.write_text("mine")
    generate_with_persist(moe_gguf, cache_dir, disk=2 * PAGE_BYTES)
    remove_all_pages(cache_dir)
    assert [path.read_text() for path in user_files] == ["mine"] * 4
    assert len(list_page_files(cache_dir)) == 2


def test_load_that_fails_to_start_leaves_no_entry(moe_gguf, cache_dir, monkeypatch):
    first_reply = generate_with_persist(moe_gguf, cache_dir)
    with LLM(moe_gguf, cache_dir=cache_dir, persist=True) as llm:
        with monkeypatch.context() as patch:
            patch.setattr(EncryptedPageStore, "read_page", mock.Mock(side_effect=MemoryError))
            with pytest.raises(MemoryError):
                llm.generate(PROMPT)
        llm._kv.page_store._read_executor.close()  # Python does this when the main thread exits.
        second_reply = llm.generate(PROMPT, max_tokens=5, ignore_eos=True)
    assert second_reply.cached_tokens == 256
    assert get_tokens_and_logprobs(second_reply) == get_tokens_and_logprobs(first_reply)


def test_failed_reservation_or_held_lock_delays_no_later_write(tmp_path, monkeypatch):
    lock_path = tmp_path / "swap" / "overspill.lock"
    lock_timeouts_s = []

    class RecordingFileLock(FileLock):
        def acquire(self, timeout=None, *arguments, **options):
            if Path(self.lock_file) == lock_path:
                lock_timeouts_s.append(timeout)
            return super().acquire(timeout, *arguments, **options)

    monkeypatch.setattr(disk_quota, "FileLock", RecordingFileLock)
    monkeypatch.setattr(disk_quota, "LOCK_TIMEOUT_S", 0.01)
    failing_reservation = mock.patch.object(disk_quota._ReservationFiles, "write_size_bytes", side_effect=OSError)
    conditions = [failing_reservation, FileLock(lock_path), nullcontext()]
    with closing(EncryptedPageStore(RingFileBackend(disk_quota.DiskQuota(tmp_path, MIB)))) as page_store:
        for condition in conditions:
            with condition:
                for _ in range(2):
                    page_store.write_page("page", bytes(32), [memoryview(bytes(99))], math.inf)
        assert page_store.write_stats.failure_count == 4
        assert "page" in page_store.backend
        # After one timeout, the lock is only polled until it has been acquired again.
        assert lock_timeouts_s == [0.01, 0.01, 0.01, 0, 0, 0.01]
