"""The segment cipher's framing, checked against direct calls of AES-GCM."""

import numpy as np
import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from overspill.storage.aead import TAG_BYTES, SegmentCipher, split_segments

KEY = bytes(range(32))


def test_segments_never_span_two_buffers():
    segments = split_segments([memoryview(b"abcde"), memoryview(b""), memoryview(b"fg")], 3)
    assert list(segments) == [b"abc", b"de", b"fg"]


@pytest.mark.parametrize(
    ("options", "expected_nonce"),
    [
        ({}, bytes(11) + b"\x07"),
        ({"nonce_prefix": b"saltsalt", "byte_order": "little", "associated_data": b"name"}, b"saltsalt\x07\0\0\0"),
    ],
)
def test_nonce_is_the_prefix_followed_by_the_counter(options, expected_nonce):
    expected = AESGCM(KEY).encrypt(expected_nonce, b"data", options.get("associated_data"))
    assert SegmentCipher(KEY, **options).encrypt_segment(7, b"data") == expected


def test_strided_segments_decrypt_only_with_their_own_counters():
    stride = 64
    cipher = SegmentCipher(KEY)
    plaintexts = [memoryview(b"first"), memoryview(b"second")]
    ciphertext = memoryview(bytearray(2 * stride))
    outputs = [memoryview(bytearray(len(plaintext))) for plaintext in plaintexts]
    cipher.encrypt_segments([5, 9], plaintexts, ciphertext, stride)
    assert ciphertext[stride : stride + len(b"second") + TAG_BYTES] == cipher.encrypt_segment(9, b"second")
    assert cipher.decrypt_segments([5, 9], ciphertext, stride, outputs)
    assert outputs == plaintexts
    assert not cipher.decrypt_segments([5, 8], ciphertext, stride, outputs)


@pytest.mark.parametrize("options", [{}, {"nonce_prefix": b"salt", "byte_order": "little", "associated_data": b"name"}])
def test_scattered_segments_decrypt_only_with_their_own_counters(options):
    cipher = SegmentCipher(KEY, **options)
    counters = [0, 256, (1 << 40) + 3]
    segments = [memoryview(cipher.encrypt_segment(counter, b"data")) for counter in counters]
    outputs = [memoryview(bytearray(4)) for _ in counters]
    assert cipher.decrypt_scattered_segments(cipher.make_nonces(np.array(counters)), segments, outputs)
    assert outputs == [b"data"] * 3
    assert not cipher.decrypt_scattered_segments(cipher.make_nonces(np.array([0, 256, 3])), segments, outputs)


def test_truncated_or_modified_segment_fails_to_decrypt():
    cipher = SegmentCipher(KEY)
    ciphertext = cipher.encrypt_segment(0, b"data")
    output = memoryview(bytearray(4))
    assert cipher.decrypt_segment(0, ciphertext, output)
    for corrupt_ciphertext in (b"", ciphertext[:-1], bytes([ciphertext[0] ^ 1]) + ciphertext[1:]):
        assert not cipher.decrypt_segment(0, corrupt_ciphertext, output)
