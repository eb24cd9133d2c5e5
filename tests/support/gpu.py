"""Helpers that run tiny models on the GPU under chosen budgets, and compare their outputs with the CPU's."""

from contextlib import ExitStack

import numpy as np

from overspill import LLM
from overspill.builder.device_selection import DeviceSelector
from overspill.config.load import LoadOptions
from overspill.memory.arena import allocate_temporary_buffer, view_host_memory
from overspill.memory.slot_loader import IoPriority
from overspill.models.registry import build_model, check_config
from overspill.packed_store import open_model
from overspill.sizes import KIB

LOGPROB_TOLERANCE = 0.03


def open_decoder(path):
    """Return the model and its weight source."""
    checkpoint, weight_source = open_model(path, None, check_config, print)
    return build_model(checkpoint), weight_source


def load_on_gpu(path, gpu_kib=None, ram_kib=None, **options):
    """Set each budget to its minimum plus `gpu_kib` or `ram_kib`. None leaves that budget at its default."""
    options = {"device": "cuda", "threads": 2, "max_running": 2} | options
    load_options = LoadOptions.from_dict({name: value for name, value in options.items() if name != "notify"})
    with ExitStack() as cleanup:
        builder = DeviceSelector(load_options, print, cleanup).create_builder(*open_decoder(path))
    budgets = {}
    if gpu_kib is not None:
        budgets["gpu_memory"] = builder.planner.compute_min_budget(builder.pinned_experts) + gpu_kib * KIB
    if ram_kib is not None:
        budgets["memory"] = builder.host_planner.compute_min_budget() + ram_kib * KIB
    return LLM(path, **budgets | options)


def limit_gpu_experts(llm, expert_count):
    """Limit the GPU's cache to about `expert_count` experts, independently of the workspace's size."""
    expert_cache = llm._experts
    limit_bytes = int(expert_count * expert_cache.compute_cache.access_stats.size_bytes.mean())

    def set_limit(*_):
        expert_cache.set_limits(compute_bytes=limit_bytes)
        expert_cache.evict_until_fits()

    llm._engine.call_between_steps(set_limit)


def set_expert_tiers(llm, gpu_fraction, host_fraction, cpu_share=0):
    """Limit each cache to a fraction of all experts, and fill it. Call it on the engine's thread."""
    expert_cache = llm._experts
    slot_sizes = expert_cache.compute_cache.access_stats.size_bytes
    if not len(slot_sizes):
        return

    llm._memory_controller._free_memory_monitor = None  # It would replace the limit of the cache in host memory.

    def compute_limit_bytes(fraction):
        return 1 << 60 if fraction == 1 else int(fraction * slot_sizes.sum())

    expert_cache.set_limits(
        compute_bytes=compute_limit_bytes(gpu_fraction), host_bytes=compute_limit_bytes(host_fraction)
    )
    expert_cache.evict_until_fits()
    expert_cache.evict_host_until_fits()
    expert_cache.preload_host_experts()
    get_backend(llm).set_cpu_share(cpu_share)


def get_backend(llm):
    return llm._engine.core._backend


def assert_slots_are_consistent(llm):
    """In both tiers, every allocated slot is free or holds exactly one expert, and has that expert's weights."""
    expert_cache = llm._experts
    slot_sizes = expert_cache.compute_cache.access_stats.size_bytes
    with allocate_temporary_buffer(2 * int(slot_sizes.max())) as expected_address:
        actual_address = expected_address + int(slot_sizes.max())
        for cache in (expert_cache.compute_cache, expert_cache.host_cache):
            allocated_addresses = []
            free_addresses = []
            for allocator in cache._allocators.values():
                for slab in allocator.slabs:
                    allocated_addresses += allocator.get_slot_addresses(slab)
                free_addresses += allocator.free_list
            assert sorted(allocated_addresses) == sorted(
                free_addresses + cache.slot_table[cache.slot_table != 0].tolist()
            )
            assert set(np.flatnonzero(cache.is_ready != (cache.slot_table != 0))) == set(cache.pending_loads)
            for expert_index in np.flatnonzero(cache.is_ready).tolist():
                size_bytes = slot_sizes.item(expert_index)
                expert_cache.loader.start_load(expert_index, expected_address, IoPriority.DEMAND).wait()
                expert_cache.compute_cache.arena.copy(
                    actual_address, cache.slot_table.item(expert_index), size_bytes
                ).wait()
                assert bytes(view_host_memory(actual_address, size_bytes)) == bytes(
                    view_host_memory(expected_address, size_bytes)
                )


def generate_tokens(llm, token_ids, max_tokens=3, **sampling):
    return llm.generate(token_ids, max_tokens=max_tokens, ignore_eos=True, **sampling)


def assert_same_output(actual, expected, tolerance=LOGPROB_TOLERANCE):
    assert actual.token_ids == expected.token_ids
    np.testing.assert_allclose(actual.logprobs, expected.logprobs, atol=tolerance)
