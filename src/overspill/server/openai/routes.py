"""The OpenAI endpoints: /v1/chat/completions, /v1/completions and /v1/models."""

from typing import Any

from fastapi import APIRouter, Request, Response

from overspill.server.errors import ApiError
from overspill.server.generation_service import GenerationService
from overspill.server.json_response import make_lazy_json_response, make_stream_response
from overspill.server.middleware.request_context import get_request_context
from overspill.server.openai.chat_responses import ChatResponseBuilder
from overspill.server.openai.completion_responses import CompletionResponseBuilder
from overspill.server.openai.requests import ChatCompletionBody, CompletionBody
from overspill.server.openai.responses import ResponseBuilder


def build_openai_router(service: GenerationService) -> APIRouter:
    """The docstrings of the endpoints appear in /openapi.json."""
    router = APIRouter(prefix="/v1")

    @router.post("/chat/completions")
    async def create_chat_completion(body: ChatCompletionBody, request: Request) -> Response:
        """Generate the next assistant message of a conversation."""
        generation = await service.submit_request(body.to_generation_request(), get_request_context(request.scope))
        return await _make_response(ChatResponseBuilder(service, generation, body), is_streaming=bool(body.stream))

    @router.post("/completions")
    async def create_completion(body: CompletionBody, request: Request) -> Response:
        """Continue one or more prompts, without a chat template."""
        context = get_request_context(request.scope)
        generation = await service.submit_request(body.to_generation_request(), context)
        echoed_prompts = [
            prompt if isinstance(prompt, str) else await service.decode_prompt(prompt, context)
            for prompt in (body.list_prompts() if body.echo else ())
        ]
        builder = CompletionResponseBuilder(service, generation, body, echoed_prompts)
        if body.stream and body.scores_prompt:
            return make_stream_response(builder.stream_full_response())
        return await _make_response(builder, is_streaming=bool(body.stream))

    @router.get("/models")
    async def list_models() -> dict[str, Any]:
        """List the one model that this server has loaded."""
        name = service.model_name
        return {"object": "list", "data": [await get_model(name)], "has_more": False, "first_id": name, "last_id": name}

    @router.get("/models/{name:path}")
    async def get_model(name: str) -> dict[str, Any]:
        """Describe the model, including its context length."""
        if name != service.model_name:
            raise ApiError(404, f"this server has only the model {service.model_name}", code="model_not_found")
        context_length = service.engine.context
        return {
            "id": name,
            "object": "model",
            "created": int(service.start_time.timestamp()),
            "owned_by": "overspill",
            "context_length": context_length,
            "max_model_len": context_length,  # vLLM's name.
            # Anthropic's API has the same path, and these fields.
            "type": "model",
            "display_name": name,
            "created_at": service.start_time.isoformat(),
            "lifecycle": "active",
            "max_input_tokens": context_length - 1,
        }

    return router


async def _make_response(builder: ResponseBuilder, *, is_streaming: bool) -> Response:
    if is_streaming:
        return make_stream_response(builder.stream_events())
    return await make_lazy_json_response(await builder.build_full_response())
