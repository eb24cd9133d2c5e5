"""Converts the input items of the Responses API to chat messages."""

from collections.abc import Sequence
from typing import Any, Literal, Required, TypedDict

from overspill.server.chat_builder import ChatBuilder, decode_signature, describe_omitted_part, make_part_error
from overspill.server.errors import ApiError
from overspill.server.json_response import JsonObject
from overspill.server.openai_responses.tools import CUSTOM_INPUT_NAME, ResponsesTool, get_function_name
from overspill.server.request_body import log_ignored

_STATEFUL_ITEM_TYPES = ("item_reference", "compaction")


class ContentPart(TypedDict, total=False):
    type: Required[str]
    text: str | None
    refusal: str | None


class Item(TypedDict, total=False):
    """The fields of all item types. It is not a pydantic model, which would take several times the memory."""

    type: str | None  # A message may omit it.
    role: Literal["system", "developer", "user", "assistant"] | None
    content: str | list[ContentPart] | None
    summary: list[ContentPart] | None
    encrypted_content: str | None
    call_id: str | None
    name: str | None
    namespace: str | None
    arguments: Any
    input: Any
    output: str | list[ContentPart] | None
    author: str | None
    tools: list[ResponsesTool] | None


def convert_items(instructions: str | None, items: Sequence[Item]) -> list[JsonObject]:
    chat = ChatBuilder()
    if instructions:
        chat.add_text("system", [instructions])
    for item in items:
        function_name = get_function_name(item.get("namespace"), item.get("name") or "")
        match item.get("type") or ("message" if "role" in item else "item_reference"):
            case "message" if item.get("content") is None:
                raise ApiError(400, "input has a message without content", parameter="input")
            case "message":
                chat.add_text(item.get("role") or "user", _read_texts(item.get("content")))
            case "agent_message":  # From another of Codex's agents.
                chat.add_text("user", [f"Message from {item.get('author')}:", *_read_result(item.get("content"))])
            case "reasoning":
                text = "\n".join(_read_texts(item.get("content"))) or decode_signature(item.get("encrypted_content"))
                chat.add_reasoning(text or "\n".join(_read_texts(item.get("summary"))))
            case "function_call":
                chat.add_tool_call(item.get("call_id"), function_name, item.get("arguments"))
            case "custom_tool_call":
                chat.add_tool_call(item.get("call_id"), function_name, {CUSTOM_INPUT_NAME: item.get("input")})
            case "function_call_output" | "custom_tool_call_output":
                chat.add_tool_result(item.get("call_id"), _read_result(item.get("output")))
            case "additional_tools":  # `ResponsesBody` reads them.
                pass
            case item_type if item_type in _STATEFUL_ITEM_TYPES:
                message = f"input has an item of the type {item_type}, but this server stores nothing: send the history"
                raise ApiError(400, message, parameter="input")
            case item_type:  # A call of a tool that OpenAI ran.
                log_ignored("item type", item_type)
    return chat.finish_messages()


def _read_texts(content: str | list[ContentPart] | None) -> list[str]:
    texts = []
    for part in _list_parts(content):
        text = _find_text(part)
        if text is None:
            raise make_part_error(part["type"], "input")
        texts.append(text)
    return texts


def _read_result(output: str | list[ContentPart] | None) -> list[str]:
    texts = []
    for part in _list_parts(output):
        text = _find_text(part)
        texts.append(describe_omitted_part(part["type"]) if text is None else text)
    return texts


def _list_parts(content: str | list[ContentPart] | None) -> list[ContentPart]:
    return [{"type": "input_text", "text": content}] if isinstance(content, str) else content or []


def _find_text(part: ContentPart) -> str | None:
    return part.get("refusal") if part["type"] == "refusal" else part.get("text")
