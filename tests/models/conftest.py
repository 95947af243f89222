"""Scores of the families' small checkpoints, and their judges."""

from functools import cache

import pytest

from tests.support.families import FAMILIES
from tests.support.judge import Judge, scores


@pytest.fixture
def score(executor):
    return lambda folder, **overrides: scores(folder, overrides, executor=executor)


@pytest.fixture(scope="session")
def judge(saved):
    return cache(lambda name: Judge(saved(name), FAMILIES[name].load))
