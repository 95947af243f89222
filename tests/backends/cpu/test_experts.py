"""Experts and per-head products against NumPy in float64, on every kernel set."""

import numpy as np
import pytest

from ferrule.backends.cpu.lowering import native_activation, native_routing
from ferrule.backends.cpu.packing import pack
from ferrule.program.rules import Routing
from ferrule.weights.forms import Matrix
from tests.backends.cpu.rig import Rig, every_kernel_set

COUNT, HIDDEN, WIDTH = 18, 37, 21
RULES = {
    "mixtral": Routing(2),
    "every expert": Routing(COUNT, normalize=False),
    "deepseek v2": Routing(4, normalize=False, scale=16.0, groups=3, kept_groups=1),
    "deepseek v3": Routing(5, "sigmoid", scale=2.5, groups=6, kept_groups=2, group_best=2),
}
_rng = np.random.default_rng(0)
GATE_UP = _rng.normal(0, 0.2, (COUNT, 2 * WIDTH, HIDDEN)).astype(np.float32)
DOWN = _rng.normal(0, 0.2, (COUNT, HIDDEN, WIDTH)).astype(np.float32)
BIAS = _rng.normal(-1, 0.3, COUNT).astype(np.float32)  # so that a rank can be negative
X, SHARED = _rng.normal(size=(2, 50, HIDDEN)).astype(np.float32)
LOGITS = _rng.normal(size=(50, COUNT)).astype(np.float32)


def mix(kernels, rule, rows=slice(None), logits=LOGITS, held=slice(0, COUNT)):
    count = len(X[rows])
    rig = Rig(kernels, rows=count)
    out = rig.buffer(HIDDEN)
    choices, bias = rig.buffer(2 * rule.top_k), BIAS if rule.score == "sigmoid" else None
    results = np.full((count * rule.top_k, HIDDEN), np.nan, np.float32)
    rig.cpu_model.route(choices, logits[rows], native_routing(rule), bias)
    rig.cpu_model.experts(
        results,
        np.zeros((count * rule.top_k, WIDTH), np.float32),
        X[rows],
        choices,
        [pack(rig.device, Matrix([weight]), gated=True) for weight in GATE_UP[held]],
        [pack(rig.device, Matrix([weight])) for weight in DOWN[held]],
        held.start,
        native_activation("silu"),
    )
    rig.cpu_model.combine(out, results, choices, SHARED[rows])
    return out, rig.run_rows(count) == [None]


def reference(rule, x, logits):
    powers = np.exp(logits.astype(np.float64))
    scores = powers / (1 + powers if rule.score == "sigmoid" else powers.sum())
    ranks = (scores + BIAS * (rule.score == "sigmoid")).reshape(rule.groups, -1)
    merit = np.sort(ranks)[:, -rule.group_best :].sum(-1)
    ranks[np.argsort(-merit)[rule.kept_groups :]] = -np.inf
    chosen = np.argsort(-ranks.ravel())[: rule.top_k]
    weights = rule.scale * scores[chosen] / (scores[chosen].sum() if rule.normalize else 1)
    gate, up = np.hsplit(GATE_UP[chosen] @ x.astype(np.float64), 2)
    return np.einsum("e,ehw,ew->h", weights, DOWN[chosen], gate / (1 + np.exp(-gate)) * up)


@every_kernel_set
@pytest.mark.parametrize("rule", RULES)
def test_experts_match_numpy_and_a_row_has_the_same_bits_alone(kernels, rule):
    expected = [reference(RULES[rule], x, logits) for x, logits in zip(X, LOGITS, strict=True)]

    out, fault = mix(kernels, RULES[rule])

    assert not fault
    np.testing.assert_allclose(out, expected + SHARED, atol=1e-4)
    assert np.array_equal(mix(kernels, RULES[rule], slice(31, 32))[0], out[31:32])


@every_kernel_set
@pytest.mark.parametrize("rule", RULES)
def test_nan_logits_are_a_fault_and_leave_other_rows_alone(kernels, rule):
    logits = LOGITS.copy()
    logits[0] = np.nan

    out, fault = mix(kernels, RULES[rule], logits=logits)

    assert fault
    assert np.array_equal(out[1:], mix(kernels, RULES[rule])[0][1:])


@every_kernel_set
def test_the_results_of_ranks_that_share_the_experts_add_up(kernels):
    rule = RULES["deepseek v3"]

    parts = [mix(kernels, rule, held=slice(*ends))[0] for ends in [(0, 1), (1, 11), (11, COUNT)]]

    np.testing.assert_allclose(sum(parts) - 2 * SHARED, mix(kernels, rule)[0], atol=1e-5)


@pytest.mark.parametrize("rule", [Routing(19), Routing(2, groups=4), Routing(4, groups=6)], ids=str)
def test_a_rule_that_cannot_choose_enough_experts_is_refused(rule):
    with pytest.raises(ValueError, match="routing rule"):
        mix("portable", rule)


@every_kernel_set
@pytest.mark.parametrize("kept", [0, 6])
def test_each_head_goes_through_its_own_matrix(kernels, kept):
    x = np.random.default_rng(1).normal(size=(15, COUNT, WIDTH + kept)).astype(np.float32)
    rig = Rig(kernels, rows=15)
    out = rig.buffer(COUNT * (HIDDEN + kept))

    weights = [pack(rig.device, Matrix([weight])) for weight in DOWN]
    rig.cpu_model.head_linear(out, x.reshape(15, -1), weights, kept)
    rig.run_rows(15)

    expected = np.dstack([np.einsum("ehw,rew->reh", DOWN, x[..., :WIDTH]), x[..., WIDTH:]])
    np.testing.assert_allclose(out, expected.reshape(15, -1), atol=1e-5)
