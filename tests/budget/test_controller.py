"""The memory controller in a running engine: changed budgets, and pressure on the machine's free memory."""

from functools import partial

import pytest

from overspill import LLM, platform
from overspill.budget import controller
from overspill.budget.controller import KvDemand
from overspill.budget.request_memory import MemoryAccount
from overspill.errors import BudgetError
from overspill.sizes import MIB
from tests.support import tiny

pytestmark = pytest.mark.usefixtures("small_slabs")
PROMPT = tiny.make_prompt(30)
SAMPLING = {"max_tokens": 60, "temperature": 3.0, "seed": 0}
NO_DEMAND = KvDemand([], 0)
EXCESSIVE_DEMAND = KvDemand([128] * 1000, 0)  # Running sequences that the scheduler has not preempted yet.


@pytest.fixture(scope="module")
def expected_output(reference_llm):
    return tiny.generate_uncached(reference_llm, PROMPT, **SAMPLING)


def get_expert_cache_bytes(llm):
    return llm.stats()["experts"]["held_bytes"]


def test_budget_change_during_a_request_is_enforced_and_keeps_the_output(moe_gguf, expected_output):
    min_memory_mib = tiny.get_min_memory_mib(moe_gguf)
    with LLM(moe_gguf) as llm:
        full_cache_bytes = get_expert_cache_bytes(llm)
        stream = llm.stream(PROMPT, ignore_eos=True, **SAMPLING)
        llm.set_memory(f"{min_memory_mib}MiB")
        with pytest.raises(BudgetError):
            llm.set_memory("1MiB")
        assert tiny.get_tokens_and_logprobs(stream.reply()) == expected_output
        assert tiny.generate_uncached(llm, PROMPT, **SAMPLING) == expected_output
        assert llm.stats()["budget_bytes"] == min_memory_mib * MIB
        assert get_expert_cache_bytes(llm) < 2 * MIB < full_cache_bytes
        llm.set_memory("1GiB")
        assert llm.stats()["experts"]["entries"] == 36


def test_only_an_automatic_budget_follows_free_memory(moe_gguf, expected_output, monkeypatch):
    def set_free_memory(size_bytes):
        monkeypatch.setattr(platform, "get_available_memory_bytes", lambda: size_bytes)

    monkeypatch.setattr(controller, "POLL_INTERVAL_S", 0)
    set_free_memory(1000 * MIB)
    with LLM(moe_gguf) as automatic_llm, LLM(moe_gguf, memory="1GiB") as explicit_llm:
        set_free_memory(50 * MIB)
        assert tiny.generate_uncached(automatic_llm, PROMPT, **SAMPLING) == expected_output
        assert tiny.generate_uncached(explicit_llm, PROMPT, **SAMPLING) == expected_output
        assert get_expert_cache_bytes(automatic_llm) < MIB < get_expert_cache_bytes(explicit_llm)
        assert "short of memory" in automatic_llm.stats()["advice"]

        automatic_llm.pin("0:1")  # Replanning must not lift the lowered limit.
        assert get_expert_cache_bytes(automatic_llm) < MIB

        set_free_memory(1000 * MIB)
        tiny.generate_uncached(automatic_llm, PROMPT)
        assert get_expert_cache_bytes(automatic_llm) > MIB


def test_refused_reserve_leaves_the_plan_and_later_plans_unchanged(moe_gguf):
    with tiny.load_with_min_memory(moe_gguf, spare_mib=4, context=128) as llm:
        memory_controller = llm._memory_controller
        initial_plan = memory_controller.plan
        with pytest.raises(BudgetError, match="smallest that works"):
            llm._engine.call_between_steps(partial(memory_controller.add_host_reserve, 64 * MIB))
        assert memory_controller.plan is initial_plan
        llm.pin([])  # Replans from the stored inputs.
        assert memory_controller.plan == initial_plan

        llm._engine.call_between_steps(partial(memory_controller.add_host_reserve, MIB))
        assert memory_controller.plan.compute.arena_bytes == initial_plan.compute.arena_bytes - MIB


def test_expert_update_that_ends_under_excessive_kv_demand_releases_its_pin_and_buffer(moe_gguf, monkeypatch):
    monkeypatch.setattr(controller, "_RECLAIM_INTERVAL_S", 0)
    with tiny.load_with_min_memory(moe_gguf, spare_mib=4, context=128) as llm:
        memory_controller = llm._memory_controller
        initial_plan = memory_controller.plan

        def update_expert(_demand):
            memory_controller.begin_expert_update(0, MIB, NO_DEMAND)
            memory_controller.end_expert_update(0, EXCESSIVE_DEMAND)
            assert memory_controller.plan != initial_plan
            memory_controller.poll([])

        llm._engine.call_between_steps(update_expert)
        assert memory_controller.plan == initial_plan
        assert llm.stats()["experts"]["pinned"] == 0


def test_request_memory_is_reclaimed_without_error_under_excessive_kv_demand(moe_gguf, monkeypatch):
    monkeypatch.setattr(controller, "_RECLAIM_INTERVAL_S", 0)
    with tiny.load_with_min_memory(moe_gguf, spare_mib=8, context=128) as llm:
        memory_controller = llm._memory_controller
        pool = memory_controller.request_memory
        initial_plan = memory_controller.plan

        def borrow_and_reclaim(_demand):
            pool.demand_bytes = pool.capacity_bytes + 1
            memory_controller.grow_request_memory(NO_DEMAND)
            assert pool.borrowed_bytes > 0
            pool.reset_demand()
            memory_controller.poll(EXCESSIVE_DEMAND.running_lengths)
            assert pool.borrowed_bytes == 0
            assert memory_controller.plan != initial_plan
            memory_controller.poll([])

        llm._engine.call_between_steps(borrow_and_reclaim)
        assert memory_controller.plan == initial_plan


def test_idle_request_memory_holds_experts_until_a_request_needs_it(moe_gguf, expected_output, monkeypatch):
    monkeypatch.setattr(controller, "IDLE_REQUEST_BYTES", MIB)
    with tiny.load_with_min_memory(moe_gguf) as llm:
        arena = llm._experts.compute_cache.arena
        pool = llm._memory_controller.request_memory
        planned_bytes = llm._memory_controller.plan.compute.arena_bytes
        assert tiny.generate_uncached(llm, PROMPT, **SAMPLING) == expected_output
        assert arena.capacity_bytes == planned_bytes + MIB
        assert pool.capacity_bytes == pool.base_bytes - MIB

        allocation = MemoryAccount(pool).allocate(pool.base_bytes - pool.held_bytes, "a test")
        assert arena.allocated_bytes <= arena.capacity_bytes == planned_bytes
        allocation.release()
        monkeypatch.setattr(controller, "_RECLAIM_INTERVAL_S", 0)
        assert tiny.generate_uncached(llm, PROMPT, **SAMPLING) == expected_output
        assert arena.capacity_bytes == planned_bytes + MIB
