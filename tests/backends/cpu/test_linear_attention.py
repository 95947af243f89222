"""Mamba-2 and the gated delta rule on the native kernels, against their equations in float64."""

import numpy as np
import pytest

from tests.backends.cpu.rig import Rig, every_kernel_set

HEADS, GROUPS, ROWS = 6, 2, 40
both_rules = pytest.mark.parametrize("delta", [False, True], ids=["mamba2", "delta"])


class Scan(Rig):
    def __init__(self, kernels, delta, key_dim=20, value_dim=32, **wrong):
        super().__init__(kernels, checkpoints=1, kept_rows=1)
        rng = np.random.default_rng(0)
        keys, values = GROUPS * key_dim, HEADS * value_dim
        widths = {"q": keys, "k": keys, "v": values, "dt": HEADS, "beta": HEADS}
        widths |= {"out": values, "state": values * key_dim, "heads": HEADS} | wrong
        names = ["q", "k", "v", "dt", "beta"][: widths.get("inputs", 4 + delta)]
        self.inputs = [rng.standard_normal((self.rows, widths[n]), np.float32) for n in names]
        # From a head that forgets at once to one that hardly steps.
        self.rates = np.geomspace(100, 0.01, widths["heads"], dtype=np.float32)
        self.dt_bias = np.resize(np.float32([100, 2, 0, -2, -9, -20]), widths["heads"])
        self.skip = None if delta else rng.standard_normal(widths["heads"], np.float32)
        if not delta:
            self.skip[-2:] = 0  # It would hide the errors of the small steps.
        self.out = self.buffer(widths["out"])
        self.entries = np.full((self.rows + 1, widths["state"]), np.nan, np.float32)
        kept = [x[:1].copy() for x in self.inputs]
        base = self.cpu_model.recurrence(self.out, self.inputs, kept, self.entries, 1)
        self.cpu_model.linear_attention(
            base, self.rates, self.dt_bias, self.skip, key_dim, value_dim
        )

    def expected(self, head):
        q, k, v, dt, *beta = (x[:ROWS].astype(float) for x in self.inputs)
        q, k = (np.split(x, GROUPS, 1)[head * GROUPS // HEADS] for x in (q, k))
        v, steps = np.split(v, HEADS, 1)[head], np.logaddexp(0, dt[:, head] + self.dt_bias[head])
        if beta:
            q, k = (x / np.sqrt((x * x).sum(1, keepdims=True) + 1e-6) for x in (q, k))
        state = np.zeros((k.shape[1], v.shape[1]))
        for row, step in enumerate(steps):
            state *= np.exp(-step * self.rates[head])
            if beta:
                strength = 1 / (1 + np.exp(-beta[0][row, head]))
                state += strength * np.outer(k[row], v[row] - k[row] @ state)
                yield q[row] @ state / np.sqrt(k.shape[1])
            else:
                state += step * np.outer(k[row], v[row])
                yield q[row] @ state + self.skip[head] * v[row]


@every_kernel_set
@both_rules
@pytest.mark.parametrize(("key_dim", "value_dim"), [(128, 64), (37, 48), (3, 5)])
def test_each_head_follows_its_rule(kernels, delta, key_dim, value_dim):
    scan = Scan(kernels, delta, key_dim, value_dim)

    scan.run_rows(ROWS)

    for head, found in enumerate(np.split(scan.out[:ROWS], HEADS, 1)):
        expected = np.array([*scan.expected(head)])
        np.testing.assert_allclose(found, expected, rtol=0, atol=2e-5 * np.abs(expected).max())


@both_rules
@pytest.mark.parametrize(
    "wrong",
    [
        *({name: 41} for name in ("q", "k", "v", "out", "state")),
        {"q": 80, "k": 80},
        {"dt": 4, "heads": 4},
        {"heads": 5},
        {"inputs": 3},
    ],
    ids=str,
)
def test_sizes_that_disagree_are_refused(delta, wrong):
    with pytest.raises(ValueError, match=r"widths do not agree|each head needs"):
        Scan("portable", delta, **wrong)


@pytest.mark.parametrize("wrong", [{"inputs": 4}, {"beta": 5}], ids=str)
def test_the_delta_rule_needs_a_beta_for_each_head(wrong):
    with pytest.raises(ValueError, match="widths do not agree"):
        Scan("portable", True, **wrong)
