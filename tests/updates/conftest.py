"""Two checkpoints of one small model, and what fresh engines answer on them."""

from functools import cache

import pytest

from ferrule import Engine
from tests.support.checkpoints import write_llama
from tests.support.crowd import outputs, seeded

BODIES = [seeded([5, 6, 7] * 20, 1), seeded([5, 6, 7] * 20 + [9], 2)]
OPTIONS = {"device": "cpu", "cpu_threads": 1, "skip_tokenizer_init": True}


def answers(engine):
    return outputs([engine.generate(**body) for body in BODIES])


@pytest.fixture(scope="package")
def old(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("old"), seed=1)


@pytest.fixture(scope="package")
def new(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("new"), seed=2)


@pytest.fixture(scope="package")
def fresh():
    @cache
    def run(folder, **options):
        with Engine(folder, **OPTIONS | options) as engine:
            return answers(engine)

    return run
