"""Converts the tools of the Responses API to flat functions, and remembers how to convert their calls back."""

from collections.abc import Iterable
from typing import Any, NamedTuple, Required, TypedDict

from pydantic import ConfigDict, with_config

from overspill.server.chat_builder import make_function_tool
from overspill.server.errors import ApiError
from overspill.server.json_response import JsonObject
from overspill.server.request_body import log_ignored

CUSTOM_INPUT_NAME = "input"  # A custom tool takes free text, so it becomes a function with one string parameter.
_MAX_NAMESPACE_LENGTH = 128
_CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {CUSTOM_INPUT_NAME: {"type": "string"}},
    "required": [CUSTOM_INPUT_NAME],
    "additionalProperties": False,
}


@with_config(ConfigDict(strict=True, extra="allow"))  # A response repeats the request's tools whole.
class NestedTool(TypedDict, total=False):
    type: Required[str]
    name: str
    description: str | None
    parameters: dict[str, Any] | None
    strict: bool | None
    format: dict[str, Any] | None  # Of a custom tool's text.


@with_config(ConfigDict(strict=True, extra="allow"))
class ResponsesTool(NestedTool, total=False):
    tools: list[NestedTool]  # Of a namespace.


class ToolOrigin(NamedTuple):
    namespace: str | None
    name: str
    is_custom: bool


class FlatTools:
    """Tools that OpenAI runs, such as web search, are left out."""

    def __init__(self, tools: Iterable[ResponsesTool]) -> None:
        self.functions: list[JsonObject] = []
        self.origins: dict[str, ToolOrigin] = {}  # By function name.
        for tool in tools:
            if tool["type"] == "namespace":
                for nested_tool in tool.get("tools", []):
                    self._add_tool(nested_tool, tool.get("name"))
            else:
                self._add_tool(tool, None)

    def convert_choice(self, tool_choice: str | JsonObject) -> Any:
        """Return `tool_choice` in the form of chat completions."""
        if isinstance(tool_choice, str):
            return tool_choice
        if tool_choice.get("type") != "allowed_tools":
            return _convert_tool_reference(tool_choice)
        references = tool_choice.get("tools")
        allowed_tools = list(map(_convert_tool_reference, references if isinstance(references, list) else [None]))
        return {"type": "allowed_tools", "allowed_tools": {"mode": tool_choice.get("mode"), "tools": allowed_tools}}

    def _add_tool(self, tool: NestedTool, namespace: str | None) -> None:
        if tool["type"] not in ("function", "custom"):
            log_ignored("tool type", tool["type"])
            return
        if "name" not in tool:
            raise ApiError(400, f"a tool of the type {tool['type']} needs a name beside its type", parameter="tools")
        name = get_function_name(namespace, tool["name"])
        is_custom = tool["type"] == "custom"
        self.origins[name] = ToolOrigin(namespace, tool["name"], is_custom)
        description = tool.get("description")
        if is_custom and (grammar := (tool.get("format") or {}).get("definition")):
            description = f"{description or ''}\n\n`{CUSTOM_INPUT_NAME}` must follow this grammar:\n{grammar}".lstrip()
        parameters = _CUSTOM_PARAMETERS if is_custom else tool.get("parameters")
        self.functions.append(make_function_tool(name, description, parameters, strict=tool.get("strict") or None))


def get_function_name(namespace: str | None, name: str) -> str:
    if namespace and len(namespace) > _MAX_NAMESPACE_LENGTH:  # Each of its tools has a copy.
        raise ApiError(400, f"a namespace's name is limited to {_MAX_NAMESPACE_LENGTH} characters", parameter="tools")
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def _convert_tool_reference(reference: Any) -> JsonObject:
    if not isinstance(reference, dict) or not isinstance(reference.get("name"), str):
        raise ApiError(400, "tool_choice may name only a function or a custom tool", parameter="tool_choice")
    name = get_function_name(str(reference.get("namespace") or ""), reference["name"])
    return {"type": "function", "function": {"name": name}}
