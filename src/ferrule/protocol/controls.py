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


# The parts of a model's identity that an update changes.
FILE_FACTS = ("the checkpoint", "the config", "the draft")


class PushedTensor(Struct, array_like=True, frozen=True):
    type: str
    shape: tuple[int, ...]
    digest: str  # of its bytes, and the name of its file


class Weights(Struct, frozen=True):
    """A checkpoint, and the tensors that a trainer has pushed in place of its own."""

    digest: str  # of all the content
    files: dict[str, str]  # the FILE_FACTS that the checkpoint must have; none if all is pushed
    load_format: str
    folder: str = ""  # if not the one that the server began with
    pushed_folder: str = ""
    pushed: dict[str, PushedTensor] = {}  # by the checkpoint's names
    dropped: list[str] = []  # its copy of an embedding that was pushed

    @property
    def are_first(self) -> bool:
        return not (self.folder or self.pushed)

    @property
    def identity(self) -> dict[str, str]:
        return {"the checkpoint": self.digest, "the config": self.files.get("the config", "")}


class LoadWeights(Struct, tag=True, array_like=True, frozen=True):
    """A rank that holds these already does nothing."""

    weights: Weights


class ReleaseMemory(Struct, tag=True, array_like=True, frozen=True):
    """Free the weights, the KV pool and any graphs. No step comes until a LoadWeights."""


Change = LoadAdapter | UnloadAdapter | LoadWeights | ReleaseMemory
"""What the front end asks of every rank of every copy. All of them apply it, or none."""


class Prepare(Struct, tag=True, array_like=True):
    """Do all of a change that can be refused, and nothing that a step could notice."""

    change: Change


class Conclude(Struct, tag=True, array_like=True):
    """Apply the prepared change, if there is one, or drop it. No rank refuses this."""

    commit: bool


Control = Resize | Prepare | Conclude
"""One with a `group` field goes to that attention group's ranks, and any other to all the ranks."""


def discards_kv(control: Control) -> bool:
    """Such a control waits until the scheduler is idle, and the cache is flushed before it."""
    return isinstance(control, Prepare) and isinstance(control.change, LoadWeights | ReleaseMemory)
