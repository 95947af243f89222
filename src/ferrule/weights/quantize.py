"""Quantizes float weights at load, for --quantization."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ferrule.weights.floats import Array, to_float32
from ferrule.weights.forms import CODE_BITS, Form, Quantized
from ferrule.weights.integers import INT4, INT8, IntegerQuantizer

Floats = NDArray[np.floating[Any]]  # always float32
BLOCK = 128
# A strip of rows and its temporaries stay in the cache.
STRIP_VALUES = 2**16
LEAST_SCALE = np.float32(2.0**-120)


class FloatQuantizer(NamedTuple):
    """Each function gets a strip of rows, as [rows, groups, group]."""

    form: Form
    scales: Callable[[Floats], Floats]  # from the largest magnitude in each block
    encode: Callable[[Floats], NDArray[np.uint8]]  # values over their scales, to a code a byte
    block_rows: int = 1  # so many rows share their scales

    def __call__(self, values: Array) -> Quantized:
        """Raises FloatingPointError if a value is NaN or infinite."""
        rows, columns = values.shape
        group = self.form.group_for(columns)
        if padding := -columns % group:
            values = np.concatenate([values, np.zeros((rows, padding), values.dtype)], 1)
        values = values.reshape(rows, -1, group)
        height = max(STRIP_VALUES // columns, 1)
        strips = [slice(first, first + height) for first in range(0, rows, height)]

        largest = np.concatenate([_largest(to_float32(values[strip])) for strip in strips])
        if not np.isfinite(largest).all():
            raise FloatingPointError
        if self.block_rows > 1:
            largest = np.maximum.reduceat(largest, np.arange(0, rows, self.block_rows))
        scales = np.maximum(self.scales(largest), LEAST_SCALE).repeat(self.block_rows, 0)[:rows]

        bits = CODE_BITS[self.form.code]
        codes = np.empty((rows, -(-columns * bits // 8)), np.uint8)
        for strip in strips:
            made = self.encode(to_float32(values[strip]) / scales[strip, :, None])
            made = made.reshape(len(made), -1)
            if bits == 4:
                pairs = made.view(np.uint16)
                made = (pairs | pairs >> 4).astype(np.uint8)
            codes[strip] = made[:, : codes.shape[1]]
        return self.form.hold(columns, codes, scales)


def _largest(values: Floats) -> Floats:
    """The largest magnitude along the last axis. NaN beats all."""
    bits = values.view(np.int32).reshape(-1) & 0x7FFFFFFF
    # NumPy reduces a short axis one run at a time, which is slower than halving it.
    width = values.shape[-1]
    while width <= 32 and width % 2 == 0:
        bits, width = np.maximum(bits[0::2], bits[1::2]), width // 2
    largest: Floats = bits.reshape(*values.shape[:-1], width).max(-1).view(np.float32)
    return largest


def _encode_float(values: Floats, exponent_bits: int, mantissa_bits: int, top: float) -> Array:
    """To the nearest small float, ties to even, saturating at `top`."""
    signs = np.signbit(values).view(np.uint8) * np.uint8(1 << exponent_bits + mantissa_bits)
    sizes = np.clip(np.abs(values, out=values), 0, top, out=values)
    least = 127 + 2 - 2 ** (exponent_bits - 1)  # float32's exponent of the least normal value
    shift = 23 - mantissa_bits
    # Added to a power of two that is so much larger, a size is rounded into the last few bits.
    powers = np.clip(sizes, 2.0 ** (least - 127), top).view(np.uint32)
    powers &= 0x7F800000
    powers += shift << 23
    sizes += powers.view(np.float32)
    powers >>= shift
    powers += sizes.view(np.uint32)
    return powers.astype(np.uint8) - np.uint8((least + shift << mantissa_bits) % 256) | signs


def _mx_scales(largest: Floats) -> Floats:
    """The power of two that brings the largest value to between 3.5 and 7.

    Clipping 7 to the top code, 6, costs what rounding it on the next coarser grid would. The OCP
    rule, 4 to 8, clips more and has a larger error.
    """
    powers: Floats = ((largest / np.float32(3.5)).view(np.uint32) & 0x7F800000).view(np.float32)
    return powers


Quantizer = FloatQuantizer | IntegerQuantizer

FP8 = FloatQuantizer(
    Form("e4m3", BLOCK), lambda top: top / 448, lambda x: _encode_float(x, 4, 3, 448), BLOCK
)
MXFP4 = FloatQuantizer(Form("e2m1", 32), _mx_scales, lambda x: _encode_float(x, 2, 1, 6))

# For each value of the flag, the quantizer for each role of weight. Other roles stay in floats.
QUANTIZERS: dict[str, dict[str, Quantizer]] = {
    "fp8": {"hidden": FP8},
    "mxfp4": {"hidden": MXFP4},
    "int8": {"hidden": INT8, "vocabulary": INT8},
    "int4": {"hidden": INT4, "vocabulary": INT8},
}
