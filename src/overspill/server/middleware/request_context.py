"""Creates the per-request state that the other middleware and the routes share."""

from contextlib import ExitStack

from starlette.types import ASGIApp, Receive, Scope, Send

from overspill.budget.request_memory import MemoryAccount, RequestMemoryPool
from overspill.server.config import ApiKeyConfig
from overspill.server.middleware.response_recorder import get_log_record
from overspill.server.request_log import RequestLogRecord

_STATE_KEY = "request_context"


class RequestContext:
    """The state of one HTTP request, from its headers to the end of its response.

    Attributes:
        api_key_config: The tenant and priorities of the caller. `AuthMiddleware` sets it.
        memory_account: Groups the request's allocations in the request memory pool.
        body_allocation: Covers the body and the connection's buffers. `BodyLimitMiddleware` resizes and releases it.
        log_record: Collects the values of its line in the log.
        cleanup: Unwinds when the request ends for any reason, including a disconnect.
    """

    def __init__(self, request_memory: RequestMemoryPool, log_record: RequestLogRecord) -> None:
        self.log_record = log_record
        self.api_key_config = ApiKeyConfig()
        self.memory_account = MemoryAccount(request_memory)
        self.body_allocation = self.memory_account.allocate(0, "its body")
        self.cleanup = ExitStack()


class RequestContextMiddleware:
    """Stores a `RequestContext` in the ASGI scope, and runs its cleanup when the request ends."""

    def __init__(self, app: ASGIApp, request_memory: RequestMemoryPool) -> None:
        self._app = app
        self._request_memory = request_memory

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        context = RequestContext(self._request_memory, get_log_record(scope))
        scope.setdefault("state", {})[_STATE_KEY] = context
        with context.cleanup:
            await self._app(scope, receive, send)


def get_request_context(scope: Scope) -> RequestContext:
    context: RequestContext = scope["state"][_STATE_KEY]
    return context


def has_request_context(scope: Scope) -> bool:
    return _STATE_KEY in scope["state"]
