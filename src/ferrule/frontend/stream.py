"""The output of a group of sequences, as its one reader sees it."""

from typing import Self

from ferrule.frontend.jobs import Delta


class Stream:
    """An async iterator of Deltas that ends when every sequence has finished.

    Use it in a `with` block: leaving the block, by cancellation too, aborts what still runs.
    A wait may time out or be cancelled without losing a Delta. What the reader has not taken
    is merged into one Delta for each sequence, so a slow reader delays nobody.
    """

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Delta:
        """The next Delta. A sequence gives one for every --stream-interval tokens."""
        raise NotImplementedError

    async def collect(self) -> list[Delta]:
        """Instead of iterating: wait for the end, and give one whole Delta a job, in order."""
        raise NotImplementedError

    def close(self) -> None:
        """Abort the sequences that still run. Harmless after the end."""
        raise NotImplementedError
