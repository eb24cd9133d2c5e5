"""Ollama's request bodies, and their conversion to a `GenerationRequest`."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Required, TypedDict

from pydantic import Field

from overspill.config.validation import UNBOUNDED
from overspill.server.chat_builder import make_part_error
from overspill.server.generation_request import GenerationRequest
from overspill.server.json_response import JsonObject
from overspill.server.request_body import (
    MAX_MESSAGE_COUNT,
    MAX_TOP_LOGPROBS,
    RequestBody,
    check_extra_fields,
    drop_none,
    list_stop_strings,
    make_thinking_params,
)

# The field of `SamplingParams` for each of Ollama's options.
_PARAMS_BY_OPTION = {
    "frequency_penalty": "frequency_penalty",
    "min_p": "min_p",
    "num_predict": "max_tokens",
    "presence_penalty": "presence_penalty",
    "repeat_penalty": "repetition_penalty",
    "seed": "seed",
    "stop": "stop",
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
}
# These configure how Ollama loads a model.
_LOAD_OPTIONS = frozenset({"main_gpu", "num_batch", "num_ctx", "num_gpu", "num_keep", "num_thread", "use_mmap"})
_UNSUPPORTED_OPTIONS: dict[str, tuple[Any, ...]] = {"mirostat": (0,), "typical_p": (1,)}
# A negative number means no limit, or a random seed.
_VALUES_FOR_NEGATIVE = {"max_tokens": UNBOUNDED, "top_k": 0, "seed": None}


class OllamaMessage(TypedDict, total=False):
    role: Required[str]
    content: str | None
    thinking: str | None
    images: list[Any] | None
    tool_calls: list[dict[str, Any]] | None
    tool_name: str | None
    tool_call_id: str | None


class BaseOllamaBody(RequestBody):
    """The fields that /api/chat and /api/generate share."""

    ignored_fields: ClassVar[frozenset[str]] = frozenset({"keep_alive", "runner", "shift", "truncate"})

    stream: bool | None = None
    options: dict[str, Any] | None = None
    format: Literal["", "json"] | dict[str, Any] | None = None
    think: bool | str | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)

    @property
    def is_streaming(self) -> bool:
        return self.stream is not False

    def _build_generation_request(self, prompt: Any, **chat_params: Any) -> GenerationRequest:
        """`prompt` is a list of messages, or raw text."""
        options = drop_none(self.options or {})
        check_extra_fields(options, _LOAD_OPTIONS.union(_PARAMS_BY_OPTION), _UNSUPPORTED_OPTIONS)
        params = {_PARAMS_BY_OPTION[name]: value for name, value in options.items() if name in _PARAMS_BY_OPTION}
        for name, replacement in _VALUES_FOR_NEGATIVE.items():
            if isinstance(params.get(name), int) and params[name] < 0:
                params[name] = replacement
        params |= drop_none(
            {
                "stop": list_stop_strings(options.get("stop")),
                "json_schema": {"type": "object"} if self.format == "json" else self.format or None,
                "strict_schema": False,
                "top_logprobs": self.top_logprobs,
            }
        )
        is_chat = not isinstance(prompt, str)
        if is_chat:
            params |= make_thinking_params(self.think) | drop_none(chat_params)
        return GenerationRequest(
            prompts=[prompt], is_chat=is_chat, sampling_params=params, is_streaming=self.is_streaming
        )


class OllamaChatBody(BaseOllamaBody):
    """The body of POST /api/chat."""

    messages: list[OllamaMessage] | None = Field(None, max_length=MAX_MESSAGE_COUNT)
    tools: list[dict[str, Any]] | None = None

    def to_generation_request(self) -> GenerationRequest:
        return self._build_generation_request(list(map(_convert_message, self.messages or [])), tools=self.tools)


class OllamaGenerateBody(BaseOllamaBody):
    """The body of POST /api/generate."""

    unsupported_fields: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "context": ([],),
        "images": ([],),
        "suffix": ("",),
        "template": ("",),
    }

    prompt: str | None = None
    system: str | None = None
    raw: bool | None = None

    def to_generation_request(self) -> GenerationRequest:
        if self.raw:
            return self._build_generation_request(self.prompt)
        system_messages = [{"role": "system", "content": self.system}] if self.system else []
        return self._build_generation_request([*system_messages, {"role": "user", "content": self.prompt}])


def _convert_message(message: OllamaMessage) -> JsonObject:
    if message.get("images"):
        raise make_part_error("image", "messages")
    return {
        "role": message["role"].lower(),
        "content": message.get("content") or "",
        "reasoning_content": message.get("thinking") or None,
        "tool_calls": message.get("tool_calls"),
        "tool_call_id": message.get("tool_call_id") or None,
        "name": message.get("tool_name") or None,
    }
