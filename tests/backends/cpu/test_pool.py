"""The thread pool by itself, through pool_check.cpp."""

import os
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent
CSRC = HERE.parents[2] / "csrc"


@pytest.mark.parametrize(
    "flags", [[], pytest.param(["-fsanitize=thread"], marks=pytest.mark.full)], ids=str
)
def test_each_task_runs_once_and_no_job_waits_for_a_stopped_thread(tmp_path, flags):
    sources = [HERE / "pool_check.cpp", *(CSRC / f"{n}.cpp" for n in ("pool", "arena", "system"))]
    program = tmp_path / "pool_check"
    compiler = [os.environ.get("CXX", "c++"), "-std=c++20", "-pthread", f"-I{CSRC}", *flags]
    # `make sanitize` preloads a run time that is meant for Python alone.
    env = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    subprocess.run([*compiler, *sources, "-o", program], check=True, env=env)

    result = subprocess.run(
        [program], capture_output=True, text=True, timeout=120, env=env, check=False
    )

    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
