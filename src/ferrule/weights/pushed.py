"""Tensors that a trainer has pushed. Each is a file of raw bytes, named by its checksum.

They are on disk so that every rank, and any later worker, loads them as it does a checkpoint.
"""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_128_hexdigest

from ferrule.config.flags import quoted
from ferrule.protocol.controls import PushedTensor, Weights
from ferrule.utils.errors import StartError
from ferrule.utils.files import cache_folder
from ferrule.weights.floats import Array
from ferrule.weights.stored import TYPES, Stored, map_bytes
from ferrule.weights.tensors import list_tensors


class PushedFolder:
    """One server's. It is locked while that lives, and the next to make one removes any other."""

    def __init__(self) -> None:
        """Raises OSError."""
        parent = cache_folder("pushed").absolute()
        parent.mkdir(0o700, parents=True, exist_ok=True)
        for other in parent.glob("v1-*"):
            with suppress(OSError), (other / ".lock").open("r+b") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(other)
        self.path = Path(tempfile.mkdtemp(prefix="v1-", dir=parent))
        self._lock = (self.path / ".new").open("wb")
        with suppress(OSError):  # Some network disks have no locks, and then nothing is removed.
            fcntl.flock(self._lock, fcntl.LOCK_EX)
            (self.path / ".new").replace(self.path / ".lock")

    def write(self, type_: str, values: Array) -> PushedTensor:
        data = values.reshape(-1).view(np.uint8).data
        digest, partial_file = xxh3_128_hexdigest(data), self.path / "partial"
        partial_file.write_bytes(data)
        partial_file.replace(self.path / digest)
        return PushedTensor(type_, values.shape, digest)

    def keep_only(self, digests: Collection[str]) -> None:
        """Names that begin with a dot are not tensors, and stay."""
        with suppress(OSError):
            for path in self.path.iterdir():
                if not (path.name in digests or path.name.startswith(".")):
                    path.unlink()

    def close(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        self._lock.close()


def with_pushed(folder: Path, weights: Weights) -> dict[str, Stored]:
    """The checkpoint's tensors, with the pushed ones in their places."""
    tensors = list_tensors(folder, weights.load_format) if weights.files else {}
    for name, one in weights.pushed.items():
        path = Path(weights.pushed_folder, one.digest)
        tensors[name] = Stored(one.shape, one.type, partial(_read, path, one))
    return {name: one for name, one in tensors.items() if name not in weights.dropped}


def as_stored(name: str, tensor: Any) -> Stored:
    """From a torch tensor on any device, or a NumPy array. Raises StartError."""
    is_array = isinstance(tensor, np.ndarray)
    if not (is_array or hasattr(tensor, "detach")):
        kind = type(tensor).__name__
        raise StartError(f"{quoted(name)} is a {kind}; give a torch tensor or a NumPy array.")
    shape, type_ = tuple(tensor.shape), str(tensor.dtype).removeprefix("torch.")

    def read() -> Array:
        if is_array:
            return np.ascontiguousarray(tensor).view(TYPES[type_]).reshape(shape)
        import torch  # The caller has.

        try:
            data = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
        except (RuntimeError, TypeError) as error:  # It is sparse, sharded, or has no data.
            raise StartError(f"Cannot read the tensor {quoted(name)}: {error}") from None
        values: Array = data.view(TYPES[type_]).reshape(shape)
        return values

    return Stored(shape, type_, read)


def _read(path: Path, tensor: PushedTensor) -> Array:
    data = map_bytes(path, 0, os.path.getsize(path) if path.is_file() else 0)  # noqa: PTH202
    if xxh3_128_hexdigest(data.data) != tensor.digest:
        raise StartError(f"The pushed tensor in {path} is gone or damaged; send the weights again.")
    return data.view(TYPES[tensor.type]).reshape(tensor.shape)
