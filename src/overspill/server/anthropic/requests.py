"""The body of Anthropic's Messages API, and its conversion to a `GenerationRequest`."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from pydantic import Field

from overspill.server.anthropic.conversation import AnthropicMessage, AnthropicTool, ContentBlock, Conversation
from overspill.server.errors import ApiError
from overspill.server.generation_request import GenerationRequest
from overspill.server.request_body import (
    MAX_MESSAGE_COUNT,
    RequestBody,
    StrictModel,
    drop_none,
    list_stop_strings,
    make_thinking_params,
)


class Thinking(StrictModel):
    type: str  # Any type but "disabled" enables it. `budget_tokens` is ignored.
    display: str | None = None


class JsonOutputFormat(StrictModel):
    schema_: dict[str, Any] = Field(alias="schema")


class OutputConfig(StrictModel):
    effort: str | None = None
    format: JsonOutputFormat | None = None


class AnthropicToolChoice(StrictModel):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    def get_params(self) -> dict[str, Any]:
        choice: Any = "required" if self.type == "any" else self.type
        if self.type == "tool":
            if self.name is None:
                raise ApiError(400, "tool_choice has the type tool, but no name", parameter="tool_choice")
            choice = {"type": "function", "function": {"name": self.name}}
        return {"tool_choice": choice, "parallel_tool_calls": not self.disable_parallel_tool_use}


class MessagesBody(RequestBody):
    """The body of POST /v1/messages and of POST /v1/messages/count_tokens."""

    ignored_fields: ClassVar[frozenset[str]] = frozenset(
        {"cache_control", "context_management", "diagnostics", "inference_geo", "metadata", "service_tier", "speed"}
    )
    unsupported_fields: ClassVar[Mapping[str, tuple[Any, ...]]] = {"container": (), "mcp_servers": ([],)}

    messages: list[AnthropicMessage] = Field(min_length=1, max_length=MAX_MESSAGE_COUNT)
    system: str | list[ContentBlock] | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    stop_sequences: list[str] | None = None
    stream: bool | None = None
    tools: list[AnthropicTool] | None = None
    tool_choice: AnthropicToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: JsonOutputFormat | None = None  # The beta's name for `output_config.format`.

    @property
    def omits_thinking(self) -> bool:
        return self.thinking is not None and self.thinking.display == "omitted"

    def to_generation_request(self) -> GenerationRequest:
        conversation = Conversation(self.system, self.messages, self.tools or [])
        output_config = self.output_config or OutputConfig()
        output_format = output_config.format or self.output_format
        params = drop_none(
            {
                "max_tokens": self.max_tokens,
                "temperature": self.temperature,
                "top_k": self.top_k,
                "top_p": self.top_p,
                "stop": list_stop_strings(self.stop_sequences),
                "tools": conversation.tools,
                "json_schema": output_format.schema_ if output_format else None,
                "strict_schema": False,
            }
        )
        if self.tool_choice:
            params |= self.tool_choice.get_params()
        is_thinking = None if self.thinking is None else self.thinking.type != "disabled"
        params |= make_thinking_params(False if is_thinking is False else output_config.effort or is_thinking)
        return GenerationRequest(
            prompts=[conversation.messages],
            is_chat=True,
            sampling_params=params,
            # Programs that do not ask for reasoning expect text first.
            fallback_params={} if is_thinking else make_thinking_params(False),
            is_streaming=bool(self.stream),
            discards_output=self.max_tokens == 0,  # It only fills the cache.
        )
