"""Malformed GGUF and safetensors headers give one-line errors, and never cause a large allocation."""

import struct
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from overspill.errors import CheckpointError, UnsupportedError
from overspill.sizes import MIB
from tests.checkpoint.samples import (
    INDEX_FILE,
    SHARD_NAMES,
    get_load_error,
    load_checkpoint,
    read_tensor_bytes,
    write_gguf_shards,
    write_safetensors,
)

GGUF_UINT8 = 0
GGUF_STRING = 8
GGUF_ARRAY = 9
GGML_Q8_0 = 8


def add_length_prefix(data):
    """Encode a GGUF string, or a safetensors header."""
    return struct.pack("<Q", len(data)) + data


def encode_gguf(body=b"", tensor_count=0, key_count=0, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensor_count, key_count) + body + bytes(512)


def encode_key(key, value_type, encoded_value):
    return add_length_prefix(key) + struct.pack("<I", value_type) + encoded_value


def encode_tensor_info(name=b"a", type_id=0, offset=0):
    """Describe a vector of 8 elements."""
    return add_length_prefix(name) + struct.pack("<IQIQ", 1, 8, type_id, offset)


# File contents, by the expected error text.
MALFORMED_GGUFS = {
    "not a GGUF file": b"PK\3\4" * 9,
    "version 1": encode_gguf(version=1),
    "big-endian": encode_gguf(version=3 << 24),
    "tensors, over the limit": encode_gguf(tensor_count=1 << 60),
    "keys, over the limit": encode_gguf(key_count=1 << 60),
    "header, over the limit": encode_gguf(struct.pack("<Q", 1 << 40), key_count=1),
    "truncated": encode_gguf(struct.pack("<Q", 60 * MIB), key_count=1),
    "array items": encode_gguf(encode_key(b"k", GGUF_ARRAY, struct.pack("<IQ", GGUF_UINT8, 1 << 40)), key_count=1),
    "nested arrays": encode_gguf(encode_key(b"k", GGUF_ARRAY, struct.pack("<IQ", GGUF_ARRAY, 1) * 5000), key_count=1),
    "'k' appears twice": encode_gguf(encode_key(b"k", GGUF_UINT8, b"\0") * 2, key_count=2),
    "power of two": encode_gguf(encode_key(b"general.alignment", GGUF_UINT8, b"\0"), key_count=1),
    "must be integers": encode_gguf(encode_key(b"split.count", GGUF_STRING, add_length_prefix(b"2")), key_count=1),
    "axes": encode_gguf(add_length_prefix(b"a") + struct.pack("<I", 1 << 30), tensor_count=1),
    "unknown type 999": encode_gguf(encode_tensor_info(type_id=999), tensor_count=1),
    "not whole Q8_0 blocks": encode_gguf(encode_tensor_info(type_id=GGML_Q8_0), tensor_count=1),
    "not aligned": encode_gguf(encode_tensor_info(offset=4), tensor_count=1),
    "overlap": encode_gguf(encode_tensor_info() + encode_tensor_info(b"b"), tensor_count=2),
    "'a' appears twice": encode_gguf(encode_tensor_info() + encode_tensor_info(offset=32), tensor_count=2),
    "no tensors": encode_gguf(),
}
VALID_ENTRY = b'"a": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}'
MALFORMED_SAFETENSORS = {
    "over the limit": b"\xff" * 16,
    "truncated": struct.pack("<Q", 60 * MIB) + b"{}",
    "invalid JSON": add_length_prefix(b"[" * 100_000),
    "JSON values": add_length_prefix(b"[" + b"{}," * 600_000),
    "not an object": add_length_prefix(b"[]"),
    "appears twice": add_length_prefix(b"{%s, %s}" % (VALID_ENTRY, VALID_ENTRY)) + bytes(8),
    "overlap": add_length_prefix(b"{%s, %s}" % (VALID_ENTRY, VALID_ENTRY.replace(b'"a"', b'"b"'))) + bytes(8),
    "wrong for F32 [3]": add_length_prefix(b"{%s}" % VALID_ENTRY.replace(b"[2]", b"[3]")) + bytes(12),
    "needs a dtype": add_length_prefix(b"{%s}" % VALID_ENTRY.replace(b"[2]", b"[-1, -2]")) + bytes(8),
    "unknown type 'F31'": add_length_prefix(b"{%s}" % VALID_ENTRY.replace(b"F32", b"F31")) + bytes(8),
}
MALFORMED_FILES = {"m.gguf": MALFORMED_GGUFS, "model.safetensors": MALFORMED_SAFETENSORS}


@pytest.mark.parametrize(
    ("file_name", "expected_reason"), [(name, reason) for name, cases in MALFORMED_FILES.items() for reason in cases]
)
def test_malformed_header_is_rejected_without_a_large_allocation(tmp_path, file_name, expected_reason):
    path = write_safetensors(tmp_path) / file_name
    path.write_bytes(MALFORMED_FILES[file_name][expected_reason])
    tracemalloc.start()
    try:
        message = get_load_error(path, (CheckpointError, UnsupportedError))
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    location, _, reason = message.partition(": ")
    assert peak_bytes < 4 * MIB
    assert location in (str(path), str(tmp_path))
    assert expected_reason in reason


@pytest.mark.parametrize(
    "file_name", ["m-00001-of-00003.gguf", "m-00002-of-00003.gguf", SHARD_NAMES[0], INDEX_FILE, "config.json"]
)
def test_random_corruption_gives_a_one_line_error_or_ranges_inside_the_files(tmp_path, file_name):
    if file_name.endswith(".gguf"):
        write_gguf_shards(tmp_path)
    else:
        write_safetensors(tmp_path, is_sharded=True)
    original_data = (tmp_path / file_name).read_bytes()
    patches = st.binary(min_size=1, max_size=8) | st.sampled_from([b"\xff" * 8, b"\0", b"\x09", b"-", b"9", b"\n"])

    @settings(max_examples=150)
    @given(st.lists(st.tuples(st.integers(0, 260), patches), min_size=1, max_size=3), st.none() | st.integers(0, 400))
    def check_corruption(edits, truncated_bytes):
        data = bytearray(original_data)
        for offset, patch in edits:
            data[offset : offset + len(patch)] = patch
        (tmp_path / file_name).write_bytes(data[:truncated_bytes])
        tensors = []
        message = ""
        try:
            tensors = load_checkpoint(tmp_path).tensors.values()
        except (CheckpointError, UnsupportedError) as error:
            message = str(error)
        assert message.isprintable()
        assert all(len(read_tensor_bytes(tensor)) == tensor.size_bytes for tensor in tensors)

    check_corruption()
