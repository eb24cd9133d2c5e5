"""The queue limit, the timing of stream chunks, and the responses after an engine failure."""

import contextlib
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from overspill import LLM, OverspillError
from overspill.backends.cpu.backend import CpuBackend
from overspill.server import generation
from overspill.sizes import MIB
from tests.support import tiny
from tests.support.polling import wait_until
from tests.support.server import HELLO, serve_in_thread

LONG_COMPLETION = {"prompt": [1], "max_tokens": 500, "ignore_eos": True, "cache_prompt": False}


def test_full_queue_causes_429_until_requests_finish(moe_gguf, steps):
    step_may_run = threading.Event()
    steps.callbacks[0] = step_may_run.wait
    with LLM(moe_gguf, max_running=1) as llm, serve_in_thread(llm, max_unfinished_count=2) as server:
        streams = [server.client.completions.create(model="", prompt="a", stream=True) for _ in range(2)]
        with pytest.raises(openai.RateLimitError, match="queue is full"):
            server.client.completions.create(model="", prompt="a")
        step_may_run.set()
        assert all(list(stream)[-1].choices[0].finish_reason for stream in streams)
        assert server.client.completions.create(model="", prompt="a").choices
        assert server.get_metrics()["overspill_http_responses_total", "429"] == 1


def test_first_chunk_is_sent_with_the_first_token(server, steps):
    step_may_run = threading.Event()
    steps.callbacks[0] = step_may_run.wait
    with server.send_raw_completion({"prompt": "a", "stream": True, "max_tokens": 1}) as connection:
        try:
            received = connection.recv(65536)
            server.http.get("/health")  # The event loop has now sent whatever it sends before the first token.
            connection.setblocking(False)
            with contextlib.suppress(BlockingIOError):
                received += connection.recv(65536)
        finally:
            step_may_run.set()
        assert received.startswith(b"HTTP/1.1 200")
        assert b"data:" not in received
        connection.settimeout(60)
        assert b"data:" in connection.recv(65536)


def test_keep_alive_chunks_are_sent_during_a_long_prefill(client, steps, monkeypatch):
    monkeypatch.setattr(generation, "KEEP_ALIVE_INTERVAL_S", 0.01)
    step_may_run = threading.Event()
    steps.callbacks[0] = step_may_run.wait
    create_stream = client.chat.completions.stream
    with create_stream(model="", messages=HELLO, max_tokens=60, extra_body={"ignore_eos": True}) as stream:
        contents = (event.chunk.choices[0].delta.content for event in stream if event.type == "chunk")
        keep_alive_contents = [next(contents) for _ in range(4)]
        step_may_run.set()
        assert not any(keep_alive_contents)
        later_contents = list(contents)  # Read to the end, so that no step of this request runs in the next test.
        assert any(later_contents)


def test_engine_death_fails_health_and_ends_every_request(moe_gguf, steps):
    engine_may_die = threading.Event()

    def kill_engine_thread():
        engine_may_die.wait()
        raise SystemExit("a secret prompt")

    steps.callbacks[2] = kill_engine_thread
    with LLM(moe_gguf, max_running=1) as llm, serve_in_thread(llm) as server, ThreadPoolExecutor() as executor:
        running_stream = server.client.chat.completions.create(
            model="", messages=HELLO, stream=True, n=2, logit_bias={"9": 99}
        )
        wait_until(lambda: len(steps) == 2)
        queued_response = executor.submit(server.http.post, "/v1/completions", json=LONG_COMPLETION)
        python_stream = llm.stream("a")
        assert server.http.get("/health").json() == {"status": "ok"}

        engine_may_die.set()
        with pytest.raises(openai.APIError, match=r"died of an internal SystemExit$"):
            list(running_stream)
        with pytest.raises(OverspillError, match="died"):
            python_stream.reply()
        assert server.http.post("/v1/completions", json=LONG_COMPLETION).status_code == 503
        assert queued_response.result().status_code == 503
        assert server.http.get("/health").status_code == 503
        assert server.get_metrics()["overspill_healthy",] == 0


def test_repeated_step_failures_fail_health_without_logging_the_prompt(server, monkeypatch, caplog):
    def raise_with_prompt(backend, batch, *arguments):
        raise KeyError(bytes(batch[0].token_ids).hex())

    prompt_hex = "ab000000"  # Token 171 as a little-endian int32.
    with monkeypatch.context() as patch:
        patch.setattr(CpuBackend, "run", raise_with_prompt)
        responses = [server.http.post("/v1/completions", json={"prompt": [171]}) for _ in range(3)]
    assert [response.status_code for response in responses] == [500, 500, 500]
    assert server.http.get("/health").status_code == 503
    assert "KeyError" in caplog.text
    assert prompt_hex not in caplog.text + responses[0].text + server.http.get("/stats").text

    server.client.completions.create(model="", prompt="a")
    assert server.http.get("/health").status_code == 200


@pytest.mark.usefixtures("small_slabs")
def test_checkpoint_errors_do_not_reveal_server_paths(moe_gguf, tmp_path):
    model_path = shutil.copy(moe_gguf, tmp_path / "model.gguf")
    with tiny.load_with_min_memory(model_path) as llm, serve_in_thread(llm) as server:
        with model_path.open("r+b") as file:
            file.write(bytes(MIB))
        responses = [server.http.post("/v1/completions", json={"prompt": tiny.make_prompt(50)}) for _ in range(3)]
        responses.append(server.http.get("/stats"))
    for response in responses:
        assert "files have changed" in response.text
        assert str(tmp_path) not in response.text
