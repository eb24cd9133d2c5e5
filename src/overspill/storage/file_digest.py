"""Hashes the contents of a model's files, so that engines on different machines can tell that they match."""

import contextlib
from collections.abc import Collection
from pathlib import Path

import xxhash
from filelock import FileLock

from overspill.checkpoint.types import SourceFile, get_file_signatures
from overspill.memory.arena import allocate_temporary_buffer, view_host_memory
from overspill.sizes import MIB
from overspill.storage.weight_reader import ReadRequest, WeightReader

_CHUNK_BYTES = 8 * MIB
_DIGEST_LENGTH = 32  # Hexadecimal digits.


def get_content_digest(files: Collection[SourceFile], cache_directory: Path) -> str:
    """Return a digest of the contents of `files` that does not depend on their names or order.

    Computing it reads every byte, so it is cached in `cache_directory`, keyed by the files' signatures.
    """
    cache_key = xxhash.xxh3_128_hexdigest(repr(get_file_signatures(files)).encode())
    cache_path = cache_directory / cache_key
    with contextlib.suppress(OSError):  # The cache is optional.
        cache_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(cache_directory / "lock"):  # Engines that start together read the files only once.
            if not cache_path.exists() or cache_path.stat().st_size != _DIGEST_LENGTH:
                cache_path.write_text(_compute_content_digest(files))
            return cache_path.read_text()
    return _compute_content_digest(files)


def _compute_content_digest(files: Collection[SourceFile]) -> str:
    file_digests = []
    with allocate_temporary_buffer(_CHUNK_BYTES) as address, contextlib.closing(WeightReader(files)) as reader:
        for file in files:
            hasher = xxhash.xxh3_128()
            for offset in range(0, file.size_bytes, _CHUNK_BYTES):
                reader.submit_reads([ReadRequest(file, offset, _CHUNK_BYTES, address)]).wait()
                chunk_bytes = min(_CHUNK_BYTES, file.size_bytes - offset)
                hasher.update(view_host_memory(address, chunk_bytes))
            file_digests.append(hasher.digest())
    return xxhash.xxh3_128_hexdigest(b"".join(sorted(file_digests)))
