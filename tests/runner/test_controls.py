"""Controls take their turn among the steps, reach their ranks, and fail without harm."""

import select
import threading

import pytest

from ferrule.protocol.executor import ControlError
from ferrule.protocol.request import Logprobs, Request
from ferrule.protocol.step import NewSequence, Resize, ScheduledSequence, Step
from ferrule.runner.controls import RankControls
from tests.support.driver import Driver

REQUEST = Request([5, 6, 7], 4, logprobs=Logprobs())
STEP = Step([NewSequence(0, REQUEST, 0, [], 0)], [ScheduledSequence(0, 0, 3, [0], sample=True)])


def sockets(driver):
    return [channel.socket for channel in driver.executor._followers.channels.values()]


def refuse(controls, control):
    raise ControlError("Not now.")


def test_a_control_runs_after_the_step_before_it_and_before_the_next(tiny_llama, monkeypatch):
    calls, release = [], threading.Event()
    with Driver(tiny_llama, cpu_threads=1) as driver:
        executor, forward = driver.executor, driver.executor.target.forward

        def held(step):
            release.wait(60)
            calls.append("step")
            forward(step)

        monkeypatch.setattr(executor.target, "forward", held)
        monkeypatch.setattr(executor.target, "resize", lambda _: calls.append("control"))
        executor.execute(STEP)
        first, future = executor.sample({}), executor.control(Resize(0))
        executor.execute(STEP)
        second, was_done = executor.sample({}), future.done()
        release.set()

        assert first().results == second().results
        assert (was_done, future.result()) == (False, [False])
    assert calls == ["step", "control", "step"]


def test_a_refused_control_leaves_the_steps_running(tiny_llama, executor, monkeypatch):
    monkeypatch.setattr(RankControls, "apply", refuse)
    with Driver(tiny_llama, executor=executor, cpu_threads=1) as driver:
        before = driver.run(REQUEST)
        future = driver.executor.control(Resize(0))

        with pytest.raises(ControlError, match="Not now"):
            future.result()
        assert driver.run(REQUEST) == before


def test_a_failed_step_fails_all_that_follows(tiny_llama):
    with Driver(tiny_llama, cpu_threads=1) as driver:
        driver.executor.execute(Step([], [ScheduledSequence(0, 0, 10**6)]))
        output, future = driver.executor.sample({}), driver.executor.control(Resize(0))

        with pytest.raises(ValueError) as raised:  # noqa: PT011
            output()
        assert future.exception() is raised.value


@pytest.mark.parametrize("groups", [1, 2])
def test_a_control_reaches_the_ranks_of_its_group(tiny_llama, monkeypatch, groups):
    with Driver(tiny_llama, tp_size=2, attn_dp_size=groups, cpu_threads=1) as driver:
        before, control = driver.run(REQUEST, REQUEST), driver.executor.control
        monkeypatch.setattr(RankControls, "apply", lambda *_: "rank 0")
        results = [control(Resize(group, rest=True)).result() for group in range(groups)]
        monkeypatch.setattr(RankControls, "apply", refuse)

        with pytest.raises(ControlError, match="Rank 0: Not now"):
            control(Resize(0)).result()
        assert results == ([["rank 0", True]] if groups == 1 else [["rank 0"], [True]])
        assert driver.run(REQUEST, REQUEST) == before
        assert not select.select(sockets(driver), [], [], 0)[0]  # No answer was left unread.
