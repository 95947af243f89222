"""Hands a Matrix to the native code, which packs it for the kernels."""

import numpy as np

from ferrule.backends.cpu import _native
from ferrule.weights.floats import DTYPES
from ferrule.weights.forms import CODE_BITS, CODE_VALUES, Matrix, Quantized

FORMATS = {dtype: _native.Format[name] for name, dtype in DTYPES.items()}


def pack(device: _native.Device, matrix: Matrix, gated: bool = False) -> _native.Weight:
    dense = [part for part in matrix.parts if not isinstance(part, Quantized)]
    if dense:
        values = [part.view(np.uint8) for part in dense]
        return device.pack(FORMATS[dense[0].dtype], dense[0].shape[1], values, matrix.bias, gated)

    parts = [part for part in matrix.parts if isinstance(part, Quantized)]
    first = parts[0]
    nibbles = CODE_BITS[first.code] == 4
    # The kernels look nibbles up in a table of integers, so e2m1's halves are doubled.
    stretch = 2 if first.code == "e2m1" else 1
    middle = 8 if first.code == "int4" and first.zeros is None else 0
    return device.pack(
        _native.Format["nibble" if nibbles else first.code],
        first.columns,
        [part.codes for part in parts],
        matrix.bias,
        gated,
        first.group,
        [part.scales.view(np.uint8) for part in parts],
        [part.zeros for part in parts if part.zeros is not None],
        np.concatenate([part.row_scales for part in parts]) / np.float32(stretch),
        first.order,
        [int(stretch * value) - middle for value in CODE_VALUES[first.code]] if nibbles else [],
    )
