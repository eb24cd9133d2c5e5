"""Every `KvTier` returns what it stored, and reports lost data as a `StorageError`.

A second host arena stands in for the GPU's, so the host tiers run without a device.
"""

import io
import os
import threading
from contextlib import closing

import numpy as np
import pytest

from overspill.backends.specs.kv_cache import BLOCK_TOKENS, KvCacheSpec
from overspill.errors import StorageError
from overspill.kv_cache.block_pool import BlockPool
from overspill.kv_cache.layer_groups import LayerGroups
from overspill.kv_cache.offload.host_swap import HostSwapTier, StagedSwapFile
from overspill.kv_cache.offload.swap_file import SwapFile
from overspill.kv_cache.offload.swap_space import SwappedBlockList, SwapSpace
from overspill.kv_cache.offload.tier import RecordLayout
from overspill.kv_cache.prefix.cache import PrefixCache, create_prefix_policy
from overspill.kv_cache.prefix.disk_tier import DiskPrefixTier
from overspill.kv_cache.prefix.entry_key import PrefixEntryKey
from overspill.kv_cache.prefix.host_tier import HostPrefixTier
from overspill.kv_cache.prefix.page_store import EncryptedPageStore
from overspill.kv_cache.prefix.remote_tier import RemotePage, RemoteTier
from overspill.kv_cache.prefix.ring_file_backend import RingFileBackend
from overspill.kv_cache.prefix.swap_cost import SwapCostModel
from overspill.kv_cache.transfer import view_blocks
from overspill.memory.arena import Arena
from overspill.platform import AioQueue
from overspill.sizes import MIB
from overspill.storage.aead import get_aligned_record_bytes
from overspill.storage.disk_quota import DiskQuota, DiskReservation

pytestmark = pytest.mark.usefixtures("small_slabs")
SPECS = [KvCacheSpec.for_attention(kv_head_count=2, head_size=16)] * 2
LAYERS = np.arange(len(SPECS))
BLOCK_BYTES = SPECS[0].block_bytes
RECORD_LAYOUT = RecordLayout.make_aligned(BLOCK_BYTES)


@pytest.fixture
def device_pool():
    return BlockPool(Arena(MIB), SPECS)


@pytest.fixture
def host_arena():
    arena = Arena(MIB)
    yield arena
    assert arena.allocated_bytes == 0


@pytest.fixture
def disk_tier(tmp_path):
    page_store = EncryptedPageStore(RingFileBackend(DiskQuota(tmp_path, MIB)))
    with closing(DiskPrefixTier(page_store, SwapCostModel(), "swap", is_persistent=False)) as tier:
        yield tier


@pytest.fixture
def host_tier(device_pool, host_arena, disk_tier):
    """It has memory for one entry, and evicts to `disk_tier`."""
    host_cache = PrefixCache(BlockPool(host_arena, SPECS), create_prefix_policy("lru"), disk_tier, "swap")
    with closing(HostPrefixTier(host_cache, device_pool.arena)) as tier:
        tier.limit_bytes = len(SPECS) * BLOCK_BYTES
        yield tier


def allocate_random_blocks(pool, layers=LAYERS):
    blocks = pool.get_ranges(pool.allocate_blocks(layers))
    for view in view_blocks(blocks):
        view[:] = os.urandom(len(view))
    return blocks


def make_entry_key(row):
    table_cells = LayerGroups(SPECS).get_block_table_cells(row)
    return PrefixEntryKey(f"{row:064x}", bytes(32), table_cells, (row + 1) * BLOCK_TOKENS, BLOCK_TOKENS)


@pytest.mark.parametrize("tier_fixture", ["disk_tier", "host_tier"])
def test_prefix_tier_returns_stored_entries_and_reports_removed_ones(request, device_pool, tier_fixture):
    tier = request.getfixturevalue(tier_fixture)
    stored_blocks = [allocate_random_blocks(device_pool) for _ in range(3)]
    for row, blocks in enumerate(stored_blocks):
        tier.store(make_entry_key(row), blocks).wait()

    loaded_blocks = [allocate_random_blocks(device_pool) for _ in range(3)]
    load_events = [tier.load(make_entry_key(row), blocks) for row, blocks in enumerate(loaded_blocks)]
    for event, loaded, stored in zip(load_events, loaded_blocks, stored_blocks, strict=True):
        event.wait()
        assert event.is_done()
        assert view_blocks(loaded) == view_blocks(stored)

    removed_key = make_entry_key(0)
    tier.remove_entry(removed_key.block_hash)
    assert not tier.has_entry(removed_key.block_hash)
    failed_event = tier.load(removed_key, loaded_blocks[0])
    with pytest.raises(StorageError):
        failed_event.wait()


def test_host_tier_reports_and_forgets_an_entry_that_fails_to_load_from_disk(device_pool, host_tier, disk_tier):
    key = make_entry_key(0)
    blocks = allocate_random_blocks(device_pool)
    disk_tier.store(key._replace(hash_key=b"another secret"), blocks).wait()
    assert host_tier.has_entry(key.block_hash)
    failed_event = host_tier.load(key, blocks)
    with pytest.raises(StorageError):
        failed_event.wait()
    assert not host_tier.has_entry(key.block_hash)


def test_compaction_skips_the_blocks_of_a_load_that_fails_meanwhile(device_pool, disk_tier, monkeypatch):
    entries_per_slab = 4
    slab_bytes = entries_per_slab * len(SPECS) * BLOCK_BYTES
    monkeypatch.setattr("overspill.memory.slab_allocator.choose_slab_bytes", lambda *_: slab_bytes)
    host_cache = PrefixCache(BlockPool(Arena(MIB), SPECS), create_prefix_policy("lru"), disk_tier, "swap")
    blocks = allocate_random_blocks(device_pool)
    corrupt_key = make_entry_key(entries_per_slab)
    disk_tier.store(corrupt_key._replace(hash_key=b"another secret"), blocks).wait()

    with closing(HostPrefixTier(host_cache, device_pool.arena)) as host_tier:
        host_tier.limit_bytes = 2 * slab_bytes
        for row in range(entries_per_slab):
            host_tier.store(make_entry_key(row), blocks).wait()
        reads_allowed = threading.Event()
        disk_tier._page_store._read_executor.submit(lambda: reads_allowed.wait(60))
        failed_event = host_tier.load(corrupt_key, blocks)  # Its host blocks are alone in the second slab.
        reads_allowed.set()

        host_tier.remove_entry(make_entry_key(0).block_hash)  # This compacts the host pool.
        assert host_tier.allocated_bytes == slab_bytes
        with pytest.raises(StorageError):
            failed_event.wait()


@pytest.mark.parametrize("is_staged", [False, True])
def test_remote_tier_returns_a_page_only_under_its_own_name(device_pool, host_tier, is_staged):
    tier = RemoteTier(host_tier if is_staged else None)
    sent_blocks = allocate_random_blocks(device_pool)
    page = RemotePage("page 0", bytes(32), LAYERS, io.BytesIO())
    tier.store(page, sent_blocks).wait()

    received_blocks = allocate_random_blocks(device_pool)
    page.stream.seek(0)
    tier.load(page, received_blocks).wait()
    assert view_blocks(received_blocks) == view_blocks(sent_blocks)

    page.stream.seek(0)
    with pytest.raises(StorageError):
        tier.load(page._replace(name="page 1"), received_blocks).wait()


def test_swapped_blocks_fill_host_memory_and_then_the_disk(device_pool, host_arena, tmp_path):
    extent_bytes = 2 * get_aligned_record_bytes(BLOCK_BYTES)
    host_swap = HostSwapTier(extent_bytes, device_pool.arena, host_arena)
    host_swap.max_extent_count = 1
    reservation = DiskReservation(DiskQuota(tmp_path, 2 * extent_bytes))
    swap_file = StagedSwapFile(reservation, extent_bytes, device_pool.arena, host_arena)
    block_list = SwappedBlockList(SwapSpace(swap_file, host_swap, lambda size_bytes: False), RECORD_LAYOUT)

    first_layer = np.zeros(6, np.intp)
    stored_blocks = allocate_random_blocks(device_pool, first_layer)
    block_list.store_blocks(0, stored_blocks)
    assert [run.tier for run in block_list.iter_runs()] == [host_swap, swap_file, swap_file]
    with pytest.raises(StorageError, match="no space for KV"):
        block_list.store_blocks(6, stored_blocks[:1])

    stored_blocks[1:3] = allocate_random_blocks(device_pool, first_layer[:2])  # One in each tier.
    block_list.store_blocks(1, stored_blocks[1:3])
    loaded_blocks = allocate_random_blocks(device_pool, first_layer)
    block_list.load_blocks(0, loaded_blocks)
    assert view_blocks(loaded_blocks) == view_blocks(stored_blocks)

    block_list.truncate(0)
    assert host_swap.extent_count == 0
    assert reservation.size_bytes == 0


def test_swap_file_loads_blocks_after_its_read_thread_has_stopped(device_pool, tmp_path, monkeypatch):
    monkeypatch.setattr(AioQueue, "try_open", lambda: None)
    reservation = DiskReservation(DiskQuota(tmp_path, MIB))
    with closing(SwapFile(reservation, len(SPECS) * get_aligned_record_bytes(BLOCK_BYTES))) as swap_file:
        block_list = SwappedBlockList(SwapSpace(swap_file, None, lambda size_bytes: False), RECORD_LAYOUT)
        stored_blocks = allocate_random_blocks(device_pool)
        block_list.store_blocks(0, stored_blocks)
        block_list.store_blocks(len(SPECS), allocate_random_blocks(device_pool))  # Overwrites the ciphertext buffer.

        swap_file._open_file.reader.close()  # Python stops every executor when the main thread exits.
        loaded_blocks = allocate_random_blocks(device_pool)
        block_list.load_blocks(0, loaded_blocks)
        assert view_blocks(loaded_blocks) == view_blocks(stored_blocks)
