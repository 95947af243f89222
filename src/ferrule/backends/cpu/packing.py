"""Hands weights to the native code, which packs them for the kernels."""

from dataclasses import dataclass, replace

import numpy as np

from ferrule.backends.cpu import _native
from ferrule.weights.blocks import Blocks
from ferrule.weights.floats import BF16, DTYPES, Array, to_float32
from ferrule.weights.forms import CODE_BITS, CODE_VALUES, Matrix, Quantized
from ferrule.weights.integers import BENT4, INT4, IntegerQuantizer

FORMATS = {dtype: _native.Format[name] for name, dtype in DTYPES.items()}


def pack(
    device: _native.Device,
    matrix: Matrix,
    gated: bool = False,
    pack_bf12: bool = False,
    kernels: str = "portable",
) -> _native.Weight:
    """With `pack_bf12`, bf16 weights take about 12 bits each and give the same results.

    Every set of `kernels` packs alike.
    """
    if blocks := [part for part in matrix.parts if isinstance(part, Blocks)]:
        types, data = [part.type for part in blocks], [part.data for part in blocks]
        columns = blocks[0].first_column, blocks[0].columns
        return device.pack_blocks(types, *columns, data, matrix.bias, gated)

    dense = [part for part in matrix.parts if isinstance(part, np.ndarray)]
    if dense:
        dtype, values = dense[0].dtype, [part.view(np.uint8) for part in dense]
        form = _native.Format.bfloat12 if pack_bf12 and dtype == BF16 else FORMATS[dtype]
        return device.pack(form, dense[0].shape[1], values, matrix.bias, gated, kernels=kernels)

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
        first.rotated,
        # It is faster, and doubles the inputs' error, which is small beside that of these codes.
        power_scales=first.code == "bent4" and first.group == 32 <= first.columns,
        kernels=kernels,
    )


@dataclass(frozen=True)
class NativeSearch:
    """IntegerQuantizer's search on all threads."""

    device: _native.Device
    kernels: str

    def adapt(self, rule: IntegerQuantizer) -> IntegerQuantizer:
        """Takes what these kernels give for free. int8's error is mostly that of its rounded
        inputs, which rotation cuts. int4's is that of its codes, which bending cuts.
        """
        return replace(BENT4 if rule == INT4 else replace(rule, rotated=True), search=self)

    def __call__(self, rule: IntegerQuantizer, groups: Array) -> tuple[Array, Array]:
        groups = groups if groups.dtype in FORMATS else to_float32(groups)
        bits, values = CODE_BITS[rule.form.code], groups.view(np.uint8)
        codes = np.empty((len(groups), groups.shape[1] * bits // 8), np.uint8)
        scales = np.empty(len(groups), np.float32)
        form, table = FORMATS[groups.dtype], rule.nibble_values.astype(int).tolist()
        how = rule.rotated, rule.bend, table
        self.device.quantize(self.kernels, form, values, bits, rule.reaches, codes, scales, *how)
        return codes, scales
