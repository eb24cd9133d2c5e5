"""The body of the Responses API, and its conversion to a `GenerationRequest`."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar, Literal

from pydantic import Field

from overspill.engine.request_sizes import measure_json
from overspill.server.chat_builder import add_verbosity_instruction
from overspill.server.errors import ApiError
from overspill.server.generation_request import GenerationRequest
from overspill.server.openai_responses.items import Item, convert_items
from overspill.server.openai_responses.tools import FlatTools, ResponsesTool
from overspill.server.request_body import MAX_MESSAGE_COUNT, RequestBody, StrictModel, drop_none, make_unsupported_error

_ESCAPED_BYTES_PER_CHAR = 6
_STATELESS_REMEDY = "this server stores no responses, so send the whole conversation in input"


class Reasoning(StrictModel):
    effort: str | None = None


class TextFormat(StrictModel):
    type: Literal["text", "json_object", "json_schema"]
    schema_: dict[str, Any] = Field({"type": "object"}, alias="schema")
    strict: bool | None = None


class TextOptions(StrictModel):
    format: TextFormat | None = None
    verbosity: Literal["low", "medium", "high"] | None = None


class ResponsesBody(RequestBody):
    """The body of POST /v1/responses."""

    ignored_fields: ClassVar[frozenset[str]] = frozenset(
        {
            "client_metadata",
            "max_tool_calls",
            "prompt_cache_key",
            "prompt_cache_options",
            "prompt_cache_retention",
            "safety_identifier",
            "service_tier",
            "store",
            "stream_options",
            "truncation",
            "user",
        }
    )
    unsupported_fields: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "background": (False,),
        "prompt": (),
        "top_logprobs": (0,),
    }

    input: str | list[Item]
    instructions: str | None = None
    max_output_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    stream: bool | None = None
    tools: list[ResponsesTool] | None = None
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    reasoning: Reasoning | None = None
    text: TextOptions | None = None
    include: list[str] | None = None
    metadata: dict[str, str] | None = None
    previous_response_id: str | None = None
    conversation: Any = None
    # As in chat completions.
    top_k: int | None = None
    seed: int | None = None
    logit_bias: dict[str, float] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    priority: int | None = None
    cache_salt: str | None = None

    @cached_property
    def flat_tools(self) -> FlatTools:
        added_tools = [item.get("tools") or [] for item in self._list_items() if item.get("type") == "additional_tools"]
        return FlatTools(tool for tools in (self.tools or [], *added_tools) for tool in tools)

    def estimate_repeated_bytes(self) -> int:
        """Return the peak memory of the fields that a response repeats, in three encoded copies."""
        size = measure_json([self.instructions, self.tools, self.tool_choice, self.metadata])
        return 3 * (_ESCAPED_BYTES_PER_CHAR * size.rendered_chars + size.string_bytes)

    def to_generation_request(self) -> GenerationRequest:
        for name in ("previous_response_id", "conversation"):
            if getattr(self, name):
                raise make_unsupported_error(name, _STATELESS_REMEDY)
        if "message.output_text.logprobs" in (self.include or ()):
            raise make_unsupported_error("include", "for log-probabilities, use /v1/chat/completions")
        items = self._list_items()
        if len(items) > MAX_MESSAGE_COUNT:
            raise ApiError(
                400, f"input is limited to {MAX_MESSAGE_COUNT} items, but has {len(items)}", parameter="input"
            )
        text = self.text or TextOptions()
        params = {
            "max_tokens": self.max_output_tokens,
            "temperature": self.temperature,
            "top_k": self.top_k,
            "top_p": self.top_p,
            "seed": self.seed,
            "logit_bias": self.logit_bias,
            "priority": self.priority,
            "tools": self.flat_tools.functions,
            "tool_choice": self.flat_tools.convert_choice(self.tool_choice or "auto"),
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning_effort": self.reasoning.effort if self.reasoning else None,
            "chat_template_kwargs": self.chat_template_kwargs,
            "continue_final_message": False,
        }
        if text.format and text.format.type != "text":
            params |= {"json_schema": text.format.schema_, "strict_schema": bool(text.format.strict)}
        return GenerationRequest(
            prompts=[add_verbosity_instruction(convert_items(self.instructions, items), text.verbosity)],
            is_chat=True,
            sampling_params=drop_none(params),
            is_streaming=bool(self.stream),
            cache_salt=self.cache_salt,
        )

    def _list_items(self) -> list[Item]:
        return [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
