"""The endpoints of the Responses API: /v1/responses and /v1/responses/input_tokens."""

from fastapi import APIRouter, Request, Response

from overspill.server.generation_service import GenerationService
from overspill.server.json_response import make_json_response, make_stream_response
from overspill.server.middleware.request_context import get_request_context
from overspill.server.openai_responses.requests import ResponsesBody
from overspill.server.openai_responses.responses import ResponseObjectBuilder


def build_responses_router(service: GenerationService) -> APIRouter:
    """The docstrings of the endpoints appear in /openapi.json."""
    router = APIRouter(prefix="/responses")

    @router.post("")
    async def create_response(body: ResponsesBody, request: Request) -> Response:
        """Generate the next items of a conversation. Nothing is stored, so `input` must have the whole history."""
        context = get_request_context(request.scope)
        await service.reserve_memory(body.estimate_repeated_bytes(), "the fields that its response repeats", context)
        generation = await service.submit_request(body.to_generation_request(), context)
        builder = ResponseObjectBuilder(service.model_name, generation, body)
        if body.stream:
            return make_stream_response(builder.stream_events())
        return make_json_response(await builder.build_response())

    @router.post("/input_tokens")
    async def count_input_tokens(body: ResponsesBody, request: Request) -> Response:
        """Count the tokens of a conversation's prompt, which may be longer than the context."""
        token_ids = await service.encode_prompt(body.to_generation_request(), get_request_context(request.scope))
        return make_json_response({"object": "response.input_tokens", "input_tokens": len(token_ids)})

    return router
