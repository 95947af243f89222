"""What the scheduler asks of the tiered cache's files, and what it hears back.

An entry is what one lifetime keeps for one page of a prefix. Its name is the prefix's digest and
one byte for its kind, which indexes Tiers.widths. Jobs of one type are answered in order.
"""

from msgspec import Struct

FULL = 0
"""The kind of the full groups' pages. Each window is a kind, and checkpoints are the last."""


def entry_name(digest: bytes, kind: int) -> bytes:
    return digest + bytes([kind])


class Lookup(Struct):
    """Which entries of a prompt have files."""

    sequence_id: int
    digests: list[bytes]  # of each page that may come from the cache
    known: int  # so many leading pages need no FULL entry
    kinds: list[int]  # the others to look for,
    first: int  # from this page on


class LookedUp(Struct):
    sequence_id: int
    pages: int  # the leading ones that are known, or have a FULL entry
    others: set[bytes]  # the entries of the other kinds for those pages


class ReadEntry(Struct):
    name: bytes
    buffers: list[int]  # of the host cache


class EntryRead(Struct):
    ok: bool


class WriteEntry(Struct):
    name: bytes
    buffers: list[int]


class EntryWritten(Struct):
    ok: bool


class Touch(Struct):
    """These entries were used, so their files should be the last to go; the last one last."""

    names: list[bytes]


class Touched(Struct):
    missing: list[bytes]


class Stalled(Struct):
    """The disk does not answer, so no sequence should wait for it. Its answers may still come."""


FileJob = Lookup | ReadEntry | WriteEntry | Touch
FileEvent = LookedUp | EntryRead | EntryWritten | Touched | Stalled
