"""One reader for each way of storing a quantized linear. Each gives a Quantized, or Blocks."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from ferrule.utils.errors import StartError
from ferrule.weights.blocks import BLOCK_TYPES, Blocks
from ferrule.weights.floats import Array, to_float32
from ferrule.weights.forms import BLOCKS, CODE_BITS, Coded, Form, Quantized
from ferrule.weights.stored import FLOATS, Stored

E4M3 = ("float8_e4m3fn",)
EXPONENTS = ("uint8", "float8_e8m0fnu")
WORDS = ("int32",)


class Need(NamedTuple):
    """A tensor that a module must hold."""

    types: tuple[str, ...]
    shape: tuple[int, ...]
    optional: bool = False
    scale: bool = False  # tools differ on a scale's axes of length 1, so those do not count
    or_one: bool = False  # a single value may stand for all

    def fits(self, shape: tuple[int, ...]) -> bool:
        if not self.scale:
            return shape == self.shape
        found, wanted = ([n for n in sizes if n != 1] for sizes in (shape, self.shape))
        return found == wanted or (self.or_one and not found)


@dataclass(frozen=True)
class Module:
    """A linear's tensors, by the last word of their names."""

    name: str
    rows: int
    columns: int
    tensors: Mapping[str, Stored]

    def has(self, word: str) -> bool:
        return f"{self.name}.{word}" in self.tensors

    def read(self, word: str, *shape: int) -> Array:
        return np.ascontiguousarray(self.tensors[f"{self.name}.{word}"].read()).reshape(shape)

    def scales(self, word: str, *shape: int) -> NDArray[np.float32]:
        values = self.read(word, *shape)
        with np.errstate(over="ignore"):
            if values.dtype == np.uint8:  # 255 stands for NaN, and overflows here.
                values = np.ldexp(np.float32(1), values.astype(np.int32) - 127)
            values = to_float32(values)
        if not np.isfinite(values).all():
            self.refuse(word, "holds a scale that is NaN or infinite")
        return values

    def order(self, word: str, form: Form) -> NDArray[np.int32] | None:
        """The permutation that brings the columns of each group together."""
        if not self.has(word):
            return None
        groups, size = self.read(word, -1), form.group_for(self.columns)
        plain = np.arange(self.columns) // size
        if np.array_equal(groups, plain):
            return None
        order = np.argsort(groups, kind="stable").astype(np.int32)
        if not np.array_equal(groups[order], plain):
            self.refuse(word, f"does not put {size} columns in each group from 0 to {plain[-1]}")
        return order

    def refuse(self, word: str, fault: str) -> NoReturn:
        raise StartError(f"The tensor {self.name}.{word} {fault}.")


@dataclass(frozen=True)
class QuantReader(ABC):
    form: Form
    block_rows: int = field(default=1, kw_only=True)  # so many rows share their scales

    @abstractmethod
    def needs(self, m: Module) -> dict[str, Need]: ...

    @abstractmethod
    def read(self, m: Module) -> Coded: ...

    def order(self, m: Module) -> NDArray[np.int32] | None:
        return None

    def window(self, m: Module, rows: range, columns: range) -> Module:
        """The module that those rows and columns make up. They begin where blocks do.

        An axis that grows with the module is cut where a module that ends there would end.
        """
        whole, before, through = (
            self.needs(replace(m, rows=r, columns=c))
            for r, c in [
                (m.rows, m.columns),
                (rows.start, columns.start),
                (rows.stop, columns.stop),
            ]
        )
        tensors = {}
        for word, need in whole.items():
            stored = m.tensors.get(name := f"{m.name}.{word}")
            plain = word.endswith("g_idx") and len(columns) < m.columns
            if stored and not plain and word != "weight_shape":
                ends = zip(before[word].shape, through[word].shape, strict=True)
                axes = tuple(slice(a, b) if a < b else slice(None) for a, b in ends)
                tensors[name] = replace(stored, read=partial(_cut, stored, need.shape, axes))
        return Module(m.name, len(rows), len(columns), tensors)

    def words(self, codes: int) -> int:
        """How many int32 hold so many codes."""
        return -(-codes * CODE_BITS[self.form.code] // 32)


@dataclass(frozen=True)
class Bytes(QuantReader):
    """FP8 or INT8, with a scale for the tensor, for each row, or for each block."""

    def needs(self, m: Module) -> dict[str, Need]:
        blocks = (-(-m.rows // self.block_rows), self.form.groups(m.columns))
        return {
            "weight": Need(E4M3 if self.form.code == "e4m3" else ("int8",), (m.rows, m.columns)),
            self._scale(m): Need(
                FLOATS + EXPONENTS, blocks, scale=True, or_one=not self.form.group
            ),
        }

    def read(self, m: Module) -> Quantized:
        codes = m.read("weight", m.rows, m.columns).view(np.uint8)
        if self.form.code == "e4m3" and (codes.max() == 0xFF or codes.view(np.int8).max() == 0x7F):
            m.refuse("weight", "holds NaN")
        scales = m.scales(self._scale(m), -1, self.form.groups(m.columns))
        scales = scales.repeat(m.rows if len(scales) == 1 else self.block_rows, 0)[: m.rows]
        return self.form.hold(m.columns, codes, scales)

    def _scale(self, m: Module) -> str:
        # Both multiply, whatever the name says.
        usual, other = "weight_scale", "weight_scale_inv"
        if self.block_rows > 1:
            usual, other = other, usual
        return other if m.has(other) else usual


@dataclass(frozen=True)
class Fp4(QuantReader):
    """MXFP4 has an exponent for each group; NVFP4 an FP8 scale, and one more for the tensor."""

    codes: str
    overall: str | None = None
    divides: bool = False

    def needs(self, m: Module) -> dict[str, Need]:
        groups = (m.rows, self.form.groups(m.columns))
        return {
            self.codes: Need(("uint8", "int8"), (m.rows, -(-m.columns // 2))),
            "weight_scale": Need(E4M3 if self.overall else EXPONENTS, groups),
        } | ({self.overall: Need(FLOATS, (), scale=True)} if self.overall else {})

    def read(self, m: Module) -> Quantized:
        factor = m.scales(self.overall).item() if self.overall else 1.0
        if self.divides:
            factor = 1 / factor if factor else math.inf
        if self.overall and abs(factor) > 2.0**100:
            m.refuse(
                self.overall, "holds a scale too large to multiply by, or too small to divide by"
            )
        codes, scales = m.read(self.codes, m.rows, -1), m.scales("weight_scale", m.rows, -1)
        return self.form.hold(m.columns, codes.view(np.uint8), scales, factor=factor)


@dataclass(frozen=True)
class Awq(QuantReader):
    """AutoAWQ's GEMM layout: a word holds one input's codes for outputs 0, 2, 4, 6, 1, 3, 5, 7."""

    def needs(self, m: Module) -> dict[str, Need]:
        groups = self.form.groups(m.columns)
        return {
            "qweight": Need(WORDS, (m.columns, self.words(m.rows))),
            "qzeros": Need(WORDS, (groups, self.words(m.rows))),
            "scales": Need(FLOATS, (groups, m.rows)),
        }

    def read(self, m: Module) -> Quantized:
        words = m.read("qweight", m.columns, -1).view(np.uint32)
        # Transposing each 8 x 8 square of nibbles gives GPTQ's words.
        squares = np.pad(words, ((0, -m.columns % 8), (0, 0))).reshape(-1, 8, words.shape[1])
        for step, mask in (4, 0x0000FFFF), (2, 0x00FF00FF), (1, 0x0F0F0F0F):
            for row in (row for row in range(8) if not row & step):
                swapped = (squares[:, row] >> 4 * step ^ squares[:, row + step]) & mask
                squares[:, row + step] ^= swapped
                squares[:, row] ^= swapped << 4 * step
        words = np.empty((words.shape[1], 8, len(squares)), np.uint32)
        for place, output in enumerate((0, 2, 4, 6, 1, 3, 5, 7)):
            words[:, output] = transposed(squares[:, place])
        groups = self.form.groups(m.columns)
        zeros = _nibbles(m.read("qzeros", groups, -1)).reshape(groups, -1, 2, 4).swapaxes(2, 3)
        return self.form.hold(
            m.columns,
            _codes(words.reshape(-1, len(squares))[: m.rows], m.columns, 4),
            m.scales("scales", groups, m.rows).T,
            zeros.reshape(groups, -1).T[: m.rows],
        )


@dataclass(frozen=True)
class Gptq(QuantReader):
    """A word holds one output's codes for consecutive inputs."""

    zero_offset: int  # the first version stores each zero less one

    def needs(self, m: Module) -> dict[str, Need]:
        groups = self.form.groups(m.columns)
        return {
            "qweight": Need(WORDS, (self.words(m.columns), m.rows)),
            "qzeros": Need(WORDS, (groups, self.words(m.rows))),
            "scales": Need(FLOATS, (groups, m.rows)),
            "g_idx": Need(("int32", "int64"), (m.columns,), optional=True),
        }

    def order(self, m: Module) -> NDArray[np.int32] | None:
        return m.order("g_idx", self.form)

    def read(self, m: Module) -> Quantized:
        bits, groups = CODE_BITS[self.form.code], self.form.groups(m.columns)
        # The first version takes the ones from a whole word at once, so a zero point of 0 borrows
        # from its neighbour. Adding them to the word carries that back.
        ones = np.uint32(self.zero_offset * (0x11111111 if bits == 4 else 0x01010101))
        zeros = m.read("qzeros", groups, -1).view(np.uint32) + ones
        zeros = (_nibbles(zeros) if bits == 4 else zeros.view(np.uint8))[:, : m.rows]
        if not self.form.zeros and (zeros != 2 ** (bits - 1)).any():
            m.refuse("qzeros", "is not symmetric; check sym and checkpoint_format in the config")
        words, order = m.read("qweight", -1, m.rows), self.order(m)
        words = transposed(words if order is None else _reordered(words, order, bits))
        codes, scales = _codes(words, m.columns, bits), m.scales("scales", groups, m.rows).T
        return self.form.hold(m.columns, codes, scales, zeros.T if self.form.zeros else None, order)


@dataclass(frozen=True)
class Packed(QuantReader):
    """compressed-tensors' pack-quantized: GPTQ's words, transposed."""

    def needs(self, m: Module) -> dict[str, Need]:
        groups = self.form.groups(m.columns)
        zeros = Need(WORDS, (self.words(m.rows), groups))
        return {
            "weight_packed": Need(WORDS, (m.rows, self.words(m.columns))),
            "weight_scale": Need(FLOATS, (m.rows, groups), scale=True, or_one=not self.form.group),
            "weight_shape": Need(("int32", "int64"), (2,), optional=True),
            "weight_g_idx": Need(("int32", "int64"), (m.columns,), optional=True),
        } | ({"weight_zero_point": zeros} if self.form.zeros else {})

    def order(self, m: Module) -> NDArray[np.int32] | None:
        return m.order("weight_g_idx", self.form)

    def read(self, m: Module) -> Quantized:
        bits, groups = CODE_BITS[self.form.code], self.form.groups(m.columns)
        if m.has("weight_shape") and m.read("weight_shape", 2).tolist() != [m.rows, m.columns]:
            m.refuse("weight_shape", f"is not {[m.rows, m.columns]}, which config.json calls for")
        words, order = m.read("weight_packed", m.rows, -1), self.order(m)
        if order is not None:
            words = transposed(_reordered(transposed(words), order, bits))
        zeros = None
        if self.form.zeros:
            zeros = _nibbles(transposed(m.read("weight_zero_point", -1, groups))).T[: m.rows]
        scales = np.broadcast_to(m.scales("weight_scale", -1, groups), (m.rows, groups))
        return self.form.hold(m.columns, _codes(words, m.columns, bits), scales, zeros, order)


@dataclass(frozen=True)
class BlockReader(QuantReader):
    """A GGUF tensor. It is listed by its weights' shape, and reads as [rows, bytes]."""

    type: str  # a key of BLOCK_TYPES

    @staticmethod
    def of(name: str) -> "BlockReader":
        return BlockReader(BLOCKS, name)

    def needs(self, m: Module) -> dict[str, Need]:
        return {"weight": Need((self.type,), (m.rows, m.columns))}

    def read(self, m: Module) -> Blocks:
        data = m.read("weight", m.rows, BLOCK_TYPES[self.type].row_bytes(m.columns))
        blocks = Blocks(self.type, m.columns, data)
        if not blocks.is_finite():
            m.refuse("weight", "holds a scale that is NaN or infinite")
        return blocks

    def window(self, m: Module, rows: range, columns: range) -> Module:
        stored, row_bytes = m.tensors[name := f"{m.name}.weight"], BLOCK_TYPES[self.type].row_bytes
        axes = slice(rows.start, rows.stop), slice(*map(row_bytes, (columns.start, columns.stop)))
        read = partial(_cut, stored, (m.rows, row_bytes(m.columns)), axes)
        return Module(m.name, len(rows), len(columns), {name: replace(stored, read=read)})


def _cut(stored: Stored, shape: tuple[int, ...], axes: tuple[slice, ...]) -> Array:
    values = stored.read()
    return values.reshape(shape)[axes] if values.size > 1 else values  # one scale serves all


def _codes(words: Array, columns: int, bits: int) -> Array:
    """Without a row's padding. Eight bits are stored plus 128."""
    codes = words.view(np.uint8)[:, : -(-columns * bits // 8)]
    return codes if bits == 4 else codes ^ 0x80


def _nibbles(words: Array) -> Array:
    pairs = words.view(np.uint8)
    return np.stack([pairs & 15, pairs >> 4], -1).reshape(len(words), -1)


def _reordered(words: Array, order: NDArray[np.int32], bits: int) -> Array:
    """Permutes the codes that are packed down each column."""
    words, each = words.view(np.uint32), 32 // bits
    padded = np.pad(order, (0, -len(order) % each)).astype(np.uint32).reshape(-1, each)
    sources, fields = np.divmod(padded, each)
    places = np.arange(0, 32, bits, dtype=np.uint32)[:, None]
    result = np.empty_like(words)
    for first in range(0, len(words), 4):
        strip = slice(first, first + 4)
        codes = words[sources[strip]]
        codes >>= bits * fields[strip, :, None]
        codes &= 2**bits - 1
        codes <<= places
        np.bitwise_or.reduce(codes, 1, out=result[strip])
    return result


def transposed(values: Array) -> Array:
    """In strips, which stay in the cache."""
    result = np.empty(values.shape[::-1], values.dtype)
    for first in range(0, len(values), 64):
        result[:, first : first + 64] = values[first : first + 64].T
    return result
