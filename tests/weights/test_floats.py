"""Our float conversions against ml_dtypes."""

import ml_dtypes
import numpy as np

from ferrule.weights.floats import BF16, E4M3, convert, to_float32


def test_every_code_has_the_right_value():
    for ours, theirs, bits in [
        (BF16, ml_dtypes.bfloat16, np.arange(2**16, dtype=np.uint16)),
        (E4M3, ml_dtypes.float8_e4m3fn, np.arange(2**8, dtype=np.uint8)),
    ]:
        np.testing.assert_array_equal(to_float32(bits.view(ours)), bits.view(theirs).astype("f4"))


def test_rounding_to_bf16_is_to_the_nearest_even():
    bits = np.random.default_rng(0).integers(2**32, size=100_000, dtype=np.uint32)
    values = np.concatenate([bits, bits & 0xFFFF8000]).view(np.float32)

    with np.errstate(invalid="ignore"):
        expected = values.astype(ml_dtypes.bfloat16).astype(np.float32)

    np.testing.assert_array_equal(to_float32(convert(values, BF16)), expected)
