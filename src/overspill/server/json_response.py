"""Builds JSON responses. A large response is encoded in chunks, so that it is never in memory at once."""

import asyncio
import json
from array import array
from collections.abc import AsyncIterator, Iterator, Mapping
from itertools import chain
from typing import Any

from fastapi import Response
from fastapi.responses import StreamingResponse
from fastapi.sse import format_sse_event

from overspill.sizes import KIB

type JsonObject = dict[str, Any]

_MEDIA_TYPE = "application/json"
_CHUNK_BYTES = 32 * KIB  # The output is ASCII, so this is also a number of characters.
_ARRAY_BATCH_ITEMS = 4096
_STREAM_HEADERS = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}  # Proxies must not buffer the events.


def encode_json(value: Any) -> str:
    """Return compact JSON in ASCII. UTF-8 could not encode the lone surrogate that an error message may quote."""
    return json.dumps(value, separators=(",", ":"), default=array.tolist)


def make_json_response(body: JsonObject, status_code: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(encode_json(body), status_code, headers, _MEDIA_TYPE)


def encode_named_event(data: JsonObject) -> bytes:
    """Return a server-sent event whose name is the `type` of its data."""
    return format_sse_event(event=data["type"], data_str=encode_json(data))


def make_stream_response(chunks: AsyncIterator[bytes], media_type: str = "text/event-stream") -> Response:
    """Endpoints return this instead of being generators, which FastAPI runs only after it has sent a 200 status."""
    return StreamingResponse(chunks, headers=_STREAM_HEADERS, media_type=media_type)


async def make_lazy_json_response(body: JsonObject) -> Response:
    """Return a response that encodes each iterator and `array` in `body` as a JSON array, while the client reads it.

    An iterator may be a dictionary value or an item of another iterator, but not an item of a list.
    A response that fits in one chunk has a Content-Length. A longer one uses chunked transfer encoding.
    """
    chunks = encode_in_chunks(body)
    first_chunk = await asyncio.to_thread(next, chunks, "")
    if len(first_chunk) < _CHUNK_BYTES:  # Only the last chunk is shorter.
        return Response(first_chunk, media_type=_MEDIA_TYPE)
    return StreamingResponse(chain([first_chunk], chunks), media_type=_MEDIA_TYPE)


def encode_in_chunks(body: JsonObject) -> Iterator[str]:
    return _join_into_chunks(_encode_lazily(body))


def _contains_iterator(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_contains_iterator, value.values()))
    return isinstance(value, Iterator | array)


def _encode_lazily(value: Any) -> Iterator[str]:
    """Yield fragments whose concatenation is the JSON text of `value`."""
    if not _contains_iterator(value):
        yield encode_json(value)
    elif isinstance(value, dict):
        separator = "{"  # The dictionary contains an iterator, so it is not empty.
        for key, item in value.items():
            yield f"{separator}{encode_json(key)}:"
            yield from _encode_lazily(item)
            separator = ","
        yield "}"
    elif isinstance(value, array):
        yield "["
        for start in range(0, len(value), _ARRAY_BATCH_ITEMS):
            yield ("," if start else "") + encode_json(value[start : start + _ARRAY_BATCH_ITEMS].tolist())[1:-1]
        yield "]"
    else:
        yield "["
        for index, item in enumerate(value):
            if index:
                yield ","
            yield from _encode_lazily(item)
        yield "]"


def _join_into_chunks(fragments: Iterator[str]) -> Iterator[str]:
    """Yield chunks of at least `_CHUNK_BYTES`, and then a shorter one, which may be empty."""
    pending_fragments: list[str] = []
    pending_bytes = 0
    for fragment in fragments:
        pending_fragments.append(fragment)
        pending_bytes += len(fragment)
        if pending_bytes >= _CHUNK_BYTES:
            yield "".join(pending_fragments)
            pending_fragments.clear()
            pending_bytes = 0
    yield "".join(pending_fragments)
