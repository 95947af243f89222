"""The waiting sequences, and the order in which they are admitted."""

from bisect import bisect_left, insort
from collections.abc import Callable
from operator import attrgetter

from ferrule.scheduler.sequence import Sequence

QUEUE_DEPTH = 128
"""How far into the queue a step looks, so that a long queue costs no more than a short one."""

MOST_OVERTAKES = 64
"""How many later arrivals may overtake a sequence because more of their prompt is cached."""

by_order = attrgetter("order")


class Queue:
    """Priority comes first and is strict. Then the longest cached prefix, then arrival."""

    def __init__(self, cache_aware: bool) -> None:
        self.waiting: list[Sequence] = []  # sorted by order
        self._cache_aware = cache_aware

    def add(self, sequence: Sequence) -> None:
        insort(self.waiting, sequence, key=by_order)

    def remove(self, sequence: Sequence) -> int:
        """Take a sequence out, and give the place that it had."""
        place = bisect_left(self.waiting, sequence.order, key=by_order)
        del self.waiting[place]
        return place

    def admit(self, sequence: Sequence) -> None:
        for earlier in self.waiting[: self.remove(sequence)]:
            earlier.overtaken += 1

    def candidates(self, match: Callable[[Sequence], int]) -> list[Sequence]:
        """The front of the queue, best first. `match` gives a sequence's cached tokens."""

        def rank(sequence: Sequence) -> tuple[int, bool, int]:
            may_wait = sequence.overtaken < MOST_OVERTAKES and not sequence.preemptions
            return sequence.order[0], may_wait, -match(sequence) if may_wait else 0

        front = self.waiting[:QUEUE_DEPTH]
        return sorted(front, key=rank) if self._cache_aware else front
