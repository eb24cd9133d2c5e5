"""Counts HTTP responses by status code for /metrics, and logs each request."""

import logging
from collections.abc import Collection

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from overspill.server.metrics import PrometheusMetrics
from overspill.server.request_log import RequestLogRecord

_LOGGER = logging.getLogger("overspill.server")
_SCOPE_KEY = "overspill.log_record"


class ResponseRecorderMiddleware:
    """Successful requests for `polled_paths` are not logged."""

    def __init__(self, app: ASGIApp, metrics: PrometheusMetrics, polled_paths: Collection[str]) -> None:
        self._app = app
        self._metrics = metrics
        self._polled_paths = polled_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record = RequestLogRecord()
        scope[_SCOPE_KEY] = record

        async def record_and_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.status_code = message["status"]
                self._metrics.record_response(message["status"])
            else:
                record.is_complete = not message.get("more_body")
            await send(message)

        try:
            await self._app(scope, receive, record_and_send)
        finally:
            if record.status_code != 200 or scope["path"] not in self._polled_paths:
                _LOGGER.info("%s", record.format_line(scope["method"], scope["path"]))


def get_log_record(scope: Scope) -> RequestLogRecord:
    record: RequestLogRecord = scope[_SCOPE_KEY]
    return record
