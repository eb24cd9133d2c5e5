"""Authenticates requests by API key."""

from collections.abc import Collection, Mapping, Sequence

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from overspill.server.api_protocol import ApiProtocol, select_protocol
from overspill.server.config import ApiKeyConfig, hash_api_key
from overspill.server.errors import ApiError
from overspill.server.middleware.request_context import get_request_context


class AuthMiddleware:
    """Responds with 401 unless the request has a valid API key, and stores the key's settings in its context.

    `configs_by_key_hash` is the result of `ServeOptions.parse_api_keys`. If it is empty, every request is accepted.
    """

    def __init__(
        self,
        app: ASGIApp,
        configs_by_key_hash: Mapping[str, ApiKeyConfig],
        public_paths: Collection[str],
        protocols: Sequence[ApiProtocol],
    ) -> None:
        self._app = app
        self._configs_by_key_hash = configs_by_key_hash
        self._public_paths = public_paths
        self._protocols = protocols

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        headers = Headers(scope=scope)
        if self._configs_by_key_hash and not self._is_public(path, headers):
            get_request_context(scope).api_key_config = self._authenticate(
                select_protocol(self._protocols, scope), headers
            )
        await self._app(scope, receive, send)

    def _is_public(self, path: str, headers: Headers) -> bool:
        """A request with a body is never public, because the body would use request memory."""
        has_body = headers.get("content-length", "0") != "0" or "transfer-encoding" in headers
        return path in self._public_paths and not has_body

    def _authenticate(self, protocol: ApiProtocol, headers: Headers) -> ApiKeyConfig:
        api_key = protocol.get_api_key(headers)
        config = self._configs_by_key_hash.get(hash_api_key(api_key)) if api_key else None
        if config is None:
            message = f"the API key is missing or invalid: send {protocol.api_key_usage}"
            raise ApiError(401, message, code="invalid_api_key")
        return config
