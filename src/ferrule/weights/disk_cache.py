"""Keeps on disk the weights that were quantized at load, so that the next start only reads them.

A file is a run of arrays, a msgpack index of them, and a footer. It holds some tensors of one
model. Whatever goes wrong with one is a miss: the tensor is quantized again.
"""

import fcntl
import logging
import os
import queue
import shutil
import struct
import tempfile
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
from msgspec import Struct, msgpack
from xxhash import xxh3_64_intdigest, xxh3_128_hexdigest

from ferrule.utils.errors import StartError
from ferrule.utils.files import cache_folder
from ferrule.weights.forms import Quantized

logger = logging.getLogger("ferrule")

FORMAT_VERSION = 1
FOOTER = struct.Struct("<QQ")  # the index's offset and checksum
# Tensors that may wait in memory for a slow disk. Further ones are left to a later start.
BACKLOG_BYTES = 2**29
SPARE_DISK_BYTES = 2**32  # that the cache leaves free


class _StoredArray(Struct, array_like=True):
    dtype: str
    shape: tuple[int, ...]
    offset: int
    checksum: int


class _StoredTensor(Struct, array_like=True):
    """The fields of a Quantized."""

    scalars: dict[str, str | int | bool | None]
    arrays: dict[str, _StoredArray]


def code_digest(paths: Iterable[Path]) -> str:
    """Stands for a quantizer's version, so that no edit of it can meet its old results."""
    return xxh3_128_hexdigest(b"".join(path.read_bytes() for path in paths))


class WeightCache:
    """One rank's tensors of one model: `get` each, `put` those that it lacks, and then `close`."""

    def __init__(self, key: Callable[[], str], known: bool, limit_bytes: int, ranks: int) -> None:
        """`key` may block unless it is `known`, and then nothing is looked up.

        It raises StartError if the model's files have changed. The `ranks` share the limit.
        """
        self._folder, self._key, self._limit_bytes = cache_folder("weights"), key, limit_bytes
        self._room_bytes = limit_bytes // ranks
        self._tensors: dict[str, tuple[Path, _StoredTensor]] = {}
        self._queue: queue.SimpleQueue[tuple[str, Quantized] | bool] = queue.SimpleQueue()
        self._queued_bytes = self._written_bytes = 0
        self._writer: threading.Thread | None = None
        with suppress(OSError):
            for path in self._folder.glob(f"{self._prefix()}*") if known else ():
                self._open(path)

    def get(self, name: str) -> Quantized | None:
        if name not in self._tensors:
            return None
        path, tensor = self._tensors[name]
        try:
            with path.open("rb") as file:
                arrays = {field: _read_array(file, a) for field, a in tensor.arrays.items()}
        except (OSError, ValueError):
            self._discard(path)
            return None
        fields: dict[str, Any] = tensor.scalars | arrays
        return Quantized(**fields)

    def put(self, name: str, tensor: Quantized) -> None:
        """Never waits."""
        queued = self._queued_bytes + _bytes_of(tensor)
        is_behind = self._queued_bytes - self._written_bytes > BACKLOG_BYTES
        if queued > self._room_bytes or is_behind:
            return
        if not self._writer:
            self._writer = threading.Thread(target=self._write, name="weight-cache", daemon=True)
            with suppress(RuntimeError):  # The user is at the limit of threads.
                self._writer.start()
        if self._writer.is_alive():
            self._queued_bytes = queued
            self._queue.put((name, tensor))

    def close(self, keep: bool) -> None:
        """The file is finished in the background, or else dropped."""
        self._tensors = {}
        self._queue.put(keep)
        if not self._writer:  # The limit may have been lowered.
            with suppress(OSError):
                _evict(self._folder, self._limit_bytes)

    def _prefix(self) -> str:
        return f"v{FORMAT_VERSION}-{self._key()}-"

    def _open(self, path: Path) -> None:
        try:
            with path.open("rb") as file:
                end = file.seek(-FOOTER.size, os.SEEK_END)
                offset, checksum = FOOTER.unpack(file.read())
                file.seek(min(offset, end))
                index = file.read(end - file.tell())
            if checksum != _index_checksum(path.name, index):
                raise ValueError
            tensors = msgpack.decode(index, type=dict[str, _StoredTensor])
        except (OSError, ValueError, struct.error):
            self._discard(path)
            return
        self._tensors |= {name: (path, tensor) for name, tensor in tensors.items()}
        self._room_bytes -= end
        with suppress(OSError):
            os.utime(path)

    def _discard(self, path: Path) -> None:
        logger.info("%s is damaged or gone, so its weights are quantized again.", path)
        self._tensors = {name: held for name, held in self._tensors.items() if held[0] != path}
        with suppress(OSError):
            path.unlink()

    def _write(self) -> None:
        try:
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            descriptor, partial = tempfile.mkstemp(".partial", ".", self._folder)
            try:
                with os.fdopen(descriptor, "wb") as file:
                    with suppress(OSError):  # Some network disks have no locks.
                        fcntl.flock(file, fcntl.LOCK_EX)
                    if name := self._fill(file):
                        # No fsync: what a power cut leaves of the file fails its checksums.
                        file.flush()
                        Path(partial).replace(self._folder / name)
            finally:
                Path(partial).unlink(missing_ok=True)
            _evict(self._folder, self._limit_bytes)
        except (OSError, StartError) as error:
            logger.info("The quantized weights are not kept for the next start: %s", error)
        self._room_bytes, self._queue = 0, queue.SimpleQueue()  # Frees what still waits.

    def _fill(self, file: IO[bytes]) -> str | None:
        """Writes what is queued. Gives the file's name, if it is to be kept."""
        tensors = {}
        while not isinstance(item := self._queue.get(), bool):
            name, tensor = item
            if shutil.disk_usage(self._folder).free - _bytes_of(tensor) >= SPARE_DISK_BYTES:
                tensors[name] = _write_tensor(file, tensor)
            self._written_bytes += _bytes_of(tensor)
        if not (item and tensors):
            return None
        # Servers that start together write the same index, and so replace each other's file.
        index = msgpack.encode(tensors)
        name = self._prefix() + xxh3_128_hexdigest(index)
        file.write(index + FOOTER.pack(file.tell(), _index_checksum(name, index)))
        return name


def _bytes_of(tensor: Quantized) -> int:
    """With about a kilobyte for its line of the index."""
    return 1024 + sum(v.nbytes for v in vars(tensor).values() if isinstance(v, np.ndarray))


def _index_checksum(file_name: str, index: bytes) -> int:
    """Covers the name, so that a file cannot pass for another model's or another version's."""
    return xxh3_64_intdigest(os.fsencode(file_name) + index)


def _write_tensor(file: IO[bytes], tensor: Quantized) -> _StoredTensor:
    stored = _StoredTensor({}, {})
    for field, value in vars(tensor).items():
        if isinstance(value, np.ndarray):
            place = file.tell(), xxh3_64_intdigest(value.data)
            stored.arrays[field] = _StoredArray(value.dtype.str, value.shape, *place)
            file.write(value.data)
        else:
            stored.scalars[field] = value
    return stored


def _read_array(file: Any, stored: _StoredArray) -> np.ndarray[Any, Any]:
    """A mapping would save the copy, but turn a bad sector or a cut file into SIGBUS."""
    array = np.empty(stored.shape, stored.dtype)
    file.seek(stored.offset)
    if file.readinto(array) != array.nbytes or xxh3_64_intdigest(array.data) != stored.checksum:
        raise ValueError
    return array


def _evict(folder: Path, limit_bytes: int) -> None:
    """Deletes what dead writers have left, and the least recently used files over the limit."""
    for path in folder.glob(".*.partial"):
        with suppress(OSError), path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            path.unlink()
    stats = {}
    for path in folder.glob("v*"):
        with suppress(OSError):
            stats[path] = path.stat()
    for path in sorted(stats, key=lambda path: stats[path].st_mtime_ns, reverse=True):
        limit_bytes -= stats[path].st_size
        if limit_bytes < 0:
            path.unlink(missing_ok=True)
