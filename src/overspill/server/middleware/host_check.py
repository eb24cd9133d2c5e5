"""Checks the Host header, which protects a local server against DNS rebinding."""

import ipaddress
from collections.abc import Iterable
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from overspill.server.errors import ApiError

_ANY_HOST = "*"


class HostCheckMiddleware:
    """Responds with 403 unless the Host header is localhost, a loopback address or one of `allowed_hosts`.

    A web page can make a domain name of its own resolve to this server, but it cannot rebind an IP address. So with
    `allow_any_address`, every IP address is accepted too.
    """

    def __init__(self, app: ASGIApp, allowed_hosts: Iterable[str], *, allow_any_address: bool) -> None:
        self._app = app
        self._allowed_hosts = {host.lower().strip("[]") for host in ("localhost", *allowed_hosts)}
        self._allow_any_address = allow_any_address

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        host_header = Headers(scope=scope).get("host", "")
        if not self._is_allowed(host_header):
            message = f"the Host header {host_header!r:.100} is not allowed: add its name with --allowed-host"
            raise ApiError(403, message)
        await self._app(scope, receive, send)

    def _is_allowed(self, host_header: str) -> bool:
        if _ANY_HOST in self._allowed_hosts:
            return True
        try:
            hostname = urlsplit(f"//{host_header}").hostname
            if hostname in self._allowed_hosts:
                return True
            address = ipaddress.ip_address(hostname or "")
        except ValueError:  # The header is malformed, or it is a name and not an IP address.
            return False
        return address.is_loopback or self._allow_any_address
