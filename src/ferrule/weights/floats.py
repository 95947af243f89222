"""The float types that NumPy lacks. Importing ml_dtypes for them would double the start-up time."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

# Records, so that NumPy refuses arithmetic on the raw bits.
BF16 = np.dtype([("bfloat16", np.uint16)])
E4M3 = np.dtype([("e4m3", np.uint8)])

DTYPES: dict[str, np.dtype[Any]] = {
    "bfloat16": BF16,
    "float16": np.dtype(np.float16),
    "float32": np.dtype(np.float32),
}


def _e4m3_values() -> NDArray[np.float32]:
    exponent, mantissa = np.divmod(np.arange(128), 8)
    sizes = (mantissa + 8 * (exponent > 0)) * 2.0 ** (np.maximum(exponent, 1) - 10)
    sizes[127] = np.nan
    return np.concatenate([sizes, -sizes]).astype(np.float32)


E4M3_VALUES = _e4m3_values()


def to_float32(values: Array) -> NDArray[np.float32]:
    if values.dtype == BF16:
        return np.left_shift(values.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
    if values.dtype == E4M3:
        return E4M3_VALUES[values.view(np.uint8)]
    return values.astype(np.float32, copy=False)


def convert(values: Array, dtype: np.dtype[Any]) -> Array:
    """To one of DTYPES, rounding to the nearest. No copy is made if the type is right already."""
    if values.dtype == dtype:
        return values
    exact = to_float32(values)
    if dtype != BF16:
        return exact.astype(dtype, copy=False)
    bits = exact.view(np.uint32)
    rounded = ((bits + (0x7FFF + (bits >> 16 & 1))) >> 16).astype(np.uint16)
    return np.where(np.isnan(exact), np.uint16(0x7FC0), rounded).view(BF16)
