"""The native LoRA kernels against NumPy, and their checks of what they are handed."""

import numpy as np
import pytest

from ferrule.backends.cpu.adapters import half_panels
from ferrule.backends.cpu.packing import pack
from ferrule.weights.floats import BF16, convert, to_float32
from ferrule.weights.forms import Matrix
from ferrule.weights.quantize import FP8
from tests.backends.cpu.rig import Rig, every_kernel_set

SLOTS = [1, -1, 0, 1, 1, 1, 0, 1, 1, -1, 1]
PARTS, COLUMNS = (21, 50), 75


def random_bf16(rng, *shape):
    return convert(rng.standard_normal(shape, np.float32) / 4, BF16)


def adapted_linear(kernels, quantize=lambda values: values):
    rig, rng = Rig(kernels), np.random.default_rng(0)
    x, out, model = rig.buffer(COLUMNS + 1)[:, :-1], rig.buffer(sum(PARTS)), rig.cpu_model
    x[:] = rng.standard_normal(x.shape)
    weight = pack(rig.device, Matrix([quantize(random_bf16(rng, sum(PARTS), COLUMNS))]))
    model.enable_adapters(slots=2, rank=19, row_sets=1)
    model.linear(out, x, weight, adapted=(model.add_adapted_weight(COLUMNS, len(PARTS)), 0))
    return rig, rng, x[: len(SLOTS)], out[: len(SLOTS)]


@every_kernel_set
@pytest.mark.parametrize("quantize", [lambda values: values, FP8], ids=["bf16", "fp8"])
def test_a_row_gains_its_own_term_whatever_scales_the_weight(kernels, quantize):
    rig, rng, x, out = adapted_linear(kernels, quantize)
    products = np.zeros((3, sum(PARTS), COLUMNS))  # B A for each slot, and zeros for the base
    for slot, ranks in enumerate([{1: 3}, {0: 19, 1: 16}]):
        parts = []
        for part, rank in ranks.items():
            a, b = random_bf16(rng, rank, COLUMNS), random_bf16(rng, PARTS[part], rank)
            first = sum(PARTS[:part])
            products[slot, first : first + len(b)] = to_float32(b) @ to_float32(a)
            packed = half_panels(a, 0).copy(), half_panels(b, first % 16).copy()
            parts.append((0, part, *packed, first // 16))
        rig.cpu_model.set_adapter(slot, parts)
    rig.run_rows(len(SLOTS))
    base = out.copy()

    rig.cpu_model.assign_adapters([SLOTS])
    rig.run_rows(len(SLOTS))

    np.testing.assert_allclose(out - base, np.einsum("roi,ri->ro", products[SLOTS], x), atol=1e-4)
    assert (out == base)[np.array(SLOTS) < 0].all()


def test_slots_and_shapes_are_checked():
    rig, *_ = adapted_linear("portable")
    model, a, b = rig.cpu_model, np.zeros((2, 38, 16), np.uint32), np.zeros((2, 10, 16), np.uint32)
    model.set_adapter(0, [(0, 0, a, b, 0)])
    short_a, high_b = a[:, 1:].copy(), np.zeros((2, 11, 16), np.uint32)
    for part in [(0, 2, a, b, 0), (0, 0, short_a, b, 0), (0, 0, a[:1], b, 0), (0, 0, a, high_b, 0)]:
        with pytest.raises(ValueError, match="adapter"):
            model.set_adapter(0, [part])
    with pytest.raises(ValueError, match="no such adapter slot"):
        model.assign_adapters([[2]])
    model.assign_adapters([[0]])
    with pytest.raises(ValueError, match="each row needs"):
        rig.run_rows(2)
