"""Detects what a chat template supports, by rendering small conversations whose texts are sentinel strings."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from overspill.chat.messages import Message, serialize_arguments
from overspill.chat.reasoning_effort import make_thinking_variables
from overspill.chat.render_budget import RenderLimitError, RenderTimeoutError
from overspill.chat.template import ChatTemplate
from overspill.errors import InputError

_SENTINEL = "Qx7sign"
_CALL_ID = "abcdefghi"
_CALL_CONTENT = f"{_SENTINEL}content"
_TOOL_NAME = f"{_SENTINEL}tool"
_TOOL = {
    "type": "function",
    "function": {"name": _TOOL_NAME, "description": "a", "parameters": {"type": "object", "properties": {}}},
}


class CallStyle(NamedTuple):
    """How a template expects a message with tool calls. DeepSeek's templates need both options."""

    has_null_content: bool = False
    has_string_arguments: bool = False  # The arguments are JSON text, not a dict.

    def convert_message(self, message: Message) -> Message:
        calls = message["tool_calls"]
        if self.has_string_arguments:
            calls = [serialize_arguments(call) for call in calls]
        return message | {"content": None if self.has_null_content else message["content"], "tool_calls": calls}


_CALL_STYLES = (CallStyle(False, False), CallStyle(False, True), CallStyle(True, False), CallStyle(True, True))


class TemplateProbe:
    """Caches each rendering. Threads may share it: a race only repeats one.

    A conversation is given as a sequence of roles. The role "call" is an assistant's message with a tool call, and
    "empty" one without content.
    """

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._prompts: dict[str, str] = {}

    @cached_property
    def call_style(self) -> CallStyle | None:
        """The style in which the template renders calls, or None if it does not render them."""
        for style in _CALL_STYLES:
            messages = [_make_message("user", 0), style.convert_message(_make_message("call", 1))]
            if _make_sentinel(1) in self._render_messages(messages):
                return style
        return None

    def supports_roles(self, *roles: str, has_tools: bool = False) -> bool:
        """Return whether the template renders a message for each of `roles`, and the tools if `has_tools`."""
        prompt = self._render_roles(roles, has_tools=has_tools)
        sentinels = [_make_sentinel(index) for index, role in enumerate(roles) if role != "empty"]
        if has_tools:
            sentinels.append(_TOOL_NAME)
        return all(sentinel in prompt for sentinel in sentinels)

    def accepts_roles(self, *roles: str) -> bool:
        return bool(self._render_roles(roles))

    def supports_late_system_message(self) -> bool:
        """Return whether a system message after the first stays at its position, and a reply can follow it."""
        roles = ("system", "user", "assistant", "system", "user", "system")
        prompt = self._render_roles(roles)
        positions = [prompt.find(_make_sentinel(index)) for index in range(len(roles))]
        user_messages = [_make_message("user", 0)]
        generation_prompt = self._render_messages(user_messages).removeprefix(
            self._render_messages(user_messages, add_generation_prompt=False)
        )
        return min(positions) >= 0 and positions == sorted(positions) and prompt.endswith(generation_prompt)

    def supports_leading_assistant_message(self, *, has_tools: bool) -> bool:
        """Llama 3's template writes the message after the system's as a user's, whatever its role is."""
        roles = ("assistant", "user")
        prompt = self._render_roles(roles, has_tools=has_tools)
        user_prompt = self._render_roles(("user", "user"), has_tools=has_tools)
        return prompt != user_prompt and self.supports_roles(*roles, has_tools=has_tools)

    def keeps_prefix_before_user_message(self) -> bool:
        """Return whether a user's message after a tool result leaves the text before it unchanged.

        Some templates then drop the earlier reasoning, and some move the tools to that message.
        """
        roles = ("user", "call", "tool")
        prefix, sentinel, _ = self._render_roles(roles, has_tools=True).partition(_make_sentinel(len(roles) - 1))
        return bool(sentinel) and self._render_roles((*roles, "user"), has_tools=True).startswith(prefix)

    def renders_content_before_call(self) -> bool:
        content_text, _, _ = self.render_call().partition(_make_sentinel(1))
        return _CALL_CONTENT in content_text

    def render_call(self) -> str:
        """Return the prompt for a call with content, and its result."""
        return self._render_roles(("user", "call", "tool"))

    def _render_roles(self, roles: Sequence[str], *, has_tools: bool = False) -> str:
        messages = [_make_message(role, index) for index, role in enumerate(roles)]
        for index, role in enumerate(roles):
            if role == "call" and self.call_style:
                messages[index] = self.call_style.convert_message(messages[index])
            elif role == "call":
                messages[index] = _make_message("assistant", index)
        return self._render_messages(messages, tools=[_TOOL] if has_tools else None)

    def _render_messages(self, messages: Sequence[Mapping[str, Any]], **variables: Any) -> str:
        """Return the prompt, or "" if the template rejects `messages`."""
        cache_key = repr((messages, variables))
        if cache_key not in self._prompts:
            try:
                prompt = self._template.render(messages, make_thinking_variables(is_enabled=True) | variables)
            except (RenderLimitError, RenderTimeoutError):
                raise  # The limit depends on the request, not the template, so do not cache the feature as missing.
            except InputError:
                prompt = ""
            self._prompts[cache_key] = prompt
        return self._prompts[cache_key]


def _make_sentinel(message_index: int) -> str:
    return f"{_SENTINEL}{message_index}"


def _make_message(role: str, message_index: int) -> Message:
    sentinel = _make_sentinel(message_index)
    match role:
        case "call":
            call = {"id": _CALL_ID, "type": "function", "function": {"name": "f", "arguments": {"key": sentinel}}}
            return {"role": "assistant", "content": _CALL_CONTENT, "reasoning_content": "a", "tool_calls": [call]}
        case "tool":
            return {"role": role, "tool_call_id": _CALL_ID, "name": "f", "content": sentinel}
        case "empty":
            return {"role": "assistant", "content": ""}
        case _:
            return {"role": role, "content": sentinel}
