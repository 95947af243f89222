"""Staging buffers, which a worker shares with its front end. Each holds a page in transit."""

import asyncio
import mmap
from collections.abc import Callable

from ferrule.protocol.messages import Event, Sent
from ferrule.protocol.plan import Transfers


class Staging:
    """It lasts as long as its worker. The side that writes to the buffers has the free list."""

    def __init__(
        self, descriptor: int, plan: Transfers, send: Callable[[list[Event]], None]
    ) -> None:
        self.memory = memoryview(mmap.mmap(descriptor, plan.staging_buffers * plan.page_bytes))
        self.page_bytes, self.send = plan.page_bytes, send
        self._free = list(range(plan.staging_buffers))[::-1]
        self._count = plan.staging_buffers
        self._written: set[int] = set()  # by reads that have not ended
        self._abandoned: set[int] = set()  # of those, the ones that have been given back
        self._returned = asyncio.Event()

    def buffer(self, number: int) -> memoryview:
        return self.memory[number * self.page_bytes : (number + 1) * self.page_bytes]

    async def take(self, count: int) -> list[int]:
        """For pages that come in. The worker gives them back. Raises OSError."""
        while len(self._free) < count:
            if self._count - len(self._abandoned) < count:
                raise ConnectionError("reads from a stalled prefill server hold the staging memory")
            self._returned.clear()
            await self._returned.wait()
        return [self._free.pop() for _ in range(count)]

    def give(self, buffers: list[int]) -> None:
        self._abandoned.update(self._written.intersection(buffers))
        self._free += [number for number in buffers if number not in self._written]
        self._returned.set()

    def hold(self, buffers: list[int], read: "asyncio.Task[str]") -> None:
        """Until the read ends, these buffers are not reused, and the memory stays mapped."""

        def release(_: object) -> None:
            self._written.difference_update(buffers)
            abandoned = [number for number in buffers if number in self._abandoned]
            self._abandoned.difference_update(buffers)
            self.give(abandoned)

        self._written.update(buffers)
        read.add_done_callback(release)

    def sent(self, buffers: list[int]) -> None:
        """For pages that have gone out, or never will."""
        if buffers:
            self.send([Sent(buffers)])
