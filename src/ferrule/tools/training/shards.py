"""The generated text and the target's states, in files that are read a sequence at a time."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from ferrule.tools.training.folder import FORMAT_VERSION, check_version
from ferrule.utils.errors import StartError
from ferrule.utils.files import write_whole

SHARD_BYTES = 2**28


@dataclass(frozen=True)
class Example:
    tokens: NDArray[np.int32]
    first: int  # the rows before this position are context only; it is 1 or more
    held_out: bool
    source: Any  # an array or a file's tensor, whose rows from `offset` on are the states
    offset: int = 0

    @property
    def scored(self) -> int:
        return len(self.tokens) - self.first

    def states(self) -> NDArray[np.uint16]:
        """One for each token, as the bits of bf16 values."""
        return np.asarray(self.source[self.offset : self.offset + len(self.tokens)])


class Shards:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files = 0
        self._pending: list[Example] = []
        self.examples: list[Example] = []  # those on disk
        self.spent_s = 0.0  # on generating them
        self.next_task = 0
        self.tokens = 0
        self.full = False
        self._kinds: set[bool] = set()
        for path in sorted(folder.glob("shard-*.safetensors")):
            self._open(path)
        for example in self.examples:
            self._count(example)

    @property
    def usable(self) -> bool:
        """There is something to train on, and something held out."""
        return len(self._kinds) == 2

    def add(self, example: Example) -> None:
        self._pending.append(example)
        self._count(example)
        self.full = sum(e.source.nbytes for e in self._pending) > SHARD_BYTES

    def save(self, spent_s: float, next_task: int) -> None:
        pending, self._pending, self.full = self._pending, [], False
        if not pending:
            return
        tensors = {
            "tokens": np.concatenate([example.tokens for example in pending]),
            "states": np.concatenate([example.states() for example in pending]),
            "examples": np.array([(len(e.tokens), e.first, e.held_out) for e in pending]),
        }
        facts = {"ferrule_format_version": FORMAT_VERSION, "seconds": spent_s, "tasks": next_task}
        path = self._folder / f"shard-{self._files:05}.safetensors"
        write_whole(path, save(tensors, {key: str(value) for key, value in facts.items()}))
        self._open(path)

    def _count(self, example: Example) -> None:
        self.tokens += example.scored
        self._kinds.add(example.held_out)

    def _open(self, path: Path) -> None:
        try:
            file = safe_open(path, "numpy")
            facts = file.metadata() or {}
            check_version(path, facts.get("ferrule_format_version"))
            self.spent_s, self.next_task = float(facts["seconds"]), int(facts["tasks"])
            self._files = int(path.stem.removeprefix("shard-")) + 1
            tokens, states, offset = file.get_tensor("tokens"), file.get_slice("states"), 0
            for length, first, held_out in file.get_tensor("examples").tolist():
                own = tokens[offset : offset + length]
                self.examples.append(Example(own, first, bool(held_out), states, offset))
                offset += length
        except (SafetensorError, OSError, KeyError, ValueError):
            raise StartError(f"{path} is cut off or damaged; delete it, and run again.") from None
