"""A tool's whole schema reaches the prompt, even if the template shows only some keywords."""

import json
import re

import pytest

from tests.chat.chat_models import (
    ALL_TEMPLATES,
    GEMMA4,
    GPT_OSS,
    USER_MESSAGE,
    make_single_tool,
    parametrize_models,
)

ADDRESS_SCHEMA = {"type": "object", "properties": {"WORD0": {"type": "string", "description": "WORD1"}}}
TREE_SCHEMA = {"properties": {"WORD0": {"type": "array", "items": {"$ref": "#/$defs/tree"}, "description": "WORD1"}}}
# Every WORD must reach the prompt.
SCHEMAS = [
    {"properties": {"a": {"$ref": "#/$defs/address", "description": "WORD2"}}, "$defs": {"address": ADDRESS_SCHEMA}},
    {"properties": {"a": {"$ref": "#/$defs/tree"}}, "$defs": {"tree": TREE_SCHEMA}},
    {"$ref": "#/definitions/address", "definitions": {"address": ADDRESS_SCHEMA}},
    {"properties": {"a": {"anyOf": [ADDRESS_SCHEMA, {"type": "null"}], "default": None}}},
    {"properties": {"a": {"oneOf": [ADDRESS_SCHEMA, {"const": "WORD2"}], "default": 1}}},
    {"properties": {"a": {"type": "array", "items": ADDRESS_SCHEMA}, "b": True}},
    {"properties": {"a": {"type": "array", "items": {"type": "string", "enum": ["WORD0"]}}}},
    {"properties": {"a": {"type": "object", "additionalProperties": ADDRESS_SCHEMA}}},
    {"properties": {"a": {"type": ["string", "null"], "enum": ["WORD0", None], "default": None, "pattern": "WORD1"}}},
    {"properties": {"a": {"type": "integer", "enum": [1, 2], "default": 1, "description": "WORD0"}}},
    {"properties": {"description": {"description": "WORD0"}, "type": ADDRESS_SCHEMA, "required": {"const": "WORD2"}}},
    {"oneOf": [ADDRESS_SCHEMA, {"required": ["WORD2"]}]},
]


def render_tool(model, parameters):
    return model.render_prompt([USER_MESSAGE], make_single_tool(parameters))


@parametrize_models(*ALL_TEMPLATES)
def test_every_name_description_and_value_reaches_the_prompt(model):
    for parameters in SCHEMAS:
        prompt = render_tool(model, parameters)
        assert set(re.findall(r"WORD\d", prompt)) == set(re.findall(r"WORD\d", json.dumps(parameters))), parameters


@parametrize_models(GEMMA4, GPT_OSS)
def test_reference_and_optional_are_rendered_like_the_inline_schema(model):
    optional_schema = {"anyOf": [{"$ref": "#/$defs/unit"}, {"type": "null"}], "title": "Unit"}
    parameters = {"properties": {"unit": optional_schema}, "$defs": {"unit": {"type": "string"}}}
    inline_parameters = {"properties": {"unit": {"type": "string", "nullable": True}}}
    assert render_tool(model, parameters) == render_tool(model, inline_parameters)
    assert "Schema:" not in render_tool(model, parameters)


@parametrize_models(GEMMA4)
def test_gemma_declares_a_parameter_that_is_named_like_a_keyword(model):
    prompt = render_tool(model, {"properties": {"type": {"type": "integer"}}, "required": ["type"]})
    assert 'properties:{type:{type:<|"|>INTEGER<|"|>}},required:[<|"|>type<|"|>]' in prompt


@parametrize_models(GEMMA4, GPT_OSS)
@pytest.mark.parametrize("definition_count", [10, 200])
def test_inlining_exponential_references_is_bounded(model, definition_count):
    definitions = {
        f"d{index}": {"properties": {key: {"$ref": f"#/$defs/d{index + 1}"} for key in "abcd"}}
        for index in range(definition_count)
    }
    parameters = {"$ref": "#/$defs/d0", "$defs": definitions}
    assert len(render_tool(model, parameters)) < 30 * len(json.dumps(parameters))
