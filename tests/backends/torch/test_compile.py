"""Every kernel compiles for each GPU, fits its shared memory, and is compiled by the start."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from ferrule.backends.torch import kernels

pytest.importorskip("triton", reason="Triton has no build for this system")

SHARED_KIB = {"sm_80": 163, "sm_89": 99, "sm_90": 227, "sm_100": 227, "sm_120": 99, "gfx942": 64}
ALL_MODELS = 99


@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    ("target", "models"),
    [("sm_90", 1), *(pytest.param(t, ALL_MODELS, marks=pytest.mark.full) for t in SHARED_KIB)],
)
def test_ahead_of_time(target, models):
    command = [sys.executable, "-m", "tests.backends.torch.ahead_of_time", target, str(models)]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    root = Path(__file__).parents[3]

    done = subprocess.run(command, env=environment, cwd=root, capture_output=True, check=False)

    assert done.returncode == 0, done.stderr.decode()[-4000:]
    report = json.loads(done.stdout.splitlines()[-1])
    source = "".join(path.read_text() for path in Path(kernels.__file__).parent.glob("*.py"))
    launched = set(re.findall(r"^ +(_\w+)\[", source, re.MULTILINE))
    assert {kernel["name"] for kernel in report["compiled"]} == launched
    assert all(kernel["binary_bytes"] for kernel in report["compiled"])
    assert [k for k in report["compiled"] if k["shared_bytes"] > 1024 * SHARED_KIB[target]] == []
    assert report["after_the_start"] == []
