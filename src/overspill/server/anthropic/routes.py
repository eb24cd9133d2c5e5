"""Anthropic's endpoints: /v1/messages and /v1/messages/count_tokens."""

from fastapi import APIRouter, Request, Response

from overspill.server.anthropic.requests import MessagesBody
from overspill.server.anthropic.responses import MessageBuilder
from overspill.server.generation_service import GenerationService
from overspill.server.json_response import make_json_response, make_stream_response
from overspill.server.middleware.request_context import get_request_context


def build_anthropic_router(service: GenerationService) -> APIRouter:
    """The docstrings of the endpoints appear in /openapi.json."""
    router = APIRouter(prefix="/v1/messages")

    @router.post("")
    async def create_message(body: MessagesBody, request: Request) -> Response:
        """Generate the next assistant message of a conversation."""
        generation = await service.submit_request(body.to_generation_request(), get_request_context(request.scope))
        builder = MessageBuilder(service, generation, body)
        if body.stream:
            return make_stream_response(builder.stream_events())
        return make_json_response(await builder.build_message())

    @router.post("/count_tokens")
    async def count_tokens(body: MessagesBody, request: Request) -> Response:
        """Count the tokens of a conversation's prompt, which may be longer than the context."""
        token_ids = await service.encode_prompt(body.to_generation_request(), get_request_context(request.scope))
        return make_json_response({"input_tokens": len(token_ids)})

    return router
