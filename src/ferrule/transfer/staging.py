"""Memory that a worker shares with its front end: berths, each for a page on its way in or out."""

import asyncio
import mmap
from collections.abc import Callable

from ferrule.core.messages import Event, Sent
from ferrule.core.plan import Transfers


class Staging:
    """It lasts as long as its worker. The side that writes to the berths keeps the free ones."""

    def __init__(
        self, descriptor: int, plan: Transfers, send: Callable[[list[Event]], None]
    ) -> None:
        self.memory = memoryview(mmap.mmap(descriptor, plan.berths * plan.page_bytes))
        self.page_bytes, self.send = plan.page_bytes, send
        self._free = list(range(plan.berths))[::-1]
        self._returned = asyncio.Event()

    def berth(self, number: int) -> memoryview:
        return self.memory[number * self.page_bytes : (number + 1) * self.page_bytes]

    async def take(self, count: int) -> list[int]:
        """For pages that come in. The worker gives them back."""
        while len(self._free) < count:
            self._returned.clear()
            await self._returned.wait()
        return [self._free.pop() for _ in range(count)]

    def give(self, berths: list[int]) -> None:
        self._free += berths
        self._returned.set()

    def sent(self, berths: list[int]) -> None:
        """For pages that have gone out, or never will."""
        if berths:
            self.send([Sent(berths)])
