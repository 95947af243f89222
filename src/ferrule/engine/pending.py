"""A client's call from its arrival until it is submitted, so that no abort misses it."""

import asyncio
from collections import deque
from collections.abc import Collection, Coroutine, Iterable
from typing import Any, Self, TypeVar

Value = TypeVar("Value")

REMEMBERED_ABORTS = 4096  # until a call's ids are known; as many as it can have


class PendingCall:
    """It is in the services' `pending` during its `with` block, and hears of their aborts."""

    def __init__(self, registries: Iterable[set["PendingCall"]], tenant: str = "") -> None:
        self.tenant = tenant
        self._registries = list(registries)
        self._early: deque[str] = deque(maxlen=REMEMBERED_ABORTS)
        self._ids: set[str] | None = None
        self._aborts_all = False
        self._changed = asyncio.Event()
        self.aborted: set[str] = set()
        """Of the ids given to `identify`."""

    def __enter__(self) -> Self:
        for registry in self._registries:
            registry.add(self)
        return self

    def __exit__(self, *exception: object) -> None:
        for registry in self._registries:
            registry.discard(self)

    def identify(self, request_ids: set[str]) -> None:
        """Its body has been parsed, and has these ids."""
        self._ids = request_ids
        self.aborted |= request_ids if self._aborts_all else request_ids.intersection(self._early)
        self._early.clear()

    def abort(self, request_id: str | None, tenant: str | None) -> None:
        """As `Service.abort`."""
        if tenant not in (None, self.tenant):
            return
        if request_id is None:
            self._aborts_all = True
            self.aborted |= self._ids or set()
        elif self._ids is None:
            self._early.append(request_id)
        elif request_id in self._ids:
            self.aborted.add(request_id)
        self._changed.set()

    async def unless_aborted(
        self, request_ids: Collection[str], work: Coroutine[Any, Any, Value]
    ) -> Value | None:
        """Await work that these requests need. It is cancelled once they all are aborted."""
        task = asyncio.create_task(work)
        task.add_done_callback(lambda _: self._changed.set())
        try:
            while not self.aborted.issuperset(request_ids):
                if task.done():
                    return task.result()
                self._changed.clear()
                await self._changed.wait()
            return None
        finally:
            task.cancel()
