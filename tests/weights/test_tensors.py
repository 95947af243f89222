"""Files of weights that the user may not read."""

import os
from contextlib import contextmanager
from pathlib import Path

import pytest

from ferrule.utils.errors import StartError
from ferrule.weights.tensors import list_tensors
from tests.support.checkpoints import write_llama

NOBODY = 65534


@contextmanager
def without_privileges():
    """Root may read anything."""
    user = os.geteuid()
    os.seteuid(user or NOBODY)
    try:
        yield
    finally:
        os.seteuid(user)


@pytest.mark.parametrize("locked", ["blobs/model.safetensors", "blobs"])
def test_a_shard_that_may_not_be_read_names_the_permission(tmp_path, monkeypatch, locked):
    write_llama(tmp_path / "blobs")
    (tmp_path / "model.safetensors").symlink_to("blobs/model.safetensors")
    tmp_path.chmod(0o755)
    monkeypatch.chdir(tmp_path)  # The folders above it are closed to other users.
    (tmp_path / locked).chmod(0)

    with pytest.raises(StartError) as caught, without_privileges():
        list_tensors(Path())

    (tmp_path / locked).chmod(0o700)
    assert "model.safetensors: Permission denied" in str(caught.value)
    assert "download" not in str(caught.value)
