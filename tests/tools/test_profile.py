"""`ferrule profile` counts the work of a step rightly. Its times are not tested."""

import pytest

from ferrule.cli.main import main
from ferrule.tools import limits
from ferrule.tools.profile import ProfileShape, make_step, profile, time_step
from ferrule.utils.errors import StartError
from tests.support.checkpoints import write_llama
from tests.support.driver import Driver

LIMITS = limits.Limits(bytes_per_s=1e9, float_ops_per_s=1e9, integer_ops_per_s=4e9)


def lines_of(executor, shape):
    return profile(executor, shape, LIMITS, time_step(executor, make_step(executor, shape)))


def test_bytes_and_operations_follow_from_the_shapes(tmp_path, monkeypatch):
    monkeypatch.setenv("FERRULE_SQUEEZE", "0")
    with Driver(write_llama(tmp_path)) as driver:
        lines = lines_of(driver.executor.target, ProfileShape("x", 3, context=20, rows=5))

    assert lines["gate+up"].read_bytes == 2 * (2 * 160 * 64) * 2
    # The last layer runs only on the three rows that sample.
    assert lines["gate+up"].operations == (2 * 160 * 64) * 2 * (15 + 3)
    assert lines["gate+up"].least_seconds == pytest.approx(lines["gate+up"].operations / 1e9)
    assert lines["head"].operations == 512 * 64 * 2 * 3
    assert lines["attention"].read_bytes == 3 * 25 * 256
    assert lines["attention"].operations == 3 * (sum(range(21, 26)) + 25) * 4 * 64


def test_integer_weights_are_held_to_the_integer_limit(tmp_path):
    with Driver(write_llama(tmp_path), quantization="int4") as driver:
        down = lines_of(driver.executor.target, ProfileShape("x", 1, 0, 99))["down"]

    assert down.read_bytes == 2 * 160 * 64 * 4.5 / 8
    # The last layer has one row, and is bound by memory.
    first, last = 99 * 2 * 160 * 64 / 4e9, down.read_bytes / 2 / 1e9
    assert down.least_seconds == pytest.approx(first + last)


def test_a_step_past_the_plan_names_the_flag(tmp_path):
    with (
        Driver(write_llama(tmp_path), max_running_requests=4) as driver,
        pytest.raises(StartError, match="--max-running-requests sets to 4"),
    ):
        lines_of(driver.executor.target, ProfileShape("batch", 32, 1, 1))


def test_the_command_prints_a_table_for_each_step(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(limits, "STREAM_BYTES", 2**20)

    assert main(["profile", str(write_llama(tmp_path)), "--seconds", "0", "--log-level=error"]) == 0

    starts = [line.split()[0] for line in capsys.readouterr().out.splitlines() if line]
    assert [s for s in starts if s.endswith(":")] == ["decode:", "long:", "batch:", "prefill:"]
    assert starts.count("q+k+v") == starts.count("all") == 4
