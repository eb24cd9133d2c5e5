"""Rewrites the parts of a conversation that the model's chat template would reject, drop or move."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from overspill.chat.messages import Message, ToolCall
from overspill.chat.prompt_insertions import PromptInsertions
from overspill.chat.template import ChatTemplate
from overspill.chat.template_probe import TemplateProbe
from overspill.chat.tool_call_formats import GEMMA, HARMONY, INKLING, ToolCallFormat
from overspill.chat.tool_declarations import adapt_tool_definition

_HARMONY_CALL_ANCHORS = (" to=",)


class AdaptedChat(NamedTuple):
    messages: list[Message]
    tools: list[Mapping[str, Any]]
    insertions: PromptInsertions  # To apply to the rendered prompt.


class TemplateAdapter:
    """Adapts normalised messages to one template. Threads may share it."""

    def __init__(self, template: ChatTemplate, call_format: ToolCallFormat) -> None:
        self._probe = TemplateProbe(template)
        self._call_format = call_format

    def adapt_chat(self, messages: list[Message], tools: Sequence[Mapping[str, Any]]) -> AdaptedChat:
        """Return messages and tools that the template renders in full and in order."""
        if tools and not self._probe.supports_roles("user", has_tools=True):
            messages = self._add_tools_to_system_message(messages, tools)
            tools = ()
        messages = _merge_text_into_calls([message for message in messages if not self._is_rejected_as_empty(message)])
        if not self._call_format.supports_parallel_calls:
            messages = list(_split_parallel_calls(messages))
        messages = self._add_leading_user_message(messages, has_tools=bool(tools))

        insertions = PromptInsertions()
        groups: list[list[Message]] = []  # The messages of each group are merged into one.
        for message in messages:
            if self._call_format is INKLING and message["role"] == "assistant":
                # Inkling's template reads `name` as the called tool's, but clients send an agent's.
                message = {key: value for key, value in message.items() if key != "name"}
            if "tool_calls" in message:
                for call_message in self._adapt_tool_calls(message, insertions):
                    self._append_message(groups, call_message)
            elif message["role"] == "system":
                self._append_system_message(groups, message, ends_with_user=messages[-1]["role"] == "user")
            elif message["role"] == "tool" and not self._supports_result(groups):
                content = f"<tool_response>\n{message['content']}\n</tool_response>"
                self._append_message(groups, message | {"role": "user", "content": content})
            else:
                self._append_message(groups, message)
        adapted_tools = [adapt_tool_definition(tool, self._call_format) for tool in tools]
        return AdaptedChat([_merge_messages(group) for group in groups], adapted_tools, insertions)

    def _add_tools_to_system_message(
        self, messages: list[Message], tools: Sequence[Mapping[str, Any]]
    ) -> list[Message]:
        tool_list = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        example = self._call_format.format_calls([{"name": "NAME", "arguments": {"PARAMETER": "VALUE"}}])
        content = f"You can call these tools:\n{tool_list}\n\nTo call one, reply in exactly this form:\n{example}"
        if messages[0]["role"] == "system":
            content = f"{messages[0]['content']}\n\n{content}"
            messages = messages[1:]
        return [{"role": "system", "content": content}, *messages]

    def _is_rejected_as_empty(self, message: Message) -> bool:
        return _is_assistant_text(message) and not message["content"] and not self._supports_empty_reply()

    def _add_leading_user_message(self, messages: list[Message], *, has_tools: bool) -> list[Message]:
        """Insert an empty user message after the system messages, if the template requires one that is missing."""
        roles = [message["role"] for message in messages]
        first_index = next((index for index, role in enumerate(roles) if role != "system"), len(roles))
        if roles[first_index : first_index + 1] == ["user"]:
            return messages
        is_supported = first_index == len(roles) or self._probe.supports_leading_assistant_message(has_tools=has_tools)
        if "user" not in roles:
            is_supported = is_supported and bool(roles) and self._probe.supports_roles("system", has_tools=has_tools)
        if is_supported:
            return messages
        return [*messages[:first_index], {"role": "user", "content": ""}, *messages[first_index:]]

    def _append_system_message(self, groups: list[list[Message]], message: Message, *, ends_with_user: bool) -> None:
        """Append it as a system message if the template keeps one at this position, and otherwise as a user's text."""
        probe = self._probe
        previous = groups[-1][-1] if groups else None
        if previous is None:  # Mistral Nemo's template writes this message only into a final user message.
            is_supported = probe.supports_roles("system", "user", *([] if ends_with_user else ["assistant"]))
        else:
            is_supported = probe.supports_late_system_message()
        if is_supported:
            self._append_message(groups, message)
        elif previous and previous["role"] == "system":
            groups[-1].append(message)
        elif previous and previous["role"] == "tool" and not probe.keeps_prefix_before_user_message():
            groups[-1].append(previous | {"content": message["content"]})
        else:
            self._append_message(groups, message | {"role": "user"})

    def _append_message(self, groups: list[list[Message]], message: Message) -> None:
        """Start a group, or extend the last one if the template requires roles to alternate."""
        previous = groups[-1][-1] if groups else {"role": None}
        role = message["role"]
        if previous["role"] == "tool" or "tool_calls" in previous:
            if role in ("user", "system") and self._requires_reply_after_calls():
                groups.append([{"role": "assistant", "content": "" if self._supports_empty_reply() else " "}])
        elif previous["role"] == role and not self._supports_repeated_role(role):
            groups[-1].append(message)
            return
        groups.append([message])

    def _adapt_tool_calls(self, message: Message, insertions: PromptInsertions) -> list[Message]:
        """Convert calls to the style that the template renders. If it renders none, write them into the content."""
        call_style = self._probe.call_style
        content = message["content"]
        if call_style is None:
            calls_text = self._call_format.format_calls([call["function"] for call in message["tool_calls"]])
            text_message = {key: value for key, value in message.items() if key != "tool_calls"}
            return [text_message | {"content": content + calls_text}]
        if self._call_format is HARMONY and message.get("reasoning_content"):
            message = message | {"thinking": message["reasoning_content"]}  # The key that gpt-oss's template reads.
        if not content or (self._call_format is not HARMONY and self._probe.renders_content_before_call()):
            return [call_style.convert_message(message)]

        message = message | {"content": ""}
        placeholder = self._insert_call_content(content, insertions)
        if placeholder is None:
            return [{"role": message["role"], "content": content}, call_style.convert_message(message)]
        first_call, *other_calls = message["tool_calls"]
        function = first_call["function"] | {"name": placeholder + first_call["function"]["name"]}
        return [
            call_style.convert_message(message | {"tool_calls": [first_call | {"function": function}, *other_calls]})
        ]

    def _insert_call_content(self, content: str, insertions: PromptInsertions) -> str | None:
        """Put `content` before a call, where the model wrote it. Return a placeholder for the start of the call's name.

        Return None if the format has no content before a call.
        """
        call_format = self._call_format
        if call_format is HARMONY and (headers := call_format.message_headers):
            return insertions.add_insertion(headers.preamble + content + headers.separator, _HARMONY_CALL_ANCHORS)
        markers = [marker for marker in call_format.start_markers if marker in self._probe.render_call()]
        if call_format.is_only_at_start or not markers:
            return None
        # DeepSeek-R1's template writes the start marker only before the first call of a conversation.
        return insertions.add_insertion(content, [markers[0], *call_format.before_first_name.split()[:1]])

    def _supports_result(self, groups: list[list[Message]]) -> bool:
        """Return whether the template renders a tool result after `groups`. Its call may have been truncated away."""
        previous = groups[-1][-1] if groups else {"role": "system"}
        follows_call = previous["role"] == "tool" or "tool_calls" in previous
        previous_role = "call" if follows_call else "assistant"
        return previous["role"] != "system" and self._probe.supports_roles("user", previous_role, "tool")

    def _supports_empty_reply(self) -> bool:
        return self._probe.supports_roles("user", "empty", "user")

    def _requires_reply_after_calls(self) -> bool:
        """Mistral's templates reject a user's message directly after a result, and Gemma 4's leaves its turn open."""
        return self._call_format is GEMMA or not self._probe.supports_roles("user", "call", "tool", "user")

    def _supports_repeated_role(self, role: str) -> bool:
        if role == "assistant" and self._call_format is GEMMA:  # Its template omits the second message's header.
            return False
        # A template that requires alternating roles rejects both.
        return role not in ("user", "assistant") or self._probe.accepts_roles("user", "user")


def _is_assistant_text(message: Message) -> bool:
    return message["role"] == "assistant" and "tool_calls" not in message


def _merge_text_into_calls(messages: list[Message]) -> list[Message]:
    """Merge an assistant's messages into its calls that directly follow them, since the model wrote them as one."""
    merged_messages: list[Message] = []
    for message in messages:
        group = [message]
        while "tool_calls" in message and merged_messages and _is_assistant_text(merged_messages[-1]):
            group.append(merged_messages.pop())
        merged_messages.append(_merge_messages(group[::-1]))
    return merged_messages


def _split_parallel_calls(messages: list[Message]) -> Iterator[Message]:
    """Split parallel calls: keep the first, and move each remaining call to a new message before its result."""
    deferred_calls: dict[str, ToolCall] = {}
    for message in messages:
        calls = message.get("tool_calls", ())
        if message["role"] == "tool" and message["tool_call_id"] in deferred_calls:
            yield {"role": "assistant", "content": "", "tool_calls": [deferred_calls.pop(message["tool_call_id"])]}
        elif len(calls) > 1:
            deferred_calls = {call["id"]: call for call in calls[1:]}
            message = message | {"tool_calls": calls[:1]}
        yield message


def _merge_messages(messages: list[Message]) -> Message:
    """Return the last of `messages`, with the content and the reasoning of all of them."""
    if len(messages) == 1:
        return messages[0]
    merged_message = dict(messages[-1])
    for key in ("content", "reasoning_content"):
        if texts := [str(message[key]) for message in messages if message.get(key)]:
            merged_message[key] = "\n\n".join(texts)
    return merged_message
