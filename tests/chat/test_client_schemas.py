"""Schemas as zod, pydantic and Go write them compile, and are enforced as far as possible."""

import json
from pathlib import Path
from typing import Annotated, Literal

import pydantic
import pytest

from overspill.chat import grammar_compiler, grammar_matcher
from overspill.chat.output_format import OutputFormat
from overspill.chat.tools import validate_tools
from overspill.errors import InputError
from tests.chat.chat_models import (
    GEMMA4,
    GPT_OSS,
    QWEN3,
    QWEN3_CODER,
    USER_MESSAGE,
    make_single_tool,
    parametrize_models,
    parse_output,
    try_accept_tokens,
)

NUMBER_MAP = {"type": "object", "additionalProperties": {"type": "number"}}
EMAIL_SCHEMA = {"type": "string", "format": "email", "pattern": r"^(?!\.)(?!.*\.\.)[a-z.]+@[a-z.]+$"}
UUID_TEXT = "0b7e5c1a-3f2d-4c8e-9a61-5d4f3e2c1b0a"


class Leaf(pydantic.BaseModel):
    kind: Literal["leaf"] = "leaf"
    weight: int


class Branch(pydantic.BaseModel):
    kind: Literal["branch"] = "branch"
    child: Annotated["Leaf | Branch", pydantic.Field(discriminator="kind")]


def make_schema(annotation):
    return pydantic.TypeAdapter(annotation).json_schema()


def check_values(model, output_format, valid_value, invalid_value):
    assert model.accepts_output(output_format, json.dumps(valid_value))
    assert not model.accepts_output(output_format, json.dumps(invalid_value))


@parametrize_models(QWEN3)
@pytest.mark.parametrize(
    ("schema", "valid_value", "invalid_value"),
    [
        (NUMBER_MAP | {"propertyNames": {"type": "string"}}, {"Ann": 3}, {"Ann": "3"}),
        (NUMBER_MAP | {"propertyNames": {"type": "string", "pattern": "^[a-z]+$"}}, {"a": 3}, {"A": 3}),
        (NUMBER_MAP | {"propertyNames": {"enum": ["a.b", "c"]}, "required": ["c"]}, {"c": 1, "a.b": 2}, {"axb": 3}),
        (make_schema(pydantic.UUID4), UUID_TEXT, UUID_TEXT.replace("-4c", "-1c")),
        (make_schema(Path), "a/b", 1),
        (make_schema(Branch), {"kind": "branch", "child": {"kind": "leaf", "weight": 1}}, {"child": {"weight": 1}}),
        ({"type": "array", "uniqueItems": False, "deprecated": True}, [1, 1], 1),
        (
            {"type": "object", "required": None, "properties": {"a": {"const": None, "enum": None}}},
            {"a": None},
            {"a": 1},
        ),
        ({"enum": ["a\ud83c"]}, "a\ufffd", "a"),
        ({"type": "integer", "exclusiveMinimum": 0, "maximum": 2**53 - 1}, 2**53 - 1, 0),
    ],
)
def test_schema_is_enforced_even_if_strict(model, schema, valid_value, invalid_value):
    check_values(model, OutputFormat(schema), valid_value, invalid_value)


@parametrize_models(QWEN3)
@pytest.mark.parametrize(
    ("schema", "valid_value", "invalid_value"),
    [
        (EMAIL_SCHEMA, "ann@example.org", "ann"),
        (make_schema(set[int]), [1, 2], ["a"]),
        (make_schema(pydantic.FilePath), "a/b", 1),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, 1.5, "a"),
        ({"type": "string", "pattern": "(", "maxLength": 2}, "ab", "abc"),
        (
            {"prefixItems": [EMAIL_SCHEMA, {"type": "string", "pattern": r"^[(?=]\\1$"}]},
            ["a@b.c", "=\\1"],
            ["a@b.c", ""],
        ),
        ({"patternProperties": {"^(?!a)": {}}, "additionalProperties": False, "type": "object"}, {"b": 1}, []),
    ],
)
def test_unenforceable_keyword_is_an_annotation_unless_strict(model, schema, valid_value, invalid_value):
    check_values(model, OutputFormat(schema, is_schema_strict=False), valid_value, invalid_value)
    with pytest.raises(InputError, match="cannot be used"):
        model.compile_matcher(OutputFormat(schema))


@parametrize_models(QWEN3, QWEN3_CODER)
def test_annotation_does_not_relax_the_other_arguments_of_a_tool(model):
    properties = {"to": EMAIL_SCHEMA, "tags": make_schema(set[int]), "count": {"type": "integer", "minimum": 1}}
    output_format = model.make_output_format(tools=make_single_tool({"properties": properties}))
    arguments = {"to": "ann@example.org", "tags": [1], "count": 1}
    assert model.accepts_output(output_format, model.render_call("get", arguments))
    assert not model.accepts_output(output_format, model.render_call("get", arguments | {"count": 0}))


@pytest.mark.parametrize(("strict", "expected"), [(True, True), ("false", False), (None, False)])
@parametrize_models(QWEN3)
def test_tool_is_strict_only_if_strict_is_true(model, strict, expected):
    assert model.make_output_format(tools=make_single_tool({}, strict)).tools["get"].is_strict is expected


@parametrize_models(QWEN3, GEMMA4, GPT_OSS)
def test_null_keyword_is_absent(model):
    nested_schema = {"type": "object", "properties": None, "required": None, "description": None}
    tools = make_single_tool({"type": "object", "required": None, "properties": {"a": nested_schema}})
    expected_tools = make_single_tool({"type": "object", "properties": {"a": {"type": "object"}}})
    assert model.encode_chat([USER_MESSAGE], tools) == model.encode_chat([USER_MESSAGE], expected_tools)
    output_format = model.make_output_format(tools=make_single_tool(nested_schema))
    assert model.accepts_output(output_format, model.render_call("get", {}))


@parametrize_models(QWEN3_CODER)
def test_lone_surrogate_in_a_tool_schema_is_the_replacement_character(model):
    output_format = model.make_output_format(tools=make_single_tool({"properties": {"\ud83c": {"enum": ["\ud83c"]}}}))
    text = model.render_call("get", {"\ufffd": "\ufffd"})
    assert model.accepts_output(output_format, text)
    assert parse_output(output_format, text).decode_calls() == [("get", {"\ufffd": "\ufffd"})]


@parametrize_models(QWEN3)
def test_repeated_tools_start_no_process_even_if_one_does_not_compile(model, monkeypatch):
    functions = [
        {"name": "get", "parameters": {"properties": {"a": {"type": "string", "pattern": "["}}}},
        {"name": "send", "parameters": {"properties": {"to": EMAIL_SCHEMA}}},
    ]
    tools = [{"function": function} for function in functions]
    model.compile_matcher(model.make_output_format(tools=validate_tools(tools)))
    monkeypatch.setattr(grammar_compiler, "probe_grammars", None)
    output_format = model.make_output_format(tools=validate_tools(tools))
    assert model.accepts_output(output_format, model.render_call("get", {"a": "b"}))


@parametrize_models(QWEN3)
@pytest.mark.parametrize("schema", [{"maxLength": 20_000}, {"pattern": "^a{1,20000}$"}])
def test_long_string_reaches_its_length_limit(model, schema):
    matcher = model.compile_matcher(OutputFormat({"type": "string", **schema}))
    assert try_accept_tokens(matcher, model.encode_text('"' + "a" * 20_000))
    assert matcher.compute_token_mask().nonzero()[0].tolist() == model.encode_text('"')


@parametrize_models(QWEN3)
def test_lexer_states_of_earlier_masks_are_discarded(model, monkeypatch):
    monkeypatch.setattr(grammar_matcher, "_get_page_fault_bytes", lambda: 0)
    monkeypatch.setattr(grammar_matcher, "_MAX_MASK_BYTES", 4 * grammar_matcher._MIN_MASK_BYTES)
    matcher = model.compile_matcher(OutputFormat({"type": "string", "maxLength": 20}))
    for token_id in model.encode_text('"' + "a" * 20):
        assert matcher.compute_token_mask()[token_id]
        matcher.accept_token(token_id)
        assert matcher.estimate_growth_bytes(0) <= 5 * grammar_matcher._MIN_MASK_BYTES
    assert matcher.compute_token_mask().nonzero()[0].tolist() == model.encode_text('"')
