"""The expert cache in a running engine: policies, prefetching, pins and thrashing."""

import re

import pytest

from overspill import LLM
from overspill.errors import BudgetError, InputError
from overspill.eviction.policies import POLICIES
from tests.support import tiny

pytestmark = pytest.mark.usefixtures("small_slabs")
PROMPT = tiny.make_prompt(30)
SAMPLING = {"max_tokens": 60, "temperature": 3.0, "seed": 0}


@pytest.fixture(scope="module")
def expected_output(reference_llm):
    return tiny.generate_uncached(reference_llm, PROMPT, **SAMPLING)


@pytest.mark.parametrize(
    "options", [*({"expert_policy": name} for name in POLICIES), {"prefetch": False}, {"pin": "0:1-3, 2:0"}], ids=str
)
def test_cache_options_keep_the_output_and_give_repeatable_counters(moe_gguf, expected_output, options):
    def generate_and_get_counters():
        with tiny.load_with_min_memory(moe_gguf, 1.25, context=128, speculative="off", **options) as llm:
            assert tiny.generate_uncached(llm, PROMPT, **SAMPLING) == expected_output
            return {name: llm.stats()["experts"][name] for name in ("hits", "misses", "evictions", "prefetch_hits")}

    counters = generate_and_get_counters()
    assert generate_and_get_counters() == counters
    assert counters["evictions"] > 0
    assert (counters["prefetch_hits"] > 0) == options.get("prefetch", True)


def test_pins_stay_resident_and_invalid_ones_are_refused(moe_gguf):
    with tiny.load_with_min_memory(moe_gguf, pin=[(0, 3)], context=128) as llm:
        tiny.generate_uncached(llm, PROMPT)
        assert llm.expert_layers()[0]["in_memory"][3]
        with pytest.raises(BudgetError, match=r"24 pinned experts.*--memory"):
            llm.pin("0-1")
        with pytest.raises(InputError, match="experts 0 to 11"):
            llm.pin([(0, 12)])
        assert llm.stats()["experts"]["pinned"] == 1
        llm.pin([])
        assert llm.stats()["experts"]["pinned"] == 0
    with pytest.raises(BudgetError, match="pinned"):
        LLM(moe_gguf, memory=f"{tiny.get_min_memory_mib(moe_gguf)}MiB", pin="1")


def test_thrashing_is_reported_with_a_budget_that_ends_it(moe_gguf):
    def generate_and_get_stats(llm):
        with llm:
            tiny.generate_uncached(llm, PROMPT, **SAMPLING)
            return llm.stats()

    stats = generate_and_get_stats(tiny.load_with_min_memory(moe_gguf, context=128))
    expert_stats = stats["experts"]
    assert expert_stats["decode"]["hits"] + expert_stats["decode"]["misses"] == 59 * 3 * 3  # Steps, layers, top_k.
    for name in ("occupancy", "mean_residence_steps", "stall_s", "bytes_read"):
        assert expert_stats[name] > 0
    suggested_memory = re.search(r"thrashing.*--memory (\S+)", stats["advice"])[1]
    assert generate_and_get_stats(LLM(moe_gguf, memory=suggested_memory))["advice"] is None
