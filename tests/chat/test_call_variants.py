"""The grammar allows, and the parser reads, the variants of a call that models write but their templates do not."""

import json
from dataclasses import replace
from itertools import permutations

import pytest

from tests.chat.chat_models import (
    DEEPSEEK_V4,
    GEMMA4,
    GLM,
    GPT_OSS,
    GRANITE,
    MINISTRAL,
    MISTRAL_NEMO,
    MISTRAL_SMALL,
    QWEN3,
    QWEN3_5,
    QWEN3_CODER,
    make_single_tool,
    parametrize_models,
    parse_output,
)

ARGUMENTS = {"text": "a", "count": 1}
PROPERTIES = {
    "text": {"type": "string"},
    "count": {"type": "integer"},
    "force": {"type": "boolean"},
    "limit": {"type": ["integer", "null"]},
    "unit": {"enum": ["c", "f"]},
    "headers": {"type": "object"},
}
TOOLS = make_single_tool({"properties": PROPERTIES, "required": ["text"]})


def parse_allowed_output(model, text, output_format=None):
    output_format = output_format or model.make_output_format(tools=TOOLS)
    assert model.accepts_output(output_format, text), text
    return parse_output(output_format, text)


def format_qwen_call(parameters_text):
    return f"<tool_call>\n<function=get>\n{parameters_text}\n</function>\n</tool_call>"


@parametrize_models(GPT_OSS)
@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>analysis to=functions.get",
        "<|channel|>analysis to=functions.get code",
        " to=functions.get<|channel|>analysis <|constrain|>json",
    ],
)
def test_gpt_oss_call_may_use_the_analysis_channel(model, header):
    text = f"<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant{header}<|message|>{json.dumps(ARGUMENTS)}"
    assert parse_allowed_output(model, text) == ("Hm.", "", [("get", json.dumps(ARGUMENTS))])


@parametrize_models(GPT_OSS)
def test_gpt_oss_header_is_read_by_its_last_channel_and_its_recipient(model):
    text = "<|channel|>commentary to=assistant<|channel|>final<|message|>Yes."
    assert parse_allowed_output(model, text) == ("", "Yes.", [])
    builtin_call = "<|channel|>commentary to=python code<|message|>print(1)"
    assert parse_output(model.make_output_format("none"), builtin_call) == ("", "", [])


@parametrize_models(QWEN3_5, GEMMA4, GLM, MINISTRAL, DEEPSEEK_V4)
@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_call_ends_unclosed_reasoning_but_a_quoted_marker_does_not(model, tool_choice):
    output_format = replace(model.make_output_format(tool_choice, tools=TOOLS), starts_in_reasoning=True)
    marker = output_format.tool_call_format.start_markers[0]
    rendered_output = model.render_call("get", ARGUMENTS)
    call = rendered_output[rendered_output.index(marker) :]
    for reasoning in ("Hm.", f"I need {marker}, then {marker} again."):
        for separator in ("\n", output_format.reasoning_delimiters.end):
            parsed = parse_allowed_output(model, reasoning + separator + call, output_format)
            assert (parsed.reasoning, parsed.content, parsed.decode_calls()) == (reasoning, "", [("get", ARGUMENTS)])
    assert not model.accepts_output(output_format, "Hm." + call.replace("count", "other"), is_complete=False)


@parametrize_models(QWEN3_CODER)
@pytest.mark.parametrize(
    ("parameters_text", "expected"),
    [
        ("<parameter=text>\na</parameter>", {"text": "a"}),
        ("<parameter=text>a</parameter><parameter=count>1</parameter>", ARGUMENTS),
        ("<parameter=text></parameter>\n<parameter=unit>c</parameter>", {"text": "", "unit": "c"}),
        ("<parameter=text>\n\na\n\n</parameter>", {"text": "\na\n"}),
        ("<parameter=text>\n<parameter>1</parameter>\n</x>\n</parameter>", {"text": "<parameter>1</parameter>\n</x>"}),
        ("<parameter=text>\na</parameter></parameter>", {"text": "a</parameter>"}),
        ("<parameter=force>\nTrue\n</parameter><parameter=text>True</parameter>", {"force": True, "text": "True"}),
        ("<parameter=limit>\nNone\n</parameter><parameter=text>a</parameter>", {"limit": None, "text": "a"}),
        ("<parameter=text>\na\n</parameter>\n<parameter=text>\na\n</parameter>", {"text": "a"}),
    ],
)
def test_qwen_parameter_variants(model, parameters_text, expected):
    assert parse_allowed_output(model, format_qwen_call(parameters_text)).calls == [("get", json.dumps(expected))]


@parametrize_models(QWEN3_CODER)
def test_qwen_parameter_that_is_written_twice_has_its_last_value(model):
    text = format_qwen_call("<parameter=text>\na\n</parameter>\n<parameter=text>\nb\n</parameter>")
    assert parse_allowed_output(model, text).decode_calls() == [("get", {"text": "b"})]


@parametrize_models(QWEN3_CODER)
def test_python_constant_and_extra_key_do_not_bypass_the_type(model):
    tools = make_single_tool({"properties": PROPERTIES, "additionalProperties": True})
    output_format = model.make_output_format(tools=tools)
    for parameter_text in ("<parameter=count>\nTrue", "<parameter=force>\nNone"):
        assert not model.accepts_output(output_format, format_qwen_call(f"{parameter_text}\n</parameter>"))
    assert model.accepts_output(output_format, format_qwen_call("<parameter=other>\nTrue\n</parameter>"))


@parametrize_models(QWEN3, QWEN3_CODER, GRANITE, GPT_OSS)
@pytest.mark.parametrize(("tool_choice", "strict"), [("auto", False), ("required", False), ("auto", True)])
def test_required_arguments_may_come_in_any_order(model, tool_choice, strict):
    parameters = {"properties": {key: {"type": "integer"} for key in "abcdefg"}, "required": list("abcdef")}
    output_format = model.make_output_format(tool_choice, tools=make_single_tool(parameters, strict))
    for keys in ("gfedcba", "cafbed"):
        assert model.accepts_output(output_format, model.render_call("get", dict.fromkeys(keys, 1)))
    assert not model.accepts_output(output_format, model.render_call("get", dict.fromkeys("gfedca", 1)))


@parametrize_models(QWEN3)
def test_more_required_arguments_than_parameter_bits_are_all_required(model):
    keys = [f"key{index}" for index in range(66)]
    output_format = model.make_output_format(tools=make_single_tool({"required": keys, "properties": {}}))
    keys.sort()
    assert model.accepts_output(output_format, model.render_call("get", dict.fromkeys(keys, 1)))
    for incomplete_keys in (keys[1:], keys[:-1]):
        assert not model.accepts_output(output_format, model.render_call("get", dict.fromkeys(incomplete_keys, 1)))


@parametrize_models(QWEN3)
def test_json_key_is_not_repeated_and_no_comma_follows_the_last_key(model):
    output_format = model.make_output_format(tools=make_single_tool({"properties": {"a": {}, "b": {}}}))
    prefix = '<tool_call>{"name": "get", "arguments": {"b": 1, '
    assert model.accepts_output(output_format, prefix + '"a": 1', is_complete=False)
    assert not model.accepts_output(output_format, prefix + '"b', is_complete=False)
    assert not model.accepts_output(output_format, prefix + '"a": 1,', is_complete=False)


@parametrize_models(GEMMA4)
@pytest.mark.parametrize("quote", ["", '"', "'", '<|"|>'])
def test_gemma_keys_may_be_quoted_and_unsorted(model, quote):
    pairs = ['~text~:<|"|>a<|"|>', "~headers~:{~größe x~: [None, 1], ~None~:{}}"]
    for ordered_pairs in permutations(pairs):
        text = f"<|tool_call>call:get{{{', '.join(ordered_pairs).replace('~', quote)}}}<tool_call|>"
        expected = {"text": "a", "headers": {"größe x": [None, 1], "None": {}}}
        assert parse_allowed_output(model, text).decode_calls() == [("get", expected)]


@parametrize_models(GEMMA4)
def test_gemma_key_with_a_colon_must_be_quoted(model):
    output_format = model.make_output_format(tools=make_single_tool({"properties": {"xml:lang": {}}}))
    text = "<|tool_call>call:get{'xml:lang':1}<tool_call|>"
    assert parse_allowed_output(model, text, output_format).decode_calls() == [("get", {"xml:lang": 1})]
    assert not model.accepts_output(output_format, text.replace("'", ""))


@parametrize_models(GEMMA4)
@pytest.mark.parametrize("tool_choice", ["auto", "none"])
@pytest.mark.parametrize(
    ("text", "expected_reasoning"),
    [
        ("Yes.<channel|>", ""),
        ("<|channel><|channel>thought\nHm.<channel|>Yes.", "Hm."),
        ("<|channel>thought\nH<channel|>Ye<|channel>thought\nm.<channel|>s.<channel|>", "Hm."),
    ],
)
def test_gemma_channel_tokens_are_never_content(model, tool_choice, text, expected_reasoning):
    assert parse_allowed_output(model, text, model.make_output_format(tool_choice)) == (expected_reasoning, "Yes.", [])


@parametrize_models(MISTRAL_SMALL, MISTRAL_NEMO)
def test_mistral_call_id_is_optional_and_discarded(model):
    functions = [("get", ARGUMENTS), ("get", {"text": "b"})]
    _, text_with_ids = model.render_calls(*functions)
    assert text_with_ids.count("[CALL_ID]") + text_with_ids.count('"id"') == 2
    calls = [{"name": name, "arguments": arguments} for name, arguments in functions]
    for text in (text_with_ids, model.renderer.tool_call_format.format_calls(calls)):
        assert parse_allowed_output(model, text).decode_calls() == functions
