"""Validates a request's tool definitions, and resolves its `tool_choice`."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from overspill.chat.json_schema import Schema
from overspill.chat.json_values import copy_json_value
from overspill.chat.schema_rewriting import remove_null_keywords
from overspill.errors import InputError
from overspill.tokenizer.surrogates import replace_surrogates

TOOL_NAME_PATTERN = re.compile(r"[A-Za-z0-9_.:/-]{1,128}")
_MAX_TOOL_COUNT = 512


class ToolSpec(NamedTuple):
    """What the grammar and the parser need to know of one tool."""

    parameters: Schema
    is_strict: bool  # The request requires arguments that match `parameters` exactly.
    is_relaxed: bool = False  # `parameters` does not compile, so only the arguments' names and types are enforced.


class ToolChoice(NamedTuple):
    tools: dict[str, ToolSpec]  # The tools that the model may call, by name.
    requires_call: bool
    allows_parallel_calls: bool


def validate_tools(tools: Any) -> list[dict[str, Any]]:
    """Validate `tools` in OpenAI's format, and return copies with the optional fields that templates expect."""
    if not isinstance(tools, list) or len(tools) > _MAX_TOOL_COUNT:
        raise InputError(f"tools must be a list of at most {_MAX_TOOL_COUNT}")
    definitions_by_name = {}
    for tool_number, tool in enumerate(tools, start=1):
        raw_function = _get_function(tool, f"tool {tool_number}")
        function = {key: value for key, value in raw_function.items() if value is not None}
        name = function["name"]
        if not TOOL_NAME_PATTERN.fullmatch(name) or name in definitions_by_name:
            raise InputError(f"tool {tool_number} needs a name of its own, of up to 128 letters, digits and _.:/-")
        function.setdefault("description", "")
        parameters = copy_json_value(function.get("parameters"), replace_surrogates, f"the schema of the tool {name}")
        if isinstance(parameters, dict):
            parameters = remove_null_keywords(parameters)
        function["parameters"] = parameters or {"type": "object", "properties": {}}
        if not _is_object_schema(function["parameters"]):
            raise InputError(f"the parameters of the tool {name} must be the JSON schema of an object")
        definitions_by_name[name] = {"type": "function", "function": function}
    return list(definitions_by_name.values())


def resolve_tool_choice(definitions: Sequence[Mapping[str, Any]], tool_choice: Any) -> ToolChoice:
    """Apply `tool_choice` to the `definitions` that `validate_tools` returned.

    `tool_choice` is "auto", "none", "required", a tool's name, or OpenAI's object for a function or `allowed_tools`.
    """
    functions = [definition["function"] for definition in definitions]
    tools = {
        function["name"]: ToolSpec(function["parameters"], function.get("strict") is True) for function in functions
    }
    allowed_tools = tool_choice.get("allowed_tools") if isinstance(tool_choice, Mapping) else None
    allows_parallel_calls = True
    if tool_choice in ("auto", "none", "required"):
        names = [] if tool_choice == "none" else list(tools)
        requires_call = tool_choice == "required"
    elif isinstance(allowed_tools, Mapping):
        entries = allowed_tools.get("tools")
        entries = entries if isinstance(entries, list) else [None]  # `_get_function` rejects None.
        names = [_get_function(entry, "each of the allowed_tools")["name"] for entry in entries]
        requires_call = allowed_tools.get("mode") == "required"
    else:
        names = [tool_choice if isinstance(tool_choice, str) else _get_function(tool_choice, "tool_choice")["name"]]
        requires_call = True
        allows_parallel_calls = False
    for name in names:
        if name not in tools:
            raise InputError(f"tool_choice names {name!r:.130}, which is not among the tools")
    if requires_call and not names:
        raise InputError("tool_choice requires a call, but there are no tools")
    return ToolChoice({name: tools[name] for name in names}, requires_call, allows_parallel_calls)


def _is_object_schema(schema: Any) -> bool:
    return (
        isinstance(schema, dict)
        and schema.get("type", "object") == "object"
        and isinstance(schema.get("properties", {}), dict)
        and isinstance(schema.get("required", []), list)
    )


def _get_function(tool: Any, description: str) -> Mapping[str, Any]:
    function = tool.get("function") if isinstance(tool, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InputError(f'{description} must look like {{"type": "function", "function": {{"name": ...}}}}')
    return function
