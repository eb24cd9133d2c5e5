"""Ollama's endpoints: /api/chat, /api/generate, and those that describe the model."""

import hashlib

from fastapi import APIRouter, Request, Response

from overspill.server.generation_service import GenerationService
from overspill.server.json_response import JsonObject, make_json_response, make_lazy_json_response, make_stream_response
from overspill.server.middleware.request_context import get_request_context
from overspill.server.ollama.requests import OllamaChatBody, OllamaGenerateBody
from overspill.server.ollama.responses import OllamaResponseBuilder, encode_line
from overspill.server.request_body import StrictModel

_OLLAMA_VERSION = "0.40.26"  # The release whose API this follows. Clients refuse a version that is too low.
_NEVER = "9999-01-01T00:00:00Z"
_STREAM_MEDIA_TYPE = "application/x-ndjson"


def build_ollama_router(service: GenerationService) -> APIRouter:
    """The docstrings of the endpoints appear in /openapi.json."""
    router = APIRouter(prefix="/api")
    info = service.engine.model_info
    details = {
        "parent_model": "",
        "format": info.file_format,
        "family": info.architecture,
        "families": [info.architecture],
        "parameter_size": "",
        "quantization_level": "",
    }
    capabilities = ["completion", *["tools"] * bool(info.chat_template), *["thinking"] * info.has_reasoning]
    model_entry: JsonObject = {
        "name": service.model_name,
        "model": service.model_name,
        "modified_at": service.start_time.isoformat(),
        "size": info.size_bytes,
        "digest": hashlib.sha256(ascii(service.model_name).encode()).hexdigest(),
        "details": details,
        "capabilities": capabilities,
    }

    async def generate_response(
        body: OllamaChatBody | OllamaGenerateBody, request: Request, *, has_prompt: bool
    ) -> Response:
        is_chat = isinstance(body, OllamaChatBody)
        builder = OllamaResponseBuilder(service, is_chat=is_chat, includes_logprobs=bool(body.logprobs))
        if not has_prompt:
            return Response(encode_line(builder.format_load_response()), media_type="application/json")
        generation = await service.submit_request(body.to_generation_request(), get_request_context(request.scope))
        if body.is_streaming:
            return make_stream_response(builder.stream_lines(generation), _STREAM_MEDIA_TYPE)
        return await make_lazy_json_response(await builder.build_response(generation))

    @router.post("/chat")
    async def create_chat_reply(body: OllamaChatBody, request: Request) -> Response:
        """Generate the next assistant message of a conversation."""
        return await generate_response(body, request, has_prompt=bool(body.messages))

    @router.post("/generate")
    async def create_reply(body: OllamaGenerateBody, request: Request) -> Response:
        """Reply to one prompt, with the chat template unless it is `raw`."""
        return await generate_response(body, request, has_prompt=bool(body.prompt))

    @router.get("/tags")
    async def list_local_models() -> Response:
        """List the one model that this server has loaded."""
        return make_json_response({"models": [model_entry]})

    @router.get("/ps")
    async def list_running_models() -> Response:
        """List the model, with the memory that it uses."""
        stats = service.engine.stats()
        gpu_bytes = stats.get("gpu", {}).get("held_bytes", 0)
        usage = {"size": stats["peak_rss_bytes"] + gpu_bytes, "size_vram": gpu_bytes}
        return make_json_response(
            {"models": [model_entry | usage | {"expires_at": _NEVER, "context_length": service.engine.context}]}
        )

    @router.post("/show")
    async def show_model(body: StrictModel) -> Response:
        """Describe the model, whichever name the body has."""
        model_info = {
            "general.architecture": info.architecture,
            "general.basename": service.model_name,
            f"{info.architecture}.context_length": service.engine.context,
            f"{info.architecture}.vocab_size": info.vocab_size,
        }
        fields = {name: model_entry[name] for name in ("modified_at", "details", "capabilities")}
        return make_json_response(fields | {"model_info": model_info, "template": info.chat_template or ""})

    @router.get("/version")
    async def get_version() -> Response:
        """Return the version of Ollama whose API the server follows."""
        return make_json_response({"version": _OLLAMA_VERSION})

    return router
