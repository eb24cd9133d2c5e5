"""Formats a reply as a response object of the Responses API, or as its stream of server-sent events."""

import itertools
import secrets
import time
from collections.abc import AsyncIterator, Iterable, Iterator

from overspill.server.chat_builder import encode_signature
from overspill.server.generation import Generation
from overspill.server.json_response import JsonObject, encode_named_event
from overspill.server.openai_responses.requests import ResponsesBody
from overspill.server.openai_responses.tools import CUSTOM_INPUT_NAME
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

_ITEM_ID_PREFIXES = {"content": "msg", "reasoning": "rs", "tool_call": "fc"}
_TEXT_PART_TYPES = {"content": "output_text", "reasoning": "reasoning_text"}


class ResponseObjectBuilder:
    """Each block of the reply is one output item."""

    def __init__(self, model_name: str, generation: Generation, body: ResponsesBody) -> None:
        self._generation = generation
        self._tool_origins = body.flat_tools.origins
        self._includes_encrypted_reasoning = "reasoning.encrypted_content" in (body.include or ())
        self._id = secrets.token_hex(16)
        self._sequence_numbers = itertools.count()
        self._initial_response = {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model_name,
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "metadata": body.metadata or {},
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "store": False,
            "temperature": body.temperature,
            "top_p": body.top_p,
            "tool_choice": body.tool_choice or "auto",
            "tools": body.tools or [],
        }

    async def build_response(self) -> JsonObject:
        return self._format_response(await wait_for_reply(self._generation))

    async def stream_events(self) -> AsyncIterator[bytes]:
        for event_type in ("response.created", "response.in_progress"):
            yield self._encode_events([{"type": event_type, "response": self._initial_response}])
        try:
            async for event in stream_reply_events(self._generation):
                if encoded_events := self._encode_events(self._format_event(event)):
                    yield encoded_events
        except Exception as error:
            api_error = self._generation.record_stream_error(error)
            details = {"code": api_error.code or "server_error", "message": api_error.message}
            response = self._initial_response | {"status": "failed", "error": details}
            yield self._encode_events([{"type": "response.failed", "response": response}])

    def _encode_events(self, events: Iterable[JsonObject]) -> bytes:
        return b"".join(
            encode_named_event(event | {"sequence_number": next(self._sequence_numbers)}) for event in events
        )

    def _format_event(self, event: ReplyEvent) -> Iterator[JsonObject]:
        match event:
            case BlockStart(block):
                item = self._format_item(block) | {"status": "in_progress"}
                if block.type != "tool_call":
                    item["content"] = []
                yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
                if block.type != "tool_call":
                    yield self._format_part_event(block, "content_part.added", part=_format_part(block))
            case BlockDelta(block, text):
                if block.type != "tool_call":
                    yield self._format_part_event(
                        block, f"{_TEXT_PART_TYPES[block.type]}.delta", delta=text, logprobs=[]
                    )
                elif not self._tool_origins[block.name].is_custom:
                    yield self._format_item_event(block, "function_call_arguments.delta", delta=text)
            case BlockStop(block):
                item = self._format_item(block)
                yield from self._format_content_end(block, item)
                # Codex would run a truncated call if its item were done.
                if block.type != "tool_call" or item["status"] == "completed":
                    yield {"type": "response.output_item.done", "output_index": block.index, "item": item}
            case KeepAlive():  # Codex's idle timeout ignores comments.
                yield {"type": "response.in_progress", "response": self._initial_response}
            case ReplyEnd():
                response = self._format_response(event)
                yield {"type": f"response.{response['status']}", "response": response}

    def _format_content_end(self, block: Block, item: JsonObject) -> Iterator[JsonObject]:
        if block.type != "tool_call":
            yield self._format_part_event(block, f"{_TEXT_PART_TYPES[block.type]}.done", text=block.text, logprobs=[])
            yield self._format_part_event(block, "content_part.done", part=item["content"][0])
        elif item["status"] != "completed":
            return
        elif item["type"] == "custom_tool_call":
            yield self._format_item_event(block, "custom_tool_call_input.delta", delta=item["input"])
            yield self._format_item_event(block, "custom_tool_call_input.done", input=item["input"])
        else:
            yield self._format_item_event(
                block, "function_call_arguments.done", name=item["name"], arguments=block.text
            )

    def _format_item_event(self, block: Block, event_type: str, **fields: object) -> JsonObject:
        return {
            "type": f"response.{event_type}",
            "item_id": self._get_item_id(block),
            "output_index": block.index,
            **fields,
        }

    def _format_part_event(self, block: Block, event_type: str, **fields: object) -> JsonObject:
        return self._format_item_event(block, event_type, content_index=0, **fields)

    def _get_item_id(self, block: Block) -> str:
        return f"{_ITEM_ID_PREFIXES[block.type]}_{self._id}{block.index}"

    def _format_item(self, block: Block) -> JsonObject:
        item: JsonObject = {
            "id": self._get_item_id(block),
            "status": "incomplete" if block.is_truncated else "completed",
        }
        match block.type:
            case "content":
                return item | {"type": "message", "role": "assistant", "content": [_format_part(block)]}
            case "reasoning":
                signature = encode_signature(block.text) if self._includes_encrypted_reasoning else None
                content = [_format_part(block)]
                return item | {"type": "reasoning", "summary": [], "content": content, "encrypted_content": signature}
            case "tool_call":
                return item | self._format_call(block)

    def _format_call(self, block: Block) -> JsonObject:
        origin = self._tool_origins[block.name]
        fields = {"call_id": block.call_id, "name": origin.name}
        if origin.namespace:
            fields["namespace"] = origin.namespace
        if origin.is_custom:
            text = (block.parse_arguments() or {}).get(CUSTOM_INPUT_NAME, "")
            return fields | {"type": "custom_tool_call", "input": str(text)}
        return fields | {"type": "function_call", "arguments": block.text}

    def _format_response(self, end: ReplyEnd) -> JsonObject:
        reply = end.reply
        is_complete = reply.finish_reason in ("stop", "tool_calls")
        return self._initial_response | {
            "status": "completed" if is_complete else "incomplete",
            "incomplete_details": None if is_complete else {"reason": "max_output_tokens"},
            "output": [self._format_item(block) for block in end.blocks],
            "usage": {
                "input_tokens": reply.prompt_tokens,
                "input_tokens_details": {"cached_tokens": reply.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": len(reply.token_ids),
                "output_tokens_details": {"reasoning_tokens": end.reasoning_token_count},
                "total_tokens": reply.prompt_tokens + len(reply.token_ids),
            },
        }


def _format_part(block: Block) -> JsonObject:
    part: JsonObject = {"type": _TEXT_PART_TYPES[block.type], "text": block.text}
    return part | {"annotations": [], "logprobs": []} if block.type == "content" else part
