"""Matrix products and row-wise ops against NumPy in float64, on every kernel set."""

import ml_dtypes
import numpy as np
import pytest

from ferrule.backends.cpu import _native
from ferrule.backends.cpu.lowering import native_activation
from tests.backends.cpu.rig import Rig, every_kernel_set, run, to_bf16
from tests.support.activations import ACTIVATIONS, gated

DTYPES = {"bfloat16": ml_dtypes.bfloat16, "float16": np.float16, "float32": np.float32}


def pack(rig, weight, dtype, cuts=(), **options):
    parts = [part.view(np.uint8) for part in np.split(weight.astype(DTYPES[dtype]), cuts)]
    return rig.device.pack(
        _native.Format[dtype], weight.shape[1], parts, kernels=rig.kernels, **options
    )


def multiply(kernels, x, weight, dtype="bfloat16", threads=2):
    rig = Rig(kernels, rows=len(x), threads=threads)
    out = rig.buffer(len(weight))
    rig.cpu_model.linear(out, x.copy(), pack(rig, weight, dtype))
    rig.run_rows(len(x))
    return out


@every_kernel_set
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(1, 1, 1), (5, 33, 7), (13, 31, 97), (29, 130, 250)], ids=str)
def test_a_product_matches_numpy(kernels, dtype, shape):
    rows, outputs, inputs = shape
    rng = np.random.default_rng(0)
    x = to_bf16(rng.normal(size=(rows, inputs)))
    weight = rng.normal(size=(outputs, inputs)).astype(DTYPES[dtype])

    expected = x.astype(np.float64) @ weight.astype(np.float64).T

    np.testing.assert_allclose(multiply(kernels, x, weight, dtype), expected, atol=1e-4)


@every_kernel_set
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_row_has_the_same_bits_in_any_batch_on_any_threads(kernels, dtype):
    rng = np.random.default_rng(1)
    x = rng.normal(size=(300, 1000)).astype(np.float32)
    weight = rng.normal(size=(70, 1000))

    together = multiply(kernels, x, weight, dtype, threads=3)

    for count in [*range(1, 15), 33]:
        assert np.array_equal(multiply(kernels, x[-count:], weight, dtype, 1), together[-count:])


@every_kernel_set
def test_a_deep_product_has_the_same_bits_in_blocks_as_in_a_task_for_each_part(kernels):
    rng = np.random.default_rng(7)
    x, weight = to_bf16(rng.normal(size=(200, 2100))), to_bf16(rng.normal(size=(270, 2100)))

    in_blocks = multiply(kernels, x, weight, threads=1)

    np.testing.assert_allclose(in_blocks, x.astype(np.float64) @ weight.T, atol=2e-4)
    for count in (1, 7, 200):
        assert np.array_equal(multiply(kernels, x[:count], weight, threads=16), in_blocks[:count])


@every_kernel_set
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_a_gate_with_biases_matches_numpy_and_writes_only_its_columns(kernels, activation):
    rng = np.random.default_rng(2)
    x, weight = to_bf16(rng.normal(size=(7, 40))), to_bf16(rng.normal(size=(2 * 21, 40)))
    bias = rng.normal(size=42).astype(np.float32)
    bias[:2] = 200, -200
    rig = Rig(kernels, rows=7)
    out = rig.buffer(30)
    packed = pack(rig, weight, "bfloat16", cuts=[21], bias=bias, gated=True)

    rig.cpu_model.linear(out[:, 4:25], x, packed, native_activation(activation))
    rig.run_rows(7)

    gate, up = np.hsplit(x.astype(np.float64) @ weight.T + bias, 2)
    np.testing.assert_allclose(out[:, 4:25], gated(activation, gate, up), 1e-4, 1e-4)
    assert np.isnan(out[:, :4]).all()
    assert np.isnan(out[:, 25:]).all()


@every_kernel_set
@pytest.mark.parametrize("dtype", DTYPES)
def test_an_embedding_reads_its_row_back_from_the_packed_table(kernels, dtype):
    table = np.random.default_rng(3).normal(size=(70, 37)).astype(DTYPES[dtype])
    tokens = [0, 69, 31, 32]
    rig = Rig(kernels, rows=4, vocab=70)
    out = rig.buffer(37)

    rig.cpu_model.embed(out, pack(rig, table, dtype), 2.0)
    rig.admit(4, tokens=tokens)
    rig.step(run(4, [0]))

    assert np.array_equal(out, 2 * table[tokens].astype(np.float32))


@every_kernel_set
@pytest.mark.parametrize(("width", "group"), [(1, 1), (100, 100), (63, 21)])
def test_a_norm_adds_the_branch_and_matches_numpy(kernels, width, group):
    rng = np.random.default_rng(4)
    x, add = rng.normal(size=(2, 19, width)).astype(np.float32)
    gain = rng.normal(size=group).astype(np.float32)
    total = (x + 0.5 * add.astype(np.float64)).reshape(19, -1, group)
    rig = Rig(kernels, rows=19)
    out = rig.buffer(width)

    rig.cpu_model.norm(out, x, add, 0.5, gain, 1e-3)
    rig.run_rows(19)

    expected = gain * total / np.sqrt((total**2).mean(-1, keepdims=True) + 1e-3)
    np.testing.assert_allclose(x, total.reshape(19, -1), atol=1e-6)
    np.testing.assert_allclose(out, expected.reshape(19, -1), atol=1e-5)


@every_kernel_set
@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e30])
def test_a_row_that_is_not_finite_fails_its_own_sequence_even_without_logits(kernels, bad):
    rig = Rig(kernels, rows=6)
    x = np.ones((6, 20), np.float32)
    x[3, 19] = bad
    rig.cpu_model.norm(x, x, None, 1.0, np.ones(20, np.float32), 1e-5)
    rig.admit(3, req_index=0)
    rig.admit(3, req_index=1)

    assert rig.step(run(3, [0], req_index=0), run(3, [1], req_index=1)) == [([], [], []), None]


@every_kernel_set
@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 33, 203), (29, 70, 1000), (53, 40, 99)], ids=str)
def test_bf12_weights_give_the_very_bits_of_bf16(kernels, shape):
    rows, outputs, inputs = shape
    rng = np.random.default_rng(5)
    x = rng.normal(size=(rows, inputs)).astype(np.float32)
    weight = rng.normal(size=(outputs, inputs)) * 10.0 ** rng.uniform(-4, -1, (outputs, 1))
    odd = [0, -0.0, 1e-9, 1e-40, 3, 1e20, np.inf, np.nan]
    weight.flat[rng.integers(weight.size, size=weight.size // 3000)] = rng.choice(
        odd, weight.size // 3000
    )
    rig = Rig(kernels, rows=rows, vocab=outputs)
    out, embedded = rig.buffer(outputs), rig.buffer(inputs)
    bits = weight.astype(ml_dtypes.bfloat16)

    as_bf12 = rig.device.pack(
        _native.Format.bfloat12, inputs, [bits.view(np.uint8)], kernels=kernels
    )
    rig.cpu_model.linear(out, x, as_bf12)
    rig.cpu_model.embed(embedded, as_bf12, 1.0)
    rig.run_rows(rows)

    np.testing.assert_array_equal(out, multiply(kernels, x, weight))
    np.testing.assert_array_equal(embedded[0], bits[0].astype(np.float32))


def test_bf12_weights_take_about_12_bits():
    weight = np.random.default_rng(6).normal(0, 0.02, (256, 1024)).astype(ml_dtypes.bfloat16)

    as_bf12 = _native.Device([-1]).pack(_native.Format.bfloat12, 1024, [weight.view(np.uint8)])

    assert 12 < 8 * as_bf12.nbytes / weight.size < 12.3
