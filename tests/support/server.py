"""Starts servers on a loopback socket: on a thread, where tests can inspect the engine, or with `overspill serve`."""

import json
import re
import socket
import subprocess
import threading
from contextlib import contextmanager

import httpx2
import openai
from prometheus_client.parser import text_string_to_metric_families

from overspill.server.config import ServeOptions
from overspill.server.generation_service import GenerationService
from overspill.server.launcher import build_server, create_listener
from tests.support.cli import build_cli_command

HELLO = [{"role": "user", "content": "hello"}]
JSON_HEADERS = {"Content-Type": "application/json"}
WEATHER_SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
# The request line and headers of a completion, except for Content-Length and the final blank line.
COMPLETION_HEADERS = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"


class ServerHandle:
    """Clients for a running server. It has `llm` if it runs in this process, and otherwise `process`."""

    def __init__(self, port, llm=None, process=None):
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        self.llm = llm
        self.process = process
        self.http = httpx2.Client(base_url=self.url, timeout=120, trust_env=False)
        self.client = self.create_client("none")

    def create_client(self, api_key):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=api_key, max_retries=0, http_client=self.http)

    def get_metrics(self):
        """Return each sample's value by (metric name, *label values)."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        return {(sample.name, *sample.labels.values()): sample.value for sample in samples}

    def send_raw_completion(self, body, content_length=None):
        """Send a completion request, and return its socket. A larger `content_length` leaves the body incomplete."""
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=60)
        connection.sendall(encode_completion_request(body, content_length))
        return connection


def format_tool_call(name, **arguments):
    """Return a call as a model writes it if its template shows no syntax."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


def encode_completion_request(body, content_length=None):
    body_bytes = json.dumps(body).encode()
    return COMPLETION_HEADERS + b"Content-Length: %d\r\n\r\n" % (content_length or len(body_bytes)) + body_bytes


@contextmanager
def serve_in_thread(llm, max_unfinished_count=64, default_params=None, **serve_kwargs):
    options = ServeOptions(port=0, drain=1, **serve_kwargs)
    with create_listener(options) as listener:
        http_server = build_server(GenerationService(llm, "tiny", max_unfinished_count, default_params), options)
        handle = ServerHandle(listener.getsockname()[1], llm=llm)
        thread = threading.Thread(target=http_server.run, args=([listener],))
        thread.start()
        try:
            with handle.http:
                yield handle
        finally:
            http_server.should_exit = True
            thread.join()


@contextmanager
def serve_in_subprocess(model, *flags, command_prefix=()):
    """`command_prefix` is a wrapper command, such as `prlimit`."""
    command = [*command_prefix, *build_cli_command("serve", model, "--port", 0, *flags)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            status_line = next(line for line in process.stderr if line.startswith(("Serving", "overspill")))
            assert status_line.startswith("Serving"), status_line
            port = int(re.search(r":(\d+)$", status_line)[1])
            handle = ServerHandle(port, process=process)
            with handle.http:
                yield handle
        finally:
            process.kill()
