"""Who may call a route: the check of its caller's site, and then of its key."""

import hmac
from typing import Literal

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from ferrule.api.errors import ErrorResponse
from ferrule.api.sites import Sites
from ferrule.config.settings import Settings

Access = Literal["open", "user", "admin"]
"""Who may call a route. It is "admin" if it can end others' work, flush the cache, change weights
or read a path."""
ACCESS = "ferrule.access"  # where a request's scope holds that of its route


class AuthMiddleware:
    """Checks the site, then answers CORS preflights, which carry no key, then checks the key."""

    def __init__(self, app: ASGIApp, settings: Settings, address: str) -> None:
        """`address` is the one that the port is bound to."""
        self._app, self._settings = app, settings
        self._sites = Sites(settings, address)
        self._cors = CORSMiddleware(
            self._authorize,
            allow_origins=self._sites.origins,
            allow_methods=["*"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=["Retry-After"],
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app: ASGIApp = self._cors if self._sites.origins else self._authorize
        may_link = scope[ACCESS] != "admin"
        if refusal := self._sites.refusal(Headers(scope=scope), may_link):
            app = ErrorResponse(403, refusal)
        await app(scope, receive, send)

    async def _authorize(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self._refusal(scope) or self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> Response | None:
        settings, access = self._settings, scope[ACCESS]
        key, flag = settings.api_key, "--api-key"
        if access == "admin" and settings.admin_api_key:
            key, flag = settings.admin_api_key, "--admin-api-key"
        if key and access != "open" and not _carries(Headers(scope=scope), key):
            message = f"Unauthorized. Send the server's {flag} as 'Authorization: Bearer KEY'."
            return ErrorResponse(401, message, code="invalid_api_key")
        if access == "admin" and not (key or self._sites.on_loopback or settings.open_admin_routes):
            message = (
                "This route affects other clients, so off loopback it needs a key. Start the "
                "server with --admin-api-key, or with --open-admin-routes to let anyone call it."
            )
            return ErrorResponse(403, message)
        return None


def _carries(headers: Headers, key: str) -> bool:
    scheme, _, given = headers.get("authorization", "").encode("latin-1").partition(b" ")
    return hmac.compare_digest(given.strip(), key.encode()) and scheme.lower() == b"bearer"
