"""What moves a batch of pages from one server's staging memory to another's."""

import asyncio
import secrets
import zlib
from importlib.util import find_spec
from typing import Any, Protocol
from weakref import WeakKeyDictionary

from ferrule.core.channel import Refused
from ferrule.core.errors import StartError
from ferrule.transfer.staging import Staging
from ferrule.transfer.wire import Pages, Taken, Wire


class Carrier(Protocol):
    """Both calls raise OSError, and are done with the berths however they end."""

    async def send(self, wire: Wire, staging: Staging, berths: list[int], first: int) -> None: ...

    async def fetch(
        self, wire: Wire, staging: Staging, berths: list[int], pages: Pages
    ) -> None: ...


def checksums(staging: Staging, berths: list[int]) -> list[int]:
    return [zlib.crc32(staging.berth(number)) for number in berths]


class Tcp:
    """The socket reads and writes the berths themselves."""

    async def send(self, wire: Wire, staging: Staging, berths: list[int], first: int) -> None:
        await wire.send(Pages(first, checksums(staging, berths)))
        for number in berths:
            await wire.write(staging.berth(number))

    async def fetch(self, wire: Wire, staging: Staging, berths: list[int], pages: Pages) -> None:
        for number in berths:
            await wire.fill(staging.berth(number))


class Nixl:
    """The receiver reads the sender's berths through UCX: by RDMA, where there is any."""

    def __init__(self) -> None:
        if not find_spec("nixl"):
            raise StartError(
                "--disaggregation-transfer-backend nixl needs NIXL: "
                "run pip install '.[nixl]' in Ferrule's checkout."
            )
        self._agents: WeakKeyDictionary[Staging, _Agent] = WeakKeyDictionary()

    async def send(self, wire: Wire, staging: Staging, berths: list[int], first: int) -> None:
        agent = self._agent(staging)
        await wire.send(Pages(first, checksums(staging, berths), agent.card, agent.places(berths)))
        await wire.receive(Taken)

    async def fetch(self, wire: Wire, staging: Staging, berths: list[int], pages: Pages) -> None:
        if len(pages.addresses) != len(berths):
            raise Refused("its pages have no addresses")
        await self._agent(staging).read(pages.agent, pages.addresses, berths)
        await wire.send(Taken())

    def _agent(self, staging: Staging) -> "_Agent":
        if staging not in self._agents:
            self._agents[staging] = _Agent(staging.memory, staging.page_bytes)
        return self._agents[staging]


class _Agent:
    """One for each worker's memory, so that what a peer knows of an agent stays true."""

    def __init__(self, memory: memoryview, page_bytes: int) -> None:
        import numpy as np
        from nixl import nixl_agent, nixl_agent_config

        self._memory, self._page_bytes = np.frombuffer(memory, np.uint8), page_bytes
        self._nixl = nixl_agent(secrets.token_hex(8), nixl_agent_config(backends=["UCX"]))
        self._nixl.register_memory([(self._memory.ctypes.data, len(memory), 0, "")], "DRAM")
        self.card: bytes = self._nixl.get_agent_metadata()
        self._peers: dict[bytes, Any] = {}

    def places(self, berths: list[int]) -> list[int]:
        return [self._memory.ctypes.data + number * self._page_bytes for number in berths]

    async def read(self, card: bytes, addresses: list[int], berths: list[int]) -> None:
        nixl, handle = self._nixl, None
        try:
            if card not in self._peers:
                self._peers[card] = nixl.add_remote_agent(card)
            local, remote = (
                nixl.get_xfer_descs([(place, self._page_bytes, 0) for place in places], "DRAM")
                for places in (self.places(berths), addresses)
            )
            handle = nixl.initialize_xfer("READ", local, remote, self._peers[card])
            state = nixl.transfer(handle)
            while state == "PROC":
                await asyncio.sleep(0.001)
                state = nixl.check_xfer_state(handle)
        except Exception as error:  # Each of its statuses has a class of its own.
            state = repr(error)
        finally:
            if handle:
                nixl.release_xfer_handle(handle)  # which cancels a read that is under way
        if state != "DONE":
            self._peers.pop(card, None)
            raise ConnectionError(f"NIXL gave {state:.80}")


CARRIERS: dict[str, type[Carrier]] = {"tcp": Tcp, "nixl": Nixl}
