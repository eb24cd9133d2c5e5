"""Tokens and log-probabilities are bit-identical for any memory budget, thread count, chunk size and batch."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from overspill import LLM
from overspill.backends.cpu.thread_pool import ThreadPool
from overspill.platform import AioQueue, UncachedFile
from tests.support import tiny

PROMPTS = [tiny.make_prompt(length, seed=length) for length in (1, 2, 9, 31, 32, 33, 63, 64, 65, 200)]


@pytest.fixture(scope="module")
def expected_outputs(reference_llm):
    return generate_outputs(reference_llm)


def generate_outputs(llm):
    return [tiny.generate_uncached(llm, prompt) for prompt in PROMPTS]


def add_delay(monkeypatch, target_class, method_name):
    original_method = getattr(target_class, method_name)

    def call_after_delay(*arguments):
        time.sleep(1e-4)
        return original_method(*arguments)

    monkeypatch.setattr(target_class, method_name, call_after_delay)


@pytest.mark.parametrize(
    "options",
    [{"threads": 2}, {"threads": 5}, {"threads": 16}, *({"prefill_chunk": size} for size in (1, 7, 32, 64))],
    ids=str,
)
def test_output_is_independent_of_threads_and_chunk_size(moe_gguf, expected_outputs, options):
    with LLM(moe_gguf, **options) as llm:
        assert generate_outputs(llm) == expected_outputs


@pytest.mark.usefixtures("small_slabs")
@pytest.mark.parametrize("slow_component", [None, "disk", "compute"])
@pytest.mark.parametrize("spare_mib", [0, 1, 2])
def test_output_is_independent_of_budget_and_timing(moe_gguf, expected_outputs, monkeypatch, spare_mib, slow_component):
    if slow_component:
        monkeypatch.setattr(AioQueue, "try_open", lambda: None)
    if slow_component == "disk":
        add_delay(monkeypatch, UncachedFile, "read_into")
    elif slow_component == "compute":
        add_delay(monkeypatch, ThreadPool, "wait_for_tasks")
    with tiny.load_with_min_memory(moe_gguf, spare_mib, context=256) as llm:
        assert generate_outputs(llm) == expected_outputs
        assert llm.stats()["experts"]["evictions"] > 50


def test_output_is_independent_of_other_requests_in_the_batch(moe_gguf, expected_outputs):
    with LLM(moe_gguf, prefill_chunk=50) as llm:
        replies = llm.generate(PROMPTS * 2, max_tokens=12, ignore_eos=True)
    assert list(map(tiny.get_tokens_and_logprobs, replies)) == expected_outputs * 2


def test_seeded_sampling_is_independent_of_concurrent_threads(reference_llm):
    def generate_with_seed(seed):
        prompt = tiny.make_prompt(5 + 9 * seed)
        return tiny.generate_uncached(reference_llm, prompt, 30, temperature=1.5, top_p=0.95, seed=seed)

    sequential_outputs = [generate_with_seed(seed) for seed in range(6)]
    with ThreadPoolExecutor(6) as executor:
        assert list(executor.map(generate_with_seed, range(6))) == sequential_outputs
