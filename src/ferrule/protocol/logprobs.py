"""Logprobs as they are held between a step and a reply: 8 bytes each, where objects take 120."""

import struct
from collections.abc import Iterator
from functools import lru_cache
from itertools import chain
from typing import Any

from msgspec import Struct

from ferrule.protocol.step import TokenLogprobs


@lru_cache(maxsize=1024)
def row_format(top: int, named: int) -> struct.Struct:
    """One position: the two counts, the logprob, `top` ids with their logprobs, the named ones.

    Executors compute logprobs in float32, so nothing is rounded.
    """
    return struct.Struct(f"<BBf{'if' * top}{named}f")


def pack_logprobs(scores: list[TokenLogprobs]) -> bytes:
    """Of one request, so all have as many alternatives and named tokens."""
    if not scores:
        return b""
    top, named = len(scores[0].top), len(scores[0].named)
    pack = row_format(top, named).pack
    return b"".join([pack(top, named, s.logprob, *chain(*s.top), *s.named) for s in scores])


class PackedLogprobs(Struct, frozen=True):
    """Reads what `pack_logprobs` wrote, one position at a time."""

    data: bytes | bytearray = b""

    def __len__(self) -> int:
        data = self.data
        return len(data) // row_format(data[0], data[1]).size if data else 0

    def __iter__(self) -> Iterator[TokenLogprobs]:
        for row in self._rows():
            end = 3 + 2 * row[0]
            top = list(zip(row[3:end:2], row[4:end:2], strict=True))
            yield TokenLogprobs(row[2], top, list(row[end:]))

    def chosen(self) -> Iterator[float]:
        """The logprob of each position's own token."""
        return (row[2] for row in self._rows())

    def _rows(self) -> Iterator[tuple[Any, ...]]:
        data = self.data
        return row_format(data[0], data[1]).iter_unpack(data) if data else iter(())


NO_LOGPROBS = PackedLogprobs()
