"""The API's tests again, on servers that run the torch executor."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    "tests", ["tests/api/test_generation.py", pytest.param("tests/api", marks=pytest.mark.full)]
)
def test_the_api(tests):
    environment = os.environ | {"FERRULE_TEST_EXECUTOR": "torch"}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", tests]

    subprocess.run(command, cwd=Path(__file__).parents[3], env=environment, check=True)
