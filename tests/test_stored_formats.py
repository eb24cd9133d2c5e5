"""Files that a released version wrote must keep opening.

tests/data/657b0e9 was written by that commit, from a random one-layer Granite: two stores with one updated expert each,
the KV pages of one prompt, and that prompt's trace. Never regenerate it. Add a directory for a new format version.
"""

import hashlib
import json
import shutil
import struct
from pathlib import Path

import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

import overspill
from overspill import LLM
from overspill.kv_cache.prefix.directory_backend import DirectoryBackend
from overspill.kv_cache.prefix.page_store import EncryptedPageStore
from overspill.storage.disk_quota import DiskQuota
from tests.support.cli import run_cli as run_command

RELEASE_DIRECTORY = Path(__file__).parent / "data" / "657b0e9"
EXPECTED = json.loads((RELEASE_DIRECTORY / "expected.json").read_text())


@pytest.fixture
def release_files(tmp_path):
    directory = shutil.copytree(RELEASE_DIRECTORY, tmp_path / "release")
    (directory / "test_only.key").chmod(0o600)
    return directory


def read_page(cache_directory, block_hash, cipher_key, buffer_sizes):
    """Return a persisted page's plaintext, as the engine reads it."""
    (model_directory,) = (path for path in (cache_directory / "kv").iterdir() if path.is_dir())
    buffers = [memoryview(bytearray(size)) for size in buffer_sizes]
    page_store = EncryptedPageStore(DirectoryBackend(DiskQuota(cache_directory, 1 << 24), model_directory.name))
    try:
        page_store.read_page(block_hash, cipher_key, buffers).wait()
    finally:
        page_store.close()
    return b"".join(buffers)


@pytest.mark.parametrize("store_name", ["plain_store", "encrypted_store"])
def test_format_1_store_generates_exports_and_updates(release_files, tmp_path, store_name):
    store = release_files / store_name
    key_file = release_files / "test_only.key" if store_name == "encrypted_store" else None
    overspill.export(store, tmp_path / "exported", key_file=key_file)
    exported = (tmp_path / "exported" / "model.safetensors").read_bytes()
    assert hashlib.sha256(exported).hexdigest() == EXPECTED["exported_sha256"]
    with LLM(store, key_file=key_file, device="cpu") as llm:
        assert llm.generate([5, 6, 7], max_tokens=4, temperature=0, ignore_eos=True).token_ids == EXPECTED["token_ids"]
        with llm.update_expert(0, 1) as weights:
            assert weights.version == 2


@pytest.mark.parametrize("page", EXPECTED["pages"], ids=["first", "second"])
def test_format_1_page_decrypts(release_files, page):
    cipher_key = bytes.fromhex(page["cipher_key"])
    plaintext = read_page(release_files / "cache", page["block_hash"], cipher_key, page["buffer_sizes"])
    assert hashlib.sha256(plaintext).hexdigest() == page["plaintext_sha256"]


def test_format_1_page_is_segmented_at_256_kib_and_at_buffer_boundaries(release_files):
    """The stored pages have one segment each, so this one is built from the format's description."""
    block_hash = "ab" * 32
    cipher_key = bytes(range(32))
    salt = b"saltsalt"
    header = b"OSKV" + struct.pack("<I", 1) + salt
    segments = [b"a" * 262144, b"b" * 100, b"c" * 50]
    ciphertexts = [
        AESGCM(cipher_key).encrypt(salt + struct.pack("<I", index), segment, header + block_hash.encode())
        for index, segment in enumerate(segments)
    ]
    (model_directory,) = (release_files / "cache" / "kv").glob("small-*")
    (model_directory / f"{block_hash}.kv").write_bytes(header + b"".join(ciphertexts))
    assert read_page(release_files / "cache", block_hash, cipher_key, [262244, 50]) == b"".join(segments)


def test_pages_of_other_numerics_are_missed_kept_listed_and_cleared(release_files):
    cache_directory = release_files / "cache"
    old_pages = list(cache_directory.glob("kv/*/*.kv"))
    options = {"cache_dir": cache_directory, "persist": True, "key_file": release_files / "test_only.key"}
    with LLM(release_files / "encrypted_store", device="cpu", **options) as llm:
        assert llm.generate(list(range(1, 70)), max_tokens=1).cached_tokens == 0
    assert all(path.exists() for path in old_pages)

    listing = run_command("cache", "list", "--cache-dir", cache_directory).stdout
    assert f"{old_pages[0].parent.name}\t16 KiB\t2 pages" in listing
    run_command("cache", "clear", "--cache-dir", cache_directory)
    assert not list(cache_directory.glob("kv/*/*.kv"))


@pytest.mark.parametrize(("capacity", "expected_miss_rate"), [("50%", 1.0), ("100%", 0.2)])
def test_format_1_trace_replays(release_files, capacity, expected_miss_rate):
    """The trace prefills with expert 0, then alternates between experts 1 and 0 for five decode steps."""
    output = run_command("replay", release_files / "trace.jsonl", "--capacity", capacity, "--json").stdout
    assert json.loads(output)["miss_rate"]["lru"] == pytest.approx(expected_miss_rate)
