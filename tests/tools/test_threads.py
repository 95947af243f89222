"""benchmarks/threads.py replays the pool's schedule rightly. Its times are not tested."""

import pytest

from benchmarks.threads import count_step, makespan
from ferrule.tools.profile import ProfileShape, make_step
from tests.support.checkpoints import write_llama
from tests.support.driver import Driver


@pytest.mark.parametrize(
    ("seconds", "threads", "end"),
    [([1] * 64, 64, 1), ([1] * 65, 64, 2), ([2, 1], 64, 2), ([3, 1, 1, 1], 2, 3), ([1, 2], 1, 3)],
)
def test_a_job_ends_with_its_last_task(seconds, threads, end):
    assert makespan(seconds, threads) == end


def test_tasks_are_counted_for_their_op(tmp_path):
    with Driver(write_llama(tmp_path), cpu_threads=7) as driver:
        executor = driver.executor.target
        step = make_step(executor, ProfileShape("x", 1, 0, 40))
        counts = count_step(executor, step, barrier_s=1, runs=2)

    assert (counts["embed"].barriers, counts["embed"].tasks) == (1, 40)
    assert counts["embed"].all_threads_s > 1
    assert counts["rest"].serial_s == counts["rest"].all_threads_s > 0
