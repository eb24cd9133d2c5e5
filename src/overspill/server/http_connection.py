"""One HTTP/1.1 connection. Extends uvicorn's h11 protocol with limits on headers, buffers and idle time."""

import asyncio
import enum
from collections.abc import Mapping
from typing import Any, cast, override

import h11
import uvicorn
from starlette.types import Scope
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.h11_impl import H11Protocol

from overspill.server.connection_pool import PendingConnectionPool
from overspill.server.middleware.request_context import get_request_context, has_request_context
from overspill.sizes import KIB, format_size

HEADER_TIMEOUT_S = 20  # From the accept, or from the first byte of a later request, to the end of the headers.
KEEP_ALIVE_TIMEOUT_S = 75  # Longer than clients keep an idle connection, so that they never reuse one as it closes.
MAX_HEADER_BYTES = 32 * KIB
MAX_HEADER_COUNT = 100

_CONNECTION_BASE_BYTES = 12 * KIB  # The transport, the parser, and the task of a request that awaits its body.
_HEADER_COPY_COUNT = 3  # The request target is held as bytes, as a string, and as a path and query.
_HEADER_OBJECT_BYTES = 256  # The Python objects of one parsed header.
_HEADERS_TOO_LARGE_STATUS = 431
_BAD_REQUEST_HEAD = (
    b"HTTP/1.1 400 Bad Request\r\ncontent-type: text/plain\r\nconnection: close\r\ncontent-length: %d\r\n\r\n"
)


def estimate_header_memory_bytes(scope: Mapping[str, Any]) -> int:
    """Return the memory of a request's parsed request line and headers, given its ASGI scope."""
    text_bytes = len(scope["method"]) + len(scope["raw_path"]) + len(scope["query_string"])
    text_bytes += sum(len(name) + len(value) for name, value in scope["headers"])
    return _HEADER_COPY_COUNT * text_bytes + _HEADER_OBJECT_BYTES * len(scope["headers"])


class _ConnectionPhase(enum.Enum):
    """What a connection is waiting for."""

    HEADERS = enum.auto()
    BODY = enum.auto()
    RESPONSE = enum.auto()
    IDLE = enum.auto()  # Includes discarding the rest of a body whose request was rejected.


class _RequestParser(h11.Connection):
    """Rejects headers above the limits. h11 limits only the size of incomplete headers, and never their count."""

    def __init__(self) -> None:
        super().__init__(h11.SERVER, MAX_HEADER_BYTES)
        self.error_message = ""  # Describes the protocol error that `next_event` last raised.

    @property
    def unparsed_bytes(self) -> int:
        unparsed_data, _ = self.trailing_data
        return len(unparsed_data)

    @override
    def next_event(self) -> h11.Event | type[h11.NEED_DATA] | type[h11.PAUSED]:
        try:
            event = super().next_event()
            if isinstance(event, h11.Request):
                _check_header_limits(event)
        except h11.RemoteProtocolError as error:
            if error.error_status_hint == _HEADERS_TOO_LARGE_STATUS:
                self.error_message = f"the headers exceed {format_size(MAX_HEADER_BYTES)} or {MAX_HEADER_COUNT} fields"
            else:
                self.error_message = f"invalid HTTP request: {error!s:.200}"
            raise
        return event


def _check_header_limits(request: h11.Request) -> None:
    header_bytes = len(request.method) + len(request.target)
    header_bytes += sum(len(name) + len(value) for name, value in request.headers)
    if len(request.headers) > MAX_HEADER_COUNT or header_bytes > MAX_HEADER_BYTES:
        raise h11.RemoteProtocolError("headers too large", error_status_hint=_HEADERS_TOO_LARGE_STATUS)


class _BoundedFlowControl(FlowControl):
    """Keeps reading paused while the parser has a backlog of pipelined requests.

    uvicorn resumes reading for each request, so without this check every small pipelined request would add one more
    read to the backlog. A backlog above `MAX_HEADER_BYTES` holds the next request's complete headers or an error, so
    the connection makes progress without reading.
    """

    def __init__(self, transport: asyncio.Transport, parser: _RequestParser) -> None:
        super().__init__(transport)
        self._parser = parser

    @override
    def resume_reading(self) -> None:
        if self._parser.unparsed_bytes <= MAX_HEADER_BYTES:
            super().resume_reading()


class HttpConnection(H11Protocol, asyncio.BufferedProtocol):
    """Tracks the connection's phase, applies that phase's timeout, and reports its memory to the pool.

    It always parses with h11. httptools, which uvicorn prefers if it is installed, drops the body of a request that
    has an `Upgrade` header. The inherited attributes are uvicorn's: `conn` is the parser, and `cycle` and `scope`
    belong to the latest request.
    """

    conn: _RequestParser

    def __init__(self, server: uvicorn.Server, pool: PendingConnectionPool) -> None:
        super().__init__(server.config, server.server_state, app_state={})
        self.conn = _RequestParser()
        self._pool = pool
        self._phase: _ConnectionPhase | None = None
        self._close_timer: asyncio.TimerHandle | None = None

    @override
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow = _BoundedFlowControl(transport, self.conn)
        self._update_state()

    @override
    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._set_phase(None)

    @override
    def get_buffer(self, sizehint: int) -> memoryview:
        return self._pool.read_buffer

    @override
    def buffer_updated(self, nbytes: int) -> None:
        self.data_received(bytes(self._pool.read_buffer[:nbytes]))
        if self._phase is _ConnectionPhase.BODY:
            # It is added again as the newest entry, so an upload that makes progress is evicted last.
            self._pool.remove_connection(self.transport)
        self._update_state()

    @override
    def pause_writing(self) -> None:
        super().pause_writing()
        self._update_state()

    @override
    def resume_writing(self) -> None:
        super().resume_writing()
        self._update_state()

    @override
    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._set_phase(None)  # A pipelined request may be in the same phase, and must not inherit this one's age.
        self._update_state()

    @override
    def send_400_response(self, msg: str) -> None:
        """Respond to a protocol error with its cause, in place of uvicorn's generic `msg`.

        The response has a Content-Length, because closing a socket with unread input sends a reset instead of an EOF.
        """
        if self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE):  # Otherwise a response has already started.
            body = self.conn.error_message.encode()
            self.transport.write(_BAD_REQUEST_HEAD % len(body) + body)
        self.transport.close()

    def _update_state(self) -> None:
        """Update the phase and the pool entry. Called after each event that can change either."""
        unparsed_bytes = self.conn.unparsed_bytes
        phase = self._compute_phase(unparsed_bytes)
        if phase is not self._phase:
            self._set_phase(phase)
        if phase is _ConnectionPhase.RESPONSE and self._is_covered_by_request_memory():
            self._pool.remove_connection(self.transport)
        else:
            self._pool.update_connection(self.transport, self._estimate_memory_bytes(unparsed_bytes))

    def _compute_phase(self, unparsed_bytes: int) -> _ConnectionPhase:
        if self.cycle is None:
            return _ConnectionPhase.HEADERS
        if not self.cycle.response_complete:
            return _ConnectionPhase.BODY if self.cycle.more_body else _ConnectionPhase.RESPONSE
        has_next_request_started = unparsed_bytes > 0 and self.conn.their_state is h11.IDLE
        return _ConnectionPhase.HEADERS if has_next_request_started else _ConnectionPhase.IDLE

    def _set_phase(self, phase: _ConnectionPhase | None) -> None:
        """Restart the timeout and the age in the pool. The middleware has the timeouts of BODY and RESPONSE."""
        self._phase = phase
        self._pool.remove_connection(self.transport)
        if self._close_timer:
            self._close_timer.cancel()
            self._close_timer = None
        if phase is _ConnectionPhase.HEADERS:
            self._close_timer = self.loop.call_later(HEADER_TIMEOUT_S, self.transport.close)
        elif phase is _ConnectionPhase.IDLE:
            self._close_timer = self.loop.call_later(KEEP_ALIVE_TIMEOUT_S, self.transport.close)

    def _is_covered_by_request_memory(self) -> bool:
        """Return whether the request has an allocation in the request memory pool, or is about to get one.

        `BodyLimitMiddleware` allocates for a POST as soon as it reads the body. Otherwise the request is rejected with
        a short response, which can be delayed only while writing is paused.
        """
        scope = cast("Scope", self.scope)
        if scope["method"] != "POST":
            return False
        if not self.flow.write_paused:
            return True
        return has_request_context(scope) and get_request_context(scope).body_allocation.size_bytes > 0

    def _estimate_memory_bytes(self, unparsed_bytes: int) -> int:
        size_bytes = _CONNECTION_BASE_BYTES + unparsed_bytes + self.transport.get_write_buffer_size()
        if self.cycle is not None:
            size_bytes += estimate_header_memory_bytes(self.scope)  # uvicorn keeps the headers until the next request.
            if self.cycle.response_complete:
                size_bytes += len(self.cycle.body)  # The unread body of a rejected request.
        return size_bytes
