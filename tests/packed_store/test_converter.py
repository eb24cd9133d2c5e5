"""Packing a checkpoint, running the store, and exporting it."""

import shutil
import stat

import pytest

import overspill
from overspill import LLM
from overspill.errors import BudgetError, CheckpointError, InputError
from overspill.packed_store import writer
from overspill.packed_store.record_format import SEGMENT_BYTES
from overspill.platform import DIRECT_IO_ALIGNMENT
from tests.packed_store.helpers import PROMPT, list_expert_extents, load_and_generate
from tests.support import model_variants, tiny
from tests.support.cli import get_cli_error, run_cli


def save_checkpoint(variant, granite, directory):
    directory.mkdir()
    match variant:
        case "gguf":
            tiny.save_gguf(granite, directory / "model.gguf", split_max_tensors=9, small_first_shard=True)
        case "mxfp4":
            model_variants.save_mxfp4(directory)
        case _:
            tiny.save_safetensors(model_variants.build_variant(variant), directory, max_shard_size="2MB")


def read_files(*directories):
    return {path: path.read_bytes() for directory in directories for path in directory.iterdir()}


@pytest.mark.usefixtures("small_slabs")
@pytest.mark.parametrize("variant", ["gguf", "mixtral", "mxfp4", "deepseek_v3", "gemma4_moe", "qwen3_5_moe"])
def test_store_matches_its_checkpoint_and_exports_the_same_bytes(variant, granite, tmp_path, key_file):
    model_directory = tmp_path / "model"
    store = tmp_path / "store"
    save_checkpoint(variant, granite, model_directory)
    expected_output = load_and_generate(model_directory)
    weight_files = {
        path: data for path, data in read_files(model_directory).items() if path.suffix in (".gguf", ".safetensors")
    }
    assert weight_files

    overspill.pack(model_directory, store, key_file=key_file)
    shutil.rmtree(model_directory)
    with tiny.load_with_min_memory(store, key_file=key_file, context=64) as llm:
        assert tiny.generate_uncached(llm, PROMPT) == expected_output
        if variant != "mxfp4":  # Its experts fit in any budget.
            assert llm.stats()["experts"]["evictions"] > 10

    overspill.export(store, model_directory, key_file=key_file)
    assert {path: path.read_bytes() for path in weight_files} == weight_files
    assert load_and_generate(model_directory) == expected_output


def test_experts_of_many_segments_are_aligned_and_read_correctly(tmp_path, store_options, monkeypatch):
    monkeypatch.setattr(writer, "_STAGING_BYTES", 7 * SEGMENT_BYTES)  # So that a record also takes several writes.
    model = model_variants.build_variant("mixtral", intermediate_size=3000, num_hidden_layers=1)
    model_directory = tiny.save_safetensors(model, tmp_path / "model")
    store = tmp_path / "store"
    overspill.pack(model_directory, store, **store_options)
    extents = list_expert_extents(store, **store_options)
    assert len(extents) == 8
    for offset, size_bytes in extents:
        assert offset % DIRECT_IO_ALIGNMENT == 0
        assert size_bytes > 7 * SEGMENT_BYTES
    assert load_and_generate(store, **store_options) == load_and_generate(model_directory)


def test_keygen_pack_run_and_export_commands(moe_gguf, tmp_path):
    key_file = tmp_path / "key"
    store = tmp_path / "store"
    run_arguments = ("ab", "--raw", "--max-tokens", "5")
    assert run_cli("keygen", key_file).returncode == 0
    assert stat.S_IMODE(key_file.stat().st_mode) == 0o600
    assert "never overwritten" in get_cli_error("keygen", key_file)

    assert "Packing" in run_cli("pack", moe_gguf, store, "--key-file", key_file, "--memory", "300MiB").stderr
    expected_text = run_cli("run", moe_gguf, *run_arguments).stdout
    assert expected_text
    assert run_cli("run", store, *run_arguments, "--key-file", key_file).stdout == expected_text
    assert "give its --key-file" in get_cli_error("run", store, *run_arguments)

    run_cli("export", store, tmp_path / "output", "--key-file", key_file)
    assert (tmp_path / "output" / moe_gguf.name).read_bytes() == moe_gguf.read_bytes()


def test_interrupted_pack_does_not_load_and_can_run_again(moe_directory, tmp_path):
    def interrupt_at_end(done_bytes, total_bytes):
        if done_bytes == total_bytes:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        overspill.pack(moe_directory, tmp_path, progress=interrupt_at_end)
    with pytest.raises(CheckpointError, match="never finished"):
        LLM(tmp_path)
    overspill.pack(moe_directory, tmp_path)
    assert load_and_generate(tmp_path) == load_and_generate(moe_directory)


def test_invalid_arguments_are_rejected_and_overwrite_nothing(moe_directory, store, key_file, tmp_path, store_options):
    original_files = read_files(moe_directory, store)
    new_directory = tmp_path / "new"
    calls_by_message = {
        "is not empty": lambda: overspill.pack(moe_directory, store),
        "nothing is overwritten": lambda: overspill.pack(moe_directory, moe_directory),
        "specify a new or empty directory": lambda: overspill.export(store, moe_directory, **store_options),
        "already a store": lambda: overspill.pack(store, new_directory, **store_options),
        "is not a store": lambda: overspill.export(moe_directory, new_directory),
        "overspill keygen": lambda: overspill.pack(moe_directory, new_directory, key_file=tmp_path / "absent"),
        "inside the store that it encrypts": lambda: overspill.pack(moe_directory, tmp_path, key_file=key_file),
        "is not encrypted": lambda: LLM(moe_directory, key_file=key_file),
    }
    for expected_message, call in calls_by_message.items():
        with pytest.raises(InputError, match=expected_message):
            call()
    with pytest.raises(BudgetError, match="smallest that works"):
        overspill.pack(moe_directory, new_directory, memory="50MiB")
    assert read_files(moe_directory, store) == original_files


def test_pack_copies_only_the_config_and_the_tokenizer(moe_directory, key_file, tmp_path):
    model_directory = shutil.copytree(moe_directory, tmp_path / "model")
    shutil.copy(key_file, model_directory / "key.txt")
    overspill.pack(model_directory, tmp_path / "store", key_file=model_directory / "key.txt")
    assert (tmp_path / "store" / "config.json").exists()
    assert not (tmp_path / "store" / "key.txt").exists()
