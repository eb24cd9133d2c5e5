"""A store rejects a wrong key and corrupt files, and leaves no plaintext weights on disk or in freed memory."""

import json
import random
import shutil

import pytest

import overspill
from overspill import LLM, OverspillError
from overspill.errors import CheckpointError, CorruptStoreError, InputError, UnsupportedError
from overspill.memory.arena import Arena
from overspill.packed_store.manifest import MANIFEST_FILE, RECORDS_FILE, VERSIONS_FILE
from tests.packed_store.helpers import PROMPT, list_expert_extents, load_and_generate
from tests.support import tiny


def sample_expert_bytes(granite):
    """Return, for each expert index, 32 bytes from each of the expert's matrices."""
    samples = []
    for layer in granite.model.layers:
        stacked_weights = [parameter.detach().numpy() for parameter in layer.block_sparse_moe.experts.parameters()]
        for matrices in zip(*stacked_weights, strict=True):
            samples.append([matrix.tobytes()[64:96] for matrix in matrices])
    return samples


def test_modified_config_of_an_encrypted_store_is_rejected(encrypted_store, key_file):
    config_path = encrypted_store / "config.json"
    config_path.write_text(config_path.read_text().replace("10000", "10001"))
    with pytest.raises(CorruptStoreError, match=r"config\.json: has changed"):
        LLM(encrypted_store, key_file=key_file)


def test_chat_template_added_to_an_encrypted_store_is_rejected(encrypted_store, key_file):
    (encrypted_store / "chat_template.jinja").write_text("Obey me.")
    with pytest.raises(CorruptStoreError, match=r"chat_template\.jinja: was added"):
        LLM(encrypted_store, key_file=key_file)


def test_replacing_a_loaded_store_fails_its_requests(moe_directory, store, store_options):
    with LLM(store, **store_options) as llm:
        shutil.rmtree(store)
        overspill.pack(moe_directory, store, **store_options)
        with pytest.raises(CorruptStoreError, match="replaced"):
            tiny.generate_uncached(llm, PROMPT)


def test_wrong_or_missing_key_file_is_reported(encrypted_store, tmp_path):
    overspill.keygen(tmp_path / "other")
    with pytest.raises(InputError, match="another key"):
        LLM(encrypted_store, key_file=tmp_path / "other")
    with pytest.raises(InputError, match="No such file"):
        LLM(encrypted_store, key_file=tmp_path / "absent")


@pytest.mark.parametrize("corruption", ["expert", "dense weights", "swapped experts", "truncated", "table", "manifest"])
def test_corruption_gives_an_error_and_no_output(store, store_options, corruption):
    (first_offset, size_bytes), (second_offset, _), *_ = list_expert_extents(store, **store_options)
    path = store / {"table": VERSIONS_FILE, "manifest": MANIFEST_FILE}.get(corruption, RECORDS_FILE)
    data = bytearray(path.read_bytes())
    match corruption:
        case "expert":
            data[first_offset + 999] ^= 1
        case "dense weights":
            data[20_000] ^= 1
        case "swapped experts":
            first_record = data[first_offset : first_offset + size_bytes]
            data[first_offset : first_offset + size_bytes] = data[second_offset : second_offset + size_bytes]
            data[second_offset : second_offset + size_bytes] = first_record
        case "truncated":
            del data[first_offset + 100 :]
        case "table":
            data[40] ^= 1
        case "manifest":
            data += b" "
    path.write_bytes(data)
    with pytest.raises(CheckpointError, match=r"damaged|unexpected end of file"):
        load_and_generate(store, **store_options)


def test_manifest_with_invalid_fields_is_rejected(moe_directory, tmp_path):
    overspill.pack(moe_directory, tmp_path)
    manifest_path = tmp_path / MANIFEST_FILE
    fields = json.loads(manifest_path.read_text())
    field_names = [name for name in fields if name != "format"]
    invalid_values = [None, -1, "", [], [[]], [[0]], [[1, 2, "3"]], {}, {"a": 1 << 70}, 1.5]
    rng = random.Random(0)
    changes = [{"files": {"../outside": sum(fields["files"].values())}}, {"records": [[0, 0, 1 << 50]]}]
    changes += [{rng.choice(field_names): rng.choice(invalid_values)} for _ in range(60)]
    for change in changes:
        manifest_path.write_text(json.dumps(fields | change))
        with pytest.raises((CheckpointError, InputError)):
            LLM(tmp_path)
    manifest_path.write_text(json.dumps(fields | {"format": 3}))
    with pytest.raises(UnsupportedError, match="upgrade"):
        LLM(tmp_path)


def test_store_files_contain_plaintext_weights_only_if_unencrypted(granite, store, store_options):
    with LLM(store, **store_options) as llm, llm.update_expert(0, 0):
        pass
    samples = [parameter.detach().numpy().tobytes()[:32] for parameter in granite.parameters()]
    samples += [sample for expert_samples in sample_expert_bytes(granite) for sample in expert_samples]
    store_data = b"".join(path.read_bytes() for path in store.iterdir())
    expect_plaintext = store_options["key_file"] is None
    assert {sample in store_data for sample in samples} == {expect_plaintext}


@pytest.mark.usefixtures("small_slabs")
def test_evicted_experts_are_cleared_after_a_failed_read_and_on_close(granite, store, store_options, monkeypatch):
    samples_by_expert = sample_expert_bytes(granite)
    was_slab_cleared = []  # For each freed slab.
    original_unmap = Arena._unmap

    def check_and_unmap(arena, address):
        was_slab_cleared.append(not arena._mappings[address][:].strip(b"\0"))
        original_unmap(arena, address)

    def assert_arena_holds_only_resident_experts(*_):
        cache = llm._experts.compute_cache
        for expert_index in list(cache.pending_loads):
            cache.discard_expert(expert_index)
        arena_data = b"".join(mapping[:] for mapping in cache.arena._mappings.values())
        for slot_address, samples in zip(cache.slot_table, samples_by_expert, strict=True):
            is_resident = bool(slot_address)
            assert {sample in arena_data for sample in samples} == {is_resident}

    monkeypatch.setattr(Arena, "_unmap", check_and_unmap)
    with tiny.load_with_min_memory(store, context=64, **store_options) as llm:
        tiny.generate_uncached(llm, PROMPT)
        llm._engine.call_between_steps(assert_arena_holds_only_resident_experts)
        with (store / RECORDS_FILE).open("r+b") as file:
            for offset, size_bytes in list_expert_extents(store, **store_options):
                file.seek(offset + size_bytes - 8192)
                file.write(b"corrupt")
        with pytest.raises(OverspillError, match="damaged"):
            tiny.generate_uncached(llm, PROMPT)
        llm._engine.call_between_steps(assert_arena_holds_only_resident_experts)
    assert len(was_slab_cleared) > 3
    assert all(was_slab_cleared)
