"""Tests Anthropic's Messages API with the official client."""

import re
import threading

import anthropic
import pytest
from anthropic.types import Message

from overspill.backends.cpu.backend import CpuBackend
from overspill.server import generation
from tests.support.server import HELLO, WEATHER_SCHEMA, format_tool_call

WEATHER = {"name": "weather", "description": "The weather.", "input_schema": WEATHER_SCHEMA}
THINKING = {"type": "adaptive"}


@pytest.fixture
def client(agent_server):
    return anthropic.Anthropic(base_url=agent_server.url, api_key="k", max_retries=0, http_client=agent_server.http)


def create_checked_message(client, messages=HELLO, max_tokens=300, **request_kwargs):
    """Return a message, after checking that it matches the client's types and that streaming gives the same result."""

    def normalize(message):
        blocks = [block.model_dump(exclude={"id", "parsed_output"}, exclude_none=True) for block in message.content]
        usage = message.usage
        token_counts = usage.input_tokens + usage.cache_read_input_tokens, usage.output_tokens
        return blocks, message.stop_reason, message.stop_sequence, token_counts

    request_kwargs |= {"model": "any", "messages": messages, "max_tokens": max_tokens}
    response = client.messages.with_raw_response.create(**request_kwargs)
    message = Message.model_validate_json(response.http_response.text, strict=True)
    with client.messages.stream(**request_kwargs) as stream:
        assert normalize(stream.get_final_message()) == normalize(message)
    return message


def test_message_equals_the_python_reply(client, reasoning_llm):
    expected = reasoning_llm.chat(
        [{"role": "system", "content": "Be brief."}, *HELLO], max_tokens=20, reasoning_effort="none"
    )
    message = create_checked_message(client, system="Be brief.", max_tokens=20)
    assert [block.text for block in message.content] == [expected.content]
    assert (message.stop_reason, message.usage.output_tokens) == ("max_tokens", 20)
    count = client.messages.count_tokens(model="any", system="Be brief.", messages=HELLO)
    assert count.input_tokens == expected.prompt_tokens


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_tool_round_trip_keeps_the_reasoning_and_hits_the_cache(client, script_reply, prompts, display):
    calls = format_tool_call("weather", city="Zürich") + "\n" + format_tool_call("weather", city="Oslo")
    script_reply(f"Two cities.</think>Checking.\n{calls}")
    request_kwargs = {"tools": [WEATHER], "thinking": THINKING | {"display": display}}
    message = create_checked_message(client, **request_kwargs)
    thinking, text, *tool_uses = message.content
    assert thinking.thinking == ("" if display == "omitted" else "Two cities.")
    assert text.text == "Checking."
    assert [block.input for block in tool_uses] == [{"city": "Zürich"}, {"city": "Oslo"}]
    assert message.stop_reason == "tool_use"

    results = [
        {"type": "tool_result", "tool_use_id": tool_uses[1].id, "content": "no station", "is_error": True},
        {"type": "tool_result", "tool_use_id": tool_uses[0].id, "content": [{"type": "text", "text": "sunny"}]},
    ]
    history = [*HELLO, {"role": "assistant", "content": message.content}, {"role": "user", "content": results}]
    script_reply("</think>Done.")
    answer = create_checked_message(client, history, **request_kwargs)
    assert answer.stop_reason == "end_turn"
    assert re.search("<think>Two cities.</think>Checking.*Zürich.*Oslo.*sunny.*Error: no station", prompts[-1], re.S)
    assert answer.usage.cache_read_input_tokens > len(prompts[0]) - 64


@pytest.mark.parametrize(
    ("request_kwargs", "is_thinking"),
    [
        ({}, False),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, True),
        ({"output_config": {"effort": "low"}}, True),
        ({"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}}, False),
    ],
)
def test_thinking_is_enabled_only_on_request(client, prompts, request_kwargs, is_thinking):
    create_checked_message(client, max_tokens=1, **request_kwargs)
    assert prompts[-1].endswith("<think>") == is_thinking


def test_max_tokens_of_zero_only_fills_the_cache(client):
    messages = [{"role": "user", "content": "z" * 200}]
    message = create_checked_message(client, messages, max_tokens=0)
    assert (message.content, message.stop_reason, message.usage.output_tokens) == ([], "max_tokens", 0)
    assert create_checked_message(client, messages, max_tokens=1).usage.cache_read_input_tokens >= 192


def test_stop_sequence_is_reported(client, script_reply):
    script_reply("one, two; three")
    message = create_checked_message(client, stop_sequences=["!", ";"])
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == ("one, two", "stop_sequence", ";")


def test_tool_choice_and_output_format_constrain_the_reply(client):
    tool = {"name": "ping", "strict": True, "input_schema": {"type": "object", "additionalProperties": False}}
    message = create_checked_message(client, tools=[WEATHER, tool], tool_choice={"type": "tool", "name": "ping"})
    assert [(block.name, block.input) for block in message.content] == [("ping", {})]
    message = create_checked_message(client, output_config={"format": {"type": "json_schema", "schema": {"const": 7}}})
    assert message.content[0].text.strip() == "7"


def test_conversations_of_claude_code_share_all_but_the_users_text(client, prompts):
    for user_text in ("first", "second"):
        system = [{"type": "text", "text": text} for text in (f"x-anthropic-billing-header: {user_text}", "Rules.")]
        messages = [{"role": "user", "content": user_text}, {"role": "system", "content": "Environment."}]
        create_checked_message(client, messages, max_tokens=1, system=system, tools=[WEATHER])
    shared_text, _, remainder = prompts[-1].partition("second")
    assert prompts[0] == f"{shared_text}first{remainder}"
    assert re.search("Rules.*weather.*Environment", shared_text, re.S)


def test_deferred_tool_is_callable_once_loaded_and_leaves_the_earlier_prompt_unchanged(client, script_reply, prompts):
    tools = [{"name": "search", "input_schema": {"type": "object"}}, WEATHER | {"defer_loading": True}]
    tools.append({"type": "web_search_20250305", "name": "web_search"})
    script_reply(format_tool_call("search"))
    message = create_checked_message(client, tools=tools)
    assert "weather" not in prompts[0]
    assert "web_search" not in prompts[0]

    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    content = [{"type": "tool_reference", "tool_name": "weather"}, image]
    result = {"type": "tool_result", "tool_use_id": message.content[0].id, "content": content}
    history = [*HELLO, {"role": "assistant", "content": message.content}, {"role": "user", "content": [result]}]
    script_reply(format_tool_call("weather", city="Oslo"))
    assert create_checked_message(client, history, tools=tools).content[0].input == {"city": "Oslo"}
    assert prompts[-1].startswith(prompts[0])
    assert re.search("The weather.*city.*image in this result is omitted", prompts[-1], re.S)


def test_long_prompt_gets_the_error_that_makes_claude_code_compact(client):
    messages = [{"role": "user", "content": "x" * 3000}]
    token_count = client.messages.count_tokens(model="any", messages=messages).input_tokens
    with pytest.raises(anthropic.BadRequestError) as error_info:
        client.messages.create(model="any", messages=messages, max_tokens=1, stream=True)
    assert error_info.value.body["error"]["message"] == f"prompt is too long: {token_count} tokens > 2047 maximum"
    message = create_checked_message(client, [{"role": "user", "content": "x" * 2010}])
    assert message.stop_reason == "model_context_window_exceeded"


def test_image_in_a_user_message_is_refused(client):
    image = {"type": "image", "source": {"type": "url", "url": "http://127.0.0.1/a.png"}}
    with pytest.raises(anthropic.BadRequestError, match="text only"):
        client.messages.create(model="any", messages=[{"role": "user", "content": [image]}], max_tokens=1)


def test_stream_sends_pings_and_then_the_engines_error(client, monkeypatch):
    def fail_after_a_ping(*arguments):
        assert has_pinged.wait(30)
        raise RuntimeError("secret")

    has_pinged = threading.Event()
    monkeypatch.setattr(generation, "KEEP_ALIVE_INTERVAL_S", 0.01)
    monkeypatch.setattr(CpuBackend, "run", fail_after_a_ping)
    lines = []
    with client.messages.with_streaming_response.create(
        model="", messages=HELLO, max_tokens=1, stream=True
    ) as response:
        for line in filter(None, response.iter_lines()):
            lines.append(line)
            if line == "event: ping":
                has_pinged.set()
    assert lines[0] == "event: message_start"
    assert lines[-2] == "event: error"
    assert "api_error" in lines[-1]
    assert "secret" not in lines[-1]


def test_client_lists_the_model_and_accepts_a_bearer_token(client, agent_server):
    assert [(model.id, model.max_input_tokens) for model in client.models.list()] == [("tiny", 2047)]
    token_client = anthropic.Anthropic(base_url=agent_server.url, auth_token="k", http_client=agent_server.http)
    assert token_client.messages.count_tokens(model="any", messages=HELLO).input_tokens
    with pytest.raises(anthropic.AuthenticationError):
        client.with_options(api_key="wrong").models.list()
