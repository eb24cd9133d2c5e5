"""Connects Ollama's routes and error format to the server."""

from typing import override

from fastapi import APIRouter

from overspill.server.api_protocol import ApiProtocol
from overspill.server.errors import ApiError
from overspill.server.generation_service import GenerationService
from overspill.server.json_response import JsonObject
from overspill.server.ollama.responses import format_ollama_error
from overspill.server.ollama.routes import build_ollama_router


class OllamaProtocol(ApiProtocol):
    path_prefixes = ("/api/",)

    @override
    def build_router(self, service: GenerationService) -> APIRouter:
        return build_ollama_router(service)

    @override
    def format_error(self, error: ApiError) -> JsonObject:
        return format_ollama_error(error)
