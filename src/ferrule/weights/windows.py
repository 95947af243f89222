"""Reads no more of a module than a rank's shard, and the quantization blocks that it touches."""

import math
from dataclasses import dataclass

import numpy as np

from ferrule.weights.floats import Array
from ferrule.weights.forms import Quantized
from ferrule.weights.quantize import BLOCK
from ferrule.weights.readers import Module, QuantReader


@dataclass(frozen=True)
class Window:
    """Whole blocks of a tensor, so that a shard gets the very codes that the whole would."""

    name: str
    values: Array | Quantized
    wanted: tuple[range, range] | None = None  # the shard's rows and columns in there, if not all
    origin: str = ""  # tells these values from others that were read under the same name

    @staticmethod
    def on(name: str, floats: Array, rows: range, columns: range, origin: str = "") -> "Window":
        if (len(rows), len(columns)) == floats.shape:
            return Window(name, floats, None, origin)
        high, wide = _around(rows, BLOCK, len(floats)), _around(columns, BLOCK, floats.shape[1])
        values = floats[high.start : high.stop, wide.start : wide.stop]
        wanted = _within(rows, high), _within(columns, wide)
        return Window(name, values, wanted, f"{origin} {high} {wide}")

    @staticmethod
    def read(name: str, reader: QuantReader, m: Module, rows: range, columns: range) -> "Window":
        if (len(rows), len(columns)) == (m.rows, m.columns):
            return Window(name, reader.read(m))
        high = _around(rows, math.lcm(BLOCK, reader.block_rows), m.rows)
        wide = _around(columns, math.lcm(BLOCK, reader.form.group or 1), m.columns)
        if reader.order(m) is not None:
            wide = range(m.columns)
        values = reader.read(reader.window(m, high, wide))
        return Window(name, values, (_within(rows, high), _within(columns, wide)))

    def trim(self, values: Array | Quantized) -> Array | Quantized:
        """From the window's values, in any form, to the shard's."""
        if not self.wanted:
            return values
        rows, columns = self.wanted
        if isinstance(values, Quantized):
            return values.cut(slice(rows.start, rows.stop), columns)
        return np.ascontiguousarray(values[rows.start : rows.stop, columns.start : columns.stop])


def _around(span: range, unit: int, size: int) -> range:
    return range(span.start // unit * unit, min(-(-span.stop // unit) * unit, size))


def _within(span: range, outer: range) -> range:
    return range(span.start - outer.start, span.stop - outer.start)
