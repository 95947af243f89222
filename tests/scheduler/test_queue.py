"""The order in which waiting sequences are served."""

import pytest

from ferrule.protocol.request import Request
from ferrule.scheduler.queue import MOST_OVERTAKES
from tests.simulation.rig import Rig, make_plan

WARM, COLD = list(range(17)), list(range(100, 117))


def warm_rig(**settings):
    """One sequence at a time, and WARM in the cache from sequence 0."""
    rig = Rig(make_plan(max_running_requests=1), **settings)
    rig.submit(Request(WARM, 1))
    rig.run()
    return rig


def order_served(rig, requests):
    ids = [rig.submit(request) for request in requests]
    rig.run()
    return sorted(range(len(ids)), key=lambda index: rig.clients[ids[index]].turns)


@pytest.mark.parametrize(("policy", "order"), [("lpm", [2, 1, 0]), ("fcfs", [0, 1, 2])])
def test_the_policy_chooses_between_the_longest_hit_and_arrival(policy, order):
    requests = [Request(prompt, 1) for prompt in (COLD, WARM[:9], WARM)]

    assert order_served(warm_rig(schedule_policy=policy), requests) == order


@pytest.mark.parametrize(("low_first", "order"), [(False, [2, 0, 1]), (True, [1, 0, 2])])
def test_priority_outranks_the_cache(low_first, order):
    rig = warm_rig(schedule_low_priority_values_first=low_first)
    requests = [Request(WARM, 1), Request(COLD, 1, priority=-5), Request([7], 1, priority=5)]

    assert order_served(rig, requests) == order


def test_a_cold_request_is_overtaken_only_so_often():
    requests = [Request(COLD, 1)] + [Request(WARM, 1)] * (3 * MOST_OVERTAKES)

    assert order_served(warm_rig(), requests).index(0) == MOST_OVERTAKES


def test_small_requests_cannot_starve_one_that_needs_the_whole_pool():
    rig = Rig(make_plan(pages=16))
    rig.submit(Request([0], 8))
    large = rig.submit(Request(list(range(100, 163)), 1))

    for index in range(2 * MOST_OVERTAKES):
        rig.submit(Request([index], 5 + index % 7))  # so that they never all end together
    rig.run()

    start = rig.clients[large].turns[0]
    assert sum(client.turns[0] < start for client in rig.clients[large:]) == MOST_OVERTAKES


def test_short_prompts_pass_a_long_one_and_take_at_most_half_its_rows():
    rig = Rig(make_plan(pages=512))
    long = rig.clients[rig.submit(Request(list(range(1000)), 1))]
    rig.turn()
    short = rig.clients[rig.submit(Request(COLD, 1))]

    while not long.finish:
        rig.turn()
        for index in range(4):
            rig.submit(Request([rig.turns, index] * 10, 1))

    assert short.turns == [2]
    assert rig.turns <= 1000 // 32 + 2
