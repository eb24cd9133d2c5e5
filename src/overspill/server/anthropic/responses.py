"""Formats a reply as an Anthropic message: one JSON object, or a stream of server-sent events."""

import secrets
from collections.abc import AsyncIterator, Iterator

from overspill.engine.outputs import Reply
from overspill.server.anthropic.errors import format_anthropic_error
from overspill.server.anthropic.requests import MessagesBody
from overspill.server.chat_builder import encode_signature
from overspill.server.generation import Generation
from overspill.server.generation_service import GenerationService
from overspill.server.json_response import JsonObject, encode_named_event
from overspill.server.reply_events import (
    Block,
    BlockDelta,
    BlockStart,
    BlockStop,
    KeepAlive,
    ReplyEnd,
    ReplyEvent,
    stream_reply_events,
    wait_for_reply,
)


class MessageBuilder:
    def __init__(self, service: GenerationService, generation: Generation, body: MessagesBody) -> None:
        self._service = service
        self._generation = generation
        self._omits_thinking = body.omits_thinking
        self._common_fields = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": service.model_name,
        }

    async def build_message(self) -> JsonObject:
        end = await wait_for_reply(self._generation)
        content = [self._format_block(block) for block in end.blocks]
        return {**self._common_fields, "content": content, **self._format_stop(end.reply), "usage": _format_usage(end)}

    async def stream_events(self) -> AsyncIterator[bytes]:
        """The cache hit is unknown at the start, so `message_delta` corrects the usage of `message_start`."""
        usage = {"input_tokens": len(self._generation.handles[0].prompt_token_ids), "output_tokens": 0}
        message: JsonObject = {
            **self._common_fields,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": usage,
        }
        yield encode_named_event({"type": "message_start", "message": message})
        try:
            async for event in stream_reply_events(self._generation):
                if encoded_events := b"".join(map(encode_named_event, self._format_event(event))):
                    yield encoded_events
        except Exception as error:
            yield encode_named_event(format_anthropic_error(self._generation.record_stream_error(error)))

    def _format_event(self, event: ReplyEvent) -> Iterator[JsonObject]:
        match event:
            case BlockStart(block):
                yield {"type": "content_block_start", "index": block.index, "content_block": _format_empty_block(block)}
            case BlockDelta(block, text):
                yield _format_delta_event(block, self._format_delta(block, text))
            case BlockStop(block):
                if block.type == "reasoning":
                    yield _format_delta_event(
                        block, {"type": "signature_delta", "signature": self._make_signature(block)}
                    )
                yield {"type": "content_block_stop", "index": block.index}
            case KeepAlive():
                yield {"type": "ping"}
            case ReplyEnd(reply):
                yield {"type": "message_delta", "delta": self._format_stop(reply), "usage": _format_usage(event)}
                yield {"type": "message_stop"}

    def _format_delta(self, block: Block, text: str) -> JsonObject:
        match block.type:
            case "content":
                return {"type": "text_delta", "text": text}
            case "reasoning":
                return {"type": "thinking_delta", "thinking": "" if self._omits_thinking else text}
            case "tool_call":
                return {"type": "input_json_delta", "partial_json": text}

    def _format_block(self, block: Block) -> JsonObject:
        match block.type:
            case "content":
                fields: JsonObject = {"text": block.text}
            case "reasoning":
                fields = {
                    "thinking": "" if self._omits_thinking else block.text,
                    "signature": self._make_signature(block),
                }
            case "tool_call":
                fields = {"input": block.parse_arguments() or {}}
        return _format_empty_block(block) | fields

    def _make_signature(self, block: Block) -> str:
        """The signature carries omitted reasoning to the next turn."""
        return encode_signature(block.text if self._omits_thinking else "")

    def _format_stop(self, reply: Reply) -> JsonObject:
        if reply.finish_reason == "tool_calls":
            stop_reason = "tool_use"
        elif reply.finish_reason == "stop":
            stop_reason = "stop_sequence" if reply.stop_string else "end_turn"
        elif reply.prompt_tokens + len(reply.token_ids) >= self._service.engine.context:
            stop_reason = "model_context_window_exceeded"
        else:
            stop_reason = "max_tokens"
        return {
            "stop_reason": stop_reason,
            "stop_sequence": reply.stop_string if stop_reason == "stop_sequence" else None,
        }


def _format_empty_block(block: Block) -> JsonObject:
    match block.type:
        case "content":
            return {"type": "text", "text": ""}
        case "reasoning":
            return {"type": "thinking", "thinking": "", "signature": ""}
        case "tool_call":
            return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": {}}


def _format_delta_event(block: Block, delta: JsonObject) -> JsonObject:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _format_usage(end: ReplyEnd) -> JsonObject:
    """`input_tokens` excludes the cached ones, unlike OpenAI's count."""
    reply = end.reply
    return {
        "input_tokens": reply.prompt_tokens - reply.cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": reply.cached_tokens,
        "output_tokens": len(reply.token_ids),
    }
