"""Elementwise products and the variants of the norm, against NumPy in float64."""

import numpy as np
import pytest

from ferrule.backends.cpu.lowering import native_activation
from ferrule.backends.cpu.packing import pack
from ferrule.weights.forms import Matrix
from tests.backends.cpu.rig import Rig, every_kernel_set
from tests.support.activations import ACTIVATIONS


def normal(*shape, seed=0):
    return 3 * np.random.default_rng(seed).standard_normal(shape, np.float32)


@every_kernel_set
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_an_activation_matches_numpy_alone_and_in_a_product_and_keeps_nan(kernels, activation):
    rig, x = Rig(kernels, rows=7), normal(7, 37)
    x[0, :4], x[6] = (0, 200, -200, 1e-6), np.nan
    alone, fused, native = rig.buffer(37), rig.buffer(37), native_activation(activation)

    rig.cpu_model.multiply(alone, x, None, native, 1.0)
    rig.cpu_model.linear(fused, x, pack(rig.device, Matrix([np.eye(37, dtype="f4")])), native)
    rig.run_rows(7)

    np.testing.assert_allclose(alone, ACTIVATIONS[activation](x.astype(np.float64)), 2e-6, 2e-6)
    np.testing.assert_array_equal(fused, alone)


@every_kernel_set
@pytest.mark.parametrize(("x_width", "y_width"), [(63, 63), (3, 63), (63, 3), (1, 63), (63, 1)])
def test_the_narrower_factor_is_broadcast(kernels, x_width, y_width):
    rig, x, y = Rig(kernels, rows=7), normal(7, x_width), normal(7, y_width, seed=1)
    out = rig.buffer(65)

    rig.cpu_model.multiply(out[:, 1:64], x, y, native_activation("sigmoid"), 0.5)
    rig.run_rows(7)

    x, y = (values.repeat(63 // values.shape[1], 1) for values in (x, y))
    np.testing.assert_allclose(out[:, 1:64], 0.5 * ACTIVATIONS["sigmoid"](x) * y, atol=1e-5)
    assert np.isnan(out[:, ::64]).all()


@every_kernel_set
@pytest.mark.parametrize("centered", [False, True])
def test_a_norm_in_groups_with_a_gain_and_a_bias_for_each_column(kernels, centered):
    rig, x, (gain, bias) = Rig(kernels, rows=7), normal(7, 63) + 50, normal(2, 63, seed=1)
    out = rig.buffer(63)

    rig.cpu_model.norm(out, x, None, 1.0, gain, 0.1, 21, bias, centered)
    rig.run_rows(7)

    groups = x.astype(np.float64).reshape(7, 3, 21)
    groups -= centered * groups.mean(2, keepdims=True)
    normed = groups / np.sqrt((groups**2).mean(2, keepdims=True) + 0.1)
    np.testing.assert_allclose(out, normed.reshape(7, 63) * gain + bias, atol=1e-4)


@every_kernel_set
def test_a_part_of_a_group_is_normed_by_the_mean_square_of_all_of_it(kernels):
    rig, x = Rig(kernels, rows=7), normal(7, 50)
    means, out = rig.buffer(3), rig.buffer(20)

    rig.cpu_model.sum_squares(means, x, 1, 1 / 50)
    rig.cpu_model.norm(out, x[:, 30:], None, 1.0, np.ones(20, "f4"), 0.1, mean_square=means[:, 1:2])
    rig.run_rows(7)

    assert not means[:, ::2].any()
    np.testing.assert_allclose(out, x[:, 30:] / np.sqrt((x**2).mean(1)[:, None] + 0.1), atol=1e-5)


def test_widths_that_disagree_are_refused():
    rig, plain = Rig("portable", rows=2), native_activation(None)
    m, (two, four, six) = rig.cpu_model, map(rig.buffer, (2, 4, 6))
    for wrong in [
        lambda: m.multiply(six, four, six, plain, 1.0),
        lambda: m.multiply(six, two, two, plain, 1.0),
        lambda: m.multiply(two, six, None, plain, 1.0),
        lambda: m.sum_squares(two, six, 2, 1.0),
        lambda: m.norm(six, six, None, 1.0, four[0], 0.1, 2),
        lambda: m.norm(six, six, None, 1.0, six[0], 0.1, 2, two[0]),
    ]:
        with pytest.raises(ValueError, match=r"widths do not agree|as long as its gain"):
            wrong()
