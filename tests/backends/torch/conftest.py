"""A model that needs no download, and products whose rows do not depend on their place."""

import numpy as np
import pytest

from tests.support.checkpoints import write_llama


@pytest.fixture(scope="session")
def small_llama(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("small-llama"))


@pytest.fixture
def rows_sum_alike(monkeypatch):
    """A GPU sums every row of a tile in one order. The interpreter's BLAS may not, by the CPU."""
    blas = np.matmul

    def matmul(a, b, dtype=None):
        return blas(a, b, dtype=np.float64).astype(dtype or a.dtype)

    monkeypatch.setattr(np, "matmul", matmul)
