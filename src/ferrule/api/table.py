"""A table of routes, and the app that serves it behind AuthMiddleware."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Match, Route
from starlette.types import Receive, Scope, Send

from ferrule.api.auth import ACCESS, Access, AuthMiddleware
from ferrule.api.errors import ERROR_BODY, handle_error
from ferrule.config.settings import Settings
from ferrule.dialects import errors

JSON, EVENTS, TEXT = "application/json", "text/event-stream", "text/plain"
Handler = Callable[[Request], Awaitable[Response]]


class Endpoint(NamedTuple):
    access: Access
    methods: str  # with spaces between
    paths: str  # likewise
    handler: Handler  # its docstring is the summary
    body: type[Any] | None = None
    gives: tuple[str, ...] = (JSON,)
    error_body: Callable[[int, str, str | None, str | None], bytes] = errors.error_body


class AuthenticatedApp:
    """Each route answers with and without --fastapi-root-path, which a proxy may strip or keep."""

    def __init__(self, endpoints: Sequence[Endpoint], settings: Settings, address: str) -> None:
        self._prefix = settings.fastapi_root_path
        self._routes = [
            (Route(path, endpoint.handler, methods=endpoint.methods.split()), endpoint)
            for endpoint in endpoints
            for path in endpoint.paths.split()
        ]
        routes = [route for route, _ in self._routes]
        if self._prefix:  # The page's addresses are relative, so they need the slash.
            routes.append(Route(self._prefix, RedirectResponse(f"{self._prefix}/")))
        app = Starlette(routes=routes, exception_handlers={HTTPException: handle_error})
        self._auth = AuthMiddleware(app, settings, address)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        endpoint, prefix = self._endpoint(scope), self._prefix
        if endpoint is None and prefix and scope["path"].startswith(f"{prefix}/"):
            scope = {**scope, "root_path": prefix}
            endpoint = self._endpoint(scope)
        if endpoint:
            scope = {**scope, ACCESS: endpoint.access, ERROR_BODY: endpoint.error_body}
        else:
            scope = {**scope, ACCESS: "open" if prefix and scope["path"] == prefix else "user"}
        await self._auth(scope, receive, send)

    def _endpoint(self, scope: Scope) -> Endpoint | None:
        """By Starlette's own matching, so that no spelling of a path reaches another route."""
        other_method = None
        for route, endpoint in self._routes:
            match, _ = route.matches(scope)
            if match is Match.FULL:
                return endpoint
            if match is Match.PARTIAL:
                other_method = other_method or endpoint
        return other_method
