"""Validates OpenAI-style chat messages, and normalises them for chat templates."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import Any

from overspill.chat.json_values import copy_json_value
from overspill.chat.reasoning import extract_reasoning
from overspill.errors import InputError

type Message = dict[str, Any]
type ToolCall = dict[str, Any]

_ROLE_ALIASES = {"developer": "system", "function": "tool"}
_TEXT_PART_TYPES = ("text", "refusal")  # Each has its text under a key with the name of its type.
_CALL_ID_LENGTH = 9  # Mistral's templates require exactly nine alphanumeric characters.


def normalize_messages(
    messages: Any, escape_text: Callable[[str], str], reasoning_pattern: re.Pattern[str]
) -> list[Message]:
    """Return validated copies of `messages` in one canonical form.

    `content` is a string. If an assistant's message has no `reasoning_content`, `reasoning_pattern` extracts it from
    the content. A tool call has an id, and its `arguments` are a dict. A tool result has the `tool_call_id` and `name`
    of its call, and follows it. `escape_text` is applied to every string.
    """
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise InputError("messages must be a list of one or more {'role': ..., 'content': ...}")
    normalized_messages: list[Message] = []
    pending_calls = _PendingCalls()
    for message_number, raw_message in enumerate(messages, start=1):
        message = _normalize_message(raw_message, message_number, reasoning_pattern)
        if "tool_calls" in message:
            # Some clients send parallel calls as consecutive messages with one call each.
            follows_calls = bool(normalized_messages) and "tool_calls" in normalized_messages[-1]
            pending_calls.register_calls(message["tool_calls"], message_number, keep_previous=follows_calls)
        if message["role"] == "tool":
            pending_calls.link_result(message)
        normalized_messages.append(copy_json_value(message, escape_text, f"message {message_number}"))

    ordered_messages: list[Message] = []
    for is_tool_exchange, group in groupby(normalized_messages, _is_call_or_result):
        grouped_messages = list(group)
        ordered_messages += _order_tool_exchange(grouped_messages) if is_tool_exchange else grouped_messages
    return ordered_messages


def read_content(content: Any, message_number: int) -> str:
    """Return a message's content as one string. Text parts are joined by a newline unless whitespace separates them."""
    if isinstance(content, str):
        return content
    parts: list[Any] = content if isinstance(content, list) else [None]
    part_types = [part.get("type") if isinstance(part, Mapping) else None for part in parts]
    for part_type in part_types:
        if part_type and part_type not in _TEXT_PART_TYPES:
            raise InputError(
                f"message {message_number} has a part of the type {part_type!r:.40}, but models run as text only"
            )
    pieces: list[str] = []
    for part, part_type in zip(parts, part_types, strict=True):
        text = part.get(part_type) if part_type else None
        if not isinstance(text, str):
            raise InputError(f"the 'content' of message {message_number} must be a string or a list of text parts")
        if not text:
            continue
        if pieces and not pieces[-1][-1].isspace() and not text[0].isspace():
            pieces.append("\n")
        pieces.append(text)
    return "".join(pieces)


def serialize_arguments(call: ToolCall) -> ToolCall:
    """Return a copy of a normalised call with its arguments as JSON text."""
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}


class _PendingCalls:
    """The tool calls that have no result yet. It links results to calls even if their ids are missing or repeated."""

    def __init__(self) -> None:
        self._names_by_id: dict[str, str] = {}
        self._duplicate_ids: set[str] = set()  # Several calls of the latest message had these, so they identify none.

    def register_calls(self, calls: list[ToolCall], message_number: int, *, keep_previous: bool) -> None:
        """Record one message's `calls`, and give a unique id to each one that shares its id."""
        id_counts = Counter(call["id"] for call in calls)
        self._duplicate_ids = {call_id for call_id, count in id_counts.items() if count > 1}
        if not keep_previous:
            self._names_by_id.clear()
        for call_index, call in enumerate(calls):
            if call["id"] in self._duplicate_ids:
                call["id"] = _normalize_call_id((message_number, call_index))
            self._names_by_id[call["id"]] = call["function"]["name"]

    def link_result(self, result: Message) -> None:
        """Set the `tool_call_id` of `result`, and its `name` if it has none."""
        call_id = result.get("tool_call_id")
        if not call_id or _normalize_call_id(call_id) in self._duplicate_ids:
            call_id = self._find_first_call(result.get("name"))
        result["tool_call_id"] = _normalize_call_id(call_id)
        tool_name = self._names_by_id.pop(result["tool_call_id"], "")
        result.setdefault("name", tool_name)

    def _find_first_call(self, tool_name: Any) -> str | None:
        """Return the id of the first pending call of `tool_name`, or of any tool if `tool_name` is None."""
        return next((call_id for call_id, name in self._names_by_id.items() if tool_name in (None, name)), None)


def _normalize_message(raw_message: Any, message_number: int, reasoning_pattern: re.Pattern[str]) -> Message:
    if not isinstance(raw_message, Mapping) or not isinstance(raw_message.get("role"), str):
        raise InputError(f"message {message_number} must be a mapping whose 'role' is a string, such as 'user'")
    message = {key: value for key, value in raw_message.items() if value is not None}
    role = _ROLE_ALIASES.get(raw_message["role"], raw_message["role"])
    message["role"] = role
    default_content = "" if role in ("assistant", "tool") else None
    message["content"] = read_content(message.get("content", default_content), message_number)
    if role == "assistant":
        reasoning = message.pop("reasoning", None) or message.get("reasoning_content")
        if not reasoning:  # Otherwise a delimiter in the content is text.
            reasoning, message["content"] = extract_reasoning(message["content"], reasoning_pattern)
        if reasoning and not message.get("reasoning_content"):
            message["reasoning_content"] = reasoning
    if raw_calls := message.pop("tool_calls", None):
        raw_calls = raw_calls if isinstance(raw_calls, list) else [None]  # `_normalize_call` rejects None.
        message["tool_calls"] = [_normalize_call(call, message_number, index) for index, call in enumerate(raw_calls)]
    return message


def _normalize_call(call: Any, message_number: int, call_index: int) -> ToolCall:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InputError(
            f"the 'tool_calls' of message {message_number} must be a list, each with a 'function' and its 'name'"
        )
    return {
        "id": _normalize_call_id(call.get("id") or (message_number, call_index)),
        "type": "function",
        "function": {"name": function["name"], "arguments": _parse_arguments(function.get("arguments") or {})},
    }


def _parse_arguments(raw_arguments: Any) -> Mapping[str, Any]:
    """Return a call's arguments as a mapping.

    Anything but a JSON object is wrapped as `{"raw": ...}`, not rejected: a call that `max_tokens` truncated must not
    make the rest of the conversation fail.
    """
    try:
        arguments = json.loads(raw_arguments) if isinstance(raw_arguments, str) else raw_arguments
    except (ValueError, RecursionError):
        arguments = None
    return arguments if isinstance(arguments, Mapping) else {"raw": raw_arguments}


def _normalize_call_id(call_id: Any) -> str:
    """Return `call_id` if every template accepts it, and otherwise a hash of it that they do."""
    if isinstance(call_id, str) and len(call_id) == _CALL_ID_LENGTH and call_id.isalnum():
        return str(call_id)
    return hashlib.sha256(ascii(call_id).encode()).hexdigest()[:_CALL_ID_LENGTH]


def _is_call_or_result(message: Message) -> bool:
    return message["role"] == "tool" or "tool_calls" in message


def _order_tool_exchange(messages: list[Message]) -> list[Message]:
    """Order consecutive call and result messages for templates that omit ids, and so pair them by position.

    Each result follows the message with its call, in call order. Calls without a result move to their message's end.
    """
    call_positions: dict[str, tuple[int, int]] = {}  # Call id -> (message index, call index).
    sort_keys = []  # For each message: the position of the call that it answers, or else (its own index, -1).
    for message_index, message in enumerate(messages):
        for call_index, call in enumerate(message.get("tool_calls", ())):
            call_positions[call["id"]] = (message_index, call_index)
        answered_position = call_positions.get(message["tool_call_id"]) if message["role"] == "tool" else None
        sort_keys.append(answered_position or (message_index, -1))

    answered_positions = set(sort_keys)
    for message_index, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            call_order = sorted(range(len(calls)), key=lambda index: (message_index, index) not in answered_positions)
            message["tool_calls"] = [calls[index] for index in call_order]
    message_order = sorted(range(len(messages)), key=sort_keys.__getitem__)
    return [messages[index] for index in message_order]
