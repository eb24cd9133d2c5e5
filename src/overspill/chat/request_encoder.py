"""Turns a chat request, its messages and its parameters, into prompt token ids and an `OutputFormat`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

from overspill.chat.json_schema import Schema
from overspill.chat.messages import read_content
from overspill.chat.output_format import OutputFormat
from overspill.chat.reasoning import ReasoningDelimiters
from overspill.chat.reasoning_effort import make_thinking_variables
from overspill.chat.renderer import ChatRenderer, PromptSection
from overspill.chat.tools import resolve_tool_choice, validate_tools
from overspill.errors import InputError
from overspill.tokenizer.surrogates import replace_surrogates


class ChatRequestParams(Protocol):
    """The fields of `ChatParams` that affect the prompt. It is a protocol because `config` imports `chat`."""

    @property
    def tools(self) -> Sequence[Mapping[str, Any]] | None: ...
    @property
    def tool_choice(self) -> str | Mapping[str, Any]: ...
    @property
    def parallel_tool_calls(self) -> bool: ...
    @property
    def json_schema(self) -> Schema | None: ...
    @property
    def strict_schema(self) -> bool: ...
    @property
    def reasoning_effort(self) -> str | None: ...
    @property
    def chat_template_kwargs(self) -> Mapping[str, Any] | None: ...
    @property
    def continue_final_message(self) -> bool | None: ...


def encode_chat_request(
    renderer: ChatRenderer, messages: Any, params: ChatRequestParams, max_tokens: int
) -> tuple[list[int], OutputFormat]:
    """Return at most `max_tokens` prompt ids, and the output's format. `messages` may be one user message's text."""
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    tool_definitions = validate_tools([] if params.tools is None else params.tools)
    tool_choice = resolve_tool_choice(tool_definitions, params.tool_choice)
    output_format = OutputFormat(
        params.json_schema,
        params.strict_schema,
        tool_call_format=renderer.tool_call_format,
        tools=tool_choice.tools,
        requires_tool_call=tool_choice.requires_call,
        allows_parallel_calls=tool_choice.allows_parallel_calls and params.parallel_tool_calls,
    )
    variables = renderer.effort_translator.build_variables(params.reasoning_effort, params.chat_template_kwargs or {})
    # A deferred tool is callable, but a message describes it.
    rendered_tools = [
        tool for tool in tool_definitions if tool_choice.tools and not tool["function"].get("defer_loading")
    ]
    encode_chat = partial(renderer.encode_chat, max_tokens=max_tokens, tools=rendered_tools, variables=variables)
    if _should_continue(messages, params.continue_final_message):
        return _encode_continuation(renderer, encode_chat, messages, params, output_format)
    return _start_turn(renderer, encode_chat(messages), output_format)


def _start_turn(
    renderer: ChatRenderer, token_ids: list[int], output_format: OutputFormat
) -> tuple[list[int], OutputFormat]:
    """Return `token_ids`, which end with a generation prompt, and the format with the reasoning state that they set."""
    delimiters, starts_in_reasoning = renderer.detect_reasoning(token_ids)
    return token_ids, replace(output_format, reasoning_delimiters=delimiters, starts_in_reasoning=starts_in_reasoning)


def _encode_continuation(
    renderer: ChatRenderer,
    encode_chat: partial[list[int]],
    messages: Sequence[Any],
    params: ChatRequestParams,
    output_format: OutputFormat,
) -> tuple[list[int], OutputFormat]:
    """Encode `messages` so that the prompt ends inside the last one: in its content, or in its unfinished reasoning.

    `encode_chat` is `renderer.encode_chat` with the request's keyword arguments bound.
    """
    *history, final_message = messages
    content = read_content(final_message.get("content") or "", len(messages))
    headers = renderer.tool_call_format.message_headers
    delimiters = headers.reasoning_delimiters if headers else renderer.reasoning_delimiters
    sections = []
    if delimiters and history:
        sections = _split_reasoning(final_message, content, delimiters, padding="" if headers else "\n")
    if not sections:
        if history and not content:
            return _start_turn(renderer, encode_chat(history), output_format)
        return encode_chat(messages, continue_final_message=True), _continue_content(output_format, content)

    # Templates drop or close a message's reasoning, so the message is appended to the generation prompt instead.
    overrides = {**(params.chat_template_kwargs or {}), **make_thinking_variables(is_enabled=True)}
    variables = renderer.effort_translator.build_variables(params.reasoning_effort, overrides)
    _, is_reasoning_open = renderer.detect_reasoning(encode_chat(history, variables=variables))
    if is_reasoning_open:
        sections[0] = PromptSection("", sections[0].text.removeprefix("\n"))
    token_ids = encode_chat(history, variables=variables, suffix=sections)
    if len(sections) > 1:
        return token_ids, _continue_content(output_format, sections[1].text.lstrip())
    return token_ids, _continue_reasoning(output_format, delimiters)


def _should_continue(messages: Any, continue_final_message: bool | None) -> bool:
    """By default, a final assistant message without tool calls is continued."""
    final_message = messages[-1] if isinstance(messages, Sequence) and messages else None
    is_continuable = (
        isinstance(final_message, Mapping)
        and final_message.get("role") == "assistant"
        and not final_message.get("tool_calls")
    )
    if continue_final_message and not is_continuable:
        raise InputError("continue_final_message requires a final message with the role 'assistant' and no tool_calls")
    return is_continuable and continue_final_message is not False


def _split_reasoning(
    message: Mapping[str, Any], content: str, delimiters: ReasoningDelimiters, padding: str
) -> list[PromptSection]:
    """Return a section for the message's reasoning and, if that is finished, one for its content.

    The reasoning is inline at the start of `content`, or in a field of its own, which gets `padding` before it.
    Return [] if there is none.
    """
    if content.lstrip().startswith(delimiters.start):
        reasoning, end_delimiter, content = content.lstrip().removeprefix(delimiters.start).partition(delimiters.end)
        is_finished = bool(end_delimiter)
    else:
        reasoning = message.get("reasoning_content") or message.get("reasoning") or ""
        if not isinstance(reasoning, str):
            raise InputError(f"the final message's reasoning must be a string, not {type(reasoning).__name__}")
        if not reasoning:
            return []
        is_finished = bool(content)
        reasoning = padding + reasoning
    sections = [PromptSection(delimiters.start, reasoning)]
    if is_finished:
        sections.append(PromptSection(delimiters.end, content))
    return sections


def _continue_reasoning(output_format: OutputFormat, delimiters: ReasoningDelimiters | None) -> OutputFormat:
    """Return the format of an output that continues unfinished reasoning."""
    headers = output_format.tool_call_format.message_headers
    prefill = headers.reasoning if headers else ""
    return replace(
        output_format, reasoning_delimiters=delimiters, starts_in_reasoning=True, is_continuation=True, prefill=prefill
    )


def _continue_content(output_format: OutputFormat, content: str) -> OutputFormat:
    """Return the format of an output that continues `content`, which the grammar needs only to resume JSON."""
    is_json = output_format.json_schema is not None and not output_format.requires_tool_call
    prefill = replace_surrogates(content) if is_json else ""
    if headers := output_format.tool_call_format.message_headers:
        header = headers.preamble if output_format.requires_tool_call else headers.answer
        prefill = header + prefill
    return replace(output_format, is_continuation=True, prefill=prefill)
