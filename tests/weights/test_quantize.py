"""Quantizing at load, against ml_dtypes' rounding."""

import ml_dtypes
import numpy as np
import pytest

from ferrule.config.settings import FLAGS
from ferrule.weights.floats import BF16, convert, to_float32
from ferrule.weights.quantize import QUANTIZERS
from tests.support.driver import Driver
from tests.support.oracle import real_text_tokens

SHAPES = [(1, 1), (5, 33), (129, 257), (576, 192), (3, 70_000)]


def draw(shape):
    rng = np.random.default_rng(0)
    return convert(0.02 * rng.standard_t(4, shape).astype(np.float32), BF16)


def test_every_quantizer_is_a_value_of_the_flag():
    assert set(QUANTIZERS) <= set(FLAGS["quantization"].choices)


@pytest.mark.parametrize(
    ("name", "dtype", "top"),
    [("fp8", ml_dtypes.float8_e4m3fn, 448), ("mxfp4", ml_dtypes.float4_e2m1fn, 6)],
)
def test_codes_are_the_nearest_with_ties_to_even(name, dtype, top):
    grid = np.arange(2**16, dtype=np.uint32) << 16
    values = np.concatenate([grid, grid + 1, grid - 1]).view(np.float32)
    values = values[np.isfinite(values)]

    expected = values.clip(-top, top).astype(dtype).view(np.uint8)
    np.testing.assert_array_equal(QUANTIZERS[name]["hidden"].encode(values), expected)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_fp8_has_a_scale_for_each_ragged_block(shape):
    weight = draw(shape)
    expected = to_float32(weight)
    for row in range(0, shape[0], 128):
        for column in range(0, shape[1], 128):
            block = expected[row : row + 128, column : column + 128]
            scale = np.abs(block).max() / 448
            block[:] = (block / scale).astype(ml_dtypes.float8_e4m3fn).astype("f4") * scale

    np.testing.assert_array_equal(QUANTIZERS["fp8"]["hidden"](weight).expand(), expected)


def mxfp4(weight, least):
    """Each group's largest value is brought to [least, 2 * least)."""
    groups = np.pad(weight, ((0, 0), (0, -weight.shape[1] % 32))).reshape(len(weight), -1, 32)
    scales = 2 ** np.floor(np.log2(np.abs(groups).max(-1, keepdims=True).astype("f8") / least))
    rounded = (groups / scales).clip(-6, 6).astype(ml_dtypes.float4_e2m1fn).astype("f8") * scales
    return rounded.reshape(len(weight), -1)[:, : weight.shape[1]]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_mxfp4_has_a_power_of_two_for_each_ragged_group(shape):
    weight = draw(shape)

    found = QUANTIZERS["mxfp4"]["hidden"](weight).expand()
    np.testing.assert_array_equal(found, mxfp4(to_float32(weight), 3.5))


def test_mxfp4_beats_both_clipping_more_and_never_clipping():
    weight = to_float32(draw((256, 1024)))

    error = np.square(QUANTIZERS["mxfp4"]["hidden"](weight).expand() - weight).sum()
    assert all(error < np.square(mxfp4(weight, least) - weight).sum() for least in (3, 4))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["fp8", "mxfp4"])
@pytest.mark.parametrize("value", [0, 1e-42, 1e-20, 1e30])
def test_extreme_blocks_stay_finite(name, value):
    weight = np.full((2, 256), value, np.float32)

    np.testing.assert_allclose(QUANTIZERS[name]["hidden"](weight).expand(), weight, 0.2, 1e-37)


@pytest.mark.parametrize(("name", "limit"), [("int8", 0.06), ("int4", 0.6)])
def test_integer_weights_keep_a_real_model_close(smollm, name, limit):
    tokens = real_text_tokens(smollm, 300)
    with Driver(smollm) as exact, Driver(smollm, quantization=name) as small:
        error = np.abs(small.score(tokens)[0] - exact.score(tokens)[0]).mean()
        sizes = [driver.executor.plan.memory_bytes["weights"] for driver in (small, exact)]

    assert limit / 10 < error < limit
    assert sizes[0] / sizes[1] < (0.54 if name == "int8" else 0.35)
