"""Opening local checkpoints, including ones with missing or mismatched files."""

import errno
import json
import os
import subprocess
import sys

import gguf
import numpy as np
import pytest

from overspill.errors import CheckpointError, UnsupportedError
from tests.checkpoint.samples import (
    ARRAYS,
    CONFIG,
    INDEX_FILE,
    SHARD_NAMES,
    assert_has_sample_arrays,
    get_load_error,
    load_checkpoint,
    read_tensor_bytes,
    write_gguf,
    write_gguf_shards,
    write_safetensors,
)

CHECK_IMPORTS_SCRIPT = """
import sys
from overspill.checkpoint import open_checkpoint
open_checkpoint(sys.argv[1], check_config=print, notify=print)
assert not {"gguf", "huggingface_hub"} & set(sys.modules)
"""
# By the expected error text, functions that replace a deleted shard, given its path and its original contents.
SHARD_REPLACEMENTS = {
    "missing": lambda path, data: None,
    "empty": lambda path, data: path.write_bytes(b""),
    "truncated": lambda path, data: path.write_bytes(data[:-1]),
    "truncated, at 20 bytes": lambda path, data: path.write_bytes(data[:20]),
    "Git LFS pointer": lambda path, data: path.write_text("version https://git-lfs.github.com/spec/v1\nsize 9\n"),
    "not a regular file": lambda path, data: path.mkdir(),
}


@pytest.mark.parametrize("is_sharded", [False, True])
def test_safetensors_ranges_hold_the_weights(tmp_path, is_sharded):
    checked_configs = []
    checkpoint = load_checkpoint(write_safetensors(tmp_path, is_sharded), check_config=checked_configs.append)
    assert_has_sample_arrays(checkpoint)
    assert checkpoint.format == "safetensors"
    assert checkpoint.path == tmp_path
    assert checkpoint.config == CONFIG
    assert checkpoint.generation_config == {}
    assert checked_configs == [CONFIG]
    assert load_checkpoint(checkpoint.tensors["c"].file.path) == checkpoint


def test_generation_config_may_have_a_byte_order_mark(tmp_path):
    write_safetensors(tmp_path)
    (tmp_path / "generation_config.json").write_text('{"top_k": 5}', encoding="utf-8-sig")
    assert load_checkpoint(tmp_path).generation_config == {"top_k": 5}


def test_tilde_expands_and_a_local_path_takes_precedence_over_a_hub_id(tmp_path, monkeypatch):
    write_gguf(tmp_path / "owner/name/m-Q8_0.gguf")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert load_checkpoint("~/owner/name") == load_checkpoint("owner/name") == load_checkpoint("owner/name:q8_0")


@pytest.mark.parametrize("model", ["nothing", "./a/b", "models/m.gguf", "a/b/c", "~nobody-at-all/m", "a\nb", ":Q8_0"])
def test_missing_path_is_not_treated_as_a_hub_id(model):
    assert "no such file or directory; give a path" in get_load_error(model)


def test_opening_safetensors_imports_neither_gguf_nor_the_hub_client(tmp_path):
    subprocess.run([sys.executable, "-c", CHECK_IMPORTS_SCRIPT, write_safetensors(tmp_path)], check=True)


def test_gguf_parser_matches_the_reference_reader(tmp_path):
    def add_every_type(writer):
        writer.add_custom_alignment(256)
        for name in ("uint8", "uint16", "uint32", "uint64"):
            getattr(writer, f"add_{name}")(name, 200)
        for name in ("int8", "int16", "int32", "int64", "float32", "float64"):
            getattr(writer, f"add_{name}")(name, -3)
        writer.add_bool("bool", True)
        writer.add_array("numbers", [1, 2])
        for ggml_type, (_, block_bytes) in gguf.GGML_QUANT_SIZES.items():
            data = np.full((2, 3, 2 * block_bytes), ggml_type.value, np.uint8)
            writer.add_tensor(ggml_type.name, data, raw_dtype=ggml_type)

    path = write_gguf(tmp_path / "no-extension", add_every_type)
    checkpoint = load_checkpoint(path)
    reference = gguf.GGUFReader(path)
    expected_config = {key: field.contents() for key, field in reference.fields.items() if not key.startswith("GGUF.")}
    assert checkpoint.config == expected_config
    for tensor, expected in zip(checkpoint.tensors.values(), reference.tensors, strict=True):
        assert tensor.name == expected.name
        assert tensor.format == expected.tensor_type.name
        assert tensor.shape == tuple(expected.shape[::-1])
        assert read_tensor_bytes(tensor) == expected.data.tobytes()


def test_gguf_sampling_metadata_becomes_the_generation_config(tmp_path):
    def add_sampling_metadata(writer):
        writer.add_sampling_temp(0.5)
        writer.add_sampling_top_k(7)
        writer.add_sampling_top_p(0.75)
        writer.add_sampling_min_p(0.25)
        writer.add_sampling_penalty_repeat(1.5)

    checkpoint = load_checkpoint(write_gguf(tmp_path / "m.gguf", add_sampling_metadata))
    expected = {"temperature": 0.5, "top_k": 7, "top_p": 0.75, "min_p": 0.25, "repetition_penalty": 1.5}
    assert checkpoint.generation_config == expected


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_sharded_gguf_opens_from_any_shard(tmp_path, small_first_shard):
    shard_paths = write_gguf_shards(tmp_path, small_first_shard=small_first_shard)
    for model in (tmp_path, *shard_paths):
        checkpoint = load_checkpoint(model)
        assert_has_sample_arrays(checkpoint)
        assert checkpoint.path == shard_paths[0]
        assert checkpoint.config["general.architecture"] == "llama"


def test_foreign_or_renamed_gguf_shard_is_rejected(tmp_path):
    shard_paths = write_gguf_shards(tmp_path / "one")
    foreign_arrays = ARRAYS | {"d": ARRAYS["a"], "e": ARRAYS["a"]}
    foreign_paths = write_gguf_shards(tmp_path / "two", split_max_tensors=2, arrays=foreign_arrays)
    foreign_paths[1].replace(shard_paths[1])
    assert f"{shard_paths[1]}: is not shard 2 of 3" in get_load_error(shard_paths[0])
    renamed_path = shard_paths[0].rename(tmp_path / "renamed.gguf")
    assert "is one of 3 shards" in get_load_error(renamed_path)


def test_safetensors_shards_must_match_their_index(tmp_path):
    write_safetensors(tmp_path, is_sharded=True)
    first_path = tmp_path / SHARD_NAMES[0]
    second_path = tmp_path / SHARD_NAMES[1]
    first_data = first_path.read_bytes()
    second_path.replace(first_path)
    second_path.write_bytes(first_data)
    assert "do not belong together" in get_load_error(tmp_path)
    first_path.write_bytes(first_data)
    assert "appears twice" in get_load_error(tmp_path)


@pytest.mark.parametrize("name", ["../x.safetensors", "/x.safetensors", "..\\x", "C:x", "", "a\0b", "\ud800"])
def test_index_cannot_name_a_file_outside_its_directory(tmp_path, name):
    write_safetensors(tmp_path, is_sharded=True)
    (tmp_path / INDEX_FILE).write_text(json.dumps({"weight_map": {"a": name}}))
    assert "not a file inside its directory" in get_load_error(tmp_path)


@pytest.mark.parametrize("expected_reason", SHARD_REPLACEMENTS)
@pytest.mark.parametrize("checkpoint_format", ["gguf", "safetensors"])
def test_error_names_a_bad_shard_and_the_reason(tmp_path, checkpoint_format, expected_reason):
    if checkpoint_format == "gguf":
        shard_path = write_gguf_shards(tmp_path)[1]
    else:
        shard_path = write_safetensors(tmp_path, is_sharded=True) / SHARD_NAMES[1]
    data = shard_path.read_bytes()
    shard_path.unlink()
    SHARD_REPLACEMENTS[expected_reason](shard_path, data)
    location, _, reason = get_load_error(tmp_path).partition(": ")
    assert location == str(shard_path)
    assert expected_reason in reason


def test_error_names_an_unreadable_file(tmp_path, monkeypatch):
    def raise_io_error(descriptor):
        raise OSError(errno.EIO, "Input/output error")

    path = write_gguf(tmp_path / "m.gguf")
    with monkeypatch.context() as patch:
        patch.setattr(os, "fstat", raise_io_error)
        assert get_load_error(path) == f"{path}: cannot be read (Input/output error)"


@pytest.mark.parametrize(
    ("file_names", "error_type", "expected_reason"),
    [
        ([], CheckpointError, "has no weights"),
        (["mmproj-F16.gguf"], CheckpointError, "has no weights"),
        (["config.json", "pytorch_model.bin"], UnsupportedError, "only pickled weights"),
        (["model.safetensors"], CheckpointError, "config.json is missing"),
        (["config.json", SHARD_NAMES[0]], CheckpointError, f"{INDEX_FILE} is missing"),
    ],
)
def test_error_names_what_a_directory_lacks(tmp_path, file_names, error_type, expected_reason):
    for name in file_names:
        (tmp_path / name).write_text("{}")
    assert expected_reason in get_load_error(tmp_path, error_type)
