"""The grammar allows every value that a schema does: escapes, `nullable`, and arguments under root combinators."""

import json

import pytest

from overspill.chat.json_schema import expand_nullable
from overspill.chat.output_format import OutputFormat
from overspill.chat.tool_signature import build_signature
from overspill.errors import InputError
from tests.chat.chat_models import GEMMA4, GLM, QWEN3, QWEN3_CODER, make_single_tool, parametrize_models, parse_output

parametrize_argument_syntaxes = parametrize_models(QWEN3, QWEN3_CODER, GLM, GEMMA4)
STRING_SCHEMA = {"type": "string"}
UNIT_PROPERTIES = {"unit": {"enum": ["C", "F"]}}
CITY_SCHEMA = {"type": "object", "properties": {"city": STRING_SCHEMA}, "required": ["city"]}
ZIP_SCHEMA = {"type": "object", "properties": {"zip": STRING_SCHEMA}, "required": ["zip"]}


def make_tool_format(model, parameters, tool_choice="auto", strict=False):
    return model.make_output_format(tool_choice, tools=make_single_tool(parameters, strict))


def parse_allowed_call(model, output_format, arguments):
    """Return the arguments that are parsed from a call with `arguments`, or None if the grammar masks the call."""
    text = model.render_call("get", arguments)
    if not model.accepts_output(output_format, text):
        return None
    ((_, parsed_arguments),) = parse_output(output_format, text).decode_calls()
    return parsed_arguments


@parametrize_models(QWEN3)
@pytest.mark.parametrize("tool_choice", ["auto", "required"])
@pytest.mark.parametrize("schema", [STRING_SCHEMA, STRING_SCHEMA | {"maxLength": 8}, {}])
def test_unicode_escapes_are_allowed_in_arguments_and_content(model, schema, tool_choice):
    parameters = {"type": "object", "properties": {"city": schema}, "additionalProperties": True}
    escaped_json = json.dumps({"city": "Zürich 😀", "größe": ["é"]})
    call = f'<tool_call>\n{{"name": "get", "arguments": {escaped_json}}}\n</tool_call>'
    assert model.accepts_output(make_tool_format(model, parameters, tool_choice), call)
    assert model.accepts_output(OutputFormat(parameters), escaped_json)


@parametrize_models(QWEN3)
@pytest.mark.parametrize(
    ("schema", "valid_value", "invalid_value"),
    [
        ({"type": "integer"}, 3, "a"),
        ({"type": "string", "enum": ["a"]}, "a", "b"),
        ({"const": 1}, 1, 2),
        ({"$ref": "#/$defs/number"}, 3, "a"),
        ({"allOf": [{"$ref": "#/$defs/number"}]}, 3, "a"),
        ({"type": "array", "items": {"type": "integer", "x-nullable": True}}, [None, 1], ["a"]),
    ],
)
def test_nullable_value_may_be_null(model, schema, valid_value, invalid_value):
    root_schema = {"properties": {"age": schema | {"nullable": True}}, "$defs": {"number": {"type": "integer"}}}
    output_format = OutputFormat(root_schema)
    assert model.accepts_output(output_format, json.dumps({"age": None}))
    assert model.accepts_output(output_format, json.dumps({"age": valid_value}))
    assert not model.accepts_output(output_format, json.dumps({"age": invalid_value}))


def test_nullable_is_a_keyword_only_in_a_schema_position():
    schema = {"properties": {"nullable": {"type": "boolean"}, "flags": {"const": {"nullable": True}}}}
    assert expand_nullable(schema) == schema


@parametrize_argument_syntaxes
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("type_name", ["integer", "string"])
def test_nullable_argument_may_be_null(model, type_name, strict):
    parameters = {"properties": {"age": {"type": type_name, "nullable": True}}}
    output_format = make_tool_format(model, parameters, strict=strict)
    text = model.render_call("get", {"age": 12345}).replace("12345", "null")
    assert model.accepts_output(output_format, text)
    assert parse_output(output_format, text).decode_calls() == [("get", {"age": None})]


@parametrize_models(QWEN3)
def test_arguments_are_an_object_even_if_the_root_schema_is_nullable(model):
    output_format = make_tool_format(model, CITY_SCHEMA | {"nullable": True}, "required")
    call = '<tool_call>\n{"name": "get", "arguments": %s}\n</tool_call>'
    assert model.accepts_output(output_format, call % '{"city": "Oslo"}')
    assert not model.accepts_output(output_format, call % "null")


@parametrize_models(QWEN3, QWEN3_CODER)
@pytest.mark.parametrize("reference", ["#unit", "Unit"])
def test_reference_that_is_not_a_json_pointer_does_not_resolve_to_the_root(model, reference):
    parameters = {"type": "object", "properties": {"unit": {"$ref": reference}}}
    assert parse_allowed_call(model, make_tool_format(model, parameters), {"unit": "C"}) == {"unit": "C"}


@parametrize_argument_syntaxes
@pytest.mark.parametrize("tool_choice", ["auto", "required"])
@pytest.mark.parametrize(
    "combinator",
    [
        {"oneOf": [CITY_SCHEMA, ZIP_SCHEMA]},
        {"anyOf": [CITY_SCHEMA, {"$ref": "#/$defs/zip"}]},
        {"allOf": [ZIP_SCHEMA]},
        {"$ref": "#/$defs/zip"},
        {"if": {"properties": {"unit": {"const": "F"}}}, "then": CITY_SCHEMA, "else": ZIP_SCHEMA},
    ],
    ids=lambda combinator: next(iter(combinator)),
)
def test_arguments_under_a_root_combinator_are_allowed_and_required(model, combinator, tool_choice):
    parameters = {"type": "object", "properties": UNIT_PROPERTIES, "$defs": {"zip": ZIP_SCHEMA}} | combinator
    output_format = make_tool_format(model, parameters, tool_choice)
    arguments = {"unit": "C", "zip": "10115"}  # An unquoted 10115 is parsed as a string only if its schema is found.
    assert parse_allowed_call(model, output_format, arguments) == arguments
    assert parse_allowed_call(model, output_format, {"unit": "C"}) is None


@parametrize_models(QWEN3_CODER)
def test_strict_tool_with_tagged_arguments_is_rejected_if_its_root_cannot_be_enforced(model):
    all_of_format = make_tool_format(model, {"properties": UNIT_PROPERTIES, "allOf": [ZIP_SCHEMA]}, strict=True)
    assert parse_allowed_call(model, all_of_format, {"zip": "1"}) == {"zip": "1"}
    one_of_format = make_tool_format(model, {"oneOf": [CITY_SCHEMA, ZIP_SCHEMA]}, strict=True)
    with pytest.raises(InputError, match="oneOf"):
        model.compile_matcher(one_of_format)


def test_recursive_or_exponential_root_schema_gives_a_bounded_signature():
    recursive_schema = {"anyOf": [{"$ref": "#"}] * 8, "properties": UNIT_PROPERTIES}
    assert build_signature(recursive_schema).properties == UNIT_PROPERTIES
    unions = [{"anyOf": [{"required": [f"a{index}"]}, {"required": [f"b{index}"]}]} for index in range(30)]
    assert len(build_signature({"allOf": unions}).required_sets) <= 16
