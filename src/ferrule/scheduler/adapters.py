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
        # By adapter and by being in the background, oldest first: a sequence that was refused,
        # and the count of starts by then.
        self._refused: dict[tuple[str, bool], tuple[Sequence, int]] = {}

    def admits(self, sequence: Sequence) -> bool:
        adapter, running = sequence.adapter, self._running
        overdue = self._overdue(sequence.background)
        if adapter in running:
            is_closed = overdue and len(running) == self._slots
            return not (is_closed and adapter == min(running, key=running.__getitem__))
        kept = 1 if overdue and overdue != adapter else 0
        if len(running) + kept < self._slots:
            return True
        self._refused.setdefault((adapter, sequence.background), (sequence, self._starts))
        return False

    def start(self, sequence: Sequence) -> None:
        self._running[sequence.adapter] += 1
        self._starts += 1
        self._refused.pop((sequence.adapter, sequence.background), None)

    def sole_holders(self, sequences: list[Sequence]) -> list[Sequence]:
        """The fewest of these that free a slot by leaving. Empty if none would."""
        counts = Counter(sequence.adapter for sequence in sequences if sequence.adapter)
        theirs = (adapter for adapter in counts if counts[adapter] == self._running[adapter])
        adapter = min(theirs, key=counts.__getitem__, default=None)
        return [sequence for sequence in sequences if sequence.adapter == adapter]

    def release(self, sequence: Sequence) -> None:
        self._running -= Counter([sequence.adapter])

    def give_up_slot(self) -> bool:
        """Call when no step can be built. False unless a slot was kept, and is now open to all.

        If its sequence is too far back in a queue to be seen, nothing else would ever run.
        """
        if self._running or not self._overdue(background=True):
            return False
        del self._refused[next(iter(self._refused))]
        return True

    def _overdue(self, background: bool) -> str | None:
        """The adapter to keep a slot for. Only `background` sequences wait for one of theirs."""
        for key, (sequence, starts) in list(self._refused.items()):
            if sequence.stopped:
                del self._refused[key]
            elif background or not sequence.background:
                return sequence.adapter if self._starts - starts >= MOST_OVERTAKES else None
        return None
