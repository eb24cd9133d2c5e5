"""The Host check, CORS, API keys, body limits, and clients that stall or disconnect."""

import asyncio
import threading
from contextlib import ExitStack

import openai
import pytest
from fastapi import Response

from overspill import LLM
from overspill.engine.scheduler import Scheduler
from overspill.server.errors import ClientDisconnectedError
from overspill.server.middleware import body_limit, send_timeout
from overspill.sizes import MIB
from tests.support import tiny
from tests.support.polling import wait_until
from tests.support.server import JSON_HEADERS, serve_in_thread

LONG_COMPLETION = {"prompt": [1], "max_tokens": 500, "ignore_eos": True, "cache_prompt": False}
ORIGIN = "http://app.test"


@pytest.fixture(scope="module")
def remote_server(reference_llm):
    """A server with the options for access from other machines."""
    with serve_in_thread(reference_llm, allowed_host=["Box.test"], allowed_origin=[ORIGIN], api_key=["k"]) as server:
        yield server


@pytest.mark.parametrize(
    ("host_header", "default_status", "remote_status"),
    [
        ("localhost:1", 200, 200),
        ("[::1]:1", 200, 200),
        ("127.0.0.1", 200, 200),
        ("box.test", 403, 200),
        ("localhost.test", 403, 403),
        ("192.0.2.1", 403, 200),
        ("[", 403, 403),
    ],
)
def test_host_header_is_checked(server, remote_server, host_header, default_status, remote_status):
    headers = {"Host": host_header}
    assert server.http.get("/health", headers=headers).status_code == default_status
    assert remote_server.http.get("/health", headers=headers).status_code == remote_status


def test_only_an_allowed_origin_gets_cors_headers(server, remote_server):
    assert "access-control-allow-origin" not in server.http.get("/v1/models", headers={"Origin": ORIGIN}).headers
    preflight_headers = {"Origin": ORIGIN, "Access-Control-Request-Method": "POST"}
    preflight_response = remote_server.http.options("/v1/completions", headers=preflight_headers)
    assert preflight_response.headers["access-control-allow-origin"] == ORIGIN


def test_content_type_that_needs_no_cors_preflight_is_rejected(server):
    response = server.http.post("/v1/completions", content='{"prompt": "a"}', headers={"Content-Type": "text/plain"})
    assert "application/json" in response.json()["error"]["message"]


def test_each_api_key_is_a_tenant_with_its_own_priorities(moe_gguf, monkeypatch):
    scheduled_priorities = []
    original_add_request = Scheduler.add_request

    def record_and_add(scheduler, request):
        scheduled_priorities.append(request.priority)
        original_add_request(scheduler, request)

    def count_cached_tokens(api_key, **extra_body):
        completions = server.create_client(api_key).completions
        completion = completions.create(model="", prompt=tiny.make_prompt(100), max_tokens=1, extra_body=extra_body)
        return completion.usage.prompt_tokens_details.cached_tokens

    monkeypatch.setattr(Scheduler, "add_request", record_and_add)
    with LLM(moe_gguf) as llm, serve_in_thread(llm, api_key=["a", "b,priority=5,highest=2"]) as server:
        assert [count_cached_tokens(api_key) for api_key in ("a", "b", "a")] == [0, 0, 64]
        assert count_cached_tokens("b", priority=2) == 64
        assert count_cached_tokens("a", priority=-9) == 64
        with pytest.raises(openai.PermissionDeniedError, match="most urgent priority is 2"):
            count_cached_tokens("b", priority=1)
        with pytest.raises(openai.AuthenticationError):
            count_cached_tokens("b,priority=5,highest=2")
    assert scheduled_priorities == [0, 5, 0, 2, -9]


@pytest.mark.parametrize(
    ("path", "expected_status"), [("/v1/models", 401), ("/metrics", 401), ("/stats", 401), ("/health", 200), ("/", 200)]
)
def test_only_public_paths_need_no_api_key(remote_server, path, expected_status):
    assert remote_server.http.get(path).status_code == expected_status


def test_public_path_needs_an_api_key_if_the_request_has_a_body(remote_server):
    assert remote_server.http.post("/health", content="a body uses request memory").status_code == 401


@pytest.mark.parametrize("method", ["GET", "POST", "OPTIONS"])
@pytest.mark.parametrize("path", ["/health", "/v1/completions", "/missing"])
def test_checks_run_in_the_order_host_api_key_body_size(remote_server, method, path):
    def get_status(headers):
        oversized_body = b"," * (body_limit.MAX_DELIMITER_COUNT + 1)
        return remote_server.http.request(method, path, content=oversized_body, headers=headers).status_code

    assert get_status({"Host": "other.test"}) == 403
    assert get_status({}) == 401
    assert get_status({"Authorization": "Bearer k"}) == 413


def test_unknown_method_keeps_the_allow_header(server):
    response = server.http.delete("/health")
    assert response.status_code == 405
    assert response.headers["allow"] == "GET, HEAD"
    assert response.json()["error"]["type"] == "invalid_request_error"


@pytest.mark.parametrize(
    ("path", "key_header", "get_message"),
    [
        ("/v1/chat/completions", "Authorization", lambda body: body["error"]["code"] and body["error"]["message"]),
        ("/v1/responses", "Authorization", lambda body: body["error"]["code"] and body["error"]["message"]),
        ("/tokenize", "Authorization", lambda body: body["error"]["code"] and body["error"]["message"]),
        ("/v1/messages", "x-api-key", lambda body: body["type"] == "error" and body["error"]["message"]),
        ("/api/chat", "Authorization", lambda body: body["error"].strip()),
    ],
)
def test_each_protocol_has_its_own_credentials_and_error_format(agent_server, path, key_header, get_message):
    def post(headers, **request_kwargs):
        return agent_server.http.post(path, headers=headers, **request_kwargs)

    valid_headers = {key_header: "k" if key_header == "x-api-key" else "Bearer k"}
    assert post({"Host": "other.test"} | valid_headers, json={}).status_code == 403
    assert post(valid_headers, content=b" " * (body_limit.MAX_BODY_BYTES + 1)).status_code == 413
    assert post(valid_headers, json={"messages": 1}).status_code == 400
    response = post({key_header: "wrong"}, json={})
    assert response.status_code == 401
    assert f"send {key_header}" in get_message(response.json())


def test_404_names_the_path_and_the_endpoints(server):
    response = server.http.post("/v1/embeddings")
    assert response.status_code == 404
    message = response.json()["error"]["message"]
    assert message.startswith("there is no endpoint POST /v1/embeddings")
    assert all(endpoint in message for endpoint in ("POST /v1/messages,", "POST /v1/responses,", "GET /api/tags,"))


@pytest.mark.parametrize(
    ("content", "expected_status"),
    [
        pytest.param(b" " * (body_limit.MAX_BODY_BYTES + 1), 413, id="too_large"),
        pytest.param([b" " * MIB] * 5, 413, id="too_large_and_chunked"),
        pytest.param(b'{"prompt": [' + b"[]," * body_limit.MAX_DELIMITER_COUNT + b"[]]}", 413, id="many_delimiters"),
        pytest.param(b"[" * 100_000, 400, id="deeply_nested"),
        pytest.param(b'{"prompt": "\xff"}', 400, id="not_utf8"),
        pytest.param(b"", 400, id="empty"),
    ],
)
def test_invalid_body_gets_an_openai_error(server, content, expected_status):
    response = server.http.post("/v1/completions", content=content, headers=JSON_HEADERS)
    assert response.status_code == expected_status
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}


def test_stalled_clients_block_only_large_requests(server, monkeypatch):
    monkeypatch.setattr(body_limit, "BODY_RESERVE_BYTES", MIB)
    monkeypatch.setattr(body_limit, "_LARGE_BODY_QUOTA_FRACTION", 0)
    large_body = {"prompt": "a", "user": "x" * 200_000}
    unread_stream_body = LONG_COMPLETION | {"stream": True, "logprobs": 20, "n": 8}

    def is_large_request_rejected():
        # Each attempt stalls a new upload, because the server may reject the upload instead of the complete request.
        stalled_uploads.enter_context(server.send_raw_completion(large_body, content_length=300_000))
        return server.http.post("/v1/completions", json=large_body).status_code == 429

    with ExitStack() as stalled_uploads, server.send_raw_completion(unread_stream_body):
        wait_until(is_large_request_rejected)
        assert server.client.completions.create(model="", prompt="a").choices
    wait_until(lambda: server.http.post("/v1/completions", json=large_body).status_code == 200)


def test_incomplete_body_times_out(server, monkeypatch):
    monkeypatch.setattr(body_limit, "BODY_TIMEOUT_S", 0.05)
    with server.send_raw_completion({}, content_length=99) as connection:
        assert connection.recv(12) == b"HTTP/1.1 408"


def test_blocked_send_counts_as_a_disconnect(monkeypatch):
    async def send_forever(message):
        await asyncio.Future()

    monkeypatch.setattr(send_timeout, "SEND_TIMEOUT_S", 0.01)
    middleware = send_timeout.SendTimeoutMiddleware(Response("text"))
    with pytest.raises(ClientDisconnectedError):
        asyncio.run(middleware({"type": "http"}, None, send_forever))


@pytest.mark.parametrize("is_streaming", [False, True])
@pytest.mark.parametrize(("phase", "paused_step"), [("queued", 1), ("prefill", 1), ("decode", 5)])
def test_disconnect_cancels_the_request_and_frees_its_blocks(
    moe_gguf, steps, monkeypatch, phase, paused_step, is_streaming
):
    step_reached = threading.Event()
    step_may_run = threading.Event()
    submitted_requests = []

    def pause_engine():
        step_reached.set()
        step_may_run.wait()

    def submit_and_record(requests):
        LLM.submit_requests(llm, requests)
        submitted_requests.extend(requests)

    steps.callbacks[paused_step] = pause_engine
    with LLM(moe_gguf, max_running=1, prefill_chunk=32) as llm, serve_in_thread(llm) as server:
        monkeypatch.setattr(llm, "submit_requests", submit_and_record)
        # This occupies the only running slot for three steps.
        earlier_stream = llm.stream([2], max_tokens=3, ignore_eos=True, cache=False) if phase == "queued" else None
        with server.send_raw_completion(LONG_COMPLETION | {"prompt": tiny.make_prompt(100), "stream": is_streaming}):
            wait_until(lambda: step_reached.is_set() and submitted_requests)
        (request,) = submitted_requests
        wait_until(lambda: request.is_cancelled)
        step_may_run.set()
        assert request.wait_for_result() == "cancelled"
        if earlier_stream:
            assert earlier_stream.reply().finish_reason == "length"
        assert len(steps) == (3 if earlier_stream else paused_step + 1)
        assert llm.stats()["kv"]["held_bytes"] == 0
