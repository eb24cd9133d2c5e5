"""Page format 1: the encrypted form of a prefix entry, on disk and between engines.

    header     `OSKV`, the version as a little-endian 32-bit integer, and a random 8-byte salt
    segments   the blocks' bytes in segments of at most 256 KiB, each followed by its 16-byte tag

No segment spans two blocks. Each is encrypted with AES-256-GCM. Its nonce is the salt and its index as a little-endian
32-bit integer, and its associated data is the header and the page's name.
"""

import secrets
import struct
from collections.abc import Iterator, Sequence
from typing import IO

from overspill.sizes import KIB, ceil_div
from overspill.storage.aead import TAG_BYTES, SegmentCipher, split_segments

PAGE_FORMAT_VERSION = 1
_MAGIC = b"OSKV" + struct.pack("<I", PAGE_FORMAT_VERSION)
_SALT_BYTES = 8
_HEADER_BYTES = len(_MAGIC) + _SALT_BYTES
_SEGMENT_BYTES = 256 * KIB


def count_segments(buffers: Sequence[memoryview]) -> int:
    return sum(ceil_div(len(buffer), _SEGMENT_BYTES) for buffer in buffers)


def compute_page_bytes(buffers: Sequence[memoryview]) -> int:
    """Return the size of the encrypted page of `buffers`."""
    return _HEADER_BYTES + sum(map(len, buffers)) + TAG_BYTES * count_segments(buffers)


def encrypt_page(name: str, cipher_key: bytes, buffers: Sequence[memoryview]) -> Iterator[bytes]:
    """Yield the header, and then each encrypted segment."""
    header = _MAGIC + secrets.token_bytes(_SALT_BYTES)
    cipher = _create_cipher(name, cipher_key, header)
    yield header
    for index, segment in enumerate(split_segments(buffers, _SEGMENT_BYTES)):
        yield cipher.encrypt_segment(index, segment)


def decrypt_page(name: str, cipher_key: bytes, stream: IO[bytes], buffers: Sequence[memoryview]) -> bool:
    """Decrypt a page into `buffers`. If it is truncated or not authentic, return False and leave them undefined."""
    header = stream.read(_HEADER_BYTES).ljust(_HEADER_BYTES)  # Any wrong header fails authentication.
    cipher = _create_cipher(name, cipher_key, header)
    for index, segment in enumerate(split_segments(buffers, _SEGMENT_BYTES)):
        ciphertext = stream.read(len(segment) + TAG_BYTES)
        if not cipher.decrypt_segment(index, ciphertext, segment):
            return False
    return True


def _create_cipher(name: str, cipher_key: bytes, header: bytes) -> SegmentCipher:
    salt = header[-_SALT_BYTES:]
    return SegmentCipher(cipher_key, nonce_prefix=salt, byte_order="little", associated_data=header + name.encode())
