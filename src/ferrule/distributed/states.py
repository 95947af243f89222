"""Which rank holds which bytes of a checkpoint, so that a transfer suits any number of ranks."""

from bisect import bisect_right
from collections.abc import Iterator
from typing import NamedTuple

from ferrule.program.program import Program
from ferrule.protocol.executor import StateBytes


class _Stretch(NamedTuple):
    """In bytes."""

    start: int  # in the checkpoint of the whole model
    stop: int
    own_start: int  # in the rank's


class StateShard:
    def __init__(self, placed: Program) -> None:
        self._stretches: list[_Stretch] = []
        whole = own = 0
        for state in (op.state for op in placed.recurrences):
            for _ in range(state.planes):
                start, stop = whole + 4 * state.held.start, whole + 4 * state.held.stop
                self._stretches.append(_Stretch(start, stop, own))
                whole, own = whole + 4 * state.width, own + stop - start

    def cut(self, piece: StateBytes) -> Iterator[StateBytes]:
        """Views of the bytes that the rank holds, each with its offset in the rank's checkpoint."""
        checkpoint, offset, data = piece
        first = bisect_right(self._stretches, offset, key=lambda stretch: stretch.stop)
        for stretch in self._stretches[first:]:
            start, stop = max(stretch.start, offset), min(stretch.stop, offset + len(data))
            if start >= stop:
                return
            own_offset = stretch.own_start + start - stretch.start
            yield StateBytes(checkpoint, own_offset, data[start - offset : stop - offset])
