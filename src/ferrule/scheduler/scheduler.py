"""The one scheduler of all ranks. A step is its attention groups' parts, one after the other."""

from collections import deque

from msgspec.structs import astuple

from ferrule.core.messages import Abort, Event, Load, Report, Submit
from ferrule.core.plan import Plan
from ferrule.core.settings import Settings
from ferrule.core.step import Outcome, Step
from ferrule.scheduler.group import Group


class Scheduler:
    """`next_step` may run one step ahead of `commit`, which takes the oldest step in flight."""

    def __init__(self, plan: Plan, settings: Settings) -> None:
        self.groups = [Group(plan, settings, number) for number in range(plan.mesh.groups)]
        self._homes: dict[int, Group] = {}  # of each sequence that has not stopped
        self._flights: deque[list[tuple[Group, int]]] = deque()  # who has how many of the runs

    @property
    def idle(self) -> bool:
        return not self._homes and not self._flights

    @property
    def load(self) -> Load:
        return Load(*map(sum, zip(*(astuple(group.load) for group in self.groups), strict=True)))

    def handle(self, event: Event) -> None:
        if isinstance(event, Submit):
            self._homes[event.sequence_id] = self.groups[event.group]
            self.groups[event.group].handle(event)
        elif not isinstance(event, Abort):
            for group in self.groups:
                group.handle(event)
        elif home := self._homes.pop(event.sequence_id, None):
            home.handle(event)

    def next_step(self) -> Step | None:
        """None means that nothing can run before the next commit or event."""
        step, shares = Step([], []), []
        decoding = sum(group.decoding for group in self.groups)
        for group in self.groups:
            if part := group.next_step(paced=decoding > group.decoding):
                step.admits += part.admits
                step.runs += part.runs
                shares.append((group, len(part.runs)))
        if not shares:
            return None
        self._flights.append(shares)
        return step

    def commit(self, outcome: Outcome) -> Report:
        updates, first = [], 0
        for group, count in self._flights.popleft():
            updates += group.commit(outcome.results[first : first + count], outcome.seconds)
            first += count
        for update in updates:
            if update.finish:
                del self._homes[update.sequence_id]
        return Report(updates, self.load, traffic=outcome.traffic)
