"""Reads no more of a module than a rank's shard, and the quantization blocks that it touches."""

import math
from dataclasses import dataclass

import numpy as np

from ferrule.program.parameters import FusedRows
from ferrule.weights.floats import Array
from ferrule.weights.forms import Coded
from ferrule.weights.quantize import BLOCK
from ferrule.weights.readers import Module, QuantReader, transposed

RowList = range | list[int]  # rising


def stored_rows(rows: range, within: FusedRows | None) -> RowList:
    """Where these rows of a part lie in its module."""
    if not within:
        return rows
    if rows.stop <= within.run:
        return range(within.start + rows.start, within.start + rows.stop)
    if within.run == 1:
        return range(within.start, within.total, within.stride)[rows.start : rows.stop]
    return [within.start + row // within.run * within.stride + row % within.run for row in rows]


def row_index(rows: RowList) -> slice | list[int]:
    """A slice takes a view, where a list makes a copy."""
    return slice(rows.start, rows.stop, rows.step) if isinstance(rows, range) else rows


@dataclass(frozen=True)
class Window:
    """Whole blocks of a tensor, so that a shard gets the very codes that the whole would."""

    name: str
    values: Array | Coded
    wanted: tuple[RowList, range] | None = None  # the shard's rows and columns in there, if not all
    origin: str = ""  # tells these values from others that were read under the same name

    @staticmethod
    def on(name: str, floats: Array, rows: range, columns: range, origin: str = "") -> "Window":
        if (len(rows), len(columns)) == floats.shape:
            return Window(name, _contiguous(floats), None, origin)
        high, wide = _around(rows, BLOCK, len(floats)), _around(columns, BLOCK, floats.shape[1])
        values = floats[high.start : high.stop, wide.start : wide.stop]
        wanted = _within(rows, high), _within(columns, wide)
        return Window(name, values, wanted, f"{origin} {high} {wide}")

    @staticmethod
    def read(name: str, reader: QuantReader, m: Module, rows: RowList, columns: range) -> "Window":
        if (len(rows), len(columns)) == (m.rows, m.columns):
            return Window(name, reader.read(m))
        high = _around(rows, math.lcm(BLOCK, reader.block_rows), m.rows)
        wide = _around(columns, math.lcm(BLOCK, reader.form.group or 1), m.columns)
        if reader.order(m) is not None:
            wide = range(m.columns)
        values = reader.read(reader.window(m, high, wide))
        wanted = _within(rows, high) if isinstance(rows, range) else [r - high.start for r in rows]
        return Window(name, values, (wanted, _within(columns, wide)))

    def trim(self, values: Array | Coded) -> Array | Coded:
        """From the window's values, in any form, to the shard's."""
        if not self.wanted:
            return values
        rows, columns = self.wanted
        if isinstance(values, Coded):
            return values.cut(row_index(rows), columns)
        return _contiguous(values[row_index(rows), columns.start : columns.stop])


def _contiguous(values: Array) -> Array:
    """NumPy's own copy of a transposed view misses the cache at every value."""
    return (
        transposed(values.T)
        if values.strides[0] < values.strides[1]
        else np.ascontiguousarray(values)
    )


def _around(span: RowList, unit: int, size: int) -> range:
    return range(span[0] // unit * unit, min((span[-1] // unit + 1) * unit, size))


def _within(span: range, outer: range) -> range:
    return range(span.start - outer.start, span.stop - outer.start, span.step)
