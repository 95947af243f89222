"""Applies a change on every rank of every copy, or on none, and again on each later worker."""

import asyncio
from collections.abc import Callable
from contextlib import AsyncExitStack
from typing import NamedTuple

from ferrule.engine.process import WorkerProcess
from ferrule.engine.supervisor import Supervisor
from ferrule.protocol.controls import Change, Conclude, Prepare
from ferrule.utils.errors import BadRequest, StartError, Unavailable


class _Standing(NamedTuple):
    change: Change
    on_lost: Callable[[str], None]


class Controls:
    """A two-phase commit. One change is under way at a time, and requests go on meanwhile."""

    def __init__(self) -> None:
        self.supervisors: list[Supervisor] = []  # each is made with `replay`, and then added here
        self._lock = asyncio.Lock()
        self._standing: dict[str, _Standing] = {}  # in the order in which they were applied

    async def apply(
        self, key: str, change: Change, on_lost: Callable[[str], None] | None = None
    ) -> None:
        """Raises BadRequest if a rank refuses, or Unavailable; then nothing has changed.

        The change takes the place of any earlier one of its `key`. With `on_lost`, each new worker
        gets it before any request. If one refuses, `on_lost` gets the reason, and either returns,
        so that the change is forgotten, or raises StartError, so that this worker serves nothing.
        """
        async with self._lock, AsyncExitStack() as stack:
            workers = [await stack.enter_async_context(each.awake()) for each in self.supervisors]
            commit = False
            try:
                answers = await asyncio.gather(*(w.control(Prepare(change)) for w in workers))
                if not all(worker.alive for worker in workers):
                    raise Unavailable("The worker was restarted meanwhile. Try again.")
                if refusal := next(filter(None, answers), None):
                    raise BadRequest(refusal)
                # All workers are alive, so any that starts later will find the change here.
                commit = True
                self._standing.pop(key, None)
                if on_lost:
                    self._standing[key] = _Standing(change, on_lost)
            finally:
                concluded = [worker.control(Conclude(commit)) for worker in workers]
            await asyncio.gather(*concluded)

    async def replay(self, worker: WorkerProcess) -> None:
        """Brings a new worker up to date. Raises StartError."""
        for key, (change, on_lost) in list(self._standing.items()):
            refusal = await worker.control(Prepare(change))
            await worker.control(Conclude(commit=not refusal))
            if not worker.alive:
                raise StartError(f"The worker {await worker.death()} while it started.")
            if refusal:
                on_lost(refusal)
                self._standing.pop(key, None)
