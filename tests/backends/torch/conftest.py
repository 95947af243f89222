"""A model that needs no download."""

import pytest

from tests.support.checkpoints import write_llama


@pytest.fixture(scope="session")
def small_llama(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("small-llama"))
