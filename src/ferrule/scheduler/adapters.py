"""Keeps the running sequences' adapters within the plan's slots, over all attention groups."""

from collections import Counter

from ferrule.scheduler.queue import MOST_OVERTAKES
from ferrule.scheduler.sequence import Sequence


class AdapterLimit:
    """A sequence waits while all slots have other adapters. The base model needs no slot.

    Adapters that always have new requests would keep their slots for ever. So once a sequence is
    overdue, the adapter with the fewest sequences takes no more, and its slot is kept for that one.
    """

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._running: Counter[str] = Counter()
        self._starts = 0
        # By adapter, oldest first: a sequence that was refused, and the count of starts by then.
        self._refused: dict[str, tuple[Sequence, int]] = {}

    def admits(self, sequence: Sequence) -> bool:
        adapter, running, overdue = sequence.adapter, self._running, self._overdue()
        if adapter in running:
            is_closed = overdue and len(running) == self._slots
            return not (is_closed and adapter == min(running, key=running.__getitem__))
        kept = 1 if overdue and overdue != adapter else 0
        if len(running) + kept < self._slots:
            return True
        self._refused.setdefault(adapter, (sequence, self._starts))
        return False

    def start(self, sequence: Sequence) -> None:
        self._running[sequence.adapter] += 1
        self._starts += 1
        self._refused.pop(sequence.adapter, None)

    def release(self, sequence: Sequence) -> None:
        self._running -= Counter([sequence.adapter])

    def give_up_slot(self) -> bool:
        """Call when no step can be built. False unless a slot was kept, and is now open to all.

        If its sequence is too far back in a queue to be seen, nothing else would ever run.
        """
        overdue = None if self._running else self._overdue()
        return bool(overdue and self._refused.pop(overdue))

    def _overdue(self) -> str | None:
        while self._refused:
            adapter, (sequence, starts) = next(iter(self._refused.items()))
            if not sequence.stopped:
                return adapter if self._starts - starts >= MOST_OVERTAKES else None
            del self._refused[adapter]
        return None
