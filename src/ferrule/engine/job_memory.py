"""The front-end memory of jobs, whose rows wait for it where a client's call would be refused."""

import asyncio


class JobMemory:
    """Rows get it in the order in which they ask."""

    def __init__(self, limit: int) -> None:
        self.limit, self.used = limit, 0
        self._sequences = 0  # that are sure to give memory back
        self._turn = asyncio.Lock()
        self._freed = asyncio.Event()

    async def reserve(self, size: int, outputs: list[int], streams: bool) -> "RowReservation":
        """`outputs` has the part of `size` that is for each sequence's output."""
        async with self._turn:
            # With none of those, nothing might ever be freed, so even a large row goes ahead.
            while self._sequences and self.used + size > self.limit:
                self._freed.clear()
                await self._freed.wait()
            return RowReservation(self, size, outputs, streams)

    def add(self, size: int, sequences: int) -> None:
        """Negative numbers give back."""
        self.used += size
        self._sequences += sequences
        if size < 0 or not self._sequences:
            self._freed.set()


class RowReservation:
    """What one row holds. A Stream uses it as it does a call's Reservation."""

    def __init__(self, memory: JobMemory, size: int, outputs: list[int], streams: bool) -> None:
        self._memory, self._size, self._outputs = memory, size, outputs
        self._sequences, self._streams = len(outputs), streams
        memory.add(size, len(outputs))

    def sequence_ended(self) -> None:
        if self._streams:  # Its reader may never come to release it.
            self._sequences -= 1
            self._memory.add(0, -1)

    def grow(self, index: int, output_bytes: int) -> None:
        """A long output is never refused. It keeps further rows waiting instead."""
        if (more := output_bytes - self._outputs[index]) > 0:
            self._outputs[index] = output_bytes
            self._size += more
            self._memory.add(more, 0)

    def release(self) -> None:
        """Safe to repeat."""
        self._memory.add(-self._size, -self._sequences)
        self._size = self._sequences = 0
