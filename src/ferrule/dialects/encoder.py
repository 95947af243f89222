"""Writes JSON whose long lists are made a batch at a time, while the client reads."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

import msgspec

from ferrule.engine.limits import PIECE_BYTES

BATCH_VALUES = 1024
_GAP = b"\0"  # JSON escapes this byte, so no text can hold it


class LazyList:
    """A JSON array that can be encoded once. Its items may hold more of them."""

    def __init__(self, items: Iterable[Any], batch_size: int) -> None:
        self._items, self._batch_size = iter(items), batch_size

    def batches(self) -> Iterator[list[Any]]:
        while batch := list(islice(self._items, self._batch_size)):
            yield batch


class LazyString:
    """A JSON string that can be encoded once, from pieces that need no escapes."""

    def __init__(self, pieces: Iterable[bytes]) -> None:
        self.pieces = pieces


class GrowingList:
    """A JSON array that is sent again whenever it has grown. It holds its items as JSON."""

    def __init__(self) -> None:
        self._runs: list[bytes] = []  # of items, with the commas between them

    def extend(self, items: list[Any] | LazyList) -> list[msgspec.Raw] | LazyList:
        """Adds the items, and gives the whole array."""
        runs = self._runs
        for batch in items.batches() if isinstance(items, LazyList) else filter(None, [items]):
            run = msgspec.json.encode(batch)[1:-1]
            if runs and len(runs[-1]) < PIECE_BYTES:
                runs[-1] += b"," + run
            else:
                runs.append(run)
        whole = list(map(msgspec.Raw, runs))
        return LazyList(whole, 1) if len(whole) > 1 else whole


class ReplyEncoder:
    """For one reply. `encode` leaves a gap for each lazy value, and `pieces` fills the gaps."""

    def __init__(self) -> None:
        gaps: list[LazyList | LazyString] = []

        def leave_gap(items: LazyList | LazyString) -> msgspec.Raw:
            gaps.append(items)
            return msgspec.Raw(_GAP)

        self.gaps = gaps
        self.encode = msgspec.json.Encoder(enc_hook=leave_gap).encode

    def pieces_of(self, value: object) -> Iterator[bytes]:
        return self.pieces(self.encode(value))

    def pieces(self, encoded: bytes) -> Iterator[bytes]:
        """Takes all that `encode` gave since the last call. Only the last piece is a short one."""
        piece = bytearray()
        for part in self._fill(encoded):
            piece += part
            if len(piece) >= PIECE_BYTES:
                yield bytes(piece)
                piece.clear()
        yield bytes(piece)

    def _fill(self, encoded: bytes) -> Iterator[bytes]:
        gaps = self.gaps.copy()
        self.gaps.clear()
        head, *tails = encoded.split(_GAP)
        yield head
        for items, tail in zip(gaps, tails, strict=True):
            if isinstance(items, LazyString):
                yield from chain([b'"'], items.pieces, [b'"', tail])
                continue
            yield b"["
            for number, batch in enumerate(items.batches()):
                yield b"," if number else b""
                yield from self._fill(self.encode(batch)[1:-1])
            yield b"]" + tail
