"""Formats a reply as Ollama does: one JSON object, or a stream with one on each line."""

import time
from collections.abc import AsyncIterator, Iterable
from datetime import UTC, datetime

from overspill.engine.outputs import SampledToken
from overspill.server.errors import ApiError, ContextLengthError
from overspill.server.generation import Generation
from overspill.server.generation_service import GenerationService
from overspill.server.json_response import JsonObject, encode_json
from overspill.server.reply_events import (
    Block,
    BlockDelta,
    BlockStop,
    KeepAlive,
    ReplyEnd,
    TokenBatch,
    stream_reply_events,
    wait_for_reply,
)

_NANOSECONDS_PER_SECOND = 1_000_000_000


def format_ollama_error(error: ApiError) -> JsonObject:
    """Return the body of an error response, which is also the last line of a stream that fails."""
    if isinstance(error, ContextLengthError):  # Ollama's own wording comes first.
        return {"error": f"the input length exceeds the context length. {error.message}"}
    return {"error": error.message}


class OllamaResponseBuilder:
    def __init__(self, service: GenerationService, *, is_chat: bool, includes_logprobs: bool) -> None:
        self._service = service
        self._is_chat = is_chat
        self._includes_logprobs = includes_logprobs
        self._start_time_ns = time.perf_counter_ns()

    def format_load_response(self) -> JsonObject:
        """A request without a prompt asks Ollama to load the model."""
        return self._format_chunk() | {"done": True, "done_reason": "load"}

    async def build_response(self, generation: Generation) -> JsonObject:
        """Return a body for `make_lazy_json_response`."""
        end = await wait_for_reply(generation)
        response = self._format_chunk(end.reply.content, end.reply.reasoning, _format_calls(end.blocks))
        if self._includes_logprobs:
            tokens = generation.handles[0].output.iterate_visible_tokens()
            response["logprobs"] = (self._service.token_formatter.format_logprobs(token) for _, token in tokens)
        return response | self._format_end(generation)

    async def stream_lines(self, generation: Generation) -> AsyncIterator[bytes]:
        """A tool call is sent once it is complete."""
        tokens: list[SampledToken] = []  # Those since the last line.
        call_count = 0
        try:
            async for event in stream_reply_events(generation):
                match event:
                    case BlockDelta(Block(type="content"), text):
                        chunk = self._format_chunk(content=text)
                    case BlockDelta(Block(type="reasoning"), text):
                        chunk = self._format_chunk(thinking=text)
                    case BlockDelta() | KeepAlive():  # It keeps the connection alive during a long call or prefill.
                        chunk = self._format_chunk()
                    case BlockStop(Block(type="tool_call") as block):
                        chunk = self._format_chunk(calls=_format_calls([block], first_index=call_count))
                        call_count += 1
                    case ReplyEnd():
                        chunk = self._format_chunk() | self._format_end(generation)
                    case TokenBatch() if self._includes_logprobs:
                        tokens += event.tokens
                        continue
                    case _:
                        continue
                if tokens:
                    chunk["logprobs"] = list(map(self._service.token_formatter.format_logprobs, tokens))
                    tokens = []
                yield encode_line(chunk)
        except Exception as error:
            yield encode_line(format_ollama_error(generation.record_stream_error(error)))

    def _format_chunk(self, content: str = "", thinking: str = "", calls: list[JsonObject] | None = None) -> JsonObject:
        optional_fields = {name: value for name, value in (("thinking", thinking), ("tool_calls", calls)) if value}
        chunk = {"model": self._service.model_name, "created_at": datetime.now(UTC).isoformat(), "done": False}
        if self._is_chat:
            return chunk | {"message": {"role": "assistant", "content": content, **optional_fields}}
        return chunk | {"response": content, **optional_fields}

    def _format_end(self, generation: Generation) -> JsonObject:
        usage = generation.usage
        # Clients divide eval_count by eval_duration, and the first token is part of the prefill.
        decode_s = usage.output_tokens / usage.decode_tok_s if usage.decode_tok_s else 0
        return {
            "done": True,
            "done_reason": "length" if usage.finish_reason == "length" else "stop",
            "total_duration": time.perf_counter_ns() - self._start_time_ns,
            "load_duration": 0,
            "prompt_eval_count": usage.prompt_tokens,
            "prompt_eval_cached_count": usage.cached_tokens,
            "prompt_eval_duration": round(usage.prefill_s * _NANOSECONDS_PER_SECOND),
            "eval_count": usage.output_tokens,
            "eval_duration": max(round(decode_s * _NANOSECONDS_PER_SECOND), 1),
        }


def encode_line(value: JsonObject) -> bytes:
    return encode_json(value).encode() + b"\n"


def _format_calls(blocks: Iterable[Block], first_index: int = 0) -> list[JsonObject]:
    """A truncated call is left out, because the API has no form for incomplete arguments."""
    calls: list[JsonObject] = []
    for block in blocks:
        if block.type == "tool_call" and (arguments := block.parse_arguments()) is not None:
            function = {"index": first_index + len(calls), "name": block.name, "arguments": arguments}
            calls.append({"id": block.call_id, "function": function})
    return calls
