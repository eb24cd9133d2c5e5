"""Formats the responses of /v1/chat/completions."""

from typing import override

from overspill.engine.outputs import OutputDelta, Reply
from overspill.server.generation import Generation
from overspill.server.generation_service import GenerationService
from overspill.server.json_response import JsonObject
from overspill.server.openai.requests import ChatCompletionBody
from overspill.server.openai.responses import ArrayFactory, ResponseBuilder, TokenIteratorFactory


class ChatResponseBuilder(ResponseBuilder):
    """Builds the response of /v1/chat/completions."""

    id_prefix = "chatcmpl-"
    response_object_type = "chat.completion"
    chunk_object_type = "chat.completion.chunk"

    def __init__(self, service: GenerationService, generation: Generation, body: ChatCompletionBody) -> None:
        super().__init__(service, generation, body, includes_logprobs=bool(body.logprobs))
        self._tool_call_counts = [0] * len(self._handles)  # The calls that each choice has started in the stream.

    @override
    def _format_reply(self, choice_index: int, reply: Reply) -> JsonObject:
        message: JsonObject = {"role": "assistant", "content": reply.content, **_format_reasoning(reply.reasoning)}
        if reply.tool_calls:
            message["content"] = reply.content or None
            message["tool_calls"] = reply.tool_calls
        return {"message": message}

    @override
    def _format_stream_start(self, choice_index: int) -> JsonObject:
        return {"delta": {"role": "assistant", "content": ""}}

    @override
    def _format_delta(self, choice_index: int, delta: OutputDelta) -> JsonObject:
        content = ""
        reasoning = ""
        tool_calls: list[JsonObject] = []
        for segment_type, text in delta.segments:
            match segment_type:
                case "content":
                    content += text
                case "reasoning":
                    reasoning += text
                case "name":
                    tool_calls.append(self._start_tool_call(choice_index, function_name=text))
                case "arguments":
                    if not tool_calls:  # The call started in an earlier delta.
                        call_index = self._tool_call_counts[choice_index] - 1
                        tool_calls.append({"index": call_index, "function": {"arguments": ""}})
                    tool_calls[-1]["function"]["arguments"] += text
        fields = {"content": content, "tool_calls": tool_calls, **_format_reasoning(reasoning)}
        return {"delta": {name: value for name, value in fields.items() if value}}

    @override
    def _format_logprobs(self, iterate_tokens: TokenIteratorFactory, make_array: ArrayFactory) -> JsonObject:
        return {
            "content": make_array(self._service.token_formatter.format_logprobs(token) for _, token in iterate_tokens())
        }

    @override
    def _format_prompt_ids(self) -> JsonObject:
        return {"prompt_token_ids": self._handles[0].prompt_token_ids} if self._returns_token_ids else {}

    def _start_tool_call(self, choice_index: int, function_name: str) -> JsonObject:
        call_index = self._tool_call_counts[choice_index]
        self._tool_call_counts[choice_index] += 1
        return {
            "index": call_index,
            "id": f"{self._handles[choice_index].tool_call_id_prefix}{call_index}",
            "type": "function",
            "function": {"name": function_name, "arguments": ""},
        }


def _format_reasoning(reasoning: str) -> JsonObject:
    """Return the reasoning under both field names that clients read, or no fields if it is empty."""
    return {"reasoning_content": reasoning, "reasoning": reasoning} if reasoning else {}
