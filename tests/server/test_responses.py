"""Tests OpenAI's Responses API with the official client."""

import re

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from overspill.backends.cpu.backend import CpuBackend
from tests.support.server import WEATHER_SCHEMA, format_tool_call

WEATHER = {"type": "function", "name": "weather", "parameters": WEATHER_SCHEMA, "strict": False}
EVENT_ADAPTER = pydantic.TypeAdapter(ResponseStreamEvent)


@pytest.fixture
def client(agent_server):
    return agent_server.create_client("k")


def create_checked_response(client, **request_kwargs):
    """Return a response, after checking that streaming gives the same items and that both match the client's types."""

    def normalize(items):
        return [item.model_dump(exclude={"id", "call_id"}, exclude_none=True) for item in items]

    request_kwargs = {"model": "any", "input": "hello", **request_kwargs}
    response = Response.model_validate_json(client.responses.with_raw_response.create(**request_kwargs).text)
    stream = client.responses.create(stream=True, **request_kwargs)
    events = [EVENT_ADAPTER.validate_python(event.to_dict()) for event in stream]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert events[-1].type == f"response.{response.status}"
    assert normalize(events[-1].response.output) == normalize(response.output)
    done_items = [event.item for event in events if event.type == "response.output_item.done"]
    is_unfinished_call = [item.type == "function_call" and item.status == "incomplete" for item in response.output]
    assert normalize(done_items) == normalize(response.output[: is_unfinished_call.count(False)])
    assert (
        "".join(event.delta for event in events if event.type == "response.output_text.delta") == response.output_text
    )
    return response


def test_response_equals_the_python_reply(client, reasoning_llm):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "hello"}]
    expected = reasoning_llm.chat(messages, max_tokens=20)
    response = create_checked_response(client, instructions="Be brief.", max_output_tokens=20)
    assert response.output_text == expected.content
    assert response.incomplete_details.reason == "max_output_tokens"
    assert (response.usage.input_tokens, response.usage.output_tokens) == (expected.prompt_tokens, 20)
    assert client.responses.input_tokens.count(input=messages).input_tokens == expected.prompt_tokens


@pytest.mark.parametrize("returned_field", ["content", "encrypted_content"])
def test_round_trip_with_the_tools_of_codex(client, script_reply, prompts, returned_field):
    tools = [
        {"type": "namespace", "name": "maps", "description": "Maps.", "tools": [WEATHER]},
        {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "start: X"}},
        {"type": "web_search"},
    ]
    request_kwargs = {"tools": tools, "reasoning": {"effort": "low"}, "include": ["reasoning.encrypted_content"]}
    calls = format_tool_call("maps__weather", city="Oslo") + format_tool_call("patch", input='*** "a"\n')
    script_reply(f"Both.</think>Working.{calls}")
    response = create_checked_response(client, **request_kwargs)
    reasoning, message, call, custom_call = response.output
    assert reasoning.content[0].text == "Both."
    assert len("Both.") <= response.usage.output_tokens_details.reasoning_tokens <= len("Both.</think>")
    assert (call.namespace, call.name, call.arguments) == ("maps", "weather", '{"city": "Oslo"}')
    assert (custom_call.name, custom_call.input) == ("patch", '*** "a"\n')
    assert "start: X" in prompts[0]
    assert "web_search" not in prompts[0]

    history = [
        {"role": "user", "content": "hello"},
        reasoning.model_dump(include={"id", "type", "summary", returned_field}),
        *(item.to_dict() for item in (message, call, custom_call)),
        {"type": "custom_tool_call_output", "call_id": custom_call.call_id, "output": "patched"},
        {"type": "function_call_output", "call_id": call.call_id, "output": [{"type": "input_text", "text": "sunny"}]},
    ]
    script_reply("</think>Done.")
    answer = create_checked_response(client, input=history, **request_kwargs)
    assert answer.output_text == "Done."
    assert re.search("<think>Both.</think>Working.*maps__weather.*patch.*sunny.*patched", prompts[-1], re.S)
    assert answer.usage.input_tokens_details.cached_tokens > response.usage.input_tokens - 64


def test_streaming_helper_parses_calls_and_structured_output(client, script_reply):
    class Location(pydantic.BaseModel):
        city: str

    script_reply('{"city": "Oslo"}')
    with client.responses.stream(model="", input="hello", text_format=Location) as stream:
        assert stream.get_final_response().output_parsed == Location(city="Oslo")
    script_reply(format_tool_call("weather", city="Oslo"))
    choice = {"type": "function", "name": "weather"}
    with client.responses.stream(model="", input="hello", tools=[WEATHER], tool_choice=choice) as stream:
        snapshots = [event.snapshot for event in stream if event.type == "response.function_call_arguments.delta"]
    assert snapshots[-1] == '{"city": "Oslo"}'


def test_truncated_call_is_never_done(client, script_reply):
    call_text = format_tool_call("weather", city="Oslo")
    script_reply(call_text)
    response = create_checked_response(client, tools=[WEATHER], max_output_tokens=call_text.index("slo"))
    assert [item.status for item in response.output] == ["incomplete"]


@pytest.mark.parametrize(
    ("request_kwargs", "expected_text"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id.*stores no responses"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "stores nothing"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "text only"),
        ({"tools": [{"type": "namespace", "name": "n" * 129, "tools": [WEATHER]}]}, "limited to 128"),
        ({"input": [{"role": "user"}]}, "without content"),
        ({"background": True}, "background"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "needs a name"),
        ({"tool_choice": {"type": "web_search"}}, "only a function"),
    ],
)
def test_invalid_request_gets_400_that_names_the_cause(client, request_kwargs, expected_text):
    with pytest.raises(openai.BadRequestError, match=expected_text):
        client.responses.create(**{"model": "", "input": "hello", "stream": True, **request_kwargs})


def test_long_prompt_gets_the_code_that_makes_codex_compact(client):
    with pytest.raises(openai.BadRequestError) as error_info:
        client.responses.create(model="", input="x" * 3000, stream=True)
    assert error_info.value.code == "context_length_exceeded"


def test_engine_error_ends_the_stream_with_a_failed_response(client, monkeypatch):
    monkeypatch.setattr(CpuBackend, "run", lambda *_: 1 / 0)
    *_, last_event = client.responses.create(model="", input="hello", stream=True)
    assert (last_event.type, last_event.response.error.code) == ("response.failed", "server_error")
