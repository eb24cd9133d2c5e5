"""Fuzzes a stored KV page, and the counter file that holds the size of all pages."""

import math
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from overspill.errors import StorageError
from overspill.kv_cache.prefix.directory_backend import DirectoryBackend
from overspill.kv_cache.prefix.page_store import EncryptedPageStore
from overspill.storage import page_files
from overspill.storage.disk_quota import DiskQuota

MODEL_DIRECTORY = "model-0123456789ab"
CIPHER_KEY = bytes(32)
QUOTA_BYTES = 1000
PLAINTEXT_BLOCKS = [b"keys" * 10, b"values" * 10]


@pytest.fixture
def page_store(tmp_path):
    backend = DirectoryBackend(DiskQuota(tmp_path, QUOTA_BYTES), MODEL_DIRECTORY)
    with closing(EncryptedPageStore(backend)) as store:
        yield store


def write_page(page_store, page_index):
    """Return the page's name."""
    name = f"{page_index:064x}"
    page_store.write_page(name, CIPHER_KEY, list(map(memoryview, PLAINTEXT_BLOCKS)), math.inf)
    return name


def test_page_loads_intact_or_is_a_miss_and_is_removed(page_store, tmp_path):
    name = write_page(page_store, 0)
    path = tmp_path / "kv" / MODEL_DIRECTORY / f"{name}.kv"
    original_data = path.read_bytes()

    @settings(max_examples=200)
    @given(
        offset=st.integers(0, len(original_data)),
        inserted_data=st.binary(max_size=8),
        deleted_bytes=st.integers(0, 8) | st.just(len(original_data)),
    )
    def check_edited_page(offset, inserted_data, deleted_bytes):
        edited_data = original_data[:offset] + inserted_data + original_data[offset + deleted_bytes :]
        path.write_bytes(edited_data)
        buffers = [memoryview(bytearray(len(block))) for block in PLAINTEXT_BLOCKS]
        read_event = page_store.read_page(name, CIPHER_KEY, buffers)
        if edited_data.startswith(original_data):
            read_event.wait()
            assert buffers == PLAINTEXT_BLOCKS
            assert path.exists()
        else:
            with pytest.raises(StorageError):
                read_event.wait()
            assert not path.exists()

    check_edited_page()


@pytest.mark.parametrize(
    "counter_data", [b"", b"\xff", b"1e3", b"-99999", b"9" * 5000], ids=lambda data: repr(data[:6])
)
def test_quota_holds_with_a_corrupt_counter(page_store, tmp_path, counter_data):
    root = tmp_path / "kv"
    (root / "overspill.used").write_bytes(counter_data)
    for page_index in range(10):
        write_page(page_store, page_index)
    stored_bytes = sum(page.size_bytes for page in page_files.list_pages(root))
    assert 0 < stored_bytes <= page_files.get_used_bytes(root) <= QUOTA_BYTES
