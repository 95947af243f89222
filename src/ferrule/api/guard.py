"""Who may call: API keys, and the refusal of requests that other sites' pages make."""

import hmac
import re

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from ferrule.api.errors import error_response
from ferrule.api.page import PAGE_PATHS
from ferrule.core.settings import Settings
from ferrule.transfer.hosts import is_loopback

OPEN_PATHS = ("/health", "/health_generate", "/metrics", *PAGE_PATHS)
ADMIN_PATHS = ("/flush_cache", "/abort_request")


class Guard:
    """Checks the origin, then answers CORS preflights, which carry no key, then checks the key."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._settings = settings
        self._origins = [origin.rstrip("/").lower() for origin in settings.allowed_origins]
        self._cors = CORSMiddleware(
            self._authorize,
            allow_origins=self._origins,
            allow_methods=["*"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=["Retry-After"],
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refuse_foreign_page(Headers(scope=scope))
        await (refusal or (self._cors if self._origins else self._authorize))(scope, receive, send)

    def _refuse_foreign_page(self, headers: Headers) -> Response | None:
        origin = headers.get("origin")
        if "*" in self._origins or origin in self._origins:
            return None
        if origin is None:
            # A page's images and scripts are fetched without an Origin. A followed link is fine.
            foreign = headers.get("sec-fetch-site") in ("cross-site", "same-site")
            if not foreign or headers.get("sec-fetch-dest") == "document":
                return None
            return error_response(403, "Another site's page may not load this address.")
        host = headers.get("host", "")
        # Any site can point its own name at 127.0.0.1, so a local server trusts only local names.
        rebound = is_loopback(self._settings.host) and not is_loopback(re.sub(r":\d+$", "", host))
        if origin.partition("://")[2] == host and not rebound:
            return None
        message = f"Pages from {origin!r:.80} may not call this server. See --allowed-origins."
        return error_response(403, message)

    async def _authorize(self, scope: Scope, receive: Receive, send: Send) -> None:
        key, flag = self._settings.api_key, "--api-key"
        if self._settings.admin_api_key and scope["path"] in ADMIN_PATHS:
            key, flag = self._settings.admin_api_key, "--admin-api-key"
        app = self._app
        if key and scope["path"] not in OPEN_PATHS and not _carries(Headers(scope=scope), key):
            message = f"Unauthorized. Send the server's {flag} as 'Authorization: Bearer KEY'."
            app = error_response(401, message, code="invalid_api_key")
        await app(scope, receive, send)


def _carries(headers: Headers, key: str) -> bool:
    scheme, _, given = headers.get("authorization", "").encode("latin-1").partition(b" ")
    return hmac.compare_digest(given.strip(), key.encode()) and scheme.lower() == b"bearer"
