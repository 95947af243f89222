"""Keeps the KV pool as large as the load needs, and no larger than its share of any budget."""

from collections.abc import Callable
from time import monotonic

from ferrule.memory.budget import PoolMember, divide
from ferrule.memory.registry import MemoryDemand
from ferrule.protocol.footprint import CHUNK_BYTES
from ferrule.protocol.plan import Plan
from ferrule.protocol.step import Resize
from ferrule.scheduler.dp_scheduler import DpScheduler
from ferrule.scheduler.scheduler import Scheduler

AHEAD_EXTENTS = 4  # beyond the need, so that most steps ask for nothing
RETRY_S = 0.02  # while memory is wanted and not to be had
REPORT_S = 0.25  # between a busy member's records
TRIM_S = 2.0  # for which vacant extents are kept


class _Holding:
    """One group's extents."""

    def __init__(self, plan: Plan, number: int, group: DpScheduler) -> None:
        assert plan.elastic
        self.number, self.group, self.pool = number, group, group.pool
        self._plan, self._strides = plan, plan.elastic.strides
        self._extent_pages = plan.elastic.extent_pages
        self.extents: set[int] = set()
        self.footprint = plan.empty_footprint()
        self.need = 0

    @property
    def lacks(self) -> bool:
        return self.need > len(self.pool.free) and self.pool.granted < self._plan.pages

    @property
    def is_stuck(self) -> bool:
        """Extents that lie apart take more chunks, so a floor's worth may not hold a request."""
        pages = min(self.need, self._plan.pages_per_sequence)
        short = self.pool.available == self.pool.granted < pages
        return short and max(self.extents, default=-1) >= len(self.extents)

    @property
    def wished(self) -> int:
        """The free pages to have."""
        return self.need + AHEAD_EXTENTS * self._extent_pages * (self.need > 0)

    def demand(self, floor: int) -> MemoryDemand:
        def after(pages: int) -> int:
            pages = min(pages, self._plan.pages - self.pool.granted)
            edges = self._extent_pages * sum(self._strides) + 2 * CHUNK_BYTES * len(self._strides)
            return self.footprint.bytes + pages * sum(self._strides) + edges * (pages > 0)

        want = after(self.need - self.pool.available) if self.group.busy else 0
        keep = after(self.wished - len(self.pool.free) if self.lacks else 0)
        return MemoryDemand(floor, self.footprint.bytes, want, max(want, keep))

    def add(self, most_bytes: float) -> list[int]:
        """The lowest extents that it lacks, as many as it wishes for and the bytes allow."""
        added: list[int] = []
        for extent in range(-(-self._plan.pages // self._extent_pages)):
            if len(self.pool.free) + len(added) * self._extent_pages >= self.wished:
                break
            if extent not in self.extents:
                self.footprint.add(self._plan.extent(extent))
                self.extents.add(extent)
                added.append(extent)
                if self.footprint.bytes > most_bytes:
                    self.drop(added.pop())
                    break
        return added

    def drop(self, extent: int) -> None:
        self.footprint.remove(self._plan.extent(extent))
        self.extents.remove(extent)


class PoolResizer:
    def __init__(
        self,
        plan: Plan,
        scheduler: Scheduler,
        resize: Callable[[Resize], bool],
        member: PoolMember | None,
        clock: Callable[[], float] = monotonic,
    ) -> None:
        self._plan, self._scheduler, self._resize = plan, scheduler, resize
        self._member, self._clock, self._floor = member, clock, plan.floor_bytes
        self._holdings = [_Holding(plan, *numbered) for numbered in enumerate(scheduler.groups)]
        self._rung = self._was_busy = False
        self._retry_s = self._report_s = 0.0
        self._free = 0  # pages, after the last call
        self._trim_s: float | None = clock() + TRIM_S  # None once it is at rest

    def ring(self) -> None:
        """The shares may have changed."""
        self._rung = True

    def tend(self) -> float | None:
        """Call before each step is built. Gives the seconds after which to call again, if idle."""
        now_s, busy = self._clock(), not self._scheduler.idle
        for holding in self._holdings:
            holding.need = holding.group.need()
        turned, self._was_busy = busy != self._was_busy, busy
        free = sum(len(holding.pool.free) for holding in self._holdings)
        if turned or (self._trim_s is None and free > self._free):  # A flush frees pages at rest.
            self._trim_s = now_s + TRIM_S
        if self._trim_s is not None and now_s >= self._trim_s:
            self._trim(busy)
            self._trim_s, turned = now_s + TRIM_S if busy else None, True
        asks = now_s >= self._retry_s and self._lacks()
        if asks or (self._member and (self._rung or turned or (busy and now_s >= self._report_s))):
            self._rung = False
            self._settle()
            self._retry_s, self._report_s = now_s + RETRY_S * self._lacks(), now_s + REPORT_S
        self._free = sum(len(holding.pool.free) for holding in self._holdings)
        if self._lacks():
            return RETRY_S
        return None if self._trim_s is None or busy else self._trim_s - now_s

    def _lacks(self) -> bool:
        """Whether it waits for memory, or for the chance to give some back."""
        return any(holding.lacks or holding.group.draining for holding in self._holdings)

    def _held(self) -> int:
        return sum(holding.footprint.bytes for holding in self._holdings)

    def _trim(self, busy: bool) -> None:
        for holding in self._holdings:
            self._shrink(holding, 0, evict=False, spare_pages=holding.wished)
            if not busy:
                self._resize(Resize(holding.number, rest=True))

    def _settle(self) -> None:
        if not self._member:
            for holding in self._holdings:
                self._grow(holding, float("inf"))
            return
        assert self._plan.elastic
        demands, load = [h.demand(self._floor) for h in self._holdings], self._scheduler.load
        whole = MemoryDemand(
            *(sum(getattr(c, name) for c in demands) for name in MemoryDemand.__struct_fields__)
        )
        page_bytes = sum(self._plan.elastic.strides)
        share, room = self._member.negotiate(
            whole, load.used_pages * page_bytes, load.cached_pages * page_bytes
        )
        budget = min(self._member.size, self._member.limit * self._plan.mesh.replicas)
        self._scheduler.usable_pages = self._plan.pages_within(budget)
        shares = list(zip(self._holdings, divide(share, demands), strict=True))
        for holding, own in shares:
            self._shrink(holding, own, evict=True)
            holding.group.draining = holding.footprint.bytes > own
        for holding, own in shares:
            most_bytes = min(own, room - self._held() + holding.footprint.bytes)
            self._grow(holding, most_bytes)
            if holding.is_stuck:
                self._shrink(holding, 0, evict=True)
                self._grow(holding, most_bytes)

    def _grow(self, holding: _Holding, most_bytes: float) -> None:
        if not (holding.lacks and (added := holding.add(most_bytes))):
            return
        allowed = not self._member or self._member.hold(self._held())
        if allowed and self._resize(Resize(holding.number, commit=added)):
            holding.group.grant([page for extent in added for page in self._plan.extent(extent)])
            return
        for extent in added:
            holding.drop(extent)
        if allowed:  # The system had no memory. That is back-pressure, as a full pool is.
            self._release(holding, added)

    def _shrink(
        self, holding: _Holding, most_bytes: int, evict: bool, spare_pages: int = 0
    ) -> None:
        if holding.footprint.bytes <= most_bytes or self._scheduler.has_imports:
            return
        dropped, free = [], len(holding.pool.free)
        for extent in holding.pool.vacancies(evict):
            free -= len(self._plan.extent(extent))
            if not evict and free < spare_pages:
                break
            holding.drop(extent)
            dropped.append(extent)
            if holding.footprint.bytes <= most_bytes:
                break
        if dropped:
            holding.pool.withdraw(set(dropped))
            self._release(holding, dropped)

    def _release(self, holding: _Holding, extents: list[int]) -> None:
        self._resize(Resize(holding.number, release=extents))
        if self._member:
            self._member.hold(self._held())
