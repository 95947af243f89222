"""The native driver of recurrences, through the short convolution."""

import numpy as np
import pytest

from ferrule.backends.cpu import _native
from tests.backends.cpu.rig import Rig, every_kernel_set

LIVE, CHECKPOINTS, NODES = 64, 3, 8
# Two branches, the second under a node that is not the row before it.
TREE = [(0, -1), (0, 0), (0, 1), (0, 0), (0, -1), (0, 3)]
PATHS = [[0], [0, 1], [0, 1, 2], [0, 3], [4], [0, 3, 5]]


class Conv(Rig):
    def __init__(self, kernels, width=299, taps=4, silu=True):
        super().__init__(kernels, checkpoints=CHECKPOINTS, kept_rows=NODES)
        rng = np.random.default_rng(0)
        self.x, self.taps, (self.bias,) = (
            rng.standard_normal((rows, width), np.float32) for rows in (self.rows, taps, 1)
        )
        self.out, self.silu = self.buffer(width), silu
        self.entries = np.full((LIVE + CHECKPOINTS, (taps - 1) * width), np.nan, np.float32)
        kept = [self.buffer(width)[:NODES]]
        base = self.cpu_model.recurrence(self.out, [self.x], kept, self.entries, taps - 1)
        self.cpu_model.short_conv(base, self.taps.ravel(), self.bias, silu)

    def expected(self, rows):
        """The output after these rows of x."""
        window = np.concatenate([np.zeros_like(self.taps), self.x[rows]])[-len(self.taps) :]
        y = (window.astype(float) * self.taps).sum(0) + self.bias
        return y / (1 + np.exp(-y)) if self.silu else y


def run(rows, tree=(), checkpoints=(), pages=(0,)):
    sample = bool(tree)
    return _native.ScheduledSequence(0, rows, pages, sample, 0, 0, tree, [], checkpoints)


@every_kernel_set
@pytest.mark.parametrize(("width", "taps", "silu"), [(299, 4, True), (3, 2, False)])
def test_each_row_and_each_node_sees_its_own_past(kernels, width, taps, silu):
    conv = Conv(kernels, width, taps, silu)
    conv.admit(5)

    conv.step(run(5, TREE))

    pasts = [[*range(n + 1)] for n in range(5)] + [[*range(5), *np.add(p, 5)] for p in PATHS]
    np.testing.assert_allclose(conv.out[:11], [conv.expected(p) for p in pasts], atol=1e-5)
    assert (conv.entries[0] == conv.x[6 - taps : 5].ravel()).all()


def test_accepted_nodes_are_replayed_from_the_kept_inputs():
    conv = Conv("portable")
    conv.admit(5)
    conv.step(run(5, TREE, [(4, 0), (7, 1), (9, 2)]))
    x = conv.x.copy()
    conv.x[:] = np.nan

    for node in PATHS[-1]:
        conv.cpu_model.accept({0: node}, {})
    conv.cpu_model.replay()

    for entry, rows in {0: [5, 8, 10], LIVE: [1, 2, 3], LIVE + 1: [4, 5, 8]}.items():
        assert (conv.entries[entry] == x[rows].ravel()).all()
    assert np.isnan(conv.entries[LIVE + 2]).all()


@pytest.mark.parametrize(
    ("initial", "scheduled", "message"),
    [
        (CHECKPOINTS, run(5), "outside the pool"),
        (-3, run(5), "outside the pool"),
        (0, run(5, checkpoints=[(4, CHECKPOINTS)]), "outside the pool"),
        (0, run(5, checkpoints=[(4, -1)]), "outside the pool"),
        (0, run(5, checkpoints=[(4, 0), (4, 1), (4, 2)]), "too many checkpoints"),
        (0, run(5, [(0, -1)] * (NODES + 1)), "more nodes than the plan"),
    ],
)
def test_a_step_outside_the_pool_is_refused(initial, scheduled, message):
    conv = Conv("portable")
    conv.admit(5, checkpoint=initial)

    with pytest.raises(ValueError, match=message):
        conv.forward(scheduled)
    assert np.isnan(conv.entries).all()
