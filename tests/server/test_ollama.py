"""Tests Ollama's API with the official client."""

import re

import ollama
import pytest

from overspill.backends.cpu.backend import CpuBackend
from tests.support.server import HELLO, format_tool_call


@pytest.fixture
def client(agent_server):
    with ollama.Client(agent_server.url, headers={"Authorization": "Bearer k"}, trust_env=False) as client:
        yield client


def weather(city: str, day_count: int | str | None = None):
    """The weather.

    Args:
        city: Its name.
    """


def create_checked_chat(client, messages=HELLO, **request_kwargs):
    """Return a response, after checking that streaming gives the same result."""
    response = client.chat("any", messages, **request_kwargs)
    chunks = list(client.chat("any", messages, stream=True, **request_kwargs))
    assert [chunk.done for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    assert "".join(chunk.message.content for chunk in chunks) == response.message.content
    assert "".join(chunk.message.thinking or "" for chunk in chunks) == (response.message.thinking or "")
    assert [call for chunk in chunks for call in chunk.message.tool_calls or ()] == (response.message.tool_calls or [])
    assert [token for chunk in chunks for token in chunk.logprobs or ()] == (response.logprobs or [])
    assert (chunks[-1].done_reason, chunks[-1].eval_count) == (response.done_reason, response.eval_count)
    return response


def test_chat_and_generate_equal_the_python_replies(client, reasoning_llm):
    sampling = {"temperature": 3, "top_k": 30, "seed": 1}
    options = sampling | {"num_predict": 20, "repeat_penalty": 1.2, "num_ctx": 99, "mirostat": 0}
    sampling |= {"max_tokens": 20, "repetition_penalty": 1.2}
    expected = reasoning_llm.chat(HELLO, **sampling)
    response = create_checked_chat(client, options=options, logprobs=True, top_logprobs=2, keep_alive="5m")
    assert response.message.content == expected.content
    assert [token.logprob for token in response.logprobs] == expected.logprobs
    assert (response.done_reason, response.prompt_eval_count) == ("length", expected.prompt_tokens)
    assert response.total_duration > response.prompt_eval_duration > 0

    assert client.generate("any", "hello", options=options).response == expected.content
    chunks = client.generate("any", "hello", raw=True, stream=True, options=options)
    assert "".join(chunk.response for chunk in chunks) == reasoning_llm.generate("hello", **sampling).text


def test_tool_round_trip_with_a_python_function(client, script_reply, prompts):
    script_reply("Ask.</think>" + format_tool_call("weather", city="Oslo", day_count=2))
    response = create_checked_chat(client, tools=[weather], think=True)
    assert response.message.thinking == "Ask."
    assert response.message.tool_calls[0].function.arguments == {"city": "Oslo", "day_count": 2}
    assert response.done_reason == "stop"
    script_reply("Done.")
    history = [*HELLO, response.message, {"role": "tool", "tool_name": "weather", "content": "sunny"}]
    assert create_checked_chat(client, history, tools=[weather], think=False).message.content == "Done."
    assert re.search("<think>Ask.</think>.*Oslo.*sunny", prompts[-1], re.S)


def test_format_constrains_the_reply(client):
    response = create_checked_chat(client, format={"const": 7}, think=False, options={"num_predict": -1})
    assert response.message.content.strip() == "7"
    response = client.generate("any", "hello", format="json", think=False, options={"num_predict": 40})
    assert response.response.lstrip().startswith("{")


def test_model_is_listed_and_described(client, agent_server):
    (listed,) = client.list().models
    (running,) = client.ps().models
    assert (listed.model, listed.details.family, running.context_length) == ("tiny", "granitemoe", 2048)
    description = client.show("tiny")
    assert description.capabilities == ["completion", "tools", "thinking"]
    assert description.modelinfo["granitemoe.context_length"] == 2048
    assert client.generate("tiny").done_reason == "load"
    version = agent_server.http.get("/api/version", headers={"Authorization": "Bearer k"}).json()["version"]
    assert re.fullmatch(r"\d+\.\d+\.\d+", version)


@pytest.mark.parametrize(
    ("request_kwargs", "expected_text"),
    [
        ({"prompt": "x" * 3000}, "exceeds the context length"),
        ({"suffix": "end"}, "suffix"),
        ({"images": [b"image"]}, "images"),
        ({"options": {"mirostat": 2}}, "mirostat"),
        ({"options": {"temperature": "high"}}, "temperature"),
    ],
)
def test_invalid_request_gets_400_that_names_the_cause(client, request_kwargs, expected_text):
    with pytest.raises(ollama.ResponseError, match=f"{expected_text}.*400"):
        client.generate("any", **{"prompt": "hello", **request_kwargs})


def test_engine_error_ends_the_stream(client, monkeypatch):
    monkeypatch.setattr(CpuBackend, "run", lambda *_: 1 / 0)
    with pytest.raises(ollama.ResponseError, match="ZeroDivisionError"):
        list(client.chat("any", HELLO, stream=True))
