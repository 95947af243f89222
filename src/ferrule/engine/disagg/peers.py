"""How a decode server calls prefill servers, and which of them it knows to be silent."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from ferrule.engine.disagg import wire
from ferrule.engine.disagg.wire import Wire
from ferrule.utils.channel import Refused
from ferrule.utils.connections import make_room

MAX_SILENT_PEERS = 16  # The probe of each holds a descriptor.
PROBE_PAUSE_S = 0.25

Address = tuple[str, int]


class PrefillPeers:
    """A peer that has fallen silent gets no call until it has answered a probe."""

    def __init__(self, key: str | None) -> None:
        self._key = key
        self._calls: dict[asyncio.Timeout, Address] = {}
        self._probes: dict[Address, asyncio.Task[None]] = {}  # of the silent ones, oldest first

    @asynccontextmanager
    async def call(self, address: Address) -> AsyncIterator[Wire]:
        """Raises OSError. A TimeoutError in the block ends every call to that peer."""
        if address in self._probes:
            raise TimeoutError
        async with asyncio.timeout(None) as deadline:
            self._calls[deadline] = address
            try:
                with await _connect(address) as connection:
                    yield await self._greet(connection)
            except TimeoutError:
                self._mark_silent(address)
                raise
            finally:
                del self._calls[deadline]

    def close(self) -> None:
        while self._probes:
            self._probes.popitem()[1].cancel()

    async def _greet(self, connection: socket.socket) -> Wire:
        peer = Wire(connection)
        try:
            await peer.authenticate(self._key, listening=False)
        except Refused as error:
            advice = "give both sides the same --disaggregation-key, or else the same --api-key"
            raise Refused(f"{error}; {advice}") from None
        return peer

    def _mark_silent(self, address: Address) -> None:
        for deadline, called in self._calls.items():
            if called == address and not deadline.expired():
                deadline.reschedule(0)
        if address not in self._probes:
            if len(self._probes) >= MAX_SILENT_PEERS:
                self._probes.pop(next(iter(self._probes))).cancel()
            self._probes[address] = asyncio.create_task(self._probe(address))

    async def _probe(self, address: Address) -> None:
        """A stopped server's system still takes the connection, so we hear at once if it wakes."""
        with suppress(OSError):  # Any other failure is quick, so requests may meet it themselves.
            while not await self._answers(address):  # noqa: ASYNC110
                await asyncio.sleep(PROBE_PAUSE_S)
        del self._probes[address]

    async def _answers(self, address: Address) -> bool:
        with suppress(TimeoutError), await _connect(address) as connection:
            await self._greet(connection)
            return True
        return False


async def _connect(address: Address) -> socket.socket:
    loop, failure = asyncio.get_running_loop(), OSError("its name has no address")
    for family, *_, resolved in await loop.getaddrinfo(*address, type=socket.SOCK_STREAM):
        if not await make_room():
            raise OSError("this server is at its limit of open files")
        connection = socket.socket(family)
        connection.setblocking(False)
        try:
            async with asyncio.timeout(wire.SILENCE_S):  # wait_for can swallow a cancellation
                await loop.sock_connect(connection, resolved)
        except BaseException as error:
            connection.close()
            if not isinstance(error, OSError):
                raise
            failure = error
        else:
            return connection
    raise failure
