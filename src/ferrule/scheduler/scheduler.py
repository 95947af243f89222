"""The one scheduler of all ranks. A step is its attention groups' parts, one after the other."""

from collections import deque

from msgspec.structs import astuple, replace

from ferrule.config.settings import Settings
from ferrule.protocol.messages import Abort, Arrived, Event, Flush, Load, Report, Sent, Submit
from ferrule.protocol.plan import Plan
from ferrule.protocol.step import Outcome, Step
from ferrule.scheduler.dp_scheduler import Group
from ferrule.scheduler.transfers import Dock


class Scheduler:
    """`next_step` may run one step ahead of `commit`, which takes the oldest step in flight."""

    def __init__(self, plan: Plan, settings: Settings, empty: bool = False) -> None:
        """If `empty`, each group has only the pages that it is granted."""
        self._dock = Dock(plan)
        self.groups = [Group(plan, settings, n, self._dock, empty) for n in range(plan.mesh.groups)]
        self.usable_pages = 0  # for the load; set by whoever knows a memory pool's size
        self._homes: dict[int, Group] = {}  # of each sequence that has not stopped
        # Each step, and which groups have how many of its runs.
        self._flights: deque[tuple[Step, list[tuple[Group, int]]]] = deque()

    @property
    def idle(self) -> bool:
        return not (self._homes or self._flights or self._dock.imports)

    @property
    def has_imports(self) -> bool:
        """The next step writes to pages that may be free again by now."""
        return bool(self._dock.imports)

    @property
    def awaits_peer(self) -> bool:
        return any(group.awaits_peer for group in self.groups)

    @property
    def load(self) -> Load:
        loads = (astuple(group.load) for group in self.groups)
        return replace(Load(*map(sum, zip(*loads, strict=True))), usable_pages=self.usable_pages)

    def handle(self, event: Event) -> None:
        match event:
            case Submit():
                self._homes[event.sequence_id] = self.groups[event.group]
                self.groups[event.group].submit(event)
            case Abort() if event.sequence_id in self._homes:
                self._homes.pop(event.sequence_id).abort(event.sequence_id)
            case Arrived() if event.sequence_id in self._homes:
                self._homes[event.sequence_id].take_import(event)
            case Arrived():
                self._dock.freed += event.berths
            case Sent():
                for berth in event.berths:
                    self._dock.berths.give(berth)
            case Flush():
                for group in self.groups:
                    group.flush()

    def next_step(self) -> Step | None:
        """None means that nothing can run before the next commit or event."""
        step, shares = Step([], [], self._dock.imports), []
        self._dock.imports = []
        decoding = sum(group.decoding for group in self.groups)
        for group in self.groups:
            if part := group.next_step(paced=decoding > group.decoding):
                step.admits += part.admits
                step.runs += part.runs
                step.exports += part.exports
                shares.append((group, len(part.runs)))
        if not (shares or step.imports):
            return None
        self._flights.append((step, shares))
        return step

    def commit(self, outcome: Outcome) -> Report:
        (step, shares), updates, first = self._flights.popleft(), [], 0
        for group, count in shares:
            updates += group.commit(outcome.results[first : first + count], outcome.seconds)
            first += count
        for update in updates:
            if update.finish:
                del self._homes[update.sequence_id]
        freed = [berth for _, berth in step.imports]
        return Report(updates, self.load, traffic=outcome.traffic, freed=freed)

    def take_notices(self) -> Report | None:
        """What the front end should hear at once, with no step to wait for."""
        dock = self._dock
        if not (dock.notices or dock.freed):
            return None
        report = Report(dock.notices, self.load, freed=dock.freed)
        dock.notices, dock.freed = [], []
        return report
