"""A checkpoint's tensors by name, as NumPy views of its safetensors files."""

import json
import math
import mmap
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from ferrule.core.errors import StartError
from ferrule.core.files import read_json
from ferrule.weights.floats import BF16, E4M3, Array

SAFETENSORS_TYPES: dict[str, Any] = {
    "BF16": BF16,
    "F16": np.float16,
    "F32": np.float32,
    "F64": np.float64,
    "F8_E4M3": E4M3,
    "U8": np.uint8,
    "I8": np.int8,
    "I16": np.int16,
    "I32": np.int32,
    "I64": np.int64,
    "BOOL": np.bool_,
}


@dataclass(frozen=True)
class Stored:
    """A tensor that has not been read yet."""

    shape: tuple[int, ...]
    read: Callable[[], Array]


def list_tensors(folder: Path) -> dict[str, Stored]:
    """Checks that every shard is there and whole. Reads no weights."""
    tensors: dict[str, Stored] = {}
    for path in _shards(folder):
        found = _list_safetensors(path)
        if twice := found.keys() & tensors.keys():
            raise StartError(f"The tensor {min(twice)} is in {path.name} and in another file too.")
        tensors |= found
    return tensors


def _shards(folder: Path) -> list[Path]:
    index, single = folder / "model.safetensors.index.json", folder / "model.safetensors"
    if single.exists():
        return [single]
    if not index.exists():
        if paths := sorted(folder.glob("*.safetensors")):
            return paths
        raise StartError(f"{folder} holds no weights: there is no .safetensors file in it.")
    files = read_json(index).get("weight_map")
    if not isinstance(files, dict):
        raise StartError(f"{index} has no weight_map.")
    paths = [folder / name for name in sorted(set(map(str, files.values())))]
    for path in paths:
        if not path.is_file():
            raise StartError(f"The shard {path} is missing; {index.name} lists it.")
    return paths


def _list_safetensors(path: Path) -> dict[str, Stored]:
    # The library checks the file. It would copy each tensor, so we map them ourselves.
    try:
        with safe_open(path, "numpy"), path.open("rb") as file:
            start = 8 + int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(start - 8))
    except (SafetensorError, OSError) as error:
        raise StartError(f"{path} is cut off or damaged ({error}); download it again.") from None
    header.pop("__metadata__", None)
    return {
        name: Stored(tuple(entry["shape"]), partial(_map, path, name, start, entry))
        for name, entry in header.items()
    }


def _map(path: Path, name: str, start: int, entry: dict[str, Any]) -> Array:
    """The mapping ends with the array, so the file's pages do not count against the process."""
    if entry["dtype"] not in SAFETENSORS_TYPES:
        raise StartError(f"The tensor {name} has the type {entry['dtype']}, which is unsupported.")
    dtype, count = SAFETENSORS_TYPES[entry["dtype"]], math.prod(entry["shape"])
    if count == 0:
        return np.empty(entry["shape"], dtype)
    begin, end = (start + offset for offset in entry["data_offsets"])
    skip = begin % mmap.ALLOCATIONGRANULARITY
    with path.open("rb") as file:
        view = mmap.mmap(
            file.fileno(), end - begin + skip, access=mmap.ACCESS_READ, offset=begin - skip
        )
    return np.frombuffer(view, dtype, count, skip).reshape(entry["shape"])
