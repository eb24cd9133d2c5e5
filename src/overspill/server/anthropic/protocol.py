"""Connects Anthropic's routes, credentials and error format to the server."""

from typing import override

from fastapi import APIRouter
from starlette.datastructures import Headers
from starlette.types import Scope

from overspill.server.anthropic.errors import format_anthropic_error
from overspill.server.anthropic.routes import build_anthropic_router
from overspill.server.api_protocol import ApiProtocol, get_bearer_token
from overspill.server.errors import ApiError
from overspill.server.generation_service import GenerationService
from overspill.server.json_response import JsonObject


class AnthropicProtocol(ApiProtocol):
    path_prefixes = ("/v1/messages",)
    api_key_usage = "x-api-key: KEY"

    @override
    def build_router(self, service: GenerationService) -> APIRouter:
        return build_anthropic_router(service)

    @override
    def matches_request(self, scope: Scope) -> bool:
        """The header identifies a request for /v1/models, which OpenAI's API has too."""
        return super().matches_request(scope) or "anthropic-version" in Headers(scope=scope)

    @override
    def get_api_key(self, headers: Headers) -> str | None:
        """Claude Code sends ANTHROPIC_AUTH_TOKEN as a bearer token, possibly beside a key for another server."""
        return get_bearer_token(headers) or headers.get("x-api-key")

    @override
    def format_error(self, error: ApiError) -> JsonObject:
        return format_anthropic_error(error)
