"""The sequences whose next token waits for a grammar's mask, and what they may hold meanwhile."""

from ferrule.scheduler.sequence import Sequence


class MaskWaits:
    def __init__(self) -> None:
        self.giving_way: dict[int, Sequence] = {}  # decoders whose masks are long in coming
        self.unqueued: dict[int, Sequence] = {}  # pre-empted, and not queued until they have one

    def begin(self, sequence: Sequence, late: bool, gives_way: bool) -> None:
        sequence.awaits_mask = True
        sequence.late |= late
        if gives_way:
            self.giving_way[sequence.id] = sequence

    def end(self, sequence: Sequence) -> bool:
        """Says whether it was pre-empted meanwhile, and must now be queued."""
        sequence.awaits_mask = False
        self.giving_way.pop(sequence.id, None)
        return self.unqueued.pop(sequence.id, None) is not None

    def victim(self) -> Sequence | None:
        """One that gives way to a waiting sequence, and has no run in flight."""
        return next((s for s in self.giving_way.values() if s.computed == s.planned), None)
