"""Checks that an idle engine has leaked no KV blocks."""

import numpy as np

from overspill.memory.arena import view_host_memory


def assert_no_kv_leaks(llm):
    """Assert that only prefix entries refer to blocks, that free blocks are zero, and that closing frees everything.

    It closes `llm`.
    """
    llm.set_memory(llm.stats()["budget_bytes"])  # This trims the cache, so the idle engine no longer modifies it.
    pool = llm._kv.pool
    expected_ref_counts = np.zeros_like(pool.ref_counts)
    for entry in llm._kv.prefix_cache.entries.values():
        np.add.at(expected_ref_counts, entry.block_ids, 1)
    assert pool.ref_counts.tolist() == expected_ref_counts.tolist()
    for block_bytes, allocator in pool.allocators.items():
        for address in allocator.free_list:
            assert not any(view_host_memory(address, block_bytes).cast("q"))
    llm.close()
    assert pool.arena.allocated_bytes == 0
