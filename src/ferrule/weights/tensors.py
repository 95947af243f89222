"""A checkpoint's tensors by name, as NumPy views of its safetensors, PyTorch or GGUF files."""

import json
import math
from functools import partial
from pathlib import Path

import msgspec
from safetensors import SafetensorError, safe_open

from ferrule.config.flags import quoted
from ferrule.utils.errors import StartError, unreadable
from ferrule.utils.files import read_json
from ferrule.weights.floats import Array
from ferrule.weights.gguf.model import is_gguf, open_gguf, split_paths
from ferrule.weights.gguf.tensors import gguf_tensors
from ferrule.weights.stored import TYPES, Stored, damaged, map_bytes

SAFETENSORS_TYPES = {
    "BF16": "bfloat16",
    "F16": "float16",
    "F32": "float32",
    "F64": "float64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E8M0": "float8_e8m0fnu",
    "U8": "uint8",
    "I8": "int8",
    "I16": "int16",
    "I32": "int32",
    "I64": "int64",
    "BOOL": "bool",
}
# The usual name, then patterns for any other.
LAYOUTS = (("model.safetensors", "*.safetensors"), ("pytorch_model.bin", "*.bin", "*.pt"))
# What a trainer saves beside the weights.
TRAINER_FILES = ("training_args", "optimizer", "scheduler", "scaler", "rng_state")


class _Entry(msgspec.Struct):
    """Of a safetensors header."""

    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


def weight_files(folder: Path, load_format: str = "auto") -> list[Path]:
    """The files that the weights are loaded from. Checks that every shard is there."""
    if is_gguf(folder):
        return split_paths(folder)
    first, second = LAYOUTS[::-1] if load_format == "pt" else LAYOUTS
    paths = _shards(folder, *first) or _shards(folder, *second)
    if not paths:
        raise StartError(f"{folder} holds no weights: it has no .safetensors, .bin or .pt file.")
    return paths


def holds_weights(folder: Path) -> bool:
    """Whether the folder holds any file of weights, whole or not."""
    return is_gguf(folder) or any(_matching(folder, *patterns) for _, *patterns in LAYOUTS)


def list_tensors(folder: Path, load_format: str = "auto") -> dict[str, Stored]:
    """Checks that every shard is there and whole. Reads no weights."""
    if is_gguf(folder):
        return gguf_tensors(open_gguf(folder))
    tensors: dict[str, Stored] = {}
    for path in weight_files(folder, load_format):
        found = list_file(path)
        if twice := found.keys() & tensors.keys():
            raise StartError(f"The tensor {min(twice)} is in {path.name} and in another file too.")
        tensors |= found
    return tensors


def list_file(path: Path) -> dict[str, Stored]:
    """The tensors of one safetensors or PyTorch file."""
    found = _list_safetensors(path) if path.suffix == ".safetensors" else _list_pytorch(path)
    for name, stored in found.items():
        if not (name.isprintable() and _is_shape(stored.shape)):
            raise StartError(f"{path} is damaged at {quoted(name)}; download it again.")
    return found


def _is_shape(sizes: tuple[int, ...]) -> bool:
    """Whether NumPy can make such an array. It limits the sides of an empty one too."""
    return len(sizes) <= 32 and math.prod(size or 1 for size in sizes) < 2**48


def _shards(folder: Path, usual_name: str, *patterns: str) -> list[Path]:
    index, single = folder / f"{usual_name}.index.json", folder / usual_name
    if _is_file(single):
        return [single]
    if not _is_file(index):
        return _matching(folder, *patterns)
    files = read_json(index).get("weight_map")
    if not isinstance(files, dict):
        raise StartError(f"{index} has no weight_map.")
    for name in files.values():
        if not (isinstance(name, str) and name.isprintable()):
            raise StartError(f"{index} lists {quoted(name)}, which is not a file's name.")
    paths = [folder / name for name in sorted(set(files.values()))]
    for path in paths:
        if not _is_file(path):
            raise StartError(f"The shard {path} is missing; {index.name} lists it.")
    return paths


def _matching(folder: Path, *patterns: str) -> list[Path]:
    found = (path for pattern in patterns for path in folder.glob(pattern))
    return sorted(path for path in found if not path.name.startswith((".", *TRAINER_FILES)))


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except PermissionError as error:
        raise unreadable(path, error) from None
    except OSError:  # Its name is too long.
        return False


def _list_safetensors(path: Path) -> dict[str, Stored]:
    # The library checks the file. It would copy each tensor, so we map them ourselves.
    # It calls any file that it cannot open missing, so we open the file first.
    try:
        with path.open("rb") as file, safe_open(path, "numpy"):
            start = 8 + int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(start - 8))
        header.pop("__metadata__", None)
        entries = msgspec.convert(header, dict[str, _Entry])
    except PermissionError as error:
        raise unreadable(path, error) from None
    except (SafetensorError, OSError, ValueError, RecursionError) as error:
        raise damaged(path, error) from None
    tensors = {}
    for name, entry in entries.items():
        dtype = SAFETENSORS_TYPES.get(entry.dtype, entry.dtype)
        tensors[name] = Stored(entry.shape, dtype, partial(_map, path, start, entry))
    return tensors


def _map(path: Path, start: int, entry: _Entry) -> Array:
    if entry.dtype not in SAFETENSORS_TYPES:
        raise StartError(f"{path} holds a tensor of {entry.dtype}, which Ferrule does not read.")
    begin, end = entry.data_offsets
    dtype = TYPES[SAFETENSORS_TYPES[entry.dtype]]
    return map_bytes(path, start + begin, end - begin).view(dtype).reshape(entry.shape)


def _list_pytorch(path: Path) -> dict[str, Stored]:
    from ferrule.weights.pickles import load_pickle  # Its imports would slow every start.

    tensors = load_pickle(path, lazy=True)
    if not isinstance(tensors, dict):
        raise StartError(f"{path} is not a state dict: it holds no names.")
    for name, value in tensors.items():
        if not isinstance(name, str) or not isinstance(value, Stored):
            raise StartError(f"{path} is not a state dict: {name!r:.80} is not a tensor's name.")
    return tensors
