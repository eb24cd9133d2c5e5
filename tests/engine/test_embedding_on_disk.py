"""An engine whose token embedding stays on disk: results, stats, plans, packed stores and read errors."""

import filecmp
import json
import shutil
from contextlib import closing

import numpy as np
import pytest

import overspill
from overspill import LLM
from overspill.backends.cuda import backend as cuda_backend
from overspill.backends.row_tables import table
from overspill.backends.specs import tables as table_specs
from overspill.builder.engine_builder import GpuEngineBuilder
from overspill.builder.gpu_self_test import run_gpu_self_test
from overspill.builder.model_loader import plan_model
from overspill.config.load import LoadOptions
from overspill.errors import CheckpointError, CorruptStoreError
from overspill.models.registry import build_model, check_config
from overspill.packed_store import converter, open_model, record_layout
from overspill.packed_store.loader import find_store
from overspill.packed_store.manifest import MANIFEST_FILE, RECORDS_FILE
from overspill.packed_store.record_format import TABLE_SEGMENT_BYTES
from overspill.sizes import GIB
from overspill.storage import row_reader
from tests.support import tiny
from tests.support.model_variants import build_variant

PROMPT = tiny.make_prompt(150)
TABLE_BYTES = len(tiny.VOCAB) * 64 * 4


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    model = tiny.build_random_model("granitemoe", tie_word_embeddings=False)
    return tiny.save_safetensors(model, tmp_path_factory.mktemp("untied"))


@pytest.fixture(scope="module")
def expected(model_directory):
    """The result with a resident embedding."""
    with LLM(model_directory, device="cpu") as llm:
        assert llm.stats()["tables"]["total_bytes"] == 0
        return tiny.generate_uncached(llm, PROMPT)


@pytest.fixture(autouse=True)
def embedding_on_disk(expected, monkeypatch):
    monkeypatch.setattr(table_specs, "MAX_ROW_CACHE_BYTES", 0)


def pack_model(model_directory, directory, monkeypatch, *, format_version, is_encrypted):
    """Return the store and its options. Its table has several records, whose size is no multiple of a row's."""
    monkeypatch.setattr(record_layout, "_MAX_DENSE_RECORD_BYTES", 20_000)
    if format_version == 2:
        monkeypatch.setattr(converter, "_MIN_TABLE_BYTES", 0)
    options = {"key_file": None}
    if is_encrypted:
        options["key_file"] = directory / "key"
        overspill.keygen(options["key_file"])
    overspill.pack(model_directory, directory / "store", **options)
    assert json.loads((directory / "store" / MANIFEST_FILE).read_text())["format"] == format_version
    return directory / "store", options


@pytest.mark.parametrize("cached_tokens", [8, 8192])
def test_result_equals_that_of_a_resident_embedding(model_directory, expected, monkeypatch, cached_tokens):
    monkeypatch.setattr(table, "_CACHED_TOKENS", cached_tokens)
    with LLM(model_directory, device="cpu", prefill_chunk=64) as llm:
        assert tiny.generate_uncached(llm, PROMPT) == expected
        stats = llm.stats()
    assert stats["tables"]["rows"] == stats["engine"]["computed_tokens"] > stats["tables"]["hits"] > 0
    assert stats["tables"]["total_bytes"] == TABLE_BYTES
    assert min(stats["tables"][key] for key in ("bytes_read", "stall_s", "host_s")) > 0


def test_tied_embedding_stays_resident(moe_directory):
    with LLM(moe_directory, device="cpu") as llm:
        assert llm.stats()["tables"]["total_bytes"] == 0


def test_plan_agrees_with_the_engine(model_directory, expected, small_slabs):
    report = plan_model(model_directory, device="cpu")
    assert report["table_bytes"] == TABLE_BYTES
    with LLM(model_directory, device="cpu", memory=report["smallest_budget_bytes"]) as llm:
        assert tiny.generate_uncached(llm, PROMPT) == expected
        assert llm.stats()["weight_bytes"] == report["weight_bytes"]


def test_read_error_in_a_leased_gpu_step_fails_only_that_step(model_directory, expected, fast_gpu, monkeypatch):
    def fail_read(reader):
        wait_for_rows(reader)
        raise CheckpointError("cannot read the table")

    wait_for_rows = row_reader.FileRowReader.wait_for_rows
    with LLM(model_directory, device="cuda", context=128) as llm:
        token_ids, logprobs = tiny.generate_uncached(llm, [5, 6], max_tokens=2)
        with monkeypatch.context() as patch:
            patch.setattr(row_reader.FileRowReader, "wait_for_rows", fail_read)
            with pytest.raises(CheckpointError, match="cannot read the table"):
                tiny.generate_uncached(llm, [7], max_tokens=1)
        assert tiny.generate_uncached(llm, [5, 6], max_tokens=2)[0] == token_ids
    with LLM(model_directory, device="cpu") as llm:
        np.testing.assert_allclose(tiny.generate_uncached(llm, [5, 6], max_tokens=2)[1], logprobs, atol=0.02)


def test_gpu_self_test_passes_with_an_embedding_on_disk(fast_gpu, tmp_path):
    model = tiny.build_random_model("granitemoe", tie_word_embeddings=False, num_hidden_layers=1)
    checkpoint, weight_source = open_model(tiny.save_safetensors(model, tmp_path), None, check_config, print)
    with closing(cuda_backend.open_device()) as device:
        builder = GpuEngineBuilder(build_model(checkpoint), weight_source, LoadOptions(), 4 * GIB, device, 4 * GIB)
        assert builder.tables.host_bytes
        run_gpu_self_test(builder)


@pytest.mark.parametrize("is_encrypted", [False, True])
@pytest.mark.parametrize("format_version", [1, 2])
def test_store_is_read_by_row_and_exported_exactly(
    model_directory, expected, tmp_path, monkeypatch, format_version, is_encrypted
):
    store, options = pack_model(
        model_directory, tmp_path, monkeypatch, format_version=format_version, is_encrypted=is_encrypted
    )
    monkeypatch.setattr(row_reader, "_STAGING_BYTES", 65536)  # A batch of rows then takes several batches of reads.
    with LLM(store, device="cpu", **options) as llm:
        llm.generate([1], max_tokens=1)
        if format_version == 2:
            assert llm.stats()["tables"]["bytes_read"] == TABLE_SEGMENT_BYTES
        llm.generate(list(range(len(tiny.VOCAB))), max_tokens=1)  # Includes the rows that span segments and records.
        assert tiny.generate_uncached(llm, PROMPT) == expected
    overspill.export(store, tmp_path / "exported", **options)
    assert filecmp.cmp(tmp_path / "exported/model.safetensors", model_directory / "model.safetensors", shallow=False)


@pytest.mark.parametrize("is_encrypted", [False, True])
def test_exchanged_table_segments_are_detected(model_directory, tmp_path, monkeypatch, is_encrypted):
    store, options = pack_model(model_directory, tmp_path, monkeypatch, format_version=2, is_encrypted=is_encrypted)
    manifest = find_store(store, **options).manifest
    version_table, _ = manifest.read_table()
    offset = version_table["offset"][min(json.loads(manifest.json_bytes)["tables"])]
    with (store / RECORDS_FILE).open("r+b") as file:
        file.seek(offset + TABLE_SEGMENT_BYTES)
        second_segment = file.read(TABLE_SEGMENT_BYTES)
        file.seek(offset)
        file.write(second_segment)
    with LLM(store, device="cpu", **options) as llm:
        with pytest.raises(CorruptStoreError, match="is damaged, or was tampered with"):
            llm.generate([1], max_tokens=1)
        assert llm.generate([100], max_tokens=1).token_ids


def test_sharded_ngram_table_gives_the_same_bits_from_a_store_and_after_a_prefix_hit(tmp_path, monkeypatch):
    source = tiny.save_safetensors(build_variant("qwen4_moe"), tmp_path / "source", max_shard_size="200KB")
    with LLM(source, device="cpu") as llm:
        expected = tiny.generate_uncached(llm, PROMPT)
        assert llm.stats()["tables"]["rows"] > 2 * len(PROMPT)
    store, options = pack_model(source, tmp_path, monkeypatch, format_version=2, is_encrypted=True)
    with LLM(store, device="cpu", prefill_chunk=32, **options) as llm:
        llm.generate(PROMPT, max_tokens=1)
        reply = llm.generate(PROMPT, max_tokens=12, ignore_eos=True)
    assert reply.cached_tokens
    assert tiny.get_tokens_and_logprobs(reply) == expected


def test_store_has_the_tokenizer_of_a_subdirectory(model_directory, expected, tmp_path, monkeypatch):
    source = shutil.copytree(model_directory, tmp_path / "source")
    (source / "tokenizer-compat").mkdir()
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (source / name).rename(source / "tokenizer-compat" / name)
    (source / "tokenizer_config.json").write_text("{}")
    (source / "hf_quant_config.json").write_text("{}")
    store, options = pack_model(source, tmp_path, monkeypatch, format_version=2, is_encrypted=True)
    assert (store / "hf_quant_config.json").exists()
    with LLM(store, device="cpu", **options) as llm:
        assert tiny.generate_uncached(llm, PROMPT) == expected
        assert llm.chat([{"role": "user", "content": "ab"}], max_tokens=1).token_ids
