"""The quantized blocks of GGUF files, which reach an executor as the file has them."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class BitField(NamedTuple):
    """Numbers of so many bits, from byte `at` of a block. Those of 8 bits are signed.

    The first `run` of them are the low bits of as many bytes, and the next take the bits above.
    Once those bytes are full, the next `run` bytes follow. Six bits have a layout of their own.
    """

    at: int = 0
    bits: int = 0
    run: int = 1

    def read(self, blocks: NDArray[np.uint8], count: int) -> NDArray[np.int8]:
        """The first so many, of each block in the last axis."""
        if not self.bits:
            return np.zeros(count, np.int8)
        i, own = np.arange(count, dtype=np.int16), blocks[..., self.at :]
        if self.bits == 6:  # Half lie whole in a byte, whose top bits go to one of the others.
            whole, low = own[..., i // 8 * 4 + i % 4], own[..., 8 + i % 4] >> i // 8 * 4 & 15
            return np.where(i % 8 < 4, whole & 63, low | whole >> 6 << 4).astype(np.int8)
        byte, field = np.divmod(i // self.run, 8 // self.bits)
        shifted = own[..., byte * self.run + i % self.run] >> (field * self.bits).astype(np.uint8)
        numbers: NDArray[np.int8] = (shifted & 2**self.bits - 1).astype(np.int8)
        return numbers


class BlockType(NamedTuple):
    """A weight is its code less `zero`, times the block's scale, plus any minimum.

    A K-quant has an integer for each group that multiplies the scale, and after those one for each
    group that multiplies the minimum, which it subtracts. csrc/planes.cpp has the same table.
    """

    size: int  # weights in a block
    bytes: int
    group: int
    zero: int
    scale_at: int  # a float16
    min_at: int  # likewise; 0 is none
    codes: BitField
    high_codes: BitField = BitField()
    scales: BitField = BitField()
    high_scales: BitField = BitField()
    scale_zero: int = 0

    def row_bytes(self, columns: int, first_column: int = 0) -> int:
        """Of the blocks that hold these columns."""
        return -(-(first_column % self.size + columns) // self.size) * self.bytes


_F = BitField
BLOCK_TYPES = {
    "Q8_0": BlockType(32, 34, 32, 0, 0, 0, _F(2, 8, 32)),
    "Q4_0": BlockType(32, 18, 32, 8, 0, 0, _F(2, 4, 16)),
    "Q4_1": BlockType(32, 20, 32, 0, 0, 2, _F(4, 4, 16)),
    "Q5_0": BlockType(32, 22, 32, 16, 0, 0, _F(6, 4, 16), _F(2, 1, 1)),
    "Q5_1": BlockType(32, 24, 32, 0, 0, 2, _F(8, 4, 16), _F(4, 1, 1)),
    "Q2_K": BlockType(256, 84, 16, 0, 80, 82, _F(16, 2, 32), _F(), _F(0, 4, 16)),
    "Q3_K": BlockType(
        256, 110, 16, 4, 108, 0, _F(32, 2, 32), _F(0, 1, 32), _F(96, 4, 8), _F(104, 2, 4), 32
    ),
    "Q4_K": BlockType(256, 144, 32, 0, 0, 2, _F(16, 4, 32), _F(), _F(4, 6, 4)),
    "Q5_K": BlockType(256, 176, 32, 0, 0, 2, _F(48, 4, 32), _F(16, 1, 32), _F(4, 6, 4)),
    "Q6_K": BlockType(256, 210, 16, 32, 208, 0, _F(0, 4, 64), _F(128, 2, 32), _F(192, 8, 16)),
}
# The native kernels hold so many rows side by side, all of one type.
MIXED_ROWS = 16
STRIP_BYTES = 2**18  # expanded at a time


@dataclass(frozen=True)
class Blocks:
    """Rows of blocks. No scale or minimum is NaN or infinite."""

    type: str  # a key of BLOCK_TYPES
    columns: int
    data: NDArray[np.uint8]  # [rows, bytes], C-contiguous
    first_column: int = 0  # of a shard, in its tensor. It holds the whole of that column's block.

    def expand(self) -> NDArray[np.float32]:
        values = np.empty((len(self.data), self.columns), np.float32)
        skip = self.first_column % BLOCK_TYPES[self.type].size
        height = max(STRIP_BYTES // self.data.shape[1], 1)
        for first in range(0, len(values), height):
            strip = slice(first, first + height)
            values[strip] = self._expand_rows(strip)[:, skip : skip + self.columns]
        return values

    def cut(self, rows: slice | list[int], columns: range) -> "Blocks":
        """The same values. The kernels take columns that start and stop at multiples of 32."""
        kind = BLOCK_TYPES[self.type]
        start = (self.first_column % kind.size + columns.start) // kind.size * kind.bytes
        first = self.first_column + columns.start
        data = self.data[rows, start : start + kind.row_bytes(len(columns), first)]
        return replace(
            self, columns=len(columns), data=np.ascontiguousarray(data), first_column=first
        )

    def is_finite(self) -> bool:
        kind = BLOCK_TYPES[self.type]
        floats = self.data.view(np.uint16).reshape(-1, kind.bytes // 2)
        places = {kind.scale_at, kind.min_at or kind.scale_at}
        return all((floats[:, at // 2] & 0x7C00).max() < 0x7C00 for at in places)

    def _expand_rows(self, rows: slice) -> NDArray[np.float32]:
        kind, data = BLOCK_TYPES[self.type], self.data[rows]
        blocks, groups = data.reshape(-1, kind.bytes), kind.size // kind.group
        scales, mins = (
            blocks.view(np.float16)[:, at // 2, None].astype(np.float32)
            for at in (kind.scale_at, kind.min_at)
        )
        if kind.scales.bits:
            count = 2 * groups if kind.min_at else groups
            integers = kind.scales.read(blocks, count) | kind.high_scales.read(blocks, count) << 4
            scales = scales * (integers[:, :groups] - kind.scale_zero)
            mins = -mins * integers[:, groups:] if kind.min_at else mins
        high = kind.high_codes.read(blocks, kind.size) << kind.codes.bits
        codes = (kind.codes.read(blocks, kind.size) | high) - kind.zero
        values: NDArray[np.float32] = codes.reshape(-1, groups, kind.group) * scales[..., None]
        if kind.min_at:
            values += mins[..., None]
        return values.reshape(len(data), -1)
