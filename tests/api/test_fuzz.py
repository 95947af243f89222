"""Schemathesis makes requests from /openapi.json, valid and not, and none may get a 5xx."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.server import Server

# These would make all later requests wait, or make the server call a host with a random name.
LEFT_OUT = "pause_generation|release_memory|update_weights_from_disk|init_weights_update_group"


@pytest.mark.parametrize(
    ("examples", "phases", "at_least"),
    [
        (20, "fuzzing", 100),
        pytest.param(
            1000, "coverage,fuzzing", 10_000, marks=[pytest.mark.full, pytest.mark.timeout(3600)]
        ),
    ],
)
def test_no_request_gets_a_5xx(tiny_llama, tmp_path, examples, phases, at_least):
    with Server(tiny_llama, "--context-length", 160, "--cpu-threads", 1) as server:
        command = [Path(sys.executable).with_name("schemathesis"), "run"]
        command += [f"{server.url}/openapi.json", "--checks", "not_a_server_error", "--seed", "1"]
        command += ["--max-examples", str(examples), "--phases", phases, "--no-color"]
        command += ["--suppress-health-check", "all", "--generation-database", "none"]
        command += ["--request-timeout", "600", "--exclude-path-regex", LEFT_OUT]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)

        assert done.returncode == 0, done.stdout[-6000:] + done.stderr
        statuses = re.findall(r'HTTP/1.1" (\d)\d\d', server.log)
        print({kind: statuses.count(kind) for kind in set(statuses)})
        assert len(statuses) >= at_least
        assert "5" not in statuses
        assert server.metric("generation_tokens_total") > 0
        assert server.metric("num_worker_restarts_total") == 0
