"""MTP heads match a reference that is composed of transformers' layers, in every form in which they are stored."""

import functools
from dataclasses import replace

import numpy as np
import pytest

from overspill.backends.numerics import hash_forward
from overspill.errors import CheckpointError, UnsupportedError
from overspill.models.registry import build_model, build_mtp_head, is_mtp_only
from tests.models.mtp_runner import CHAINED_STEP_COUNT, compute_head_logprobs, open_path
from tests.support import mtp, tiny
from tests.support.gguf_editor import copy_gguf
from tests.support.gpu import LOGPROB_TOLERANCE
from tests.support.model_variants import build_variant

TOKEN_IDS = tiny.make_prompt(40, seed=1)  # More than the indexers select, and than DeepSeek-V4's window.
TOLERANCE = 0.005


@pytest.fixture(scope="module")
def get_safetensors(tmp_path_factory):
    return functools.cache(lambda name: mtp.save_safetensors_with_head(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="module")
def get_gguf(convert_to_gguf, tmp_path_factory):
    @functools.cache
    def convert_variant_with_head(name, is_head_only=False):
        directory = tmp_path_factory.mktemp("gguf") / name
        return mtp.save_gguf_with_head(name, directory, convert_to_gguf, is_head_only=is_head_only)

    return convert_variant_with_head


@functools.cache
def compute_expected_logprobs(name, token_count):
    """The reference for `compute_head_logprobs`."""
    head = mtp.get_reference_head(name)
    prompt_length = token_count - CHAINED_STEP_COUNT
    model_states = head.compute_model_states(TOKEN_IDS[: prompt_length - 1])
    input_states = np.concatenate([np.zeros_like(model_states[:1]), model_states])
    for end in range(prompt_length, token_count + 1):
        logprobs, output_states = head.compute_outputs(TOKEN_IDS[:end], input_states)
        input_states = np.concatenate([input_states, output_states[-1:]])
    return logprobs


def assert_matches_reference(name, path, head_path=None, token_count=None, tolerance=TOLERANCE, **options):
    token_ids = TOKEN_IDS[:token_count]
    actual = compute_head_logprobs(path, token_ids, head_path, **options)
    np.testing.assert_allclose(actual, compute_expected_logprobs(name, len(token_ids)), atol=tolerance, rtol=0)


def build_head(checkpoint, head_checkpoint=None):
    return build_mtp_head(build_model(checkpoint), checkpoint, head_checkpoint)


def edit_tensors(checkpoint, removed_part=None, **added_sources):
    """Remove the tensors whose names contain `removed_part`, and add copies of tensors under new names."""
    tensors = {name: tensor for name, tensor in checkpoint.tensors.items() if removed_part not in name.split(".")}
    tensors |= {name: replace(checkpoint.tensors[source], name=name) for name, source in added_sources.items()}
    return replace(checkpoint, tensors=tensors)


@pytest.mark.parametrize("name", mtp.HEAD_LAYOUTS)
def test_head_in_safetensors_matches_reference(get_safetensors, name):
    assert_matches_reference(name, get_safetensors(name))


@pytest.mark.parametrize("name", ["qwen3_5_moe", "qwen4_moe", "glm_moe_dsa", "glm5_next"])
def test_head_in_the_models_gguf_matches_reference(get_gguf, name):
    assert_matches_reference(name, get_gguf(name))


@pytest.mark.parametrize("name", ["qwen4_moe", "deepseek_v4"])
def test_head_in_its_own_gguf_matches_reference(get_safetensors, get_gguf, name):
    assert_matches_reference(name, get_safetensors(name), get_gguf(name, is_head_only=True))


@pytest.mark.usefixtures("gpu")
def test_head_on_the_gpu_matches_reference(get_gguf):
    options = {"device": "cuda", "threads": 2, "max_running": 2}
    assert_matches_reference("qwen4_moe", get_gguf("qwen4_moe"), token_count=7, tolerance=LOGPROB_TOLERANCE, **options)


def test_sparse_attention_head_without_an_indexer_is_dense(get_gguf, tmp_path):
    source_path = get_gguf("glm_moe_dsa")
    tensors = {name: None for name in open_path(source_path).tensors if name.startswith("blk.4.indexer")}
    path = copy_gguf(source_path, tmp_path / "model.gguf", tensors=tensors)
    assert [spec.layer_type for spec in build_head(open_path(path)).kv_cache_specs] == ["latent"]
    assert_matches_reference("glm_moe_dsa", path, token_count=20)  # The reference's indexer selects all of these.


def test_head_continues_the_models_layers_and_has_its_own_caches(get_gguf):
    head = build_head(open_path(get_gguf("qwen3_5_moe")))
    assert head.layer_order == head.kv_cache_layer_indices == [3]
    assert [spec.layer_type for spec in head.kv_cache_specs] == ["full"]
    assert [len(experts) for experts in head.experts_by_layer] == [12]
    assert (head.top_k, head.vocab_size, head.hidden_state_width) == (3, len(tiny.VOCAB), 64)


@pytest.mark.parametrize(
    ("model_name", "head_name"), [("token_embd", "nextn.embed_tokens"), ("output", "nextn.shared_head_head")]
)
def test_head_file_shares_the_models_matrix_unless_its_layer_has_another(get_gguf, model_name, head_name):
    def hash_head(head_checkpoint):
        return hash_forward(build_head(checkpoint, head_checkpoint).forward)

    checkpoint = open_path(get_gguf("qwen4_moe"))
    head_file = open_path(get_gguf("qwen4_moe", is_head_only=True))
    matrix_name = f"{model_name}.weight"
    shared_hash = hash_head(edit_tensors(head_file, model_name))
    assert shared_hash == hash_head(head_file)
    tensors_with_matrix_in_layer = head_file.tensors | {f"blk.3.{head_name}.weight": head_file.tensors[matrix_name]}
    assert shared_hash != hash_head(replace(head_file, tensors=tensors_with_matrix_in_layer))


@pytest.mark.parametrize(
    ("name", "sources"),
    [
        ("deepseek_v3", {"model.layers.3.embed_tokens.weight": "lm_head.weight"}),
        ("deepseek_v3", {"model.layers.3.shared_head.head.weight": "lm_head.weight"}),
        ("deepseek_v4", {"mtp.0.emb.tok_emb.weight": "head.weight"}),
        ("deepseek_v4", {"mtp.0.head.weight": "head.weight"}),
    ],
)
def test_head_in_safetensors_uses_its_own_matrix(get_safetensors, name, sources):
    checkpoint = open_path(get_safetensors(name))
    head = build_head(edit_tensors(checkpoint, **sources))
    assert hash_forward(head.forward) != hash_forward(build_head(checkpoint).forward)


def test_only_a_head_without_its_model_is_mtp_only(get_gguf, get_safetensors):
    assert is_mtp_only(open_path(get_gguf("deepseek_v4", is_head_only=True)))
    assert not is_mtp_only(open_path(get_gguf("qwen4_moe")))
    assert not is_mtp_only(open_path(get_safetensors("glm5_next")))


def test_checkpoint_without_a_head_gives_none(get_gguf, get_safetensors, tmp_path):
    assert build_head(open_path(tiny.save_safetensors(build_variant("qwen3_5"), tmp_path))) is None
    assert build_head(edit_tensors(open_path(get_gguf("qwen4_moe")), "3")) is None  # It still declares one.
    dspark_tensors = {"mtp.0.main_proj.weight": "mtp.0.e_proj.weight"}
    assert build_head(edit_tensors(open_path(get_safetensors("deepseek_v4")), "e_proj", **dspark_tensors)) is None


@pytest.mark.parametrize(
    ("removed_part", "added_sources", "error_type", "message"),
    [
        ("eh_proj", {}, CheckpointError, "no tensor blk.3.nextn.eh_proj"),
        (None, {"blk.3.nextn.hnorm.weight": "blk.3.nextn.enorm.weight"}, CheckpointError, "hnorm.weight has shape"),
        (None, {"blk.3.nextn.gate.weight": "output.weight"}, UnsupportedError, "blk.3.nextn.gate"),
        (None, {"output.weight": "blk.3.ffn_gate_inp.weight"}, CheckpointError, "vocabulary size is 20, not 258"),
        (None, {"d2t": "blk.3.nextn.enorm.weight"}, UnsupportedError, "reduced vocabulary"),
    ],
)
def test_invalid_head_error_names_the_cause(get_gguf, removed_part, added_sources, error_type, message):
    head_file = edit_tensors(open_path(get_gguf("qwen4_moe", is_head_only=True)), removed_part, **added_sources)
    with pytest.raises(error_type, match=message):
        build_head(open_path(get_gguf("qwen4_moe")), head_file)


def test_unknown_tensor_beside_qwens_mtp_layer_is_rejected(get_safetensors):
    checkpoint = open_path(get_safetensors("qwen3_5"))
    assert build_head(edit_tensors(checkpoint, **{"mtp.layers.1.mlp.up_proj.weight": "mtp.fc.weight"}))
    with pytest.raises(UnsupportedError, match=r"mtp\.gate"):
        build_head(edit_tensors(checkpoint, **{"mtp.gate.weight": "mtp.fc.weight"}))


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("qwen3_5", {}, "family is 'qwen4exp', not 'qwen3_5_text'"),
        ("qwen4", {"hidden_size": 96}, "hidden size is 64, not 96"),
        ("qwen4", {"hc_count": 2}, "hidden state width is 256, not 128"),
        ("qwen4", {"num_hidden_layers": 1, "layer_types": ["full_attention"]}, "layer count is 3, not 1"),
    ],
)
def test_head_of_another_model_is_rejected(get_gguf, tmp_path, name, overrides, message):
    checkpoint = open_path(tiny.save_safetensors(build_variant(name, **overrides), tmp_path))
    with pytest.raises(CheckpointError, match=message):
        build_head(checkpoint, open_path(get_gguf("qwen4_moe", is_head_only=True)))


def test_head_of_an_unsupported_family_is_refused_only_as_a_separate_checkpoint(tmp_path):
    checkpoint = open_path(tiny.save_safetensors(build_variant("qwen3"), tmp_path))
    checkpoint = edit_tensors(checkpoint, **{"mtp.layers.0.input_layernorm.weight": "model.norm.weight"})
    assert build_head(checkpoint) is None
    with pytest.raises(UnsupportedError, match="family 'qwen3' is not supported"):
        build_head(checkpoint, replace(checkpoint, path=tmp_path / "head"))
