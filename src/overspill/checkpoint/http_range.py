"""Reads the start of a Hub file with HTTP range requests, so that its header can be checked before a download.

`HfFileSystem.open` is not used, because it buffers the whole file if a server or a proxy ignores the Range header.
"""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, override

import huggingface_hub as hub
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]  # exported lazily

from overspill.checkpoint.hub_retry import REQUEST_TIMEOUT_S, call_with_retries
from overspill.checkpoint.types import SourceFile
from overspill.checkpoint.validation import make_checkpoint_error
from overspill.sizes import MIB

_READ_AHEAD_BYTES = MIB


@contextmanager
def open_remote_file(url: str, path: Path, size_bytes: int) -> Iterator[tuple[BinaryIO, SourceFile]]:
    """Yield a sequential stream of `url`, and its metadata. `path` only names the file, in errors and in tensors."""
    with io.BufferedReader(_HttpRangeStream(url, path, size_bytes), _READ_AHEAD_BYTES) as stream:
        yield stream, SourceFile(path, size_bytes, inode=0, modified_ns=0)


class _HttpRangeStream(io.RawIOBase):
    def __init__(self, url: str, path: Path, size_bytes: int) -> None:
        self._url = url
        self._path = path
        self._size_bytes = size_bytes
        self._position = 0

    @override
    def readable(self) -> bool:
        return True

    @override
    def readinto(self, target: Any) -> int:
        read_bytes = min(len(target), self._size_bytes - self._position)
        if read_bytes:
            target[:read_bytes] = call_with_retries(partial(self._request_range, read_bytes))
        self._position += read_bytes
        return read_bytes

    def _request_range(self, size_bytes: int) -> bytes:
        last_offset = self._position + size_bytes - 1
        headers = build_hf_headers() | {"Range": f"bytes={self._position}-{last_offset}"}
        with hub.get_session().stream(
            "GET", self._url, headers=headers, follow_redirects=True, timeout=REQUEST_TIMEOUT_S
        ) as response:
            hub.hf_raise_for_status(response)
            if int(response.headers.get("Content-Length", size_bytes)) != size_bytes:
                raise make_checkpoint_error(self._path, "the Hub ignored a range request for the file's header")
            return response.read()
