"""Builds OpenAI chat messages and tools, which the engine takes, from the parts that other APIs send."""

import base64
import binascii
from collections.abc import Iterable
from itertools import takewhile
from typing import Any

from overspill.server.errors import ApiError
from overspill.server.json_response import JsonObject
from overspill.server.request_body import drop_none

_SIGNATURE_PREFIX = "overspill1:"
_VERBOSITY_INSTRUCTIONS = {"low": "Keep your answers brief.", "high": "Give detailed, thorough answers."}


class ChatBuilder:
    """Consecutive reasoning, text and tool calls of the assistant become one message."""

    def __init__(self) -> None:
        self.messages: list[JsonObject] = []

    def add_text(self, role: str, texts: Iterable[str]) -> None:
        if role == "assistant":
            self._get_assistant_message()["content"] += _make_text_parts(texts)
        else:
            self.messages.append({"role": role, "content": _make_text_parts(texts)})

    def add_reasoning(self, text: str) -> None:
        if text:
            self._get_assistant_message().setdefault("reasoning_content", []).append(text)

    def add_tool_call(self, call_id: str | None, name: str | None, arguments: Any) -> None:
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._get_assistant_message().setdefault("tool_calls", []).append(call)

    def add_tool_result(self, call_id: str | None, texts: Iterable[str]) -> None:
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": _make_text_parts(texts)})

    def finish_messages(self) -> list[JsonObject]:
        for message in self.messages:
            if "reasoning_content" in message:
                message["reasoning_content"] = "\n".join(message["reasoning_content"])
        return self.messages

    def _get_assistant_message(self) -> JsonObject:
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self.messages.append({"role": "assistant", "content": []})
        return self.messages[-1]


def add_verbosity_instruction(messages: list[JsonObject], verbosity: str | None) -> list[JsonObject]:
    """No template has a variable for OpenAI's `verbosity`, so it becomes the last of the leading system messages."""
    if verbosity not in _VERBOSITY_INSTRUCTIONS:
        return messages
    index = sum(1 for _ in takewhile(lambda message: message["role"] in ("system", "developer"), messages))
    return [*messages[:index], {"role": "system", "content": _VERBOSITY_INSTRUCTIONS[verbosity]}, *messages[index:]]


def make_function_tool(name: str | None, description: str | None, parameters: Any, **options: Any) -> JsonObject:
    function = {"name": name, "description": description, "parameters": parameters, **options}
    return {"type": "function", "function": drop_none(function)}


def describe_omitted_part(part_type: str) -> str:
    """Return the text that replaces an image or a file in a tool's result. An error would fail every later turn."""
    return f"[The {part_type:.40} in this result is omitted, because the model reads only text.]"


def make_part_error(part_type: str, parameter: str) -> ApiError:
    message = f"{parameter} has a part of the type {part_type!r:.40}, but models run as text only"
    return ApiError(400, message, parameter=parameter)


def encode_signature(reasoning: str) -> str:
    """Return an opaque string from which a later request recovers `reasoning`. It is encoded, not encrypted."""
    return _SIGNATURE_PREFIX + base64.b64encode(reasoning.encode(errors="replace")).decode()


def decode_signature(signature: str | None) -> str:
    """Return "" for another server's signature."""
    if not signature or not signature.startswith(_SIGNATURE_PREFIX) or not signature.isascii():
        return ""
    try:
        return base64.b64decode(signature.removeprefix(_SIGNATURE_PREFIX)).decode(errors="replace")
    except binascii.Error:
        return ""


def _make_text_parts(texts: Iterable[str]) -> list[dict[str, str]]:
    """Return the content of a chat message. The engine joins the parts."""
    return [{"type": "text", "text": text} for text in texts]
