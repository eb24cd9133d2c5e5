"""Reads the request body within limits on its size, its upload time and the memory that parsing it takes."""

import asyncio
import gc
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from overspill import platform
from overspill.budget.request_memory import Allocation, RequestMemoryPool
from overspill.server.errors import ApiError, ClientDisconnectedError
from overspill.server.http_connection import estimate_header_memory_bytes
from overspill.server.middleware.replay import prepend_message
from overspill.server.middleware.request_context import RequestContext, get_request_context
from overspill.sizes import KIB, MIB, format_size

MAX_BODY_BYTES = 4 * MIB
MAX_DELIMITER_COUNT = 150_000
BODY_TIMEOUT_S = 60
BODY_RESERVE_BYTES = 32 * MIB  # The server adds this to the base of the request memory pool.

# Each JSON value but the first follows a delimiter, so their count bounds the number of Python objects.
_DELIMITERS = (b",", b"[", b"{")
_PARSED_BYTES_PER_BODY_BYTE = 5
_PARSED_BYTES_PER_DELIMITER = 160

# Large bodies share a quota, so that they cannot take all request memory from ordinary requests.
_LARGE_BODY_THRESHOLD_BYTES = 256 * KIB  # Compared with the parsed size.
_LARGE_BODY_QUOTA_FRACTION = 0.25  # A fraction of the request memory pool, but at least BODY_RESERVE_BYTES.

_CONNECTION_BYTES = 128 * KIB  # The transport's write buffer, one chunk of the response, and the handler's objects.
_READ_BUFFER_BYTES = 320 * KIB  # An upper bound on what uvicorn and asyncio buffer of a body that is not being read.
_MAX_WAITING_BYTES = 8 * MIB  # The total buffered by connections that wait for the pool to grow.


@dataclass
class _BodyReservation:
    """The memory that is reserved for one body."""

    allocation: Allocation
    quota_bytes: int = 0  # Its share of the quota for large bodies. 0 for a small body.


class BodyLimitMiddleware:
    """Reads the whole body, reserves request memory for it, and passes it on as one ASGI message.

    Responds with 413 if the body exceeds a limit, 408 if it is too slow, and 429 if memory is unavailable for now.
    """

    def __init__(self, app: ASGIApp, request_memory: RequestMemoryPool) -> None:
        self._app = app
        self._request_memory = request_memory
        self._used_quota_bytes = 0
        self._waiting_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        context = get_request_context(scope)
        reservation = _BodyReservation(context.body_allocation)
        try:
            try:
                async with asyncio.timeout(BODY_TIMEOUT_S):
                    body = await self._read_body(scope, receive, context, reservation)
            except TimeoutError:
                raise ApiError(408, f"the body did not arrive within {BODY_TIMEOUT_S} seconds") from None
            await self._app(scope, prepend_message({"type": "http.request", "body": body}, receive), send)
        finally:
            if reservation.quota_bytes:  # Deferred, because this frame and any exception still refer to the body.
                asyncio.get_running_loop().call_soon(self._release_large_body, reservation)
            else:
                reservation.allocation.release()

    async def _read_body(
        self, scope: Scope, receive: Receive, context: RequestContext, reservation: _BodyReservation
    ) -> bytes:
        content_length = int(Headers(scope=scope).get("content-length", 0))
        _check_body_size(content_length, delimiter_count=0)
        # If the body does not fit, the error must name a budget that also covers its unread part.
        max_body_bytes = content_length or MAX_BODY_BYTES
        max_delimiter_count = min(max_body_bytes, MAX_DELIMITER_COUNT)
        context.memory_account.worst_case_bytes = _estimate_parsed_bytes(max_body_bytes, max_delimiter_count)
        overhead_bytes = _CONNECTION_BYTES + estimate_header_memory_bytes(scope)

        chunks = []
        received_bytes = 0
        delimiter_count = 0
        has_more = True
        while has_more:
            message = await receive()
            if message["type"] != "http.request":
                raise ClientDisconnectedError
            chunk = message.get("body", b"")
            has_more = message.get("more_body", False)
            chunks.append(chunk)
            received_bytes += len(chunk)
            delimiter_count += sum(map(chunk.count, _DELIMITERS))
            _check_body_size(received_bytes, delimiter_count)
            if received_bytes:
                parsed_bytes = _estimate_parsed_bytes(max(received_bytes, content_length), delimiter_count)
                self._reserve_quota(reservation, parsed_bytes)
                buffered_bytes = len(chunk) + (_READ_BUFFER_BYTES if has_more else 0)
                await self._resize_allocation(reservation.allocation, overhead_bytes + parsed_bytes, buffered_bytes)
        context.memory_account.worst_case_bytes = 0
        return b"".join(chunks)

    def _reserve_quota(self, reservation: _BodyReservation, parsed_bytes: int) -> None:
        """Charge a large body to the shared quota. A single body may exceed the quota if it is the only one."""
        if parsed_bytes <= _LARGE_BODY_THRESHOLD_BYTES:
            return
        quota_bytes = max(BODY_RESERVE_BYTES, _LARGE_BODY_QUOTA_FRACTION * self._request_memory.max_bytes)
        other_bodies_bytes = self._used_quota_bytes - reservation.quota_bytes
        if other_bodies_bytes and other_bodies_bytes + parsed_bytes > quota_bytes:
            raise ApiError(429, "too many large requests are in progress: retry later", code="rate_limit_exceeded")
        self._used_quota_bytes = other_bodies_bytes + parsed_bytes
        reservation.quota_bytes = parsed_bytes

    async def _resize_allocation(self, allocation: Allocation, size_bytes: int, buffered_bytes: int) -> None:
        """Resize `allocation`. If the pool must grow first, wait for the engine to finish its current step.

        `buffered_bytes` is what the connection holds beyond its allocation during that wait.
        """
        if allocation.try_resize(size_bytes):
            return
        if self._waiting_bytes + buffered_bytes > _MAX_WAITING_BYTES:
            raise allocation.make_error(size_bytes)
        self._waiting_bytes += buffered_bytes
        try:
            await asyncio.to_thread(allocation.resize, size_bytes)
        finally:
            self._waiting_bytes -= buffered_bytes

    def _release_large_body(self, reservation: _BodyReservation) -> None:
        """Return the body's memory to the operating system before another request can reserve it."""
        gc.collect()  # An exception's traceback holds the body in a reference cycle.
        platform.trim_heap()
        self._used_quota_bytes -= reservation.quota_bytes
        reservation.allocation.release()


def _estimate_parsed_bytes(body_bytes: int, delimiter_count: int) -> int:
    """Return an upper bound on the memory of a JSON body, its parsed objects, and their copies."""
    return _PARSED_BYTES_PER_BODY_BYTE * body_bytes + _PARSED_BYTES_PER_DELIMITER * delimiter_count


def _check_body_size(body_bytes: int, delimiter_count: int) -> None:
    if body_bytes > MAX_BODY_BYTES:
        raise ApiError(413, f"the body is larger than the limit of {format_size(MAX_BODY_BYTES)}", code="too_large")
    if delimiter_count > MAX_DELIMITER_COUNT:
        message = f"the body has more than the limit of {MAX_DELIMITER_COUNT} commas and opening brackets"
        raise ApiError(413, message, code="too_large")
