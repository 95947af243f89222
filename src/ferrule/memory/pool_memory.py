"""The memory behind a runner's KV pool, which is committed and released in extents."""

import mmap
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from ferrule.protocol.footprint import CHUNK_BYTES, Footprint
from ferrule.protocol.plan import Plan
from ferrule.protocol.step import Resize
from ferrule.utils.system import (
    discard_memory,
    free_memory_bytes,
    keep_out_of_dumps,
    reserve_memory,
)

MARGIN_BYTES = 64 * 2**20  # of the system's memory, which the pool leaves alone
CREDIT_BYTES = MARGIN_BYTES // 2  # go out between two readings of it, which take 2 ms each


class Space(Protocol):
    """Addresses that never change, in chunks of CHUNK_BYTES."""

    def commit(self, chunks: list[int]) -> bool:
        """False if the memory is not to be had. Some of the chunks may then be committed."""

    def release(self, chunks: list[int]) -> None: ...


class HostSpace:
    """The system commits a chunk when it is first written, so `commit` only looks for room."""

    def __init__(self, memory: NDArray[np.uint8]) -> None:
        """It starts on a chunk, and nothing else lives in the rest of its last one."""
        assert memory.ctypes.data % CHUNK_BYTES == 0 or not memory.size
        self.memory = memory
        self._credit_bytes = 0
        keep_out_of_dumps(memory.ctypes.data, -(-memory.size // CHUNK_BYTES) * CHUNK_BYTES)

    @classmethod
    def reserve(cls, size: int) -> "HostSpace":
        memory = np.frombuffer(reserve_memory(size + 2 * CHUNK_BYTES), np.uint8)
        return cls(memory[-memory.ctypes.data % CHUNK_BYTES :][:size])

    def commit(self, chunks: list[int]) -> bool:
        self._credit_bytes -= (size := len(chunks) * CHUNK_BYTES)
        if self._credit_bytes < 0:
            self._credit_bytes = min(free_memory_bytes() - MARGIN_BYTES - size, CREDIT_BYTES)
        return self._credit_bytes >= 0

    def release(self, chunks: list[int]) -> None:
        for chunk in chunks:
            discard_memory(self.memory.ctypes.data + chunk * CHUNK_BYTES, CHUNK_BYTES)

    def fill(self) -> None:
        self.memory[:: mmap.PAGESIZE] = 0


class PoolMemory:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._regions: list[tuple[Space, Footprint]] = []
        self._extents: set[int] = set()

    def add(self, space: Space, stride: int) -> None:
        """A region with so many bytes for each page."""
        footprint = Footprint([stride])
        self._regions.append((space, footprint))
        if not all(space.commit(*footprint.add(pages)) for pages in self._plan.padding_pages):
            raise MemoryError

    def resize(self, change: Resize) -> bool:
        leaving, extent = self._extents.intersection(change.release), self._plan.extent
        self._extents = self._extents.union(change.commit) - leaving
        enough = True
        for space, footprint in self._regions:
            space.release([c for e in leaving for c in footprint.remove(extent(e))[0]])
            fresh = [chunk for e in change.commit for chunk in footprint.add(extent(e))[0]]
            enough = enough and (not fresh or space.commit(fresh))
        return enough
