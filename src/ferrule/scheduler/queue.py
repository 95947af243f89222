"""One tenant's waiting sequences, and the order in which they are admitted."""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Callable
from operator import attrgetter

from msgspec import Struct

from ferrule.scheduler.sequence import CallKey, Sequence

QUEUE_DEPTH = 128
"""How far into the queue a step looks, so that a long queue costs no more than a short one."""

MOST_OVERTAKES = 64
"""How often others may go ahead of a call's first sequence because they fit or are cached."""

by_order = attrgetter("order")


class WaitingCall(Struct, eq=False, gc=False):
    """The waiting sequences of one client call."""

    order: tuple[int, int]  # of the sequence that it began with
    sequences: list[Sequence]  # sorted by order; never empty
    last_admission: int = 0  # the queue's count of admissions at that time


class Queue:
    """It holds calls, so one with thousands of sequences hides no other."""

    def __init__(self, cache_aware: bool) -> None:
        self.calls: list[WaitingCall] = []  # sorted by order
        self._by_key: dict[CallKey, WaitingCall] = {}
        self._cache_aware = cache_aware
        self._admissions = 0

    def add(self, sequence: Sequence) -> None:
        if call := self._by_key.get(sequence.call):
            insort(call.sequences, sequence, key=by_order)
        else:
            call = self._by_key[sequence.call] = WaitingCall(sequence.order, [sequence])
            insort(self.calls, call, key=by_order)

    def remove(self, sequence: Sequence) -> None:
        call = self._by_key[sequence.call]
        del call.sequences[bisect_left(call.sequences, sequence.order, key=by_order)]
        if not call.sequences:
            del self.calls[bisect_left(self.calls, call.order, key=by_order)]
            del self._by_key[sequence.call]

    def admit(self, sequence: Sequence, passed: list[Sequence]) -> None:
        """Take out a sequence. It overtakes earlier arrivals, and those `passed` for lack of room.

        Only a call's first sequence counts that. Otherwise all of a large call would become
        overdue together, and go ahead of every newcomer.
        """
        call = self._by_key[sequence.call]
        for earlier in self.calls[: bisect_left(self.calls, call.order, key=by_order) + 1]:
            earlier.sequences[0].overtaken += 1
        for other in passed:
            its_call = self._by_key[other.call]
            if its_call.order > call.order and other is its_call.sequences[0]:
                other.overtaken += 1
        self._admissions += 1
        call.last_admission = self._admissions
        self.remove(sequence)

    def front(self) -> list[Sequence]:
        """The first sequences of the first calls."""
        calls = self.calls[:QUEUE_DEPTH]
        each = QUEUE_DEPTH // max(1, len(calls))
        return [sequence for call in calls for sequence in call.sequences[:each]]

    def candidates(
        self, match: Callable[[Sequence], int], running: Counter[CallKey], depth: int
    ) -> list[Sequence]:
        """Up to `depth` from the front, best first. `match` gives a sequence's cached tokens.

        Priority comes first and is strict. Then the call that would have the fewest running, the
        call whose last turn is longest ago, the longest cached prefix, and arrival.
        """
        calls, cache_aware = self.calls[:depth], self._cache_aware

        def own_rank(sequence: Sequence) -> tuple[bool, int]:
            may_wait = sequence.overtaken < MOST_OVERTAKES and not sequence.preemptions
            return may_wait, -match(sequence) if may_wait and cache_aware else 0

        each, ranked = depth // len(calls), []
        if len(calls) == 1:
            return sorted(calls[0].sequences[:depth], key=own_rank)
        for call in calls:
            own = call.sequences
            if len(own) > 1:
                own = sorted(own[:each], key=own_rank)
            count = running.get(own[0].call, 0)
            for sequence in own:
                turn, hit = -1, 0
                if sequence.overtaken < MOST_OVERTAKES and not sequence.preemptions:
                    turn, hit = call.last_admission, match(sequence) if cache_aware else 0
                ranked.append((call.order[0], count, turn, -hit, sequence.order, sequence))
                count += 1
        ranked.sort()
        return [entry[-1] for entry in ranked]
