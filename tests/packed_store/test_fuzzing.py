"""Fuzzes a store's metadata, both with corrupt bytes and with invalid values under valid checksums and tags."""

import json
import tracemalloc
from contextlib import closing, suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from overspill import LLM, OverspillError
from overspill.errors import CorruptStoreError
from overspill.memory.arena import allocate_temporary_buffer
from overspill.packed_store.loader import find_store, open_model
from overspill.packed_store.manifest import MANIFEST_FILE, VERSIONS_FILE, Manifest
from overspill.sizes import MIB
from overspill.storage.keys import read_key_file

FUZZED_RECORD_COUNT = 3
BOUNDARY_INTEGERS = st.sampled_from([-(1 << 63), -1, 0, 1, 4096, 1 << 40, (1 << 60) - 1, 1 << 62, (1 << 63) - 4096])
UNUSUAL_JSON_VALUES = BOUNDARY_INTEGERS | st.sampled_from(
    [None, True, 1.5, 10**400, "", "a\0", [], [[]], {}, {"a\0": ""}, {"\ud800": ""}]
)


def corrupt_manifest_field(draw, manifest, table, key):
    """Replace one JSON value. If the manifest still parses, also write a version table that is valid for it."""
    fields = json.loads(manifest.json_bytes)
    container = draw(st.sampled_from([fields, fields["files"], fields["records"], fields["records"][0]]))
    indices = list(container) if isinstance(container, dict) else range(3)
    container[draw(st.sampled_from(indices))] = draw(UNUSUAL_JSON_VALUES)
    json_bytes = json.dumps(fields).encode()
    (manifest.directory / MANIFEST_FILE).write_bytes(json_bytes)
    with suppress(OverspillError):
        Manifest(manifest.directory, json_bytes, key).write_table(table)


def corrupt_table_entry(draw, manifest, table):
    corrupt_table = table.copy()
    field = draw(st.sampled_from(["number", "offset"]))
    record_index = draw(st.integers(0, FUZZED_RECORD_COUNT - 1))
    corrupt_table[field][record_index] = draw(BOUNDARY_INTEGERS)
    manifest.write_table(corrupt_table)


def corrupt_file_bytes(draw, path):
    """Overwrite a few bytes or, if the patch is empty, truncate the file."""
    data = path.read_bytes()
    offset = draw(st.integers(0, len(data)))
    patch = draw(st.binary(max_size=8))
    remainder = data[offset + len(patch) :] if patch else b""
    path.write_bytes(data[:offset] + patch + remainder)


def read_first_records(store, key_file):
    _, packed_store = open_model(store, key_file, lambda config: None, print)
    with closing(packed_store.open_reader()) as reader:
        for record_index in range(FUZZED_RECORD_COUNT):
            with allocate_temporary_buffer(packed_store.manifest.get_slot_bytes(record_index)) as address:
                reader.read_record(record_index, address)


def test_malformed_store_is_read_or_rejected_without_a_large_allocation(store, store_options):
    key_file = store_options["key_file"]
    key = read_key_file(key_file) if key_file else None
    manifest = find_store(store, key_file).manifest
    table, _ = manifest.read_table()
    original_files = {name: (store / name).read_bytes() for name in (MANIFEST_FILE, VERSIONS_FILE)}

    @settings(max_examples=100)
    @given(st.sampled_from(["manifest field", "table entry", *original_files]), st.data())
    def check_corruption(target, data):
        for name, contents in original_files.items():
            (store / name).write_bytes(contents)
        match target:
            case "manifest field":
                corrupt_manifest_field(data.draw, manifest, table, key)
            case "table entry":
                corrupt_table_entry(data.draw, manifest, table)
            case file_name:
                corrupt_file_bytes(data.draw, store / file_name)
        tracemalloc.start()
        try:
            with suppress(OverspillError):
                read_first_records(store, key_file)
            _, peak_bytes = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert peak_bytes < 8 * MIB

    check_corruption()


@pytest.mark.parametrize(("field", "value"), [("offset", (1 << 63) - 4096), ("number", -1), ("number", (1 << 63) - 1)])
def test_authentic_table_with_an_out_of_range_entry_is_rejected(store, store_options, field, value):
    manifest = find_store(store, **store_options).manifest
    table, _ = manifest.read_table()
    table[field][-1] = value
    manifest.write_table(table)
    with pytest.raises(CorruptStoreError, match=VERSIONS_FILE):
        LLM(store, **store_options)


def test_manifest_with_invalid_file_names_or_sizes_is_rejected(store, store_options):
    fields = json.loads((store / MANIFEST_FILE).read_text())
    float_sizes = {name: float(size_bytes) for name, size_bytes in fields["files"].items()}
    for change in ({"companions": {"a\0": ""}}, {"companions": {"\ud800": ""}}, {"files": float_sizes}):
        (store / MANIFEST_FILE).write_text(json.dumps(fields | change))
        with pytest.raises(CorruptStoreError, match=MANIFEST_FILE):
            LLM(store, **store_options)
