"""Converts Anthropic's messages and tools to OpenAI's.

They are typed dictionaries, because thousands of pydantic models would exceed the memory that a body is allowed.
"""

import json
from collections.abc import Sequence
from typing import Any, Literal, Required, TypedDict

from overspill.server.chat_builder import (
    ChatBuilder,
    decode_signature,
    describe_omitted_part,
    make_function_tool,
    make_part_error,
)
from overspill.server.errors import ApiError
from overspill.server.json_response import JsonObject
from overspill.server.request_body import log_ignored

# Claude Code's first system block differs between conversations, so with it no prefix would ever be shared.
_BILLING_HEADER = "x-anthropic-billing-header:"


class AnthropicTool(TypedDict, total=False):
    type: str | None
    name: str
    description: str | None
    input_schema: dict[str, Any] | None
    strict: bool | None
    defer_loading: bool | None


class ToolChange(TypedDict, total=False):
    name: str
    definition: AnthropicTool


class ResultBlock(TypedDict, total=False):
    """A block inside a tool's result."""

    type: Required[str]
    text: str
    source: Any  # Of a document.
    tool_name: str  # Of a tool reference.


class ContentBlock(ResultBlock, total=False):
    thinking: str
    signature: str | None
    id: str
    name: str
    input: Any
    tool_use_id: str
    content: str | list[ResultBlock] | dict[str, Any] | None
    is_error: bool | None
    tool: ToolChange


class AnthropicMessage(TypedDict):
    role: Literal["user", "assistant", "system"]
    content: str | list[ContentBlock]


class Conversation:
    """The `messages` and `tools` of one request, in OpenAI's form.

    A tool with `defer_loading` is described where a message loads it, and not with the other tools, so that loading it
    leaves the earlier prompt unchanged.
    """

    def __init__(
        self,
        system: str | list[ContentBlock] | None,
        messages: Sequence[AnthropicMessage],
        tools: Sequence[AnthropicTool],
    ) -> None:
        self._chat = ChatBuilder()
        self._deferred_tools = {tool.get("name"): tool for tool in tools if tool.get("defer_loading")}
        self._loaded_tools: dict[str | None, AnthropicTool] = {}
        system_texts = [_read_text(block, "system") for block in _list_blocks(system or [])]
        system_texts = [_remove_billing_header(text) for text in system_texts]
        if any(system_texts):
            self._chat.add_text("system", system_texts)
        for message in _move_context_first(messages, has_system_prompt=any(system_texts)):
            self._add_message(message)

        self.messages = self._chat.finish_messages()
        self.tools = _convert_tools([tool for tool in tools if not tool.get("defer_loading")])
        self.tools += _convert_tools(list(self._loaded_tools.values()), defer_loading=True)

    def _add_message(self, message: AnthropicMessage) -> None:
        role = message["role"]
        texts = []
        for block in _list_blocks(message["content"]):
            match block["type"]:
                case "thinking":
                    self._chat.add_reasoning(block.get("thinking") or decode_signature(block.get("signature")))
                case "redacted_thinking":
                    pass
                case "tool_use":
                    self._chat.add_tool_call(block.get("id"), block.get("name"), block.get("input"))
                case "tool_result":
                    self._chat.add_tool_result(block.get("tool_use_id"), self._read_result(block))
                case "tool_addition":
                    change = block.get("tool", {})
                    texts.append(
                        self._load_tool(change.get("definition") or self._deferred_tools.get(change.get("name")))
                    )
                case "tool_removal":
                    texts.append(f"The tool {block.get('tool', {}).get('name')} is no longer available.")
                case _:
                    texts.append(_read_text(block, "messages"))
        if texts or not message["content"]:
            self._chat.add_text(role, texts)

    def _read_result(self, result: ContentBlock) -> list[str]:
        content = result.get("content") or []
        if isinstance(content, dict):
            raise ApiError(400, "the content of a tool_result must be a string or a list", parameter="messages")
        texts = ["Error: "] if result.get("is_error") else []
        for block in _list_blocks(content):
            if block["type"] == "tool_reference":
                texts.append(self._load_tool(self._deferred_tools.get(block.get("tool_name"))))
            else:
                text = _find_text(block)
                texts.append(describe_omitted_part(block["type"]) if text is None else text)
        return texts

    def _load_tool(self, tool: AnthropicTool | None) -> str:
        """Make a deferred tool callable, and return the text that tells the model. Its definition appears once."""
        if tool is None or tool.get("name") in self._loaded_tools:
            return "The tool is available."
        self._loaded_tools[tool.get("name")] = tool
        function = _convert_tool(tool)["function"]
        return f"This tool is now available: {json.dumps(function, ensure_ascii=False)}"


def _list_blocks(content: str | list[Any]) -> list[ContentBlock]:
    if isinstance(content, str):
        return [ContentBlock(type="text", text=content)]
    return content


def _find_text(block: ResultBlock) -> str | None:
    """Return the text of a text block or of a plain-text document."""
    source = block.get("source")
    if block["type"] == "document" and isinstance(source, dict) and source.get("type") == "text":
        return str(source.get("data", ""))
    return block.get("text", "") if block["type"] == "text" else None


def _read_text(block: ContentBlock, parameter: str) -> str:
    text = _find_text(block)
    if text is None:
        raise make_part_error(block["type"], parameter)
    return text


def _remove_billing_header(text: str) -> str:
    return text.partition("\n")[2] if text.startswith(_BILLING_HEADER) else text


def _move_context_first(messages: Sequence[AnthropicMessage], *, has_system_prompt: bool) -> list[AnthropicMessage]:
    """Move the system messages of the first turn before its user messages, so that conversations share them.

    Claude Code describes its environment there. After a system prompt they become user messages, because they would
    otherwise be merged into it, which in many templates precedes the tools.
    """
    roles = [message["role"] for message in messages]
    first_turn_length = roles.index("assistant") if "assistant" in roles else len(roles)
    first_turn = messages[:first_turn_length]
    context: list[AnthropicMessage] = [
        {"role": "user" if has_system_prompt else "system", "content": message["content"]}
        for message in first_turn
        if message["role"] == "system"
    ]
    return [*context, *(message for message in first_turn if message["role"] == "user"), *messages[first_turn_length:]]


def _convert_tools(tools: Sequence[AnthropicTool], **options: Any) -> list[JsonObject]:
    """Leave out the tools that Anthropic defines or runs, such as web search."""
    converted = []
    for tool in tools:
        tool_type = tool.get("type") or "custom"
        if tool_type != "custom":
            log_ignored("tool type", tool_type)
            continue
        converted.append(_convert_tool(tool, strict=tool.get("strict"), **options))
    return converted


def _convert_tool(tool: AnthropicTool, **options: Any) -> JsonObject:
    return make_function_tool(tool.get("name"), tool.get("description"), tool.get("input_schema"), **options)
