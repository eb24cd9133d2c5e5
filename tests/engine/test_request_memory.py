"""Request memory is counted under the budget, taken from the caches on demand, and freed."""

import gc
import re
import tracemalloc
import weakref
from datetime import datetime

import pytest

from overspill import LLM
from overspill.budget import controller
from overspill.budget.request_memory import MemoryAccount, RequestMemoryPool
from overspill.chat import grammar_matcher, grammar_probe
from overspill.chat.grammar_compiler import GrammarCompiler
from overspill.chat.template import ChatTemplate
from overspill.engine import memory_stalls
from overspill.errors import ContextError, InputError, OverloadedError, RequestTooLargeError
from overspill.sizes import KIB, MIB
from tests.support import tiny
from tests.support.polling import wait_until

SCHEMA = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"], "additionalProperties": False}
EXPONENTIAL_SCHEMA = {
    "allOf": [{"anyOf": [{"type": "object", "required": [f"{key}{index}"]} for key in "ab"]} for index in range(14)]
}


def get_held_bytes(llm):
    return llm.stats()["request_memory"]["held_bytes"]


def generate_outputs(llm, prompts, **sampling):
    return [tiny.get_tokens_and_logprobs(reply) for reply in llm.generate(prompts, **sampling)]


def generate_outputs_sequentially(llm, prompts, **sampling):
    return [tiny.get_tokens_and_logprobs(llm.generate(prompt, **sampling)) for prompt in prompts]


def fill_request_memory(llm, free_bytes):
    """Return an allocation that leaves only `free_bytes` of request memory."""
    memory = llm.request_memory
    return MemoryAccount(memory).allocate(memory.max_bytes - memory.held_bytes - free_bytes, "the test")


def test_pool_distinguishes_overload_from_a_request_that_never_fits():
    memory = RequestMemoryPool(10 * MIB)
    first_account = MemoryAccount(memory)
    queued = first_account.allocate(4 * MIB, "a", headroom_bytes=3 * MIB)
    with pytest.raises(OverloadedError, match="hold 4 MiB of at most 10 MiB"):
        MemoryAccount(memory).allocate(4 * MIB, "b")  # It would keep the first from starting.
    with pytest.raises(RequestTooLargeError, match="needs 11 MiB"):
        first_account.allocate(7 * MIB, "c")
    assert queued.try_resize(10 * MIB, is_running=True)
    del queued
    gc.collect()
    assert MemoryAccount(memory).allocate(10 * MIB, "d").size_bytes == memory.peak_bytes


def test_matchers_exist_only_for_running_requests(moe_gguf, monkeypatch):
    live_matchers = weakref.WeakSet()
    live_counts = []
    original_create_matcher = GrammarCompiler.create_matcher

    def create_and_track_matcher(compiler, grammar):
        matcher = original_create_matcher(compiler, grammar)
        live_matchers.add(matcher)
        live_counts.append(len(live_matchers))
        return matcher

    monkeypatch.setattr(GrammarCompiler, "create_matcher", create_and_track_matcher)
    prompts = [[token_id] for token_id in range(1, 151)]
    sampling = {"json_schema": SCHEMA, "max_tokens": 4}
    with LLM(moe_gguf, max_running=2) as llm:
        outputs = generate_outputs(llm, prompts, **sampling)
        assert len(live_counts) == 150
        assert max(live_counts) == 2
        assert len(live_matchers) == 0
        assert get_held_bytes(llm) == 0
        assert outputs[-1:] == generate_outputs_sequentially(llm, prompts[-1:], **sampling)


@pytest.mark.parametrize("prompt_count", [1, 600])
def test_counted_memory_covers_the_python_heap_of_a_batch(moe_gguf, prompt_count):
    sampling = {"max_tokens": 400 if prompt_count == 1 else 3, "top_logprobs": 100, "ignore_eos": True, "cache": False}
    with LLM(moe_gguf) as llm:
        llm.generate([[1]] * 16, **sampling | {"max_tokens": 3})
        tracemalloc.start()
        try:
            llm.generate([[1]] * prompt_count, **sampling)
            peak_bytes = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert 2 * MIB < peak_bytes < llm.stats()["request_memory"]["peak_bytes"] < 2 * peak_bytes


def test_invalid_prompt_beyond_the_window_is_rejected_before_any_step(moe_gguf, steps):
    with LLM(moe_gguf) as llm:
        with pytest.raises(ContextError):
            llm.generate([[1]] * 200 + [[1] * 600], max_tokens=1)
        assert (steps, get_held_bytes(llm)) == ([], 0)


def test_requests_wait_for_matcher_memory_and_produce_the_same_output(moe_gguf, steps):
    prompts = [[token_id] for token_id in range(1, 21)]
    with LLM(moe_gguf, memory=f"{tiny.get_min_memory_mib(moe_gguf)}MiB") as llm:
        expected = generate_outputs_sequentially(llm, prompts, json_schema=SCHEMA, max_tokens=6)
        steps.clear()
        blocker = fill_request_memory(llm, 4 * MIB)
        assert generate_outputs(llm, prompts, json_schema=SCHEMA, max_tokens=6) == expected
        assert 1 <= max(map(len, steps)) <= 3
        blocker.release()


def test_growing_matchers_are_freed_and_rebuilt_instead_of_deadlocking(moe_gguf, monkeypatch):
    monkeypatch.setattr(grammar_matcher, "_MIN_MASK_BYTES", 0)
    monkeypatch.setattr(grammar_matcher, "MATCHER_BYTES_PER_TEXT_BYTE", 64 * KIB)
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 99}
    prompts = [[token_id] for token_id in range(1, 5)]
    sampling = {"json_schema": schema, "max_tokens": 60, "temperature": 2, "seed": 0}
    with LLM(moe_gguf, memory=f"{tiny.get_min_memory_mib(moe_gguf)}MiB") as llm:
        expected = generate_outputs_sequentially(llm, prompts, **sampling)
        blocker = fill_request_memory(llm, 8 * MIB)
        assert generate_outputs(llm, prompts, **sampling) == expected
        blocker.release()


def test_reply_that_cannot_grow_pauses_and_then_fails_alone(moe_gguf, reference_llm, monkeypatch):
    sampling = {"max_tokens": 500, "top_logprobs": 100, "ignore_eos": True}
    with LLM(moe_gguf, memory=f"{tiny.get_min_memory_mib(moe_gguf)}MiB") as llm:
        blocker = fill_request_memory(llm, 5 * MIB)
        stream = llm.stream([1], **sampling)
        wait_until(lambda: llm._engine.core._memory_stalls.stalled_requests)
        blocker.release()
        assert stream.reply().top_logprobs == reference_llm.generate([1], **sampling).top_logprobs
        stream.close()
        monkeypatch.setattr(memory_stalls, "MEMORY_TIMEOUT_S", 0)
        blocker = fill_request_memory(llm, 5 * MIB)
        with pytest.raises(OverloadedError, match="its prompt and output"):
            llm.generate([1], **sampling)
        assert tiny.generate_uncached(llm, [2]) == tiny.generate_uncached(reference_llm, [2])


@pytest.mark.usefixtures("small_slabs")
def test_batch_that_never_fits_names_a_budget_that_works(moe_gguf, monkeypatch):
    monkeypatch.setattr(controller, "REQUEST_BASE_BYTES", 2 * MIB)
    monkeypatch.setattr(memory_stalls, "MEMORY_TIMEOUT_S", 0.2)
    sampling = {"max_tokens": 4, "top_logprobs": 100, "ignore_eos": True}
    with tiny.load_with_min_memory(moe_gguf) as llm, pytest.raises(RequestTooLargeError) as error_info:
        llm.generate([[1]] * 100, **sampling)
    with LLM(moe_gguf, memory=re.search(r"--memory (\d+MiB)$", str(error_info.value))[1]) as llm:
        assert len(llm.generate([[1]] * 100, **sampling)) == 100


@pytest.mark.usefixtures("small_slabs")
def test_request_memory_is_taken_from_the_experts_and_returned(moe_gguf, reference_llm, monkeypatch):
    monkeypatch.setattr(controller, "_RECLAIM_INTERVAL_S", 0)
    with tiny.load_with_min_memory(moe_gguf, 12) as llm:
        arena = llm._experts.compute_cache.arena
        capacity_bytes = arena.capacity_bytes
        expert_count = llm.stats()["experts"]["entries"]
        blocker = fill_request_memory(llm, 64 * KIB)
        assert arena.allocated_bytes <= arena.capacity_bytes == capacity_bytes - 12 * MIB
        assert llm.context == 512
        assert llm.stats()["experts"]["entries"] < expert_count
        blocker.release()
        assert tiny.generate_uncached(llm, tiny.make_prompt(500)) == tiny.generate_uncached(
            reference_llm, tiny.make_prompt(500)
        )
        assert arena.capacity_bytes == capacity_bytes


def test_exponential_schema_is_never_compiled_in_this_process(moe_gguf, reference_llm, monkeypatch):
    monkeypatch.setattr("llguidance.LLMatcher", None)
    with LLM(moe_gguf, memory=f"{tiny.get_min_memory_mib(moe_gguf)}MiB") as llm:
        with pytest.raises(RequestTooLargeError, match=r"compiling its JSON schema.*--memory \d+MiB"):
            llm.generate([1], json_schema=EXPONENTIAL_SCHEMA)
        assert get_held_bytes(llm) == 0
    monkeypatch.setattr(grammar_probe, "_LIMITS_BYTES", grammar_probe._LIMITS_BYTES[-1:])
    with pytest.raises(InputError, match="exceeds the memory limit of 128 MiB"):
        reference_llm.generate([1], json_schema=EXPONENTIAL_SCHEMA)


@pytest.mark.parametrize(
    "source",
    [
        "{{ 'x' * (messages[0].content | int) }}",
        "{% for index in range(99999) %}{{ 'x' * 999 }}{% endfor %}",
        "{% set n = namespace(s='x') %}{% for index in range(28) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
        "{% set n = namespace(s='x') %}{% for index in range(28) %}{% set n.s = n.s + n.s %}{% endfor %}",
        "{% macro m() %}{% for index in range(99999) %}{{ 'x' * 999 }}{% endfor %}{% endmacro %}{{ m() | length }}",
        "{{ (['x' * 9999] * 9999) | tojson | length }}",
    ],
)
def test_template_output_has_a_hard_limit(reference_llm, monkeypatch, source):
    monkeypatch.setattr(
        reference_llm._input_processor.prompt_encoder.chat_renderer, "_template", ChatTemplate(source, {}, datetime.now)
    )
    with pytest.raises(InputError, match="exceeds the limit of 16000000 characters"):
        reference_llm.chat("200000000")


def test_template_that_exceeds_its_first_reservation_is_rendered_again(reference_llm, monkeypatch):
    template = ChatTemplate("{{ ('x' * 999999)[:3] }}", {}, datetime.now)
    monkeypatch.setattr(reference_llm._input_processor.prompt_encoder.chat_renderer, "_template", template)
    assert reference_llm.chat("a", max_tokens=1).prompt_tokens == 3


def test_kv_memory_percentage_equals_the_same_bytes(tmp_path):
    directory = tiny.save_safetensors(
        tiny.build_random_model("granitemoe", max_position_embeddings=10**6, head_dim=128), tmp_path
    )
    context_and_staging_sizes = []
    for kv_memory in ("2%", 20 * MIB):
        with LLM(directory, memory="1000MiB", kv_memory=kv_memory, disk="64MiB") as llm:
            context_and_staging_sizes.append((llm.context, llm._memory_controller._kv_estimator.staging_bytes))
    assert context_and_staging_sizes[0] == context_and_staging_sizes[1]
