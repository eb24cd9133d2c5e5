"""The on-disk format of a record, which binds its bytes to its store, its record index and its version.

Each write has a random salt, from which a key for that write alone is derived. An unencrypted record ends in an XXH3
checksum of that key and of the record's other bytes. An encrypted record is split into segments, each followed by its
AES-256-GCM tag. The nonces are the segment indices, so no nonce recurs under a key, even after a crash.

A record of a table has segments of one disk page, so that one row can be read and verified. In an unencrypted store
they hold plaintext, each followed by a checksum in place of the tag.
"""

import xxhash

from overspill.platform import DIRECT_IO_ALIGNMENT
from overspill.sizes import KIB, ceil_div, round_up
from overspill.storage.aead import TAG_BYTES, SegmentCipher, get_aligned_record_bytes, split_segments
from overspill.storage.keys import compute_keyed_hash

SALT_BYTES = 16
CHECKSUM_BYTES = TAG_BYTES
SEGMENT_BYTES = 64 * KIB  # On disk, including the tag.
TABLE_SEGMENT_BYTES = DIRECT_IO_ALIGNMENT


def get_record_bytes(payload_bytes: int) -> int:
    """Return a record's size in memory: its payload, padding, and space for a checksum at the end."""
    return get_aligned_record_bytes(payload_bytes)


def get_stored_bytes(record_bytes: int, segment_bytes: int) -> int:
    """Return the size on disk of a record of `record_bytes` in memory. `segment_bytes` is 0 if it has no segments."""
    tag_count = ceil_div(record_bytes, segment_bytes - TAG_BYTES) if segment_bytes else 0
    return round_up(record_bytes + tag_count * TAG_BYTES, DIRECT_IO_ALIGNMENT)


class RecordCodec:
    """Checksums or encrypts one version of one record. Thread-safe."""

    def __init__(
        self,
        store_key: bytes,
        record_index: int,
        version: int,
        salt: bytes,
        *,
        is_encrypted: bool,
        segment_bytes: int = 0,
    ) -> None:
        self.record_index = record_index
        self.segment_bytes = segment_bytes  # On disk, or 0 if the record has one checksum instead of segments.
        self._key = compute_keyed_hash(store_key, b"record", f"{record_index} {version}".encode(), salt)
        self._cipher = SegmentCipher(self._key) if is_encrypted else None

    def write_checksum(self, record: memoryview) -> None:
        """Overwrite the last `CHECKSUM_BYTES` of a record without segments."""
        record[-CHECKSUM_BYTES:] = self._compute_checksum(record[:-CHECKSUM_BYTES])

    def has_valid_checksum(self, record: memoryview) -> bool:
        return self._compute_checksum(record[:-CHECKSUM_BYTES]) == record[-CHECKSUM_BYTES:]

    def encode_segments(self, segment_indices: range, record: memoryview, output: memoryview) -> int:
        """Encode these segments of `record` to the start of `output`. Return the padded number of bytes to write."""
        segments = self._split_record(record, segment_indices)
        if self._cipher:
            self._cipher.encrypt_segments(segment_indices, segments, output, self.segment_bytes)
        else:
            start = 0
            for segment_index, segment in zip(segment_indices, segments, strict=True):
                checksum_start = start + len(segment)
                output[start:checksum_start] = segment
                checksum = self._compute_segment_checksum(segment_index, segment)
                output[checksum_start : checksum_start + CHECKSUM_BYTES] = checksum
                start += self.segment_bytes
        return get_stored_bytes(sum(map(len, segments)), self.segment_bytes)

    def decode_segments(self, stored: memoryview, record: memoryview) -> bool:
        """Decode all segments, in order, to their offsets in `record`. Return whether all are valid."""
        segment_indices = range(ceil_div(len(record), self.segment_bytes - TAG_BYTES))
        outputs = self._split_record(record, segment_indices)
        if self._cipher:
            return self._cipher.decrypt_segments(segment_indices, stored, self.segment_bytes, outputs)
        start = 0
        for segment_index, output in zip(segment_indices, outputs, strict=True):
            if not self.decode_segment(segment_index, stored[start : start + len(output) + CHECKSUM_BYTES], output):
                return False
            start += self.segment_bytes
        return True

    def decode_segment(self, segment_index: int, stored: memoryview, output: memoryview) -> bool:
        """Decode one segment, whose tag or checksum ends `stored`, to `output`. Return whether it is valid."""
        if self._cipher:
            return self._cipher.decrypt_segment(segment_index, stored, output)
        output[:] = stored[:-CHECKSUM_BYTES]
        return self._compute_segment_checksum(segment_index, output) == stored[-CHECKSUM_BYTES:]

    def encode_single_segment(self, payload: bytes) -> bytes:
        """Return `payload` as one unpadded segment of any size, with its tag or checksum. The version table uses it."""
        if self._cipher:
            return self._cipher.encrypt_segment(0, payload)
        return payload + self._compute_checksum(payload)

    def decode_single_segment(self, stored: memoryview, output: memoryview) -> bool:
        """Reverse `encode_single_segment` into `output`. Return False if `stored` has the wrong size or is corrupt."""
        if self._cipher:
            return self._cipher.decrypt_segment(0, stored, output)
        if len(stored) != len(output) + CHECKSUM_BYTES or not self.has_valid_checksum(stored):
            return False
        output[:] = stored[:-CHECKSUM_BYTES]
        return True

    def _compute_checksum(self, payload: bytes | memoryview) -> bytes:
        hasher = xxhash.xxh3_128(self._key)
        hasher.update(payload)
        return hasher.digest()

    def _compute_segment_checksum(self, segment_index: int, plaintext: memoryview) -> bytes:
        seed = int.from_bytes(self._key[:8]) ^ segment_index
        return xxhash.xxh3_128_digest(plaintext, seed)

    def _split_record(self, record: memoryview, segment_indices: range) -> list[memoryview]:
        plaintext_bytes = self.segment_bytes - TAG_BYTES
        plaintext = record[segment_indices.start * plaintext_bytes : segment_indices.stop * plaintext_bytes]
        return list(split_segments([plaintext], plaintext_bytes))
