"""The rooms of a prefill server, in which the router's requests meet the decode servers' calls.

The router's request for a room computes nothing. It only stays open while the room's transfers
run, which is how the router sees this server's load.
"""

import asyncio
import uuid
from collections import Counter, OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ferrule.engine.output.events import Delta
from ferrule.engine.sequence import SequenceInput
from ferrule.protocol.messages import Finish

GRACE_S = 1.0  # the router's request waits so long for a room's first transfer
REMEMBERED_ROOMS = 2**14

Room = tuple[str, int]  # a tenant and a number: a client may send any number


class Rooms:
    def __init__(self) -> None:
        self._transfers: dict[str, Room] = {}  # each one's room, by its request id
        self._running: Counter[Room] = Counter()  # the same, counted by room
        self._seen: OrderedDict[Room, None] = OrderedDict()
        self._watchers: dict[Room, set[asyncio.Event]] = {}
        self._held: dict[Room, str] = {}  # the id of the router's request, by room

    def transfers_of(self, request_id: str) -> list[str]:
        """The transfers in the rooms of one of the router's requests."""
        held = self._held
        return [name for name, room in self._transfers.items() if held.get(room) == request_id]

    async def attend(self, seq_input: SequenceInput) -> Delta:
        """Waits, in place of a sequence of the router's, until its room's transfers end."""
        assert seq_input.bootstrap
        room, changed = (seq_input.tenant, seq_input.bootstrap.room), asyncio.Event()
        self._watchers.setdefault(room, set()).add(changed)
        self._held[room] = seq_input.request_id
        try:
            if room not in self._seen:
                with suppress(TimeoutError):
                    async with asyncio.timeout(GRACE_S):
                        await changed.wait()
            while self._running[room]:
                changed.clear()
                await changed.wait()
        finally:
            self._watchers[room].remove(changed)
            if not self._watchers[room]:
                del self._watchers[room], self._held[room]
        return Delta(0, prompt_tokens=len(seq_input.request.prompt), finish=Finish("length"))

    @contextmanager
    def transfer(self, room: Room) -> Iterator[str]:
        """A transfer runs in the room during this block. Gives its request id."""
        self._seen[room] = None
        if len(self._seen) > REMEMBERED_ROOMS:
            self._seen.popitem(last=False)
        self._transfers[name := f"transfer-{uuid.uuid4().hex}"] = room
        self._count(room, 1)
        try:
            yield name
        finally:
            del self._transfers[name]
            self._count(room, -1)

    def _count(self, room: Room, change: int) -> None:
        self._running[room] += change
        if not self._running[room]:
            del self._running[room]
        for watcher in self._watchers.get(room, ()):
            watcher.set()
