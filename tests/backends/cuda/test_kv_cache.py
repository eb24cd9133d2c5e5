"""The KV cache on a GPU: prefix caching, offload to RAM and disk, token eviction and preemption."""

import numpy as np
import pytest

from overspill import LLM
from overspill.budget.host_tier_planner import HostTierPlanner
from overspill.kv_cache.token_eviction.evictor import TokenEvictor
from overspill.kv_cache.token_eviction.policies import TOKEN_POLICIES
from overspill.sizes import KIB
from tests.support import model_variants, tiny
from tests.support.gpu import assert_same_output, generate_tokens, load_on_gpu

pytestmark = pytest.mark.usefixtures("fast_gpu")


@pytest.fixture(scope="module")
def dense_directory(tmp_path_factory):
    model = model_variants.build_variant("mistral", num_hidden_layers=2)
    return tiny.save_safetensors(model, tmp_path_factory.mktemp("dense"))


@pytest.fixture
def override_host_plan(monkeypatch):
    """Replace fields of every `HostTierPlan`. A tiny model's KV would otherwise always fit in RAM."""
    create_plan = HostTierPlanner.create_plan

    def override_fields(**fields):
        def create_modified_plan(planner, *arguments, **keywords):
            return create_plan(planner, *arguments, **keywords)._replace(**fields)

        monkeypatch.setattr(HostTierPlanner, "create_plan", create_modified_plan)

    return override_fields


@pytest.fixture
def record_cpu_eviction(monkeypatch):
    """Like `generate_on_cpu`, but it records the token scores.

    Later runs must compute scores close to those, and then evict by the recorded ones, so near ties cannot differ.
    """
    compute_scores = TokenEvictor._compute_scores
    recorded_scores = {}  # By position.

    def record_scores(evictor, token_scores):
        scores = compute_scores(evictor, token_scores).copy()
        recorded_scores.setdefault(token_scores.now, []).append(scores)
        return scores

    def replay_scores(evictor, token_scores):
        expected = recorded_scores[token_scores.now].pop(0)
        np.testing.assert_allclose(compute_scores(evictor, token_scores), expected, rtol=0.02, atol=1e-6)
        return expected

    def generate_and_record(*arguments, **options):
        monkeypatch.setattr(TokenEvictor, "_compute_scores", record_scores)
        output = generate_on_cpu(*arguments, **options)
        monkeypatch.setattr(TokenEvictor, "_compute_scores", replay_scores)
        return output

    yield generate_and_record
    assert not any(recorded_scores.values())


def generate_on_cpu(path, prompt, max_tokens=3, **options):
    with LLM(path, device="cpu", **options) as llm:
        return generate_tokens(llm, prompt, max_tokens)


@pytest.mark.parametrize("tier", ["RAM", "disk"])
def test_prefix_evicted_from_the_gpu_is_restored(dense_directory, override_host_plan, tier):
    if tier == "disk":
        override_host_plan(prefix_cache_bytes=50 * KIB)
    prompt = tiny.make_prompt(130, seed=1)
    with load_on_gpu(dense_directory, kv_memory=200 * KIB, context=192, recovery="swap") as llm:
        expected = generate_tokens(llm, prompt)
        generate_tokens(llm, tiny.make_prompt(130, seed=2))
        assert llm.stats()["gpu"]["ram"]["idle_kv_bytes"] > 0
        actual = generate_tokens(llm, prompt)
        stats = llm.stats()
    assert_same_output(actual, expected, tolerance=0.005)
    assert actual.cached_tokens >= 128
    assert (stats["kv"]["bytes_read"] > 0) == (tier == "disk")


def test_persisted_recurrent_state_is_reused_after_a_restart(tmp_path):
    model_directory = tiny.save_safetensors(model_variants.build_variant("qwen3_5"), tmp_path / "model")
    messages = [{"role": "system", "content": "Be very brief."}, {"role": "user", "content": "Hi"}]
    options = {"persist": True, "cache_dir": tmp_path / "cache"}
    with load_on_gpu(model_directory, **options) as llm:
        llm.chat(messages, max_tokens=1)
    messages[1]["content"] = "Yo"
    with load_on_gpu(model_directory, **options) as llm, LLM(model_directory, device="cpu") as cpu_llm:
        actual = llm.chat(messages, max_tokens=2)
        assert_same_output(actual, cpu_llm.chat(messages, max_tokens=2))
    assert actual.cached_tokens > 10


@pytest.mark.parametrize(("mode", "extent_count"), [("layer", None), ("0.5", 0), ("layer", 1)])
def test_kv_is_offloaded_to_ram_before_disk(dense_directory, override_host_plan, mode, extent_count):
    is_ram_limited = extent_count is not None
    if is_ram_limited:
        override_host_plan(swap_extent_count=extent_count)
    prompt = tiny.make_prompt(200)
    with load_on_gpu(dense_directory, kv_offload=mode, context=256) as llm:
        actual = generate_tokens(llm, prompt)
        stats = llm.stats()
    assert_same_output(actual, generate_on_cpu(dense_directory, prompt))
    assert stats["gpu"]["bytes_down"] > 0
    assert (stats["kv"]["bytes_read"] > 0) == is_ram_limited


def test_context_larger_than_gpu_kv_memory_runs_without_disk(dense_directory):
    prompt = tiny.make_prompt(500)
    with load_on_gpu(dense_directory, kv_memory=450 * KIB, disk=0, context=512) as llm:
        assert_same_output(generate_tokens(llm, prompt, 2), generate_on_cpu(dense_directory, prompt, 2))
        assert llm.stats()["kv"]["peak_bytes"] <= 450 * KIB


@pytest.mark.parametrize("policy", TOKEN_POLICIES)
def test_token_eviction_scores_match_the_cpu(dense_directory, record_cpu_eviction, policy):
    options = {"kv_budget": 32, "kv_policy": policy}
    prompt = tiny.make_prompt(80 if policy == "snapkv" else 95)
    expected = record_cpu_eviction(dense_directory, prompt, 4, **options)
    with load_on_gpu(dense_directory, **options) as llm:
        assert_same_output(generate_tokens(llm, prompt, 4), expected)
        assert llm.stats()["kv"]["evicted_tokens"] >= 48


@pytest.mark.parametrize(("policy", "extent_count"), [("keyformer", 0), ("snapkv", 9)])
def test_token_eviction_with_offload(dense_directory, override_host_plan, record_cpu_eviction, policy, extent_count):
    override_host_plan(swap_extent_count=extent_count)
    options = {"kv_budget": 128, "kv_policy": policy, "context": 256}
    prompt = tiny.make_prompt(200)
    expected = record_cpu_eviction(dense_directory, prompt, **options)
    with load_on_gpu(dense_directory, kv_offload="layer", prefill_chunk=64, **options) as llm:
        assert_same_output(generate_tokens(llm, prompt), expected)


@pytest.mark.parametrize("policy", ["window", "h2o"])
def test_token_eviction_with_latent_attention(tmp_path, record_cpu_eviction, policy):
    model_directory = tiny.save_safetensors(model_variants.build_variant("deepseek_v3", num_hidden_layers=1), tmp_path)
    options = {"kv_budget": 32, "kv_policy": policy}
    prompt = tiny.make_prompt(100)
    expected = record_cpu_eviction(model_directory, prompt, **options)
    with load_on_gpu(model_directory, **options) as llm:
        assert_same_output(generate_tokens(llm, prompt), expected)


@pytest.mark.parametrize("policy", ["window", "h2o"])
def test_int8_kv_with_offload_and_token_eviction(dense_directory, record_cpu_eviction, policy):
    options = {"kv_dtype": "int8", "kv_budget": 64, "kv_policy": policy, "context": 256}
    prompt = tiny.make_prompt(130)
    expected = record_cpu_eviction(dense_directory, prompt, **options)
    with load_on_gpu(dense_directory, kv_offload="layer", prefill_chunk=64, **options) as llm:
        assert_same_output(generate_tokens(llm, prompt), expected)
        assert llm.stats()["kv"]["evicted_tokens"] > 0


@pytest.mark.parametrize(
    ("options", "urgent_prompt_length"), [({}, 130), ({"kv_budget": 32}, 30)], ids=["no eviction", "eviction"]
)
def test_preempted_request_is_swapped_out_and_resumes(
    dense_directory, steps, record_cpu_eviction, options, urgent_prompt_length
):
    prompt = tiny.make_prompt(100, seed=1)
    urgent_prompt = tiny.make_prompt(urgent_prompt_length, seed=2)
    expected = record_cpu_eviction(dense_directory, prompt, 5, **options)
    with load_on_gpu(dense_directory, kv_memory=250 * KIB, context=192, max_running=1, **options) as llm:
        urgent_requests = llm.prepare_requests([urgent_prompt], {"max_tokens": 1, "priority": -1}, chat=False)
        steps.callbacks[len(steps) + 2] = lambda: llm.submit_requests(urgent_requests)
        actual = generate_tokens(llm, prompt, 5)
        stats = llm.stats()
    assert_same_output(actual, expected)
    assert stats["kv"]["preemptions"] == 1
    assert stats["kv"]["recomputed_tokens"] == 0
    assert stats["gpu"]["bytes_down"] > 0
