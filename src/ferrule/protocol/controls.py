"""Controls: work for the ranks that is not a step. runner/controls.py handles them."""

from msgspec import Struct

from ferrule.protocol.step import Resize


class LoadAdapter(Struct, tag=True, array_like=True, frozen=True):
    adapter: str  # its id, as in CacheKey
    folder: str
    digest: str  # that the folder's files must have
    pinned: bool = False


class UnloadAdapter(Struct, tag=True, array_like=True, frozen=True):
    """No sequence uses the adapter any more. An unknown id is ignored."""

    adapter: str


Change = LoadAdapter | UnloadAdapter
"""What the front end asks of every rank of every copy. All of them apply it, or none."""


class Prepare(Struct, tag=True, array_like=True):
    """Do all of a change that can be refused, and nothing that a step could notice."""

    change: Change


class Conclude(Struct, tag=True, array_like=True):
    """Apply the prepared change, if there is one, or drop it. No rank refuses this."""

    commit: bool


Control = Resize | Prepare | Conclude
"""One with a `group` field goes to that attention group's ranks, and any other to all the ranks."""
