"""The scheduler keeps a step's adapters within the slots, and none waits for ever."""

import random

import pytest
from msgspec.structs import replace

from ferrule.protocol.plan import Adapters
from ferrule.protocol.request import CacheKey, Request
from ferrule.scheduler.queue import MOST_OVERTAKES, QUEUE_DEPTH
from tests.simulation.rig import Rig, make_plan


def rig_with(slots, **limits):
    return Rig(make_plan(adapters=Adapters(16, slots, 8, ("all",)), **limits))


def request(adapter, tokens, call_id=0, tenant="", priority=0):
    key = CacheKey(tenant=tenant, adapter=adapter)
    return Request([1, 2, 3, 4, 5], tokens, cache_key=key, call_id=call_id, priority=priority)


def most_in_a_step(rig):
    return max(len({seq.adapter for seq in step.scheduled} - {""}) for step in rig.steps)


@pytest.mark.parametrize("seed", range(3))
def test_all_requests_end_with_any_number_of_adapters(seed):
    rng, slots = random.Random(seed), 1 + seed % 3
    rig = rig_with(slots, pages=20)
    for number in range(2 * QUEUE_DEPTH):
        adapter, tenant = rng.choice(["", *"abcdef"]), rng.choice("xy")
        sent = request(adapter, rng.randrange(1, 20), number, tenant, rng.randrange(2))
        rig.submit(replace(sent, background=rng.random() < 0.3))
        if rng.random() < 0.3:
            rig.turn()
        if rig.live and rng.random() < 0.05:
            rig.abort(rng.choice(sorted(rig.live)))
    rig.run()

    assert not rig.live
    assert most_in_a_step(rig) == slots


def test_a_batch_gives_up_its_adapter_s_slot_at_once():
    rig = rig_with(1)
    for _ in range(20):
        rig.submit(replace(request("batch", 100), background=True))
    rig.turn(), rig.turn()

    chat = rig.submit(request("chat", 2, 1))
    rig.run()

    assert rig.clients[chat].turns[0] <= 4


@pytest.mark.parametrize("tenant", ["", "other"])
def test_a_busy_adapter_gives_up_its_slot_and_the_base_never_waits(tenant):
    rig = rig_with(1)
    rig.submit(request("busy", 6))
    rig.turn()
    late, base = rig.submit(request("late", 2, 1, tenant)), rig.submit(request("", 2, 2))
    for number in range(3, 3 * MOST_OVERTAKES):
        rig.submit(request("busy", 6, number))
        rig.turn(), rig.turn()

    assert rig.clients[base].turns[0] < 5
    assert rig.clients[late].finish
    assert most_in_a_step(rig) == 1
