"""Starts Overspill's server or llama-server under a memory cap, and sends it requests."""

import contextlib
import http.client
import json
import socket
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from cgroups import wrap_in_limits
from runner import NO_SPECULATION_FLAGS, OVERSPILL_COMMAND

GREEDY_PARAMETERS = {"temperature": 0, "ignore_eos": True, "cache_prompt": False}


class ServerClient:
    def __init__(self, port: int, process: subprocess.Popen) -> None:
        self.port = port
        self.process = process

    @contextlib.contextmanager
    def open_response(self, path: str, body: dict | None = None) -> Iterator[http.client.HTTPResponse]:
        """POST `body`, or GET if there is none. Raise `ConnectionError` with the status unless it is 200."""
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=1800)) as connection:
            method = "POST" if body else "GET"
            connection.request(method, path, body and json.dumps(body), {"Content-Type": "application/json"})
            with connection.getresponse() as response:
                if response.status != 200:
                    raise ConnectionError(response.status, response.read())
                yield response

    def request_json(self, path: str, body: dict | None = None) -> dict:
        with self.open_response(path, body) as response:
            return json.load(response)

    def stream_chunks(self, path: str, body: dict) -> Iterator[dict]:
        with self.open_response(path, body | {"stream": True, "stream_options": {"include_usage": True}}) as response:
            yield from (json.loads(line.removeprefix(b"data: ")) for line in response if line.startswith(b"data: {"))


@contextlib.contextmanager
def start_server(command: list[object], model_path: Path, cap_mib: int | None) -> Iterator[ServerClient]:
    """Start `command` cold on a free port, and wait until it is healthy or has exited."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    with (
        wrap_in_limits([*command, "--port", port], model_path, cap_mib) as argv,
        subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process,
    ):
        try:
            client = ServerClient(port, process)
            while process.poll() is None:
                with contextlib.suppress(ConnectionError):
                    client.request_json("/health")
                    break
                time.sleep(0.2)
            yield client
        finally:
            process.kill()


def start_overspill(
    model_path: Path, cap_mib: int | None, *flags: object
) -> contextlib.AbstractContextManager[ServerClient]:
    memory_flags = ["--memory", f"{cap_mib}MiB"] if cap_mib else []
    command = [*OVERSPILL_COMMAND, "serve", model_path, *memory_flags, *NO_SPECULATION_FLAGS, *flags]
    return start_server(command, model_path, cap_mib)
