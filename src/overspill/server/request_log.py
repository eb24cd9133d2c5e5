"""The server's log: one line for each request, with no text from a prompt or a reply."""

import contextlib
import logging
import os
import queue
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import override

from overspill.server.errors import ApiError
from overspill.server.usage import Usage

_MAX_PENDING_LINES = 1024
_FLUSH_TIMEOUT_S = 1.0
_STDERR_DESCRIPTOR = 2


@dataclass
class RequestLogRecord:
    status_code: int = 0  # 0 until the response starts.
    is_complete: bool = False  # Whether the whole response was sent.
    usage: Usage | None = None
    error_text: str = ""
    start_time: float = field(default_factory=time.perf_counter)

    def record_error(self, error: ApiError) -> None:
        """Keep only the code or the status, because a message may quote the request."""
        self.error_text = error.code or str(error.status_code)

    def format_line(self, method: str, path: str) -> str:
        fields = [f"{method:.16} {ascii(path)[1:-1]:.80} {self.status_code or '-'}"]
        usage = self.usage
        if usage and usage.reply_count:
            fields += [
                f"prompt_tokens={usage.prompt_tokens} cached_tokens={usage.cached_tokens}",
                f"output_tokens={usage.output_tokens} finish_reason={usage.finish_reason} ttft_s={usage.ttft_s:.2f}",
                f"prefill_tok_s={usage.prefill_tok_s:.1f} decode_tok_s={usage.decode_tok_s:.1f}",
            ]
        if self.error_text or not self.is_complete:
            fields.append(f"error={self.error_text or 'disconnected'}")
        return " ".join([*fields, f"total_s={time.perf_counter() - self.start_time:.2f}"])


class _NonBlockingHandler(logging.Handler):
    """Drops lines while the queue is full, so that a pipe that nobody reads cannot stop the server."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: queue.Queue[str] = queue.Queue(_MAX_PENDING_LINES)

    @override
    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(queue.Full):
            self.lines.put_nowait(self.format(record) + "\n")

    def write_lines(self) -> None:
        """Write until an empty string arrives. `sys.stderr` is avoided, because its lock would block the exit."""
        with contextlib.suppress(OSError):
            while line := self.lines.get():
                os.write(_STDERR_DESCRIPTOR, line.encode())


@contextlib.contextmanager
def log_to_stderr(*, includes_requests: bool) -> Iterator[None]:
    """Write the records of the `overspill.server` logger to standard error."""
    logger = logging.getLogger("overspill.server")
    handler = _NonBlockingHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    writer = threading.Thread(target=handler.write_lines, name="overspill-log", daemon=True)
    writer.start()
    logger.setLevel(logging.INFO if includes_requests else logging.WARNING)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        with contextlib.suppress(queue.Full):
            handler.lines.put_nowait("")
        writer.join(_FLUSH_TIMEOUT_S)
