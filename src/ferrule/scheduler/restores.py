"""Brings an admitted sequence's prefix back from host memory and files, a part in each step."""

from collections import deque
from typing import NamedTuple

from msgspec import Struct

from ferrule.protocol.plan import Plan
from ferrule.protocol.step import Copies
from ferrule.protocol.tiers import FULL, FileJob, ReadEntry
from ferrule.scheduler.host_cache import HostCache, HostEntry
from ferrule.scheduler.sequence import Sequence


class Wanted(NamedTuple):
    """An entry, and where on the device it goes."""

    name: bytes
    page: int  # its index in the sequence
    kind: int
    numbers: tuple[int, ...]


class Restore(Struct):
    dp_rank: int
    unread: deque[Wanted]
    held: deque[tuple[Wanted, HostEntry]]  # in host memory, or on their way there
    from_files: int  # pages
    failed: bool = False
    missing: Wanted | None = None  # if it failed for one entry, and not for the whole disk


class Restores:
    def __init__(self, plan: Plan, host: HostCache, jobs: list[FileJob]) -> None:
        assert plan.tiers
        self._plan, self._tiers, self._host, self._jobs = plan, plan.tiers, host, jobs
        self.of: dict[Sequence, Restore] = {}
        self._reads: deque[HostEntry] = deque()

    def start(self, sequence: Sequence, dp_rank: int, wanted: list[Wanted], pages: int) -> None:
        """`pages` is by how many the restore lengthens the sequence's hit."""
        restore = self.of[sequence] = Restore(dp_rank, deque(), deque(), 0)
        for one in wanted:
            if entry := self._host.entries.get(one.name):
                self._host.hold(entry)
                restore.held.append((one, entry))
            else:
                restore.unread.append(one)
        if restore.unread:  # Those without a FULL entry to restore go by the other kinds.
            in_host = sum(1 for one, _ in restore.held if one.kind == FULL)
            restore.from_files = max(0, pages - in_host)

    def advance(self, sequence: Sequence, copies: Copies, used: list[HostEntry]) -> bool:
        """Add to a step's copies, which hold the entries in `used`. True: these were the last."""
        restore, most = self.of[sequence], self._tiers.step_buffers
        held = restore.held
        while held and not held[0][1].reading and len(copies.pages) + len(copies.states) < most:
            one, entry = held.popleft()
            self._plan.add_copies(copies, restore.dp_rank, one.kind, one.numbers, entry.buffers)
            used.append(entry)
        # Read only a step ahead, so that a short prefix need not wait for all of a long one.
        while restore.unread and len(held) < 2 * most:
            if not (found := self._read(restore.unread[0])):
                break
            held.append((restore.unread.popleft(), found))
        return not (held or restore.unread)

    def end(self, sequence: Sequence) -> Restore:
        restore = self.of.pop(sequence)
        for _, entry in restore.held:
            self._host.release(entry)
        return restore

    def read(self, ok: bool) -> None:
        entry = self._reads.popleft()
        if ok:
            entry.reading = False
        else:
            self._host.drop(entry)
            for restore in self.of.values():
                missing = next((one for one, held in restore.held if held is entry), None)
                if missing and not restore.failed:
                    restore.failed, restore.missing = True, missing
        self._host.release(entry)

    def give_up_files(self) -> None:
        for entry in self._reads:
            self._host.drop(entry)
        for restore in self.of.values():
            if restore.unread or any(entry.reading for _, entry in restore.held):
                restore.failed, restore.missing = True, None

    def _read(self, wanted: Wanted) -> HostEntry | None:
        """Holds the entry, whose file is read unless another sequence has asked for that."""
        entry = self._host.entries.get(wanted.name)
        if not entry:
            if not (entry := self._host.add(wanted.name, self._tiers.widths[wanted.kind])):
                return None
            entry.reading = True
            self._reads.append(entry)
            self._jobs.append(ReadEntry(entry.name, entry.buffers))
        self._host.hold(entry)
        return entry
