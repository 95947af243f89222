"""Products with quantized weights against their expansion in float64, on every kernel set."""

from dataclasses import replace

import numpy as np
import pytest

from ferrule.backends.cpu import _native
from ferrule.backends.cpu.lowering import native_activation
from ferrule.backends.cpu.packing import NativeSearch, pack
from ferrule.weights.floats import DTYPES, convert, to_float32
from ferrule.weights.forms import CODE_BITS, Matrix, Quantized
from ferrule.weights.integers import BENT4, INT4, INT8
from tests.backends.cpu.rig import Rig, every_kernel_set, run

FORMS = {
    "fp8 blocks": {"code": "e4m3", "group": 128},
    "fp8 channels": {"code": "e4m3", "group": 4096},
    "fp8 groups": {"code": "e4m3", "group": 48},
    "int8": {"code": "int8", "group": 32},
    "int8 channels": {"code": "int8", "group": 208},
    "int8 rows": {"code": "int8", "group": 4096},
    "nvfp4": {"code": "e2m1", "group": 16},
    "int4": {"code": "int4", "group": 48},
    "bent4": {"code": "bent4", "group": 32},
    "awq": {"code": "int4", "group": 64, "zeros": True},
    "gptq": {"code": "int4", "group": 32, "zeros": True, "order": True},
}
every_form = pytest.mark.parametrize("form", FORMS)


def random_weight(rows, columns, code, group, zeros=False, order=False, seed=0):
    rng = np.random.default_rng(seed)
    codes = rng.integers(256, size=(rows, -(-columns * CODE_BITS[code] // 8)), dtype=np.uint8)
    if code == "e4m3":
        codes[codes & 0x7F == 0x7F] = 0
    shape = rows, -(-columns // group)
    return Quantized(
        code,
        columns,
        codes,
        group,
        rng.uniform(-2, 2, shape).astype(np.float32 if code == "e4m3" else np.float16),
        rng.uniform(0.5, 2, rows).astype(np.float32),
        rng.integers(17, size=shape, dtype=np.uint8) if zeros else None,
        rng.permutation(columns).astype(np.int32) if order else None,
    )


def multiply(kernels, x, weight, threads=2):
    rig = Rig(kernels, rows=len(x), threads=threads)
    out = rig.buffer(len(weight.codes))
    rig.cpu_model.linear(
        out, x.astype(np.float32), pack(rig.device, Matrix([weight]), kernels=rig.kernels)
    )
    rig.run_rows(len(x))
    return out


def embed(kernels, table):
    rig = Rig(kernels, rows=40, vocab=40)
    out = rig.buffer(table.columns)
    rig.cpu_model.embed(out, pack(rig.device, Matrix([table]), kernels=rig.kernels), 1.0)
    rig.admit(40, tokens=range(40))
    rig.step(run(40, range(3)))
    return out


@every_kernel_set
@every_form
def test_each_weight_is_read_exactly(kernels, form):
    weight = random_weight(45, 203, **FORMS[form])

    np.testing.assert_allclose(multiply(kernels, np.eye(203), weight).T, weight.expand(), rtol=1e-6)


@every_kernel_set
@every_form
@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 33, 40), (41, 70, 333), (800, 33, 140)], ids=str)
def test_a_product_matches_numpy(kernels, form, shape):
    weight = random_weight(*shape[1:], **FORMS[form])
    x = np.random.default_rng(1).normal(size=(shape[0], shape[2]))
    expected = x @ weight.expand().astype(np.float64).T

    error = multiply(kernels, x, weight) - expected

    # Inputs are rounded to 8 bits. bent4's scales are powers of two, which cost up to one of them.
    bound = 0.02 if form == "bent4" else 0.01
    assert np.linalg.norm(error) <= bound * np.linalg.norm(expected)


@every_kernel_set
@pytest.mark.parametrize("code", [-128, 127])
def test_the_largest_integers_do_not_saturate(kernels, code):
    codes = np.full((1, 64), code, np.int8).view(np.uint8)
    weight = Quantized("int8", 64, codes, 32, np.ones((1, 2), "f2"), np.ones(1, "f4"))

    out = multiply(kernels, np.repeat([[1], [-1]], 64, axis=1), weight)

    np.testing.assert_allclose(out, [[64 * code], [-64 * code]], rtol=1e-6)


@every_kernel_set
@pytest.mark.parametrize("code", ["e2m1", "int4", "bent4"])
def test_the_largest_nibbles_do_not_saturate(kernels, code):
    codes = np.repeat(np.arange(0, 256, 0x11, dtype=np.uint8)[:, None], 32, axis=1)
    weight = Quantized(code, 64, codes, 32, np.ones((16, 2), "f2"), np.ones(16, "f4"))
    x = np.repeat([[1], [-1]], 64, axis=1)

    np.testing.assert_allclose(multiply(kernels, x, weight), x @ weight.expand().T, rtol=1e-6)


@every_kernel_set
@every_form
def test_a_row_has_the_same_bits_in_any_batch(kernels, form):
    weight = random_weight(70, 300, **FORMS[form])
    x = np.random.default_rng(2).normal(size=(80, 300))
    x[0, 7], x[1, 299], x[2] = np.nan, np.inf, 0

    together = multiply(kernels, x, weight, threads=3)

    assert not np.isfinite(together[:2]).any()
    assert not together[2].any()
    for count in [*range(1, 15), 17, 33]:
        assert np.array_equal(multiply(kernels, x[-count:], weight, 1), together[-count:])


@every_kernel_set
@every_form
def test_a_deep_product_has_the_same_bits_in_blocks_as_in_a_task_for_each_part(kernels, form):
    weight = random_weight(33, 2100, **FORMS[form])
    x = np.random.default_rng(6).normal(size=(150, 2100))
    expected = x @ weight.expand().astype(np.float64).T

    in_blocks = multiply(kernels, x, weight, threads=1)

    assert np.linalg.norm(in_blocks - expected) <= 0.01 * np.linalg.norm(expected)
    for count in (1, 35):
        assert np.array_equal(multiply(kernels, x[:count], weight, threads=8), in_blocks[:count])


@every_kernel_set
@pytest.mark.parametrize("form", ["fp8 blocks", "int8", "gptq"])
@pytest.mark.parametrize("rows", [1, 170])
def test_experts_that_share_their_packed_rows_match_plain_products(kernels, form, rows):
    """GPTQ's experts cannot share them, since each takes the inputs in its own order."""
    columns, rng = 2100, np.random.default_rng(7)
    x = rng.normal(size=(rows, columns)).astype(np.float32)
    weights = [random_weight(32, columns, **FORMS[form], seed=seed) for seed in range(3)]
    chosen = np.stack([np.zeros(rows, int), rng.integers(1, 3, rows)], 1)
    rig = Rig(kernels, rows=rows)
    gate_ups = [pack(rig.device, Matrix([weight]), gated=True) for weight in weights]
    downs = [pack(rig.device, Matrix([np.ones((columns, 16), np.float32)]))] * 3
    results, inner = (np.zeros((2 * rows, width), np.float32) for width in (columns, 16))
    choices = np.hstack([chosen, np.ones((rows, 2))]).astype(np.float32)
    plain = np.zeros((3, rows, 16), np.float32)

    rig.cpu_model.experts(results, inner, x, choices, gate_ups, downs, 0, native_activation("silu"))
    for out, weight in zip(plain, gate_ups, strict=True):
        rig.cpu_model.linear(out, x, weight, native_activation("silu"))
    rig.run_rows(rows)

    expected = plain[chosen, np.arange(rows)[:, None]].reshape(-1, 16)
    assert np.linalg.norm(inner - expected) < 1e-5 * np.linalg.norm(expected)


@every_kernel_set
@every_form
def test_an_embedding_reads_a_quantized_table(kernels, form):
    table = random_weight(40, 203, **FORMS[form])

    np.testing.assert_allclose(embed(kernels, table), table.expand(), rtol=1e-6)


@every_kernel_set
@pytest.mark.parametrize("rule", [INT8, INT4, BENT4], ids=lambda rule: rule.form.code)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("columns", [203, 224], ids=["ragged", "rotated"])
def test_the_native_search_is_numpys_and_beats_plain_rounding(kernels, rule, dtype, columns):
    rule = replace(rule, rotated=True)
    values = convert(np.random.default_rng(3).standard_t(5, (75, columns)), DTYPES[dtype])
    values[7] = np.zeros(columns, values.dtype)
    exact = to_float32(values)
    native = replace(rule, search=NativeSearch(_native.Device([-1, -1]), kernels))

    def error(quantizer):
        return np.square(quantizer(values).expand() - exact).mean()

    assert (native(values).codes == rule(values).codes).mean() > 0.9
    assert error(native) == pytest.approx(error(rule), rel=0.01)
    assert error(native) < 0.97 * error(replace(rule, reaches=rule.reaches[:1]))
    assert error(native) < (1e-4 if rule.form.code == "int8" else 0.02)
    values[74, -1:] = convert(np.array([np.nan]), values.dtype)
    for quantizer in (native, rule):
        with pytest.raises(FloatingPointError):
            quantizer(values)


@every_kernel_set
def test_rotation_saves_the_inputs_beside_an_outlier(kernels):
    rng = np.random.default_rng(4)
    x, values = rng.normal(size=(20, 96)), rng.normal(size=(40, 96)).astype(np.float32)
    x[:, ::32] = 30

    def error(weight):
        return np.linalg.norm(multiply(kernels, x, weight) - x @ weight.expand().T)

    assert error(replace(INT8, rotated=True)(values)) < 0.4 * error(INT8(values))


@every_kernel_set
def test_an_embedding_undoes_the_rotation(kernels):
    values = np.random.default_rng(5).normal(size=(40, 96)).astype(np.float32)

    np.testing.assert_allclose(
        embed(kernels, replace(INT8, rotated=True)(values)), values, atol=0.03
    )


@every_kernel_set
@pytest.mark.parametrize("group", [16, 32, 48, 128])
@pytest.mark.parametrize("columns", [100, 2500, 9000])
def test_panels_that_take_turns_give_the_bits_of_a_batch(kernels, group, columns):
    """One thread and 19 panels make tasks of four streams and one of three."""
    weight = random_weight(600, columns, "int8", group)
    x = np.random.default_rng(1).normal(size=(7, columns))

    batch = multiply(kernels, x, weight, threads=1)

    for rows in (1, 2, 3):
        np.testing.assert_array_equal(multiply(kernels, x[:rows], weight, threads=1), batch[:rows])
