"""Who passes, and who gives way: prompts that do not fit, large calls, priorities and tenants."""

import random

import pytest

from ferrule.scheduler.fairness import TURN_TOKENS
from tests.simulation.contention import request, steps_to_answer
from tests.simulation.rig import Rig, make_plan


@pytest.fixture
def rng():
    return random.Random(0)


def start(rig, requests, turns=10):
    clients = [rig.clients[rig.submit(each, choice)] for choice, each in enumerate(requests)]
    for _ in range(turns):
        rig.turn()
    return clients


def four_at_a_time(overlap=True):
    return Rig(make_plan(pages=64, page_size=16, max_running_requests=4), overlap)


def test_a_small_prompt_passes_one_that_does_not_fit_and_that_one_is_served(rng):
    rig = Rig(make_plan(pages=128, page_size=16, max_prefill_tokens=512))
    first, large = start(rig, [request(rng, 600, 100), request(rng, 1700, 4)])

    assert steps_to_answer(rig, request(rng, 5, 4)) <= 5
    assert not large.turns
    rig.run()
    assert (first.preemptions, len(large.tokens)) == (0, 4)


@pytest.mark.parametrize("overlap", [True, False])
@pytest.mark.parametrize("choices", [7, 3000])
def test_a_call_runs_as_many_as_fit_and_gives_one_up_to_a_newcomer(rng, choices, overlap):
    rig = four_at_a_time(overlap)
    start(rig, [request(rng, 4, 40)] * choices)
    assert rig.scheduler.load.running == 4

    assert steps_to_answer(rig, request(rng, 4, 4)) <= 7
    rig.turn()
    assert (rig.scheduler.load.running, rig.scheduler.load.preemptions) == (4, 1)


def test_two_large_calls_run_as_many_each(rng):
    rig = four_at_a_time()
    first = start(rig, [request(rng, 4, 100)] * 7)
    second = start(rig, [request(rng, 4, 100)] * 7)

    assert [sum(rig.turns in c.turns for c in call) for call in (first, second)] == [2, 2]


def test_equal_requests_wait_for_each_other(rng):
    rig = four_at_a_time()
    start(rig, [request(rng, 4, 60) for _ in range(4)])
    start(rig, [request(rng, 4, 4) for _ in range(4)])
    rig.run()

    assert rig.scheduler.load.preemptions == 0


@pytest.mark.parametrize("overlap", [True, False])
def test_a_higher_priority_preempts_the_lowest_which_resumes_from_the_cache(rng, overlap):
    rig = four_at_a_time(overlap)
    others = start(rig, [request(rng, 64, 60, priority=p) for p in (0, -1, 0, 0)])

    assert steps_to_answer(rig, request(rng, 4, 4, priority=10)) <= 7
    rig.run()
    assert [client.preemptions for client in others] == [0, 1, 0, 0]
    assert others[1].rows < 64 + 60 + rig.plan.kv.page_size


def test_a_higher_priority_takes_the_rows_of_a_long_prefill(rng):
    rig = Rig(make_plan(pages=512, page_size=16))
    start(rig, [request(rng, 2000, 1, priority=-1)], turns=2)

    assert steps_to_answer(rig, request(rng, 640, 1)) <= 640 // 64 + 1


def test_nobody_is_preempted_for_a_prompt_that_would_still_not_fit(rng):
    rig = four_at_a_time()
    start(rig, [request(rng, 500, 60, priority=5), request(rng, 20, 60, priority=-1)])
    start(rig, [request(rng, 800, 1)])

    assert rig.scheduler.load.preemptions == 0


def test_a_priority_takes_nothing_from_another_tenant(rng):
    rig = four_at_a_time()
    start(rig, [request(rng, 4, 60, tenant) for tenant in "aabb"])
    start(rig, [request(rng, 4, 60, "b", priority=9) for _ in range(8)])
    rig.run()

    assert [client.preemptions > 0 for client in rig.clients[:4]] == [False, False, True, True]


@pytest.mark.parametrize("cached", [True, False])
def test_a_stream_of_urgent_requests_does_not_make_a_long_one_thrash(rng, cached):
    plan = make_plan(pages=64, page_size=16, max_running_requests=1)
    rig = Rig(plan, disable_radix_cache=not cached)
    (long,) = start(rig, [request(rng, 300, 300)], turns=2)
    while not long.finish:
        steps_to_answer(rig, request(rng, 4, 4, priority=1))
        rig.turn()
        rig.turn()

    assert 1 < long.preemptions <= 600 // TURN_TOKENS
    assert long.rows < (1.3 if cached else 3) * 600
