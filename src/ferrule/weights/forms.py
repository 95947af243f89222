"""The forms in which weights reach an executor. Every checkpoint format reduces to these."""

import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ferrule.weights.blocks import Blocks
from ferrule.weights.floats import E4M3_VALUES, Array

Code = Literal["e4m3", "int8", "e2m1", "int4", "bent4", "blocks"]
CODE_BITS: dict[Code, int] = {"e4m3": 8, "int8": 8, "e2m1": 4, "int4": 4, "bent4": 4}

_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
CODE_VALUES: dict[Code, NDArray[np.float32]] = {
    "e4m3": E4M3_VALUES,
    "int8": np.arange(256).astype(np.int8).astype(np.float32),
    "e2m1": np.concatenate([_E2M1, -_E2M1]),
    "int4": np.arange(16, dtype=np.float32),
    # Closer together near zero, where most weights are. Only the native executor asks for these.
    "bent4": np.array([-32, -26, -21, -17, -13, -9, -6, -3, 0, 3, 6, 9, 13, 17, 21, 26], "f4"),
}

_SHARED_BITS = np.bitwise_count(np.arange(32)[:, None] & np.arange(32))
HADAMARD = np.where(_SHARED_BITS % 2, -1, 1).astype(np.float32)


@dataclass(frozen=True)
class Quantized:
    """weight[n, order[k]] = (value of code[n, k] - zero[n, g]) * scale[n, g] * row_scale[n]

    where g = k // group. All arrays are C-contiguous, and no code or scale is NaN or infinite.
    """

    code: Code
    columns: int
    codes: NDArray[np.uint8]  # [rows, columns]; 4-bit codes go two to a byte, the first one low
    group: int  # a multiple of 16; the last group may be short
    scales: Array  # [rows, groups]: float32 for e4m3, else float16
    row_scales: NDArray[np.float32]  # [rows]
    zeros: NDArray[np.uint8] | None = None  # int4 only: [rows, groups], up to 16; None is all 8
    order: NDArray[np.int32] | None = None  # a permutation of the columns; None is 0, 1, 2, ...
    # Each 32 of those values are still to be multiplied by HADAMARD. Only the native executor,
    # which rounds inputs to 8 bits and gains from this, asks for it.
    rotated: bool = False

    def expand(self) -> NDArray[np.float32]:
        codes = self.codes
        if CODE_BITS[self.code] == 4:
            codes = np.stack([codes & 15, codes >> 4], -1).reshape(len(codes), -1)
        values = CODE_VALUES[self.code][codes[:, : self.columns]]
        groups = np.arange(self.columns) // self.group
        if self.code == "int4":
            values -= 8 if self.zeros is None else self.zeros[:, groups]
        values *= (self.scales * self.row_scales[:, None])[:, groups]
        if self.rotated:
            values = (values.reshape(-1, 32) @ HADAMARD).reshape(values.shape)
        return values if self.order is None else values[:, np.argsort(self.order)]

    def cut(self, rows: slice | list[int], columns: range) -> "Quantized":
        """The same values. A group that is cut gives its scale to each piece.

        Unless the columns are all there are, they must be in order, and `is_aligned`.
        """
        group, groups = self.group, np.arange(self.scales.shape[1])
        if len(columns) < self.columns:
            first, last = columns[0] // group, columns[-1] // group
            group = math.gcd(group, columns.start) if first < last else -(-len(columns) // 16) * 16
            groups = np.arange(columns.start, columns.stop, group) // self.group
        bits = CODE_BITS[self.code]
        codes = self.codes[rows, columns.start * bits // 8 : -(-columns.stop * bits // 8)]
        return replace(
            self,
            columns=len(columns),
            codes=np.ascontiguousarray(codes),
            group=group,
            scales=self.scales[rows].take(groups, 1),
            row_scales=np.ascontiguousarray(self.row_scales[rows]),
            zeros=None if self.zeros is None else self.zeros[rows].take(groups, 1),
        )


Coded = Quantized | Blocks


def is_aligned(columns: range, whole: int) -> bool:
    """Whether codes can be cut to these columns: kernels, and rotation, take 32 at a time."""
    return columns.start % 32 == 0 and (columns.stop % 32 == 0 or columns.stop == whole)


class Form(NamedTuple):
    """What the parts of a quantized Matrix share, as far as a config tells."""

    code: Code
    group: int  # 0 is a whole row
    zeros: bool = False

    def group_for(self, columns: int) -> int:
        return self.group or -(-columns // 16) * 16

    def groups(self, columns: int) -> int:
        return -(-columns // self.group) if self.group else 1

    def cut(self, columns: range) -> "Form":
        """At worst, that of `Quantized.cut`."""
        return self._replace(group=self.group and math.gcd(self.group, columns.start))

    def row_bytes(self, columns: int) -> int:
        group_bytes = (4 if self.code == "e4m3" else 2) + self.zeros
        return -(-columns * CODE_BITS[self.code] // 8) + self.groups(columns) * group_bytes + 4

    def hold(
        self,
        columns: int,
        codes: Array,
        scales: NDArray[np.float32],
        zeros: Array | None = None,
        order: NDArray[np.int32] | None = None,
        factor: float = 1.0,
    ) -> Quantized:
        """Splits `factor * scales`, which is [rows, groups], into group scales and row scales."""
        if self.code == "e4m3":
            rows = np.ones(len(scales), np.float32)
        elif not self.group:
            scales, rows = np.ones(scales.shape, np.float16), scales[:, 0]
        else:
            # A power of two brings a row's largest scale near 256, where float16 keeps all the
            # bits of much smaller ones and the product with a code cannot overflow.
            exponents = np.frexp(np.abs(scales).max(1))[1]
            rows = np.ldexp(np.float32(1), np.maximum(exponents - 8, -126))
            scales = (scales / rows[:, None]).astype(np.float16)
        return Quantized(
            self.code,
            columns,
            np.ascontiguousarray(codes).view(np.uint8),
            self.group_for(columns),
            np.ascontiguousarray(scales),
            rows * np.float32(factor),
            None if zeros is None else np.ascontiguousarray(zeros),
            order,
        )


# That of all Blocks. Their types tell the rest, and no block is wider than this group.
BLOCKS = Form("blocks", 256)


@dataclass(frozen=True)
class Matrix:
    """A Weight's values: its parts, one under the other.

    Dense parts are arrays of one of floats.DTYPES. Quantized parts agree in their code, group and
    order, and in whether they have zeros. Blocks may change their type every MIXED_ROWS rows.
    """

    parts: list[Array] | list[Quantized] | list[Blocks]
    bias: NDArray[np.float32] | None = None
