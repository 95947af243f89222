from functools import cache

import pytest

from tests.support.towers import write_tower


@pytest.fixture(scope="session")
def tower(tmp_path_factory):
    """`tower(name)` is the folder of a small checkpoint, which tests must not change."""
    return cache(lambda name: write_tower(tmp_path_factory.mktemp(name), name))
