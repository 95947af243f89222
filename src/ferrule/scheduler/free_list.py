"""Free numbers: of pages, checkpoints, req_indices and staging buffers."""

from collections.abc import Iterable
from heapq import heappop, heappush


class FreeList:
    """Hands out the numbers below `size`, lowest first: memory is committed on first touch."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.untouched = 0  # this number and those above it were never handed out
        self.returned: list[int] = []  # a heap

    def __len__(self) -> int:
        return self.size - self.untouched + len(self.returned)

    def take(self) -> int:
        if self.returned:
            return heappop(self.returned)
        assert self.untouched < self.size
        self.untouched += 1
        return self.untouched - 1

    def give(self, number: int) -> None:
        heappush(self.returned, number)

    def give_all(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            heappush(self.returned, number)
