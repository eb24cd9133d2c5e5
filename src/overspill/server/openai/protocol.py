"""Connects the OpenAI routes, credentials and error format to the server."""

from typing import override

from fastapi import APIRouter

from overspill.server.api_protocol import ApiProtocol
from overspill.server.errors import ApiError
from overspill.server.generation_service import GenerationService
from overspill.server.json_response import JsonObject
from overspill.server.openai.errors import format_openai_error
from overspill.server.openai.routes import build_openai_router
from overspill.server.openai_responses.routes import build_responses_router


class OpenAiProtocol(ApiProtocol):
    path_prefixes = ("/v1/",)

    @override
    def build_router(self, service: GenerationService) -> APIRouter:
        router = build_openai_router(service)
        router.include_router(build_responses_router(service))
        return router

    @override
    def format_error(self, error: ApiError) -> JsonObject:
        return format_openai_error(error)
