"""Logprobs as they are held between a step and a reply: 8 bytes each, where objects take 120."""

import struct
from collections.abc import Iterator
from functools import lru_cache
from itertools import chain
from operator import itemgetter
from typing import Any

from msgspec import Struct

from ferrule.protocol.step import TokenLogprobs

Row = tuple[Any, ...]
logprob_of = itemgetter(2)  # the logprob of a row's own token


def top_of(row: Row) -> Iterator[tuple[int, float]]:
    values = iter(row[3 : 3 + 2 * row[0]])
    return zip(values, values)  # noqa: B905 (there is an even number, and `strict` is slow)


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
    if len(scores) > 1:
        return b"".join([pack(top, named, s.logprob, *chain(*s.top), *s.named) for s in scores])
    return pack(top, named, scores[0].logprob, *chain(*scores[0].top), *scores[0].named)


class PackedLogprobs(Struct, frozen=True):
    """Reads what `pack_logprobs` wrote, one position at a time."""

    data: bytes | bytearray = b""

    def __len__(self) -> int:
        data = self.data
        return len(data) // row_format(data[0], data[1]).size if data else 0

    def __iter__(self) -> Iterator[TokenLogprobs]:
        for row in self.rows():
            yield TokenLogprobs(row[2], list(top_of(row)), list(row[3 + 2 * row[0] :]))

    def chosen(self) -> Iterator[float]:
        return map(logprob_of, self.rows())

    def rows(self) -> Iterator[Row]:
        """Quicker than TokenLogprobs. Read them with `logprob_of` and `top_of`."""
        data = self.data
        return row_format(data[0], data[1]).iter_unpack(data) if data else iter(())


NO_LOGPROBS = PackedLogprobs()
