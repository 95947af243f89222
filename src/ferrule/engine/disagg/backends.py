"""What moves a batch of pages from one server's staging memory to another's."""

import asyncio
import zlib
from collections.abc import Callable
from importlib.util import find_spec
from typing import Protocol
from weakref import WeakKeyDictionary

from ferrule.config.mesh import mesh_of
from ferrule.config.settings import Settings
from ferrule.engine.disagg.nixl_agent import Agent, limit_devices
from ferrule.engine.disagg.wire import SILENCE_S, Pages, Taken, Wire
from ferrule.engine.staging import Staging
from ferrule.utils.channel import Refused
from ferrule.utils.errors import StartError


class TransferBackend(Protocol):
    """Both calls raise OSError. However they end, the caller may give the buffers back."""

    async def send(self, wire: Wire, staging: Staging, buffers: list[int], first: int) -> None: ...

    async def fetch(
        self, wire: Wire, staging: Staging, buffers: list[int], pages: Pages
    ) -> None: ...


def checksums(staging: Staging, buffers: list[int]) -> list[int]:
    return [zlib.crc32(staging.buffer(number)) for number in buffers]


class Tcp:
    """The socket reads and writes the buffers themselves."""

    async def send(self, wire: Wire, staging: Staging, buffers: list[int], first: int) -> None:
        await wire.send(Pages(first, checksums(staging, buffers)))
        for number in buffers:
            await wire.write(staging.buffer(number))

    async def fetch(self, wire: Wire, staging: Staging, buffers: list[int], pages: Pages) -> None:
        for number in buffers:
            await wire.fill(staging.buffer(number))


class Nixl:
    """The receiver reads the sender's buffers through UCX: by RDMA, where there is any."""

    def __init__(self, settings: Settings) -> None:
        """Blocks, to make each worker's first agent. Raises StartError."""
        if not find_spec("nixl"):
            raise StartError(
                "--disaggregation-transfer-backend nixl needs NIXL: "
                "run pip install '.[nixl]' in Ferrule's checkout."
            )
        limit_devices(settings)
        self._unused = [Agent() for _ in range(mesh_of(settings).replicas)]
        self._agents: WeakKeyDictionary[Staging, asyncio.Task[Agent]] = WeakKeyDictionary()

    async def send(self, wire: Wire, staging: Staging, buffers: list[int], first: int) -> None:
        """If this fails, the peer may still read the buffers. Their checksums then fail there."""
        agent = await self._agent(staging)
        with agent.serving():
            sums = checksums(staging, buffers)
            await wire.send(Pages(first, sums, agent.metadata, agent.addresses(buffers)))
            await wire.receive(Taken)

    async def fetch(self, wire: Wire, staging: Staging, buffers: list[int], pages: Pages) -> None:
        if len(pages.addresses) != len(buffers):
            raise Refused("its pages have no addresses")
        read = (await self._agent(staging)).read(pages.agent, pages.addresses, buffers)
        staging.hold(buffers, read)
        async with asyncio.timeout(SILENCE_S):
            state = await asyncio.shield(read)
        if state != "DONE":
            raise ConnectionError(f"NIXL gave {state:.80}")
        await wire.send(Taken())

    async def _agent(self, staging: Staging) -> Agent:
        if staging not in self._agents:
            unused = self._unused.pop() if self._unused else None
            attaching = asyncio.to_thread(_attached, unused, staging.memory, staging.page_bytes)
            self._agents[staging] = asyncio.create_task(attaching)
        try:
            return await asyncio.shield(self._agents[staging])
        except Exception as error:  # Each of NIXL's statuses has a class of its own.
            self._agents.pop(staging, None)
            raise ConnectionError(f"NIXL gave {error!r:.200}") from None


def _attached(unused: Agent | None, memory: memoryview, page_bytes: int) -> Agent:
    agent = unused or Agent()
    agent.attach(memory, page_bytes)
    return agent


TRANSFER_BACKENDS: dict[str, Callable[[Settings], TransferBackend]] = {
    "tcp": lambda _: Tcp(),
    "nixl": Nixl,
}
