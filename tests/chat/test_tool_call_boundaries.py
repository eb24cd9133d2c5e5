"""Where a tool call starts and ends: quoted start markers, stop strings, and the order of results."""

import json
from dataclasses import replace

import pytest

from tests.chat.chat_models import (
    ALL_TEMPLATES,
    ARGUMENTS,
    GPT_OSS,
    GRANITE,
    INKLING,
    LLAMA3,
    QWEN3,
    USER_MESSAGE,
    make_tool_exchange,
    parametrize_models,
    parse_output,
)

TEMPLATES_WITH_START_MARKERS = [name for name in ALL_TEMPLATES if name not in (GPT_OSS, INKLING)]


def make_format_without_reasoning(model, tool_choice="auto", json_schema=None):
    output_format = model.make_output_format(tool_choice, json_schema=json_schema)
    return replace(output_format, reasoning_delimiters=None, starts_in_reasoning=False)


@parametrize_models(*TEMPLATES_WITH_START_MARKERS)
@pytest.mark.parametrize(
    "sentence",
    [
        "A call starts with {marker} and ends with another tag.",
        "{marker} is the tag, and so is `{marker}`.",
        "It ends with {marker}",
        "For example: {marker}{before_name}unknown{after_name}{{}}",
        "For example: {marker}{before_name}get_more{after_name}{{}}",
    ],
)
def test_quoted_start_marker_is_content(model, sentence):
    output_format = make_format_without_reasoning(model)
    call_format = output_format.tool_call_format
    for marker in call_format.start_markers:
        text = sentence.format(
            marker=marker, before_name=call_format.before_first_name, after_name=call_format.after_name
        )
        assert model.accepts_output(output_format, text)
        assert parse_output(output_format, text) == ("", text, [])


@parametrize_models(*[name for name in TEMPLATES_WITH_START_MARKERS if name != LLAMA3])
def test_call_after_a_quoted_start_marker_is_parsed_and_constrained(model):
    output_format = make_format_without_reasoning(model)
    start_markers = output_format.tool_call_format.start_markers
    rendered_output = model.render_call("get", ARGUMENTS)
    call_start = min(rendered_output.index(marker) for marker in start_markers if marker in rendered_output)
    sentence = f"I will write {start_markers[0]} now."
    text = f"{sentence}\n{rendered_output[call_start:]}"
    assert model.accepts_output(output_format, text)
    assert not model.accepts_output(output_format, text.replace("count", "other"))
    parsed = parse_output(output_format, text)
    assert parsed.content == sentence
    assert parsed.decode_calls() == [("get", ARGUMENTS)]


@parametrize_models(LLAMA3)
def test_json_content_with_a_name_key_is_not_a_llama_call(model):
    output_format = make_format_without_reasoning(model)
    text = '{"name": "Ann", "age": 3}'
    assert model.accepts_output(output_format, text)
    assert parse_output(output_format, text) == ("", text, [])


@parametrize_models(LLAMA3)
def test_llama_output_with_tools_and_a_schema_is_either_a_call_or_json_content(model):
    properties = {"name": {"type": "string"}, "age": {"type": "integer"}}
    json_schema = {"type": "object", "properties": properties, "required": ["age"]}
    output_format = make_format_without_reasoning(model, json_schema=json_schema)
    for text in ('{"name": "Ann", "age": 3}', '{"name":"Ann","age":3}', '{"age": 3}'):
        assert model.accepts_output(output_format, text)
        assert parse_output(output_format, text) == ("", text, [])
    call_text = model.render_call("get", ARGUMENTS)
    assert model.accepts_output(output_format, call_text)
    assert parse_output(output_format, call_text).decode_calls() == [("get", ARGUMENTS)]
    assert not model.accepts_output(output_format, '{"name": "Ann"}')


@parametrize_models(GRANITE)
@pytest.mark.parametrize("prefix", ['<tool_call>{"name"', '<tool_call>[{"arguments"', '<tool_call>[{"name": "other'])
def test_malformed_call_at_the_start_of_the_output_is_masked(model, prefix):
    assert not model.accepts_output(make_format_without_reasoning(model), prefix, is_complete=False)


@parametrize_models(*ALL_TEMPLATES)
@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_stop_string_inside_a_call_is_ignored(model, tool_choice):
    arguments = {"text": "Observation: full", "count": 1}
    text = model.render_call("get", arguments)
    output_format = model.make_output_format(tool_choice)
    if output_format.starts_in_reasoning and output_format.reasoning_delimiters.end not in text:
        # The generation prompt starts the reasoning, but the template omits it from a rendered call.
        output_format = replace(output_format, starts_in_reasoning=False)
    for stop in ("Observation:", "text", "}"):
        output = model.stream_output(output_format, text, stop)
        assert output.has_complete_tool_call
        assert json.loads(output.texts_by_type["arguments"]) == arguments


@parametrize_models(QWEN3)
@pytest.mark.parametrize(
    ("text", "stop", "expected_content", "has_tool_call"),
    [
        ("a STOP b", "STOP", "a ", False),
        ("a <tool_call>\n\nSTOP b", "\n\nSTOP", "a <tool_call>", False),
        ('<tool_call>\n{"name": "get_all", "arguments": {}}\n</tool_call>', "</tool_call>", "", True),
    ],
)
def test_stop_string_outside_a_call_ends_the_output(model, text, stop, expected_content, has_tool_call):
    output = model.stream_output(make_format_without_reasoning(model), text, stop)
    assert output.is_stopped
    assert output.texts_by_type["content"] == expected_content
    assert output.has_complete_tool_call == has_tool_call


@parametrize_models(QWEN3, GPT_OSS, INKLING)
def test_stop_string_inside_json_content_is_ignored(model):
    output_format = make_format_without_reasoning(model, "none", json_schema={"type": "object"})
    content = '{\n"text": "a STOP b"}'
    headers = output_format.tool_call_format.message_headers
    header = headers.answer if headers else ""
    for stop in ("STOP", "\n", "{"):
        assert model.stream_output(output_format, header + content, stop).texts_by_type["content"] == content


@parametrize_models(*ALL_TEMPLATES)
def test_results_are_sorted_into_call_order(model):
    message, *results = make_tool_exchange(*[("get", {"text": f"ARGUMENT{index}"}) for index in range(3)])
    expected_ids = model.encode_chat([USER_MESSAGE, message, *results])
    assert model.encode_chat([USER_MESSAGE, message, *reversed(results)]) == expected_ids


@parametrize_models(*ALL_TEMPLATES)
def test_result_is_not_paired_with_an_unanswered_call(model):
    message, _, result = make_tool_exchange(("get", {"text": "UNANSWERED"}), ("get", {"text": "ANSWERED"}))
    reordered_message = message | {"tool_calls": message["tool_calls"][::-1]}
    expected_ids = model.encode_chat([USER_MESSAGE, reordered_message, result])
    assert model.encode_chat([USER_MESSAGE, message, result]) == expected_ids


@parametrize_models(*ALL_TEMPLATES)
def test_results_follow_their_calls_when_each_call_is_a_message(model):
    message, first_result, second_result = make_tool_exchange(("get", {"text": "FIRST"}), ("get_all", {}))
    first_call, second_call = (message | {"tool_calls": [call]} for call in message["tool_calls"])
    expected_ids = model.encode_chat([USER_MESSAGE, first_call, first_result, second_call, second_result])
    assert model.encode_chat([USER_MESSAGE, first_call, second_call, second_result, first_result]) == expected_ids


@parametrize_models(QWEN3, GPT_OSS)
def test_results_that_share_an_id_are_paired_in_order(model):
    history = make_tool_exchange(("get", {"text": "FIRST"}), ("get_all", {}))
    shared_id_history = json.loads(json.dumps(history).replace("call_1", "call_0"))
    assert model.encode_chat([USER_MESSAGE, *shared_id_history]) == model.encode_chat([USER_MESSAGE, *history])
