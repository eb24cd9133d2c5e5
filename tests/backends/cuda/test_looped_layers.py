"""The GPU's ways of finding experts, for a model that accesses a layer several times in one step."""

import pytest

from overspill import LLM
from overspill.expert_cache.trace import read_trace
from tests.support import model_variants, tiny
from tests.support.gpu import assert_same_output, generate_tokens, limit_gpu_experts, load_on_gpu

pytestmark = pytest.mark.usefixtures("fast_gpu")
PROMPT = tiny.make_prompt(2)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """A model that runs layers 0, 1, 2, 1, 2."""
    layer_types = ["hybrid_sliding"] * 3
    model = model_variants.build_variant("inkling2_loop", num_hidden_layers=3, layer_types=layer_types)
    return tiny.save_safetensors(model, tmp_path_factory.mktemp("inkling"))


def read_accesses(trace_path):
    return [access.expert_indices.tolist() for access in read_trace(trace_path).accesses]


@pytest.mark.parametrize("expert_lookup", ["admission", "host"])
def test_output_and_routing_match_the_cpu(directory, tmp_path, monkeypatch, expert_lookup):
    """With `admission`, later accesses evict the experts of earlier passes. `host` streams each layer's experts."""
    with LLM(directory, device="cpu", trace=tmp_path / "cpu.jsonl") as llm:
        expected = generate_tokens(llm, PROMPT, 2)
    if expert_lookup == "host":
        monkeypatch.setattr("overspill.expert_cache.step_lease.StepLeaseManager.acquire", lambda *_: None)
    with load_on_gpu(directory, context=64, prefetch=False, trace=tmp_path / "gpu.jsonl") as llm:
        llm._engine.call_between_steps(lambda *_: llm._experts.gpu_tier.wait_for_loads())
        if expert_lookup == "admission":
            limit_gpu_experts(llm, 10)
        assert_same_output(generate_tokens(llm, PROMPT, 2), expected)
        assert llm._engine.core._backend._model.expert_lookup == expert_lookup
        stats = llm.stats()["experts"]
    accesses = read_accesses(tmp_path / "gpu.jsonl")
    assert accesses == read_accesses(tmp_path / "cpu.jsonl")
    assert stats["hits"] + stats["misses"] == sum(map(len, accesses))
    assert (stats["misses"] > 0) == (expert_lookup == "admission")
