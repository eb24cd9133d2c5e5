"""Compares transformers models that use the expert cache with the same models holding their own experts."""

import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import overspill
from overspill import LLM
from overspill.errors import BudgetError, InputError, UnsupportedError
from overspill.hf import from_pretrained
from tests.support import model_variants, tiny

pytestmark = pytest.mark.usefixtures("small_slabs")
LOCAL_EXPERTS = {"num_local_experts": 16}
ROUTED_EXPERTS = {"n_routed_experts": 16}
TOP_2 = {"num_experts_per_tok": 2}
PLAIN_MOE = {"num_experts": 16, "moe_intermediate_size": 96} | TOP_2
GROUPED_MOE = (
    ROUTED_EXPERTS | TOP_2 | {"moe_intermediate_size": 96, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
)
MAMBA = {"mamba_n_heads": 4, "mamba_d_state": 8, "layer_types": ["mamba", "attention", "mamba"]}
FAMILIES = {
    **{
        name: model_variants.VARIANTS[name][:2]
        for name in ("granitemoe", "gpt_oss", "gemma4_moe", "qwen3_5_moe", "deepseek_v3")
    },
    **{
        family: (family, settings | {"pad_token_id": 0, "bos_token_id": 0})
        for family, settings in {
            "afmoe": PLAIN_MOE | {"head_dim": 16},
            "aria_text": {"moe_num_experts": 16, "moe_topk": 2},
            "deepseek_v2": model_variants.MLA_CONFIG | {"n_group": 1, "topk_group": 1},
            "dots1": GROUPED_MOE | {"n_shared_experts": 1},
            "ernie4_5_moe": {"moe_num_experts": 16, "moe_k": 2, "moe_intermediate_size": 96},
            "flex_olmo": {"num_experts": 16} | TOP_2,
            "glm4_moe": GROUPED_MOE,
            "granitemoehybrid": LOCAL_EXPERTS | MAMBA | {"shared_intermediate_size": 32},
            "granitemoeshared": LOCAL_EXPERTS | {"shared_intermediate_size": 32},
            "hunyuan_v1_moe": {"num_experts": 16, "moe_topk": 2, "head_dim": 16},
            "jamba": {"num_experts": 16, "expert_layer_period": 1, "expert_layer_offset": 0, "attn_layer_offset": 1}
            | {"use_mamba_kernels": False},
            "lfm2_moe": PLAIN_MOE | {"num_dense_layers": 1, "layer_types": ["conv", "full_attention", "conv"]},
            "minimax_m2": LOCAL_EXPERTS | TOP_2 | {"head_dim": 16},
            "mixtral": LOCAL_EXPERTS | {"intermediate_size": 77},
            "nemotron_h": ROUTED_EXPERTS
            | TOP_2
            | {"moe_intermediate_size": 96, "moe_shared_expert_intermediate_size": 32}
            | {"layers_block_type": ["moe", "attention", "moe"], "head_dim": 16},
            "phimoe": LOCAL_EXPERTS,
            "qwen2_moe": PLAIN_MOE | {"shared_expert_intermediate_size": 32},
            "qwen3_next": PLAIN_MOE | model_variants.GATED_DELTA_NET_CONFIG | {"shared_expert_intermediate_size": 32},
        }.items()
    },
}
TOKEN_IDS = torch.tensor([tiny.make_prompt(24), tiny.make_prompt(24, 1)])


def get_min_memory_mib(failing_call):
    with pytest.raises(BudgetError, match="smallest that works") as error:
        failing_call()
    return int(re.search(r"(\d+)MiB$", str(error.value))[1])


def load_with_min_memory(path, **options):
    """The minimum budget is rounded up to 1 MiB, so give the excess to `reserve`."""
    memory = f"{get_min_memory_mib(lambda: from_pretrained(path, memory='1MiB', **options))}MiB"
    runtime = from_pretrained(path, memory=memory, **options).overspill
    excess_bytes = runtime.cache.compute_cache.arena.capacity_bytes - runtime._min_arena_bytes
    return from_pretrained(path, memory=memory, reserve=excess_bytes, **options)


def train_experts(model, learning_rate):
    """Run three SGD steps and return their losses."""
    losses = []
    with model.requires_grad_(False).overspill.sgd(learning_rate):
        for _ in range(3):
            loss = model(TOKEN_IDS, labels=TOKEN_IDS).loss
            loss.backward()
            losses.append(loss.item())
    return losses


@pytest.mark.parametrize("name", FAMILIES)
def test_logits_match_transformers_under_eviction_and_from_an_encrypted_store(name, tmp_path):
    family, settings = FAMILIES[name]
    directory = tiny.save_safetensors(tiny.build_random_model(family, **settings), tmp_path / "model")
    reference = transformers.AutoModelForCausalLM.from_pretrained(directory, experts_implementation="eager")
    key_file = tmp_path / "key"
    overspill.keygen(key_file)
    overspill.pack(directory, tmp_path / "store", key_file=key_file)
    model = load_with_min_memory(directory)
    store_model = from_pretrained(tmp_path / "store", key_file=key_file)
    with torch.no_grad():
        logits = model(TOKEN_IDS, use_cache=False).logits
        torch.testing.assert_close(logits, reference(TOKEN_IDS, use_cache=False).logits, atol=2e-4, rtol=1e-4)
        assert torch.equal(store_model(TOKEN_IDS, use_cache=False).logits, logits)
    assert type(model) is type(reference)
    expert_stats = model.stats()["experts"]
    assert expert_stats["evictions"] > expert_stats["entries"]
    assert expert_stats["held_bytes"] < expert_stats["total_bytes"] / 3


def test_generate_uses_expert_options_and_writes_a_trace(granite, moe_directory, tmp_path):
    model = load_with_min_memory(moe_directory, expert_policy="lru", pin="1:4", trace=tmp_path / "trace")
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False}
    assert torch.equal(model.generate(TOKEN_IDS[:1], **options), granite.generate(TOKEN_IDS[:1], **options))
    phases = [json.loads(line)["phase"] for line in (tmp_path / "trace").read_text().splitlines()]
    assert (phases, model.stats()["experts"]["pinned"]) == (["prefill"] + ["decode"] * 5, 1)
    model.overspill.close()
    with pytest.raises(overspill.OverspillError, match="closed"):
        model(TOKEN_IDS)


def test_experts_are_not_parameters_and_save_pretrained_is_rejected(granite, tmp_path):
    model = from_pretrained(tiny.save_safetensors(tiny.build_random_model("granitemoe").bfloat16(), tmp_path))
    expected_count = sum(weight.numel() for name, weight in granite.named_parameters() if "experts" not in name)
    assert sum(weight.numel() for weight in model.parameters()) == expected_count
    assert model(TOKEN_IDS).logits.dtype == torch.bfloat16
    with pytest.raises(UnsupportedError, match="overspill export"):
        model.save_pretrained(tmp_path / "saved")


def test_unsupported_options_and_models_are_rejected(moe_directory, moe_gguf, tmp_path):
    for name in ("kv_budget", "kv_offload", "persist", "device", "device_map"):
        with pytest.raises(InputError, match=name):
            from_pretrained(moe_directory, **{name: 64})
    with pytest.raises(UnsupportedError, match="GGUF"):
        from_pretrained(moe_gguf)
    with pytest.raises(UnsupportedError, match="has no experts"):
        from_pretrained(tiny.save_safetensors(tiny.build_random_model("llama"), tmp_path / "dense"))
    with pytest.raises(UnsupportedError, match=r"overspill\.hf\.from_pretrained"):
        LLM(tiny.save_safetensors(tiny.build_random_model("phimoe"), tmp_path / "other"))
    with pytest.raises(UnsupportedError, match="overspill pack"), from_pretrained(moe_directory).overspill.sgd(0.1):
        pass


def test_import_does_not_modify_transformers():
    code = "from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS as all; before = list(all)"
    subprocess.run([sys.executable, "-c", f"{code}; import overspill.hf; assert list(all) == before"], check=True)


@pytest.mark.parametrize("name", ["granitemoe", "gpt_oss", "mixtral"])
def test_fine_tuning_under_eviction_gives_the_weights_of_plain_sgd(name, tmp_path):
    family, settings = FAMILIES[name]
    reference = tiny.build_random_model(family, **settings)
    directory = tiny.save_safetensors(reference, tmp_path / "model")
    learning_rate = 0.5
    exported = []
    for store in (tmp_path / "resident", tmp_path / "evicting"):
        overspill.pack(directory, store)
        memory = None
        if store.name == "evicting":
            memory = f"{get_min_memory_mib(load_with_min_memory(store).overspill.sgd(learning_rate).__enter__)}MiB"
        model = from_pretrained(store, memory=memory)
        losses = train_experts(model, learning_rate)
        assert losses[2] < losses[1] < losses[0]
        assert (model.stats()["experts"]["evictions"] > 0) == (store.name == "evicting")
        overspill.export(store, store.with_suffix(".out"))
        exported.append(load_file(store.with_suffix(".out") / "model.safetensors"))
    torch.testing.assert_close(*exported, rtol=0, atol=0)

    expert_weights = [weight for key, weight in reference.named_parameters() if re.search(r"experts\.\w+_proj$", key)]
    for _ in range(3):
        gradients = torch.autograd.grad(reference(TOKEN_IDS, labels=TOKEN_IDS).loss, expert_weights)
        for weight, gradient in zip(expert_weights, gradients, strict=True):
            weight.data -= learning_rate * gradient
    tuned = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "evicting.out")
    torch.testing.assert_close(tuned.state_dict(), reference.state_dict(), atol=1e-4, rtol=1e-3)
    if name != "mixtral":  # LLM does not support this variant's intermediate size of 77.
        with LLM(tmp_path / "evicting") as llm:
            assert tiny.measure_max_logprob_error(llm, reference, tiny.make_prompt(24)) < 0.01


def test_gradients_pass_through_experts_that_are_not_tuned(granite, moe_directory):
    gradients = [
        torch.autograd.grad(model(TOKEN_IDS, labels=TOKEN_IDS).loss, model.model.embed_tokens.weight)
        for model in (load_with_min_memory(moe_directory), granite)
    ]
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("sequence_count", [1, 2])
def test_no_pass_mixes_old_and_new_weights(moe_directory, tmp_path, sequence_count):
    overspill.pack(moe_directory, tmp_path)
    tuned = from_pretrained(tmp_path)
    reader = from_pretrained(tmp_path)
    kv_cache = reader(TOKEN_IDS[:sequence_count]).past_key_values
    with tuned.overspill.sgd(0.1), pytest.raises(overspill.OverspillError, match="one backward pass for each"):
        sum(tuned(TOKEN_IDS, labels=TOKEN_IDS).loss for _ in range(2)).backward()
    with pytest.raises(overspill.OverspillError, match="again from its prompt"):
        reader(TOKEN_IDS[:sequence_count, :1], cache=kv_cache)
    assert torch.equal(reader(TOKEN_IDS).logits, tuned(TOKEN_IDS).logits)


def test_the_example_lowers_the_loss(moe_directory, tmp_path, monkeypatch, capsys):
    overspill.pack(moe_directory, tmp_path / "store")
    (tmp_path / "text").write_text("A short text to learn by heart.")
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path / "store"), str(tmp_path / "text"), "--steps=2"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "fine_tune.py"))
    first, second = map(float, re.findall(r"loss (\S+)", capsys.readouterr().out))
    assert second < first
