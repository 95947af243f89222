"""The transport between CPU ranks on one host. A receiver reads the sender's box in place."""

import mmap
import os
from collections import deque
from collections.abc import Sequence

import numpy as np

from ferrule.backends.cpu import _native
from ferrule.backends.transport import Rows
from ferrule.protocol.plan import Plan


class SharedMemory:
    """A box holds rows of fp32, and at its end the first row that each rank is to read."""

    def __init__(self, descriptor: int, plan: Plan, rank: int) -> None:
        ranks = plan.mesh.ranks
        self._rank, self._room = rank, plan.outbox_bytes // 4
        self._box = self._room + -(-ranks // 16) * 16
        size = _native.Mailboxes.bytes_for(ranks, 4 * self._box)
        os.ftruncate(descriptor, size)
        self._floats = np.frombuffer(mmap.mmap(descriptor, size), np.float32)
        self._integers = self._floats.view(np.int32)
        self.boxes = _native.Mailboxes(self._floats.view(np.uint8), ranks, rank, 4 * self._box)
        self._at = self._width = 0
        self._open: deque[tuple[range, Sequence[int], int]] = deque()

    def outbox(self, rows: int, like: Rows) -> Rows:
        self._at, self._width = self.boxes.claim() // 4, like.shape[1]
        room = self._floats[self._at : self._at + self._room]
        return room[: rows * self._width].reshape(rows, self._width)

    def post(self, ranks: range, spans: Sequence[range], counts: Sequence[int]) -> None:
        table = self._at + self._room
        self._integers[table + ranks.start : table + ranks.stop] = [span.start for span in spans]
        self.boxes.post()
        self._open.append((ranks, counts, self._width))

    def take(self) -> list[Rows]:
        ranks, counts, width = self._open.popleft()
        first, parts = self.boxes.take(ranks.start, len(ranks)) // 4, []
        for member, count in enumerate(counts):
            box = first + member * self._box
            start = box + width * self._integers.item(box + self._room + self._rank)
            parts.append(self._floats[start : start + count * width].reshape(count, width))
        return parts

    def close(self) -> None:
        """Every rank's waits now fail."""
        self._integers[0] = -1
