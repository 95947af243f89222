"""Reads what torch.save writes, without torch. It builds tensors and plain containers only.

The pickle module is not used: even with its globals restricted, a few bytes can make it allocate
gigabytes or overflow the stack.
"""

import math
import pickletools
import struct
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ferrule.utils.errors import StartError, unreadable
from ferrule.weights.floats import Array
from ferrule.weights.stored import TYPES, Stored, damaged, map_bytes

LARGEST_PICKLE_BYTES = 2**25  # the tensors' data does not count
STORAGES = {
    "torch.BFloat16Storage": "bfloat16",
    "torch.HalfStorage": "float16",
    "torch.FloatStorage": "float32",
    "torch.DoubleStorage": "float64",
    "torch.ByteStorage": "uint8",
    "torch.CharStorage": "int8",
    "torch.ShortStorage": "int16",
    "torch.IntStorage": "int32",
    "torch.LongStorage": "int64",
    "torch.BoolStorage": "bool",
    "torch.storage.UntypedStorage": "uint8",
}
LITERALS = {"BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE", "SHORT_BINUNICODE"}
CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
# How many items an instruction takes from the stack.
POPPED = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "APPEND": 1, "SETITEM": 2, "STACK_GLOBAL": 2}
POPPED |= {"BINPERSID": 1, "REDUCE": 2, "BUILD": 1}
# What the parsers raise on a file that is not well formed.
DAMAGE = (zipfile.BadZipFile, struct.error, ValueError, LookupError, TypeError, AttributeError)


def load_pickle(path: Path, lazy: bool = False) -> object:
    """Tensors come as read-only arrays over the file, or as Stored if `lazy`."""
    try:
        return _Archive(path, lazy).load()
    except OSError as error:
        raise unreadable(path, error) from None
    except (*DAMAGE, NotImplementedError, OverflowError) as error:
        raise damaged(path, error) from None


@dataclass(frozen=True)
class _Storage:
    type: str
    begin: int
    size_bytes: int


@dataclass(frozen=True)
class _Type:
    name: str


class _Archive:
    def __init__(self, path: Path, lazy: bool) -> None:
        self._path, self._lazy = path, lazy
        with path.open("rb") as file:
            if file.read(1) == b"\x80":
                raise StartError(
                    f"{path} is a bare pickle, as PyTorch wrote before 1.6; "
                    "save it again with torch.save, or as safetensors."
                )
            with zipfile.ZipFile(file) as archive:
                # Every entry is in one folder, of any name.
                self._entries = {e.filename.partition("/")[2]: e for e in archive.infolist()}
        self._bytes = map_bytes(path, 0, path.stat().st_size).data
        self._globals: dict[str, object] = {
            "collections.OrderedDict": lambda: {},  # noqa: PIE807 (dict would take any keys)
            "torch._utils._rebuild_tensor_v2": self._tensor_v2,
            "torch._utils._rebuild_tensor_v3": self._tensor_v3,
            "torch._utils._rebuild_parameter": lambda tensor, _grad, _hooks: tensor,
            **{f"torch.{name}": _Type(name) for name in TYPES},
            **{storage: _Type(name) for storage, name in STORAGES.items()},
        }

    def load(self) -> object:
        if "data.pkl" not in self._entries:
            raise StartError(f"{self._path} is a zip file that torch.save did not write.")
        if "byteorder" in self._entries and self._read("byteorder") != b"little":
            raise StartError(f"{self._path} is not little-endian; save it as safetensors.")
        return _unpickle(self._read("data.pkl"), self._global, self._storage)

    def _read(self, name: str) -> bytes:
        begin, size = self._locate(name)
        if size > LARGEST_PICKLE_BYTES:
            limit = LARGEST_PICKLE_BYTES >> 20
            raise StartError(f"{self._path} holds more than {limit} MiB besides its tensors.")
        return bytes(self._bytes[begin : begin + size])

    def _locate(self, name: str) -> tuple[int, int]:
        entry = self._entries[name]
        if entry.compress_type != zipfile.ZIP_STORED:
            raise StartError(f"{self._path} was compressed after torch.save wrote it.")
        mark, *lengths = struct.unpack_from("<4s22xHH", self._bytes, entry.header_offset)
        begin = entry.header_offset + 30 + sum(lengths)
        if mark != b"PK\3\4" or not 30 <= begin <= len(self._bytes) - entry.file_size:
            raise ValueError(f"{name} is not in the file")
        return begin, entry.file_size

    def _global(self, name: str) -> object:
        if name not in self._globals:
            raise StartError(
                f"{self._path} needs {name!r:.80}; only plain containers, and tensors of the "
                "usual types, are loaded."
            )
        return self._globals[name]

    def _storage(self, reference: tuple[Any, ...]) -> _Storage:
        _, kind, key, _device, _count = reference
        return _Storage(kind.name, *self._locate("data/" + key))

    def _tensor_v2(self, storage: _Storage, *layout: Any) -> object:
        return self._tensor_v3(storage, *layout[:5], _Type(storage.type), *layout[5:])

    def _tensor_v3(self, storage: _Storage, *layout: Any) -> object:
        offset, shape, strides, _grad, _hooks, kind, *flags = layout
        if type(shape) is not tuple or len(shape) > 32 or any(flags):
            raise ValueError("a tensor is of an unknown kind")
        if not all(type(n) is int and 0 <= n < 2**48 for n in (offset, *shape, *strides)):
            raise ValueError("a tensor's layout is not made of sizes")
        item, count = TYPES[kind.name].itemsize, math.prod(shape)
        span = 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
        if count and max(offset + span, count) * item > storage.size_bytes:
            raise ValueError("a tensor is larger than its storage")
        begin, size = storage.begin + offset * item, span * item if count else 0
        read = partial(_map, self._path, begin, size, kind.name, shape, strides)
        return Stored(shape, kind.name, read) if self._lazy else read()


def _map(
    path: Path, begin: int, size: int, kind: str, shape: tuple[int, ...], strides: tuple[int, ...]
) -> Array:
    steps = [stride * TYPES[kind].itemsize for stride in strides]
    return np.ndarray(shape, TYPES[kind], map_bytes(path, begin, size), 0, steps)


def _unpickle(data: bytes, find: Callable[[str], object], storage: Callable[[Any], object]) -> Any:
    stack: list[Any] = []
    outer: list[list[Any]] = []
    memo: dict[Any, Any] = {}
    for op, argument, _ in pickletools.genops(data):
        items: list[Any] = []
        if op.name in ("TUPLE", "APPENDS", "SETITEMS"):
            items, stack = stack, outer.pop()
        elif count := POPPED.get(op.name):
            items = [stack.pop() for _ in range(count)][::-1]
        match op.name:
            case name if name in LITERALS:
                stack.append(argument)
            case name if name in CONSTANTS:
                stack.append(CONSTANTS[name])
            case "MARK":
                outer.append(stack)
                stack = []
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "EMPTY_LIST":
                stack.append([])
            case "EMPTY_DICT":
                stack.append({})
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(items))
            case "APPEND" | "APPENDS":
                list.extend(stack[-1], items)
            case "SETITEM" | "SETITEMS":
                if not all(isinstance(key, str | int) for key in items[::2]):
                    raise ValueError("a key is neither text nor a whole number")
                dict.update(stack[-1], zip(items[::2], items[1::2], strict=True))
            case "GLOBAL":
                stack.append(find(str(argument).replace(" ", ".")))
            case "STACK_GLOBAL":
                stack.append(find(".".join(items)))
            case "BINPERSID":
                stack.append(storage(*items))
            case "REDUCE":  # Only `find` gives anything that can be called.
                stack.append(items[0](*items[1]))
            case "PROTO" | "FRAME" | "STOP" | "BUILD":  # BUILD sets a state dict's _metadata.
                pass
            case name:
                raise ValueError(f"{name} is not an instruction for tensors or plain containers")
    return stack.pop()
