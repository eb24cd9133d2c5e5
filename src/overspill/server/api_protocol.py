"""The interface that each API protocol implements, such as OpenAI's."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from fastapi import APIRouter
from starlette.datastructures import Headers
from starlette.types import Scope

from overspill.server.errors import ApiError
from overspill.server.generation_service import GenerationService
from overspill.server.json_response import JsonObject


class ApiProtocol(ABC):
    """The parts of the server that depend on an API's wire format: routes, credentials and error bodies.

    To add a protocol, implement this class and add an instance to `API_PROTOCOLS` in `overspill.server.app`.
    """

    path_prefixes: tuple[str, ...]
    """The middleware uses this protocol for each request whose path starts with one of these."""

    api_key_usage = "Authorization: Bearer KEY"
    """The header that carries the API key, as the 401 message shows it."""

    @abstractmethod
    def build_router(self, service: GenerationService) -> APIRouter:
        """Return the endpoints. They convert bodies to `GenerationRequest`s, and format the outputs of `service`."""

    def matches_request(self, scope: Scope) -> bool:
        return bool(scope["path"].startswith(self.path_prefixes))

    def get_api_key(self, headers: Headers) -> str | None:
        """Return the API key that the client sent, or None if there is none. The caller verifies it."""
        return get_bearer_token(headers)

    @abstractmethod
    def format_error(self, error: ApiError) -> JsonObject:
        """Return the body of the error response."""


def select_protocol(protocols: Sequence[ApiProtocol], scope: Scope) -> ApiProtocol:
    """Return the first protocol that matches a request. The last protocol is the default, as for /metrics."""
    return next((protocol for protocol in protocols if protocol.matches_request(scope)), protocols[-1])


def get_bearer_token(headers: Headers) -> str | None:
    scheme, _, credentials = headers.get("authorization", "").partition(" ")
    return credentials.strip() if scheme.lower() == "bearer" else None
