"""Converts one reply's deltas to typed events about its blocks: reasoning, text and tool calls."""

import io
import json
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from overspill.engine.outputs import OutputDelta, Reply, SampledToken
from overspill.server.generation import Generation

type BlockType = Literal["reasoning", "content", "tool_call"]


@dataclass
class Block:
    index: int
    type: BlockType
    name: str = ""  # Of a tool call, as is `call_id`.
    call_id: str = ""
    is_truncated: bool = False  # The token limit ended the reply in this block.
    buffer: io.StringIO = field(default_factory=io.StringIO)

    @property
    def text(self) -> str:
        """The text so far. A tool call's is the JSON of its arguments."""
        return self.buffer.getvalue()

    def parse_arguments(self) -> dict[str, Any] | None:
        """Return a tool call's arguments, or None if they are incomplete."""
        try:
            arguments = json.loads(self.text)
        except (ValueError, RecursionError):
            return None
        return arguments if isinstance(arguments, dict) else None


class BlockStart(NamedTuple):
    block: Block


class BlockDelta(NamedTuple):
    block: Block
    text: str


class BlockStop(NamedTuple):
    block: Block


class TokenBatch(NamedTuple):
    """The tokens whose text the following `BlockDelta` events have."""

    tokens: list[SampledToken]


class KeepAlive(NamedTuple):
    """There has been no output for a while, as during a long prefill."""


class ReplyEnd(NamedTuple):
    reply: Reply
    blocks: list[Block]
    reasoning_token_count: int


type ReplyEvent = BlockStart | BlockDelta | BlockStop | TokenBatch | KeepAlive | ReplyEnd


async def stream_reply_events(generation: Generation) -> AsyncIterator[ReplyEvent]:
    """Yield the events of a generation with one choice. Blocks do not overlap, and the last event is `ReplyEnd`."""
    assembler = _BlockAssembler(generation.handles[0].tool_call_id_prefix)
    async for outputs in generation.stream_outputs(includes_deltas=True):
        if not outputs:
            yield KeepAlive()
        for _, output in outputs:
            for event in assembler.finish(output) if isinstance(output, Reply) else assembler.add_delta(output):
                yield event


async def wait_for_reply(generation: Generation) -> ReplyEnd:
    async for event in stream_reply_events(generation):
        last_event = event
    assert isinstance(last_event, ReplyEnd)
    return last_event


class _BlockAssembler:
    def __init__(self, tool_call_id_prefix: str) -> None:
        self._tool_call_id_prefix = tool_call_id_prefix
        self._blocks: list[Block] = []
        self._call_count = 0
        self._reasoning_token_count = 0

    def add_delta(self, delta: OutputDelta) -> Iterator[ReplyEvent]:
        if delta.tokens:
            yield TokenBatch([token for _, token in delta.tokens])
        for segment_type, text in delta.segments:
            if segment_type == "name":
                call_id = f"{self._tool_call_id_prefix}{self._call_count}"
                self._call_count += 1
                yield from self._start_block(Block(len(self._blocks), "tool_call", text, call_id))
                continue
            if segment_type != "arguments" and (not self._blocks or self._blocks[-1].type != segment_type):
                yield from self._start_block(Block(len(self._blocks), segment_type))
            self._blocks[-1].buffer.write(text)
            yield BlockDelta(self._blocks[-1], text)
        if self._blocks and self._blocks[-1].type == "reasoning":
            self._reasoning_token_count += len(delta.tokens)

    def finish(self, reply: Reply) -> Iterator[ReplyEvent]:
        if self._blocks:
            block = self._blocks[-1]
            is_complete_call = block.type == "tool_call" and block.parse_arguments() is not None
            block.is_truncated = reply.finish_reason in ("length", "cancelled") and not is_complete_call
            yield BlockStop(block)
        yield ReplyEnd(reply, self._blocks, self._reasoning_token_count)

    def _start_block(self, block: Block) -> Iterator[ReplyEvent]:
        if self._blocks:
            yield BlockStop(self._blocks[-1])
        self._blocks.append(block)
        yield BlockStart(block)
