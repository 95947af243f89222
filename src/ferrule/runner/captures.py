"""Reads the hidden states and routed experts that requests ask for, after each step.

A sequence that is admitted again sends all of them again, so nothing here outlives a req_index.
"""

from collections import defaultdict
from dataclasses import dataclass

from ferrule.protocol.executor import Backend
from ferrule.protocol.plan import CAPTURE_PAGES
from ferrule.protocol.request import Capture
from ferrule.protocol.step import CapturedRows, SequenceOutput, Step


@dataclass
class _Reading:
    captures: tuple[Capture, ...]
    pages: list[int]  # of cache group 0, numbered over all attention groups
    computed: int
    read: int  # the first position that has not been read


class CaptureReader:
    def __init__(self, target: Backend) -> None:
        self._target, self._plan = target, target.plan
        self._readings: dict[int, _Reading] = {}  # by req_index

    def add_rows(self, step: Step, results: list[SequenceOutput]) -> None:
        """Call it once the step's draft tokens have been accepted, and so moved into place."""
        size, wanted = self._plan.kv.page_size, self._advance(step, results)
        pieces: dict[tuple[int, Capture], list[bytes]] = defaultdict(list)
        for first in range(0, len(wanted), CAPTURE_PAGES):
            some = wanted[first : first + CAPTURE_PAGES]
            states = self._target.read_hidden([r.pages[span.start // size] for _, r, span in some])
            for rows, (index, reading, span) in zip(
                states.reshape(len(some), size, -1), some, strict=True
            ):
                edge = span.start // size * size
                for capture in reading.captures:
                    if (start := max(span.start, capture.start)) < span.stop:
                        offset, width = self._plan.captures[capture.kind]
                        own = rows[start - edge : span.stop - edge, offset : offset + width]
                        pieces[index, capture].append(own.tobytes())
        for (index, capture), parts in pieces.items():
            data, end = b"".join(parts), self._readings[step.scheduled[index].req_index].computed
            start = end - len(data) // capture.row_bytes
            results[index].captured.append(CapturedRows(capture.kind, start, data))

    def _advance(
        self, step: Step, results: list[SequenceOutput]
    ) -> list[tuple[int, _Reading, range]]:
        """The positions to read, page by page, each with its index in the step."""
        plan, size, wanted = self._plan, self._plan.kv.page_size, []
        for new in step.new_sequences:
            self._readings.pop(new.req_index, None)
            if captures := new.request.captures:
                start = min(capture.start for capture in captures)
                self._readings[new.req_index] = _Reading(captures, [], new.cached, start)
        for index, (seq, result) in enumerate(zip(step.scheduled, results, strict=True)):
            if reading := self._readings.get(seq.req_index):
                first_page = seq.req_index // plan.max_running_requests * plan.pages
                reading.pages += (first_page + page for page in seq.pages[:: len(plan.caches)])
                reading.computed += seq.rows + max(0, len(result.tokens) - 1)
                while reading.read < reading.computed:
                    end = min(reading.computed, (reading.read // size + 1) * size)
                    wanted.append((index, reading, range(reading.read, end)))
                    reading.read = end
        return wanted
