"""The memory that some extents of the KV pool take, as the operating system counts it."""

from collections import Counter
from collections.abc import Sequence

CHUNK_BYTES = 2**21
"""Memory comes and goes in these: a CPU's huge page, and a GPU's unit of virtual memory."""


class Footprint:
    """A region has `stride` bytes for each page. Two extents may share one of its chunks."""

    def __init__(self, strides: Sequence[int], fixed_bytes: int = 0) -> None:
        self._users = [(stride, Counter[int]()) for stride in strides]
        self._fixed_bytes = fixed_bytes

    @property
    def bytes(self) -> int:
        return self._fixed_bytes + CHUNK_BYTES * sum(len(users) for _, users in self._users)

    def add(self, pages: range) -> list[list[int]]:
        """For each region, the chunks that were not needed before."""
        fresh = []
        for stride, users in self._users:
            users.update(chunks := _chunks(pages, stride))
            fresh.append([chunk for chunk in chunks if users[chunk] == 1])
        return fresh

    def remove(self, pages: range) -> list[list[int]]:
        """For each region, the chunks that are needed no more."""
        unused = []
        for stride, users in self._users:
            users.subtract(chunks := _chunks(pages, stride))
            unused.append([chunk for chunk in chunks if not users[chunk]])
            for chunk in unused[-1]:
                del users[chunk]
        return unused


def _chunks(pages: range, stride: int) -> range:
    return range(pages.start * stride // CHUNK_BYTES, -(-pages.stop * stride // CHUNK_BYTES))
