"""AES-256-GCM over numbered segments: the one cipher of KV pages, the swap file and packed stores.

An encrypted segment is its ciphertext followed by a tag of `TAG_BYTES`. Each format chooses its own segment size,
nonce prefix and associated data, and must never use one (key, nonce prefix, counter) for two plaintexts.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat
from typing import Literal

import numpy as np

from overspill.array_types import Int64Array
from overspill.platform import DIRECT_IO_ALIGNMENT
from overspill.sizes import round_up

TAG_BYTES = 16
_NONCE_BYTES = 12


def get_aligned_record_bytes(plaintext_bytes: int, segment_count: int = 1) -> int:
    """Return the size of `plaintext_bytes` and a tag for each segment, padded for direct I/O."""
    return round_up(plaintext_bytes + segment_count * TAG_BYTES, DIRECT_IO_ALIGNMENT)


def split_segments(buffers: Iterable[memoryview], segment_bytes: int) -> Iterator[memoryview]:
    """Yield views of at most `segment_bytes` that cover `buffers` in order. No segment spans two buffers."""
    for buffer in buffers:
        for start in range(0, len(buffer), segment_bytes):
            yield buffer[start : start + segment_bytes]


class SegmentCipher:
    """Encrypts and decrypts segments under one key. Thread-safe.

    A segment's nonce is `nonce_prefix` followed by the segment's counter, in `byte_order`. Every segment authenticates
    `associated_data`. An input and its output must not overlap. If decryption fails, the output is undefined.
    """

    def __init__(
        self,
        key: bytes,
        *,
        nonce_prefix: bytes = b"",
        byte_order: Literal["big", "little"] = "big",
        associated_data: bytes | None = None,
    ) -> None:
        # Imported here, so that a process that encrypts nothing does not spend memory on OpenSSL.
        from cryptography.exceptions import InvalidTag
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        self._aes_gcm = AESGCM(key)
        self._invalid_tag_error = InvalidTag
        self._nonce_prefix = nonce_prefix
        self._counter_bytes = _NONCE_BYTES - len(nonce_prefix)
        self._byte_order = byte_order
        self._associated_data = associated_data

    def encrypt_segment(self, counter: int, plaintext: bytes | memoryview) -> bytes:
        return self._aes_gcm.encrypt(self._make_nonce(counter), plaintext, self._associated_data)

    def decrypt_segment(self, counter: int, ciphertext: bytes | memoryview, output: memoryview) -> bool:
        """Decrypt into `output`. Return False if `ciphertext` has the wrong size or fails authentication."""
        if len(ciphertext) != len(output) + TAG_BYTES:
            return False
        return self.decrypt_segments([counter], memoryview(ciphertext), len(ciphertext), [output])

    def encrypt_segments(
        self, counters: Iterable[int], plaintexts: Iterable[memoryview], output: memoryview, stride: int
    ) -> None:
        """Encrypt each plaintext with its counter. The encrypted segments start `stride` bytes apart in `output`."""
        start = 0
        for counter, plaintext in zip(counters, plaintexts, strict=True):
            segment = output[start : start + len(plaintext) + TAG_BYTES]
            self._aes_gcm.encrypt_into(self._make_nonce(counter), plaintext, self._associated_data, segment)
            start += stride

    def decrypt_segments(
        self, counters: Iterable[int], ciphertext: memoryview, stride: int, outputs: Iterable[memoryview]
    ) -> bool:
        """Decrypt in order the segments that start `stride` bytes apart. Return False if one fails authentication."""
        start = 0
        try:
            for counter, output in zip(counters, outputs, strict=True):
                segment = ciphertext[start : start + len(output) + TAG_BYTES]
                self._aes_gcm.decrypt_into(self._make_nonce(counter), segment, self._associated_data, output)
                start += stride
        except self._invalid_tag_error:
            return False
        return True

    def decrypt_scattered_segments(
        self, nonces: Sequence[bytes], segments: Sequence[memoryview], outputs: Sequence[memoryview]
    ) -> bool:
        """As `decrypt_segments`, with `nonces` from `make_nonces`. No Python code runs for each segment."""
        try:
            list(map(self._aes_gcm.decrypt_into, nonces, segments, repeat(self._associated_data), outputs))
        except self._invalid_tag_error:
            return False
        return True

    def make_nonces(self, counters: Int64Array) -> list[bytes]:
        nonces = np.frombuffer(bytearray(self._make_nonce(0) * len(counters)), np.uint8).reshape(-1, _NONCE_BYTES)
        digits = nonces[:, len(self._nonce_prefix) :]  # [segment, byte] with the least significant first.
        if self._byte_order == "big":
            digits = digits[:, ::-1]
        values = counters.astype("<i8").view(np.uint8).reshape(-1, counters.itemsize)
        digits[:, : counters.itemsize] = values[:, : self._counter_bytes]
        return list(nonces.view(f"V{_NONCE_BYTES}").ravel().tolist())

    def _make_nonce(self, counter: int) -> bytes:
        return self._nonce_prefix + counter.to_bytes(self._counter_bytes, self._byte_order)
