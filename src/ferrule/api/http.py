"""uvicorn, as every port of ours runs it."""

import asyncio
import socket
import ssl
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import uvicorn
from starlette.types import ASGIApp

from ferrule.api.connection import Connection
from ferrule.utils.connections import accept_connections, mark_idle, unmark_idle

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
            timeout_keep_alive=IDLE_CONNECTION_S,
            timeout_graceful_shutdown=grace_s,
        )
        super().__init__(config)
        self.closing = asyncio.Event()
        self._tls = tls
        self._accepting: set[asyncio.Task[None]] = set()  # listeners, and connections being set up

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        """uvicorn would accept connections until no descriptor is left, so it gets no listener."""
        await super().startup([])
        for listener in sockets or ():
            self._spawn(accept_connections(listener, lambda new: self._spawn(self._set_up(new))))

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for task in self._accepting:
            task.cancel()
        await asyncio.gather(*self._accepting, return_exceptions=True)
        await super().shutdown(sockets)

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        self._accepting.add(task := asyncio.create_task(work))
        task.add_done_callback(self._accepting.discard)

    async def _set_up(self, accepted: socket.socket) -> None:
        connection = partial(Connection, accepted, self.config, self.server_state, {})
        loop = asyncio.get_running_loop()
        mark_idle(accepted)  # before the TLS handshake, which a client may never begin
        try:
            accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await loop.connect_accepted_socket(connection, accepted, ssl=self._tls)
        except OSError:  # The client has left, or does not speak TLS.
            unmark_idle(accepted)
        except asyncio.CancelledError:
            unmark_idle(accepted)
            raise

    async def main_loop(self) -> None:
        """uvicorn would wake ten times a second. Only the Date header needs a clock."""
        while not await self.on_tick(0) and not self.closing.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(self.closing.wait(), 1)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn would close the port at once, and then die of the signal."""
        yield
