"""A uvicorn server that bounds the number of connections."""

import asyncio
import errno
import socket
from typing import override

import uvicorn
from starlette.types import ASGIApp

from overspill.platform.descriptors import reserve_descriptors
from overspill.server.connection_pool import PendingConnectionPool
from overspill.server.http_connection import KEEP_ALIVE_TIMEOUT_S, HttpConnection

_MIN_EVICTION_AGE_S = 1.0  # A burst of clients then waits in the listen backlog, instead of evicting each other.
_UNQUEUED_CONNECTION_COUNT = 1024  # Covers a full pool of pending connections and the largest --max-running.
_ACCEPT_RETRY_INTERVAL_S = 0.02
_RESOURCE_EXHAUSTION_ERRNOS = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)


class HttpServer(uvicorn.Server):
    """Has its own accept loop, because asyncio's has no limit and logs a traceback for each failed `accept`.

    Pass the listening sockets to `run`. After a stop signal, running requests get `drain_timeout_s` to finish.
    """

    def __init__(self, app: ASGIApp, max_queue: int, drain_timeout_s: int) -> None:
        config = uvicorn.Config(
            app,
            interface="asgi3",
            loop="asyncio",  # uvloop would ignore `HttpConnection.get_buffer`.
            http="h11",
            lifespan="off",
            ws="none",
            log_level="error",
            access_log=False,
            server_header=False,
            proxy_headers=False,
            timeout_keep_alive=KEEP_ALIVE_TIMEOUT_S,
            timeout_graceful_shutdown=drain_timeout_s,
        )
        super().__init__(config)
        self._pool = PendingConnectionPool()
        available_descriptor_count = reserve_descriptors(max_queue + _UNQUEUED_CONNECTION_COUNT)
        self._max_connection_count = max(available_descriptor_count, 1)
        self._accept_tasks: list[asyncio.Task[None]] = []

    @override
    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets=[])  # With an empty list, uvicorn starts no accept loop.
        self._accept_tasks = [asyncio.create_task(self._accept_connections(listener)) for listener in sockets or []]

    @override
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for task in self._accept_tasks:
            task.cancel()
        await asyncio.wait(self._accept_tasks)  # They must stop polling the sockets before uvicorn closes those.
        await super().shutdown(sockets)

    async def _accept_connections(self, listener: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        listener.setblocking(False)
        while True:
            try:
                client_socket, _ = await loop.sock_accept(listener)
            except OSError as error:
                # Any other error concerns a single client, which has disconnected.
                if error.errno in _RESOURCE_EXHAUSTION_ERRNOS:
                    self._pool.evict_oldest(_MIN_EVICTION_AGE_S)
                await asyncio.sleep(_ACCEPT_RETRY_INTERVAL_S)
                continue
            try:
                await self._wait_for_capacity()
                await loop.connect_accepted_socket(lambda: HttpConnection(self, self._pool), client_socket)
            except OSError:
                client_socket.close()
            except asyncio.CancelledError:
                client_socket.close()
                raise

    async def _wait_for_capacity(self) -> None:
        """Wait until one more connection is within the limits, evicting pending connections that are old enough."""
        connections = self.server_state.connections
        while len(connections) >= self._max_connection_count or self._pool.is_full:
            has_evicted = self._pool.evict_oldest(_MIN_EVICTION_AGE_S)
            # An aborted connection is removed from `connections` in the next iteration of the event loop.
            await asyncio.sleep(0 if has_evicted else _ACCEPT_RETRY_INTERVAL_S)
