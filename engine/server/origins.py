"""Refuses the requests that a foreign web page makes through its visitor's browser.

A page can send a POST to any address, and the browser then names the page in `Origin`. It can also point its own name
at 127.0.0.1 (DNS rebinding), and the browser then puts that name in `Host`.
"""

import ipaddress
import re
from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from tune.engine.config.server import ServerConfig
from tune.engine.server.dialect.failure import HttpFailure
from tune.engine.server.failures import failure_response

_PORT = re.compile(r":[0-9]*$")


class OriginGuard:
    """ASGI middleware that answers 403 to a foreign `Host` or `Origin`."""

    def __init__(self, app: ASGIApp, server: ServerConfig, is_on_loopback: bool, has_key: Callable[[], bool]) -> None:
        self._app = app
        self._server = server
        self._is_on_loopback = is_on_loopback
        self._has_key = has_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(Headers(scope=scope), local_address=scope["server"][0])
        app = failure_response(scope["path"], HttpFailure(403, refusal)) if refusal else self._app
        await app(scope, receive, send)

    def _refusal(self, headers: Headers, local_address: str) -> str | None:
        """Returns why the request is refused, or None if it may pass."""
        host = headers.get("host", local_address).lower()
        name = _PORT.sub("", host).strip("[]").removesuffix(".") if "host" in headers else local_address
        is_own_host = name == local_address or self._is_own(name)
        checks_hosts = self._server.allowed_hosts or (self._is_on_loopback and not self._has_key())
        if checks_hosts and not is_own_host and "*" not in self._server.allowed_hosts:
            return f"the host {name!r:.200} is not this server's; if it is a proxy's, add it to server.allowed_hosts"

        origin = headers.get("origin")
        allowed = self._server.allowed_origins
        if origin is None or origin in allowed or "*" in allowed:
            return None
        if origin.partition("://")[2] == host and (is_own_host or self._has_key()):  # a page behind the same proxy
            return None
        return f"web pages from {origin!r:.200} may not call this server; to allow them, set server.allowed_origins"

    def _is_own(self, name: str) -> bool:
        if name in ("localhost", self._server.host.lower(), *self._server.allowed_hosts) or name.endswith(".localhost"):
            return True
        try:
            address = ipaddress.ip_address(name)
        except ValueError:
            return False
        return address.is_loopback or address.is_unspecified
