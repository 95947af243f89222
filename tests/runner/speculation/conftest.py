from functools import cache

import pytest

from tests.support.drafts import write_pair


@pytest.fixture(scope="session")
def pairs(tmp_path_factory):
    """Gives the Pair of a kind."""
    return cache(lambda kind: write_pair(tmp_path_factory.mktemp("pair"), kind))
