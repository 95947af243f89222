"""Copies cached pages and checkpoints to host memory, and has them written to files.

They are copied soon after they are computed, so that an eviction never waits for a copy.
"""

from collections import OrderedDict, deque
from typing import NamedTuple

from ferrule.protocol.plan import Plan
from ferrule.protocol.step import Copies
from ferrule.protocol.tiers import FileJob, Touch, WriteEntry
from ferrule.scheduler.host_cache import HostCache, HostEntry
from ferrule.scheduler.pages import PagePool
from ferrule.scheduler.radix import RadixNode

MOST_TOUCHES = 256
"""That may wait for a slow disk. Further ones are dropped."""


class Cached(NamedTuple):
    """Where the device has an entry, unless it has been evicted since."""

    pool: PagePool
    dp_rank: int
    node: RadixNode
    kind: int


class Offloads:
    def __init__(self, plan: Plan, host: HostCache, jobs: list[FileJob]) -> None:
        assert plan.tiers
        self._plan, self._tiers, self._host, self._jobs = plan, plan.tiers, host, jobs
        checkpoints = plan.states.checkpoints if plan.states else 0
        self._most_queued = plan.mesh.groups * (plan.pages + checkpoints)
        self.queue: OrderedDict[bytes, Cached] = OrderedDict()
        self.has_files = bool(plan.tiers.storage_bytes)
        self._writes: deque[HostEntry] = deque()
        self._touches: deque[dict[bytes, Cached]] = deque()
        self._unwritten_buffers = 0

    @property
    def pending(self) -> int:
        """Roughly how much has yet to reach the last tier. 0 means nothing."""
        return len(self.queue) + self._unwritten_buffers + len(self._touches)

    def add(self, name: bytes, cached: Cached) -> None:
        self.queue[name] = cached
        if len(self.queue) > self._most_queued:
            self.queue.popitem(last=False)

    def refresh(self, used: dict[bytes, Cached]) -> None:
        """The last of these will leave each tier last. One that has left already is saved again."""
        for name, cached in used.items():
            if not (self._host.touch(name) or self.has_files):
                self.add(name, cached)
        saved = {name: cached for name, cached in used.items() if name not in self.queue}
        if saved and self.has_files and len(self._touches) < MOST_TOUCHES:
            self._touches.append(saved)
            self._jobs.append(Touch(list(saved)))

    def plan(self, copies: Copies) -> list[HostEntry]:
        """Call before the step takes any page. Gives the entries that its copies fill."""
        tiers, entries, room = self._tiers, [], self._tiers.step_buffers
        while self.queue and room > 0:
            name, cached = next(iter(self.queue.items()))
            numbers = cached.pool.numbers(cached.node, cached.kind)
            if numbers and not self._host.touch(name):
                width = tiers.widths[cached.kind]
                if not (self._disk_takes(width) and (entry := self._host.add(name, width))):
                    break
                self._plan.add_copies(copies, cached.dp_rank, cached.kind, numbers, entry.buffers)
                if self.has_files:
                    self._mark_unwritten(entry)
                entries.append(entry)
                room -= width
            del self.queue[name]
        return entries

    def copied(self, entry: HostEntry) -> None:
        if entry.unwritten:
            self._writes.append(entry)
            self._jobs.append(WriteEntry(entry.name, entry.buffers))
        else:
            self._host.release(entry)

    def written(self) -> None:
        entry = self._writes.popleft()
        entry.unwritten = False
        self._unwritten_buffers -= len(entry.buffers)
        self._host.release(entry)

    def touched(self, missing: list[bytes]) -> None:
        used = self._touches.popleft()
        for name in reversed(missing):
            entry = self._host.entries.get(name)
            if not entry:
                self.add(name, used[name])
            elif not (entry.unwritten or entry.reading) and self._disk_takes(len(entry.buffers)):
                self._host.hold(entry)
                self._mark_unwritten(entry)
                self.copied(entry)

    def _disk_takes(self, width: int) -> bool:
        """A slow disk may hold half of the host cache. The rest stays open to restores."""
        return self._unwritten_buffers + width <= self._tiers.host.staging_buffers // 2

    def _mark_unwritten(self, entry: HostEntry) -> None:
        entry.unwritten = True
        self._unwritten_buffers += len(entry.buffers)
