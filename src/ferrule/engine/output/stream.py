"""The output of sequences that were submitted together, as its one reader sees it."""

import asyncio
import math
from collections import OrderedDict
from collections.abc import Callable
from typing import Self

from ferrule.engine.account import Reservation
from ferrule.engine.job_memory import RowReservation
from ferrule.engine.output.events import ABORTED, Delta
from ferrule.engine.output.state import OutputState
from ferrule.protocol.messages import Finish


class Stream:
    """An async iterator of Deltas that ends when every sequence has finished.

    Use it in a `with` block: leaving the block, by cancellation too, aborts what still runs,
    and gives back the memory that was reserved. So leave it only once the output is sent.
    A wait may time out or be cancelled without losing a Delta. What the reader has not taken
    is merged into one Delta for each sequence, so a slow reader delays nobody.
    """

    def __init__(
        self,
        sequences: list[OutputState],
        interval: int,
        end: Callable[[list[OutputState], Finish], None],
        reservation: Reservation | RowReservation,
    ) -> None:
        self.express: Callable[[Callable[[], Delta]], bool] | None = None
        """While the reader waits, this may take a Delta in its place, and says whether it did.

        That saves waking a task for each token. A sequence's first and last Delta never come here.
        """
        self._loop = asyncio.get_running_loop()
        self._sequences = sequences
        self._intervals: list[float] = [s.seq_input.stream_interval or interval for s in sequences]
        self._end, self._reservation = end, reservation
        self._running = len(sequences)
        self._unread: OrderedDict[int, None] = OrderedDict()  # indices, the longest waiting first
        self._reader: asyncio.Future[None] | None = None  # lighter than an Event
        for sequence in sequences:
            sequence.on_change = self._offer

    @property
    def running(self) -> bool:
        return self._running > 0

    @property
    def usage(self) -> tuple[int, int, int]:
        """Its prompt, cached and output tokens. A prompt counts once, whatever `n`."""
        firsts = [one for one in self._sequences if not one.seq_input.choice]
        return (
            sum(len(one.seq_input.request.prompt) for one in firsts),
            sum(one.cached_tokens for one in firsts),
            sum(len(one.tokens) for one in self._sequences),
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Delta:
        """The next Delta. A sequence gives one for every `stream_interval` tokens."""
        while not self._unread:
            if not self._running:
                raise StopAsyncIteration
            await self._change()
        index, _ = self._unread.popitem(last=False)
        return self._sequences[index].take()

    async def collect(self) -> list[Delta]:
        """Instead of iterating: wait for the end, and give one whole Delta a sequence, in order."""
        self._intervals = [math.inf] * len(self._sequences)
        while self._running:
            await self._change()
        self._unread.clear()
        return [sequence.take() for sequence in self._sequences]

    def abort(self, request_ids: set[str]) -> None:
        aborted = [one for one in self._sequences if one.seq_input.request_id in request_ids]
        self._end(aborted, ABORTED)

    def close(self) -> None:
        """Abort the sequences that still run. Harmless after the end."""
        if self._running:
            self._end(self._sequences, ABORTED)
        self._reservation.release()

    def _offer(self, sequence: OutputState) -> None:
        reader = None if self._reader is None or self._reader.done() else self._reader
        tokens = len(sequence.tokens)
        if sequence.finish:
            self._running -= 1
            self._reservation.sequence_ended()
        elif tokens >= sequence.counted and (
            refusal := self._reservation.grow(sequence.index, sequence.count_ahead())
        ):
            self._end(self._sequences, refusal)
            return
        elif tokens - sequence.taken < self._intervals[sequence.index]:
            return
        elif reader is not None and self.express and sequence.taken:
            try:
                if self.express(sequence.take):
                    return
            except Exception as error:  # It is the reader's, and our caller serves everyone.
                reader.set_exception(error)
                return
        self._unread[sequence.index] = None
        if reader is not None:
            reader.set_result(None)

    def _change(self) -> asyncio.Future[None]:
        self._reader = self._loop.create_future()
        return self._reader
