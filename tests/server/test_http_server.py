"""Connection timeouts and limits, header limits, pipelining, and `Upgrade` headers."""

import http.client
import json
import os
import shutil
import socket
import threading
from contextlib import ExitStack, closing, suppress

import h11
import psutil
import pytest

from overspill.server import connection_pool, http_connection
from overspill.sizes import KIB
from tests.support.polling import wait_until
from tests.support.server import COMPLETION_HEADERS, encode_completion_request, serve_in_subprocess

HEALTH_REQUEST = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
LARGE_HEADER = b"X-Padding: " + b"a" * (30 * KIB) + b"\r\n"
H2C_HEADERS = {
    "Connection": "Upgrade, HTTP2-Settings",
    "Upgrade": "h2c",
    "HTTP2-Settings": "AAEAAEAAAAIAAAAAAAMAAAAAAAQBAAAAAAUAAEAAAAYABgAA",
    "Content-Type": "application/json",
}
requires_prlimit = pytest.mark.skipif(not shutil.which("prlimit"), reason="prlimit is not on PATH")


def open_connection(server, data=b""):
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=10)
    with suppress(ConnectionError):  # The server may evict it.
        connection.sendall(data)
    return connection


def read_response(connection):
    with closing(http.client.HTTPResponse(connection)) as response:
        response.begin()
        return response.status, response.read()


@pytest.mark.parametrize("data", [b"", b"GET /hea", HEALTH_REQUEST[:-2]], ids=["nothing", "request_line", "headers"])
def test_incomplete_headers_time_out(server, monkeypatch, data):
    monkeypatch.setattr(http_connection, "HEADER_TIMEOUT_S", 0.1)
    with open_connection(server, data) as connection:
        assert connection.recv(1) == b""


def test_incomplete_headers_of_a_later_request_time_out(server, monkeypatch):
    with open_connection(server, HEALTH_REQUEST) as connection:
        assert read_response(connection)[0] == 200
        monkeypatch.setattr(http_connection, "HEADER_TIMEOUT_S", 0.1)
        connection.sendall(b"GET /hea")
        assert connection.recv(1) == b""


@pytest.mark.parametrize(
    ("timeout_name", "data"),
    [
        ("HEADER_TIMEOUT_S", b"GET /"),
        ("KEEP_ALIVE_TIMEOUT_S", COMPLETION_HEADERS + b"Content-Length: 99999999\r\n\r\n"),
    ],
    ids=["headers", "rejected_body"],
)
def test_further_bytes_do_not_restart_the_timeout(server, monkeypatch, timeout_name, data):
    monkeypatch.setattr(http_connection, timeout_name, 0.2)
    with open_connection(server, data) as connection, pytest.raises(ConnectionError):
        wait_until(lambda: not connection.send(b"a"))


def test_a_request_in_progress_outlives_the_connection_timeouts(server, monkeypatch):
    body = json.dumps({"prompt": "a", "max_tokens": 1}).encode()
    headers = COMPLETION_HEADERS + b"Expect: 100-continue\r\nContent-Length: %d\r\n\r\n" % len(body)
    monkeypatch.setattr(http_connection, "HEADER_TIMEOUT_S", 1)
    monkeypatch.setattr(http_connection, "KEEP_ALIVE_TIMEOUT_S", 1)
    with open_connection(server, headers) as active_connection, open_connection(server) as idle_connection:
        assert idle_connection.recv(1) == b""
        active_connection.sendall(body)
        assert read_response(active_connection)[0] == 200


@pytest.mark.parametrize("headers", [b"a: b\r\n" * 100, LARGE_HEADER * 2], ids=["count", "size"])
def test_headers_above_the_limits_are_rejected(server, headers):
    with open_connection(server, HEALTH_REQUEST[:-2] + headers + b"\r\n") as connection:
        assert read_response(connection) == (400, b"the headers exceed 32 KiB or 100 fields")


def test_pipelined_requests_are_answered_without_an_unbounded_backlog(server, monkeypatch):
    request_count = 300
    request = encode_completion_request({"prompt": 1, "user": "x" * KIB})  # The prompt's type is invalid.
    backlog_sizes = []
    original_receive_data = h11.Connection.receive_data

    def receive_and_record(parser, data):
        original_receive_data(parser, data)
        backlog_sizes.append(len(parser.trailing_data[0]))

    monkeypatch.setattr(h11.Connection, "receive_data", receive_and_record)
    with open_connection(server) as connection:
        sender = threading.Thread(target=connection.sendall, args=(request * request_count,))
        sender.start()
        responses = b""
        while responses.count(b"HTTP/1.1 400") < request_count:
            received = connection.recv(65536)
            assert received
            responses += received
        sender.join()
    assert max(backlog_sizes) <= 2 * http_connection.MAX_HEADER_BYTES


@pytest.mark.parametrize("is_chunked", [False, True])
@pytest.mark.parametrize("protocol_name", ["h2c", "websocket"])
def test_upgrade_header_is_ignored(server, protocol_name, is_chunked):
    request = {"prompt": "a", "max_tokens": 4, "temperature": 0, "user": "x" * 100_000}
    expected_choices = server.http.post("/v1/completions", json=request).json()["choices"]
    body = json.dumps(request).encode()
    headers = H2C_HEADERS | {"Upgrade": protocol_name}
    with closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)) as connection:
        for _ in range(2):
            connection.request("POST", "/v1/completions", iter([body]) if is_chunked else body, headers)
            assert json.load(connection.getresponse())["choices"] == expected_choices


def test_an_installed_httptools_is_not_used(moe_gguf, tmp_path, monkeypatch):
    (tmp_path / "httptools.py").write_text("")  # It imports, and fails if uvicorn parses with it.
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with serve_in_subprocess(moe_gguf) as server:
        response = server.http.post("/v1/completions", json={"prompt": "a", "max_tokens": 1}, headers=H2C_HEADERS)
        assert response.status_code == 200


@requires_prlimit
def test_server_answers_and_logs_nothing_at_the_descriptor_limit(moe_gguf):
    command_prefix = ["prlimit", "--nofile=160"]
    with (
        serve_in_subprocess(moe_gguf, "--no-log-requests", command_prefix=command_prefix) as server,
        ExitStack() as cleanup,
    ):
        for _ in range(200):
            cleanup.enter_context(open_connection(server))
        assert server.client.completions.create(model="any", prompt="a", max_tokens=1).usage.completion_tokens == 1
        server.process.terminate()
        assert server.process.stderr.read() == ""


def test_pending_connections_stay_within_their_pool(moe_gguf):
    incomplete_requests = [
        COMPLETION_HEADERS + LARGE_HEADER,
        COMPLETION_HEADERS + LARGE_HEADER + b"a: b\r\n" * 90 + b"Content-Length: 10\r\n\r\n",
    ]
    with serve_in_subprocess(moe_gguf) as server, ExitStack() as cleanup:
        assert server.http.get("/health").status_code == 200
        process = psutil.Process(server.process.pid)
        initial_bytes = process.memory_info().rss
        for index in range(800):
            cleanup.enter_context(open_connection(server, incomplete_requests[index % 2]))
        with open_connection(server, HEALTH_REQUEST) as connection:
            connection.settimeout(60)
            assert read_response(connection)[0] == 200
        assert process.memory_info().rss - initial_bytes < connection_pool.CONNECTION_RESERVE_BYTES
