"""uvicorn, as every port of ours runs it."""

import asyncio
import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import uvicorn
from starlette.types import ASGIApp

from ferrule.api.connection import Connection
from ferrule.utils.listening import BACKLOG

IDLE_CONNECTION_S = 75  # longer than clients and proxies keep theirs, so that they close first


class HttpServer(uvicorn.Server):
    """Serves until `closing` is set. Replies under way then have `grace_s` to end."""

    def __init__(self, app: ASGIApp, tls: ssl.SSLContext | None, grace_s: int) -> None:
        config = uvicorn.Config(
            app,
            http=Connection,
            ws="none",
            lifespan="off",
            log_config=None,
            server_header=False,
            backlog=BACKLOG,
            timeout_keep_alive=IDLE_CONNECTION_S,
            timeout_graceful_shutdown=grace_s,
            ssl_context_factory=(lambda *_: tls) if tls else None,
        )
        super().__init__(config)
        self.closing = asyncio.Event()

    async def main_loop(self) -> None:
        """uvicorn would wake ten times a second. Only the Date header needs a clock."""
        while not await self.on_tick(0) and not self.closing.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(self.closing.wait(), 1)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn would close the port at once, and then die of the signal."""
        yield
