"""Which buffers of host memory hold which entries of the tiered cache, and which leave first."""

from collections import OrderedDict

from msgspec import Struct

from ferrule.scheduler.free_list import FreeList


class HostEntry(Struct, eq=False, gc=False):
    name: bytes
    buffers: list[int]
    ref_count: int = 1  # steps, file jobs and restores that use the buffers
    reading: bool = False  # its file has yet to fill them
    unwritten: bool = False  # it is on its way to a file


class HostCache:
    def __init__(self, buffers: int) -> None:
        self.free = FreeList(buffers)
        self.entries: dict[bytes, HostEntry] = {}
        self._idle: OrderedDict[HostEntry, None] = OrderedDict()  # oldest first
        self._idle_buffers = 0

    def add(self, name: bytes, width: int) -> HostEntry | None:
        """A new entry, which the caller holds. None if too many buffers are in use."""
        if len(self.free) + self._idle_buffers < width:
            return None
        while len(self.free) < width:
            self.drop(next(iter(self._idle)))
        entry = self.entries[name] = HostEntry(name, [self.free.take() for _ in range(width)])
        return entry

    def hold(self, entry: HostEntry) -> None:
        if not entry.ref_count:
            del self._idle[entry]
            self._idle_buffers -= len(entry.buffers)
        entry.ref_count += 1

    def release(self, entry: HostEntry) -> None:
        entry.ref_count -= 1
        if entry.ref_count:
            return
        if self.entries.get(entry.name) is entry:
            self._idle[entry] = None
            self._idle_buffers += len(entry.buffers)
        else:
            self.free.give_all(entry.buffers)

    def touch(self, name: bytes) -> bool:
        """Make an entry the last to leave. False if there is none."""
        entry = self.entries.get(name)
        if entry and not entry.ref_count:
            self._idle.move_to_end(entry)
        return entry is not None

    def drop(self, entry: HostEntry) -> None:
        """Nobody finds it any more. Its buffers come free once nobody holds it."""
        if self.entries.get(entry.name) is entry:
            self.hold(entry)
            del self.entries[entry.name]
            self.release(entry)

    def flush(self) -> None:
        for entry in list(self.entries.values()):
            self.drop(entry)
