"""Requests that use every stage of the sampler, and how their answers are compared."""

import random

import pytest

from ferrule.protocol.request import Logprobs, Request, Sampling


def request(seed, prompt_length, new_tokens):
    rng = random.Random(seed)
    sampling = Sampling(1.1, 0.3, 0.2, {7: 1.5}, 0.9, rng.choice([0, 40]), 0.9, 0.01, seed)
    prompt = [rng.randrange(3, 300) for _ in range(prompt_length)]
    stops = frozenset(range(300, 400))
    return Request(prompt, new_tokens, sampling, stops, new_tokens, Logprobs(top=2))


def assert_alike(got, expected, tolerance=1e-3):
    """For answers, or lists of them: the same tokens, and logprobs that differ by rounding."""
    if isinstance(expected, list):
        for one, other in zip(got, expected, strict=True):
            assert_alike(one, other, tolerance)
        return

    def logprobs(answer):
        scores = answer.prompt_scores + answer.scores
        return [x for s in scores for x in (s.logprob, *s.named, *dict(s.top).values())]

    assert (got.tokens, got.finish) == (expected.tokens, expected.finish)
    assert got.finish.kind == "length"
    assert logprobs(got) == pytest.approx(logprobs(expected), abs=tolerance)
