"""Parses the header of one GGUF file, from a disk or from ranges of a download.

The `gguf` package's reader takes two seconds for each 100,000 strings and believes every count.
This one steps over arrays until they are asked for, and needs no NumPy, which the front end lacks.
"""

import math
import struct
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from ferrule.config.flags import quoted
from ferrule.utils.errors import StartError

MAGIC = b"GGUF"
MAX_HEADER_BYTES = 2**26  # The largest vocabularies take a quarter of this.
MAX_ENTRIES = 2**16  # of keys, and of tensors
MAX_ITEMS = 2**21  # of an array
FIRST_READ_BYTES = 2**16

# By a value's type number: its letter for `struct`.
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_ITEM_TYPES = {"f": float, "d": float, "?": bool}
_STRING, _ARRAY = 8, 9
_length_at = struct.Struct("<Q").unpack_from


class GgmlType(NamedTuple):
    name: str
    block: int  # so many values of a row
    block_bytes: int


GGML_TYPES = {
    0: GgmlType("F32", 1, 4),
    1: GgmlType("F16", 1, 2),
    2: GgmlType("Q4_0", 32, 18),
    3: GgmlType("Q4_1", 32, 20),
    6: GgmlType("Q5_0", 32, 22),
    7: GgmlType("Q5_1", 32, 24),
    8: GgmlType("Q8_0", 32, 34),
    10: GgmlType("Q2_K", 256, 84),
    11: GgmlType("Q3_K", 256, 110),
    12: GgmlType("Q4_K", 256, 144),
    13: GgmlType("Q5_K", 256, 176),
    14: GgmlType("Q6_K", 256, 210),
    16: GgmlType("IQ2_XXS", 256, 66),
    17: GgmlType("IQ2_XS", 256, 74),
    18: GgmlType("IQ3_XXS", 256, 98),
    19: GgmlType("IQ1_S", 256, 50),
    20: GgmlType("IQ4_NL", 32, 18),
    21: GgmlType("IQ3_S", 256, 110),
    22: GgmlType("IQ2_S", 256, 82),
    23: GgmlType("IQ4_XS", 256, 136),
    28: GgmlType("F64", 1, 8),
    29: GgmlType("IQ1_M", 256, 56),
    30: GgmlType("BF16", 1, 2),
    34: GgmlType("TQ1_0", 256, 54),
    35: GgmlType("TQ2_0", 256, 66),
    39: GgmlType("MXFP4", 32, 17),
}
_REFUSED_TYPES = {
    9: "Q8_1",
    15: "Q8_K",
    24: "I8",
    25: "I16",
    26: "I32",
    27: "I64",
    31: "Q4_0_4_4",
    32: "Q4_0_4_8",
    33: "Q4_0_8_8",
    40: "NVFP4",
    41: "Q1_0",
    42: "Q2_0",
    43: "F8_E4M3",
}


class RawArray(NamedTuple):
    """An array of the metadata, as the file has it."""

    kind: int
    length: int
    data: bytes

    @property
    def item_type(self) -> type[Any]:
        return str if self.kind == _STRING else _ITEM_TYPES.get(_NUMBERS[self.kind], int)

    def decode(self) -> list[Any]:
        """Raises UnicodeError."""
        if self.kind != _STRING:
            return list(struct.unpack(f"<{self.length}{_NUMBERS[self.kind]}", self.data))
        data, texts, end = self.data, [], 0
        for _ in range(self.length):
            begin = end + 8
            end = begin + _length_at(data, end)[0]
            texts.append(data[begin:end].decode())
        return texts


class TensorEntry(NamedTuple):
    shape: tuple[int, ...]  # as in NumPy; the file has the sides the other way round
    type: GgmlType
    offset: int  # from where the tensors begin

    @property
    def row_bytes(self) -> int:
        return self.shape[-1] // self.type.block * self.type.block_bytes

    @property
    def size(self) -> int:
        return math.prod(self.shape[:-1]) * self.row_bytes


class GgufHeader(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, TensorEntry]
    size: int
    data_start: int


def parse_header(source: object, read: Callable[[int, int], bytes]) -> GgufHeader:
    """`read(begin, count)` gives fewer bytes only where the file ends. Errors name `source`."""
    cursor = _Cursor(source, read)
    cursor.check_start()
    tensor_count, key_count = cursor.count(MAX_ENTRIES), cursor.count(MAX_ENTRIES)
    metadata = dict((cursor.name(), cursor.value()) for _ in range(key_count))  # noqa: C402
    tensors = dict(cursor.tensor() for _ in range(tensor_count))
    if (len(metadata), len(tensors)) != (key_count, tensor_count):
        cursor.refuse("a name comes twice")
    alignment, end = metadata.get("general.alignment", 32), 0
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        cursor.refuse("general.alignment is not a power of two")
    # llama.cpp demands this too. It shows up most damage to a shape, a type or an offset.
    for name, tensor in tensors.items():
        if tensor.offset != end:
            cursor.refuse(f"{quoted(name)} does not begin where the tensor before it ends")
        end += tensor.size + -tensor.size % alignment
    return GgufHeader(metadata, tensors, cursor.at, cursor.at + -cursor.at % alignment)


def damaged_gguf(source: object, fault: str) -> StartError:
    return StartError(f"{source} is cut off or damaged ({fault}); download it again.")


class _Cursor:
    def __init__(self, source: object, read: Callable[[int, int], bytes]) -> None:
        self._source, self._read = source, read
        self._data = bytearray(read(0, FIRST_READ_BYTES))
        self.at = 0

    def refuse(self, fault: str) -> NoReturn:
        raise damaged_gguf(self._source, fault)

    def check_start(self) -> None:
        if not self._data.startswith(MAGIC):
            raise StartError(f"{self._source} is not a GGUF file: {_what_else(self._data)}.")
        version = self._take(8)[4:]
        if int.from_bytes(version, "big") in (2, 3):
            raise StartError(f"{self._source} is big-endian; use a little-endian GGUF file.")
        if (number := int.from_bytes(version, "little")) not in (2, 3):
            raise StartError(f"{self._source} has GGUF version {number}; Ferrule reads 2 and 3.")

    def count(self, most: int, letter: str = "Q") -> int:
        count: int = self._number(letter)
        if count > most:
            self.refuse(f"the count before byte {self.at:,} is {count:,}, which is over {most:,}")
        return count

    def name(self) -> str:
        name = self._text(1024)
        if not name.isprintable():
            self.refuse(f"{quoted(name)} is not a name")
        return name

    def value(self) -> object:
        kind = self._number("I")
        if kind == _STRING:
            return self._text(MAX_HEADER_BYTES)
        if kind != _ARRAY:
            number = self._number(self._letter(kind))
            return _as_written(number) if _NUMBERS[kind] == "f" else number
        kind, length = self._number("I"), self.count(MAX_ITEMS)
        if kind == _STRING:
            return RawArray(kind, length, self._take(self._strings_bytes(length)))
        return RawArray(kind, length, self._take(length * struct.calcsize(self._letter(kind))))

    def tensor(self) -> tuple[str, TensorEntry]:
        name = self.name()
        shape = tuple(self.count(2**31) for _ in range(self.count(4, "I")))[::-1]
        if not (kind := GGML_TYPES.get(number := self._number("I"))):
            raise StartError(
                f"{self._source} holds {quoted(name)} as {_REFUSED_TYPES.get(number, number)}, a "
                "type that Ferrule does not read; choose another quantization, such as Q4_K_M."
            )
        if not (shape and all(shape)) or shape[-1] % kind.block:
            self.refuse(f"{quoted(name)} has the shape {list(shape)}, as {kind.name}")
        return name, TensorEntry(shape, kind, self._number("Q"))

    def _letter(self, kind: int) -> str:
        return _NUMBERS.get(kind) or self.refuse(f"no value has type {kind}, at byte {self.at:,}")

    def _number(self, letter: str) -> Any:
        return struct.unpack(f"<{letter}", self._take(struct.calcsize(letter)))[0]

    def _text(self, most: int) -> str:
        try:
            return self._take(self.count(most)).decode()
        except UnicodeError:
            self.refuse(f"the text before byte {self.at:,} is not UTF-8")

    def _strings_bytes(self, length: int) -> int:
        data, end, last = self._data, self.at, 0
        for _ in range(length):
            if end > last:
                self._reach(end + 8)
                last = len(data) - 8
            end += 8 + _length_at(data, end)[0]
        return end - self.at

    def _take(self, count: int) -> bytes:
        self._reach(self.at + count)
        self.at += count
        return bytes(self._data[self.at - count : self.at])

    def _reach(self, end: int) -> None:
        if end > MAX_HEADER_BYTES:
            self.refuse(f"its header would be over {MAX_HEADER_BYTES >> 20} MiB")
        while end > (held := len(self._data)):  # Doubling, so that no false count sizes a read.
            if not (more := self._read(held, min(held, MAX_HEADER_BYTES - held))):
                self.refuse(f"it ends within its header, at byte {held:,}")
            self._data += more


def _as_written(number: float) -> float:
    """The 1e-05 of the config that was converted, and not float32's 9.9999997e-06."""
    short = float(f"{number:.7g}")
    return short if struct.pack("<f", short) == struct.pack("<f", number) else number


def _what_else(start: bytearray) -> str:
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer, so download the file itself"
    if start.lstrip()[:9].lower().startswith((b"<!doctype", b"<html")):
        return "it is a web page, so download the raw file"
    if start.startswith((b"lmgg", b"fmgg", b"tjgg")):
        return "it has the GGML format, which came before"
    return f"it begins with {bytes(start[:8])!r}" if start else "it is empty"
