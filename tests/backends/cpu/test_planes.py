"""GGUF's blocks on every kernel set, against the `gguf` package."""

import numpy as np
import pytest

from ferrule.backends.cpu import _native
from ferrule.backends.cpu.lowering import native_activation
from ferrule.backends.cpu.packing import pack
from ferrule.weights.blocks import BLOCK_TYPES, Blocks
from ferrule.weights.forms import Matrix
from tests.backends.cpu.rig import Rig, every_kernel_set, run
from tests.support.blocks import dequantize, random_blocks

MIXES = [[name] for name in BLOCK_TYPES]
MIXES += [["Q4_K", "Q4_K", "Q6_K"], ["Q5_0", "Q8_0"], ["Q8_0", "Q2_K", "Q4_1", "Q3_K"]]
every_mix = pytest.mark.parametrize("names", MIXES, ids="+".join)
every_cut = pytest.mark.parametrize("columns", [range(768), range(352, 736)], ids=str)


def mixed(names, columns, seed=0):
    """Parts that end inside panels, and their values."""
    heights = [48] * (len(names) - 1) + [37]
    width = -(-columns.stop // 256) * 256
    parts = [random_blocks(n, heights[i], width, seed + i) for i, n in enumerate(names)]
    values = np.concatenate(list(map(dequantize, parts)))[:, columns.start : columns.stop]
    return Matrix([part.cut(slice(None), columns) for part in parts]), values


def multiply(kernels, x, matrix, threads=2):
    rig = Rig(kernels, rows=len(x), threads=threads)
    out = rig.buffer(sum(len(part.data) for part in matrix.parts))
    rig.cpu_model.linear(out, x.astype(np.float32), pack(rig.device, matrix))
    rig.run_rows(len(x))
    return out


@every_kernel_set
@every_mix
@every_cut
def test_an_embedding_gives_the_very_values_of_the_file(kernels, names, columns):
    table, values = mixed(names, columns)
    rig = Rig(kernels, rows=len(values), vocab=len(values))
    out = rig.buffer(len(columns))

    rig.cpu_model.embed(out, pack(rig.device, table), 1.0)
    rig.admit(len(values), tokens=range(len(values)))
    rig.step(run(len(values), range(-(-len(values) // 16))))

    np.testing.assert_array_equal(out, values)


@every_kernel_set
@every_mix
@every_cut
def test_inputs_that_need_no_rounding_give_the_exact_product(kernels, names, columns):
    matrix, values = mixed(names, columns)
    rng = np.random.default_rng(1)
    x = rng.choice([-127, 127, -126, 5, 0], (45, len(columns))).astype(float)
    x[0], x[1], x[:, ::16] = 127, -127, 127
    x *= rng.uniform(0.5, 2, (45, len(columns) // 32)).repeat(32, 1) / 127

    np.testing.assert_allclose(multiply(kernels, x, matrix), x @ values.T, atol=1e-4)


@every_kernel_set
@every_mix
def test_a_row_has_the_same_bits_in_any_batch_and_on_any_threads(kernels, names):
    matrix, values = mixed(names, range(96, 2304))
    x = np.random.default_rng(2).normal(size=(150, values.shape[1]))
    x[0, 7], x[1, -1], x[2] = np.nan, np.inf, 0
    expected = x[3:] @ values.T

    together = multiply(kernels, x, matrix, threads=1)

    assert not np.isfinite(together[:2]).any()
    assert not together[2].any()
    assert np.linalg.norm(together[3:] - expected) <= 0.01 * np.linalg.norm(expected)
    for count, threads in (1, 1), (1, 8), (2, 2), (3, 3), (4, 1), (7, 2), (35, 8):
        assert np.array_equal(multiply(kernels, x[-count:], matrix, threads), together[-count:])


@every_kernel_set
@pytest.mark.parametrize("rows", [1, 70])
def test_experts_whose_gate_and_up_differ_in_type(kernels, rows):
    rng = np.random.default_rng(3)
    x = rng.normal(size=(rows, 512)).astype(np.float32) / 8
    pairs = [[random_blocks(n, 40, 512, seed) for n in ("Q4_K", "Q6_K")] for seed in range(3)]
    chosen = np.stack([np.zeros(rows, int), rng.integers(1, 3, rows)], 1)
    rig = Rig(kernels, rows=rows)
    gate_ups = [pack(rig.device, Matrix(pair), gated=True) for pair in pairs]
    downs = [pack(rig.device, Matrix([np.ones((512, 40), np.float32)]))] * 3
    results, inner = (np.zeros((2 * rows, width), np.float32) for width in (512, 40))
    choices = np.hstack([chosen, np.ones((rows, 2))]).astype(np.float32)

    rig.cpu_model.experts(results, inner, x, choices, gate_ups, downs, 0, native_activation("silu"))
    rig.run_rows(rows)

    gates, ups = (np.stack([x @ dequantize(pair[i]).T for pair in pairs]) for i in (0, 1))
    expected = (gates / (1 + np.exp(-gates)) * ups)[chosen, np.arange(rows)[:, None]]
    assert np.linalg.norm(inner - expected.reshape(-1, 40)) < 0.02 * np.linalg.norm(expected)


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_planes_are_about_as_large_as_the_file(name):
    blocks = random_blocks(name, 64, 512)

    assert 1 <= pack(_native.Device([-1]), Matrix([blocks])).nbytes / blocks.data.nbytes < 1.04


@pytest.mark.parametrize(
    ("parts", "fault"),
    [
        ([Blocks("Q9_9", 32, np.zeros((1, 34), np.uint8))], "no such type"),
        ([Blocks("Q8_0", 64, np.zeros((1, 34), np.uint8))], "wrong shape"),
        ([Blocks("Q4_K", 256, np.zeros((1, 144), np.uint8), 32)], "wrong shape"),
        ([Blocks("Q4_K", 40, np.zeros((1, 144), np.uint8))], "multiples of 32"),
        ([random_blocks("Q8_0", 8, 32), random_blocks("Q4_0", 8, 32)], "multiple of 16 rows"),
    ],
)
def test_blocks_that_do_not_fit_are_refused(parts, fault):
    with pytest.raises(ValueError, match=fault):
        pack(_native.Device([-1]), Matrix(parts))
