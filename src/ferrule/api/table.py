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
from ferrule.api.errors import handle_error
from ferrule.config.settings import Settings

JSON, EVENTS, TEXT = "application/json", "text/event-stream", "text/plain"
Handler = Callable[[Request], Awaitable[Response]]


class Endpoint(NamedTuple):
    access: Access
    methods: str  # with spaces between
    paths: str  # likewise
    handler: Handler  # its docstring is the summary
    body: type[Any] | None = None
    gives: tuple[str, ...] = (JSON,)


class AuthenticatedApp:
    """Each route answers with and without --fastapi-root-path, which a proxy may strip or keep."""

    def __init__(self, endpoints: Sequence[Endpoint], settings: Settings, address: str) -> None:
        self._prefix = settings.fastapi_root_path
        self._routes = [
            (Route(path, endpoint.handler, methods=endpoint.methods.split()), endpoint.access)
            for endpoint in endpoints
            for path in endpoint.paths.split()
        ]
        routes = [route for route, _ in self._routes]
        if self._prefix:  # The page's addresses are relative, so they need the slash.
            routes.append(Route(self._prefix, RedirectResponse(f"{self._prefix}/")))
        app = Starlette(routes=routes, exception_handlers={HTTPException: handle_error})
        self._auth = AuthMiddleware(app, settings, address)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        access = self._access(scope)
        if access is None and self._prefix and scope["path"] == self._prefix:
            access = "open"
        elif access is None and self._prefix and scope["path"].startswith(f"{self._prefix}/"):
            scope = {**scope, "root_path": self._prefix}
            access = self._access(scope)
        await self._auth({**scope, ACCESS: access or "user"}, receive, send)

    def _access(self, scope: Scope) -> Access | None:
        """By Starlette's own matching, so that no spelling of a path reaches another route."""
        other_method = None
        for route, access in self._routes:
            match, _ = route.matches(scope)
            if match is Match.FULL:
                return access
            if match is Match.PARTIAL:
                other_method = other_method or access
        return other_method
