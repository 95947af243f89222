"""The native sampler, on every kernel set."""

import numpy as np
import pytest

from ferrule.backends.cpu import _native
from ferrule.protocol.noise import noise_key
from ferrule.protocol.step import FLOOR_LOGPROB
from tests.backends.cpu.rig import Rig, every_kernel_set, run

NEUTRAL = {
    "temperature": 0.0,
    "top_p": 1.0,
    "min_p": 0.0,
    "top_k": 0,
    "repetition_penalty": 1.0,
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
}
CHANCES = np.array([0.02, 0.4, 0.005, 0.25, 0.05, 0.15, 0.1, 0.025] + [1e-30] * 29)


def draw(
    kernels, logits, seeds=(0,), output=(), allowed=None, admission=None, threads=2, **sampling
):
    """One result for each seed."""
    rig = Rig(kernels, rows=len(seeds), vocab=len(logits), threads=threads)
    rig.logits[:] = logits
    tokens = [0, *output]
    for req_index, seed in enumerate(seeds):
        how = _native.Sampling(**NEUTRAL | sampling, key=noise_key(seed, 0))
        rig.admit(1, len(output), req_index, tokens=tokens, sampling=how, **admission or {})
    masks = {}
    if allowed is not None:
        bits = np.isin(np.arange(-(-len(logits) // 32) * 32), allowed)
        masks = {0: np.packbits(bits, bitorder="little").view(np.int32)}
    return rig.step(
        *(run(1, [0], req_index, sample=True) for req_index in range(len(seeds))), masks=masks
    )


def token(*args, **options):
    return draw(*args, **options)[0][0][0]


@every_kernel_set
@pytest.mark.parametrize(
    ("sampling", "kept"),
    [
        ({}, range(8)),
        ({"temperature": 0.5}, range(8)),
        ({"top_k": 3}, [1, 3, 5]),
        ({"top_p": 0.85}, [1, 3, 5, 6]),
        ({"min_p": 0.5}, [1, 3]),
        ({"top_k": 5, "top_p": 0.7}, [1, 3, 5]),
        ({"top_k": 2, "top_p": 0.99}, [1, 3]),
        ({"top_p": 1e-30}, [1]),
        ({"min_p": 1.0}, [1]),
    ],
    ids=str,
)
def test_draws_follow_the_filtered_distribution(kernels, sampling, kept):
    sampling = {"temperature": 1.0} | sampling
    count = 4000
    expected = np.isin(np.arange(len(CHANCES)), kept) * CHANCES ** (1 / sampling["temperature"])
    expected *= count / expected.sum()

    results = draw(kernels, np.log(CHANCES), range(count), **sampling)

    seen = np.bincount([tokens[0] for tokens, _, _ in results], minlength=len(CHANCES))
    assert (np.abs(seen - expected) <= 4 * np.sqrt(expected)).all()


@every_kernel_set
def test_each_position_has_its_own_noise(kernels):
    flat = np.zeros(5000)
    tokens = [token(kernels, flat, output=[0] * n, temperature=1.0) for n in [*range(12), 3]]

    assert len(set(tokens)) == 12
    assert tokens[-1] == tokens[3]


@every_kernel_set
def test_greedy_takes_the_lowest_id_among_equals(kernels):
    logits = np.zeros(100)
    logits[[98, 35, 66]] = 1

    assert token(kernels, logits) == 35


@every_kernel_set
def test_logprobs_come_after_penalties_bias_and_temperature(kernels):
    logits = np.random.default_rng(0).normal(size=301).astype(np.float32)
    logits[[5, 9]] = 2, -2
    expected = logits.astype(np.float64)
    expected[5] = 2 / 1.5 - 3 * 0.25 - 0.5
    expected[9] = -2 * 1.5 - 0.25 - 0.5
    expected[300] += 7
    expected = expected / 0.7 - np.logaddexp.reduce(expected / 0.7)

    (([drawn], [(logprob, top, named)], _),) = draw(
        kernels,
        logits,
        output=[5, 9, 5, 5],
        admission={"top": 4, "named": [5, 9, 0], "bias_ids": [300], "biases": [7]},
        temperature=0.7,
        repetition_penalty=1.5,
        frequency_penalty=0.25,
        presence_penalty=0.5,
    )

    assert logprob == pytest.approx(expected[drawn], abs=1e-5)
    assert named == pytest.approx(expected[[5, 9, 0]], abs=1e-5)
    assert [i for i, _ in top] == np.argsort(-expected)[:4].tolist()
    assert [p for _, p in top] == pytest.approx(np.sort(expected)[:-5:-1], abs=1e-5)


@every_kernel_set
@pytest.mark.parametrize("temperature", [0.0, 1e-6, 1.0, 1e38])
def test_a_mask_holds_at_any_temperature_and_scores_stay_finite(kernels, temperature):
    (([drawn], [(_, top, _)], _),) = draw(
        kernels, np.arange(70.0), allowed=[33], admission={"top": 2}, temperature=temperature
    )

    assert drawn == 33
    assert top == [(33, 0), (0, FLOOR_LOGPROB)]


@every_kernel_set
def test_extreme_penalties_and_biases_do_not_overflow(kernels):
    extremes = {"bias_ids": [1, 2], "biases": [1e30, -1e30]}
    options = {"temperature": 1e-6, "repetition_penalty": 1e-44, "admission": extremes}

    assert token(kernels, np.ones(9), output=[4], **options) == 4


@every_kernel_set
def test_stop_tokens_wait_for_the_least_length_unless_nothing_else_is_allowed(kernels):
    rule = {"stop_ids": [8], "min_new_tokens": 2}

    assert token(kernels, np.arange(9.0), output=[1], admission=rule) == 7
    assert token(kernels, np.arange(9.0), output=[1, 1], admission=rule) == 8
    assert token(kernels, np.arange(9.0), allowed=[8], admission=rule) == 8


@every_kernel_set
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_logits_that_are_not_finite_are_a_fault(kernels, bad):
    assert draw(kernels, [*range(40), bad], temperature=1.0) == [None]


@every_kernel_set
def test_an_empty_mask_is_a_fault(kernels):
    assert draw(kernels, np.zeros(40), allowed=[]) == [None]


@every_kernel_set
def test_a_temperature_too_small_to_invert_takes_the_best_token(kernels):
    assert token(kernels, np.log(CHANCES), temperature=1e-40) == 1


WIDE = np.random.default_rng(1).normal(size=3 * 4096 + 37).astype(np.float32)  # four chunks


@every_kernel_set
@pytest.mark.parametrize("sampling", [{}, {"top_k": 40}, {"top_p": 0.6}, {"min_p": 0.1}], ids=str)
def test_a_wide_row_has_the_same_bits_on_any_threads(kernels, sampling):
    options = {"admission": {"top": 9}, "temperature": 1.0, **sampling}
    expected = WIDE - np.logaddexp.reduce(WIDE.astype(np.float64))

    crowd = draw(kernels, WIDE, range(5), threads=1, **options)

    assert draw(kernels, WIDE, threads=2, **options) == crowd[:1]
    assert draw(kernels, WIDE, threads=7, **options) == crowd[:1]
    assert draw(kernels, WIDE, range(5), threads=64, **options) == crowd
    ids, logprobs = zip(*crowd[0][1][0][1], strict=True)
    assert list(ids) == np.argsort(-WIDE)[:9].tolist()
    assert logprobs == pytest.approx(expected[list(ids)], abs=1e-5)


@every_kernel_set
def test_filters_ties_and_masks_reach_across_chunks(kernels):
    logits = WIDE.copy()
    logits[[12300, 5000, 9000, 7]] = 30, 30, 29.9, 29.8

    for sampling in ({"top_k": 3}, {"top_p": 0.7}):
        drawn = draw(kernels, logits, range(60), temperature=1.0, **sampling)
        assert {tokens[0] for tokens, _, _ in drawn} == {12300, 5000, 9000}
    assert token(kernels, logits) == 5000
    assert token(kernels, logits, allowed=[4095, 9000]) == 9000
    assert draw(kernels, [*logits, np.nan]) == [None]
