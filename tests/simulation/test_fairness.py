"""No client costs another its turn, and the simulator notices when one does."""

from math import inf

import pytest

from ferrule.scheduler import admission, fairness
from ferrule.scheduler.admission import Admission
from ferrule.scheduler.fairness import Fairness
from ferrule.scheduler.queue import Queue
from tests.simulation.contention import (
    amid_small_requests,
    beside_a_greedy_client,
    between_two_tenants,
)
from tests.simulation.traffic import simulate

SEEDS = {beside_a_greedy_client: 60, amid_small_requests: 10, between_two_tenants: 8}


@pytest.mark.parametrize("scenario", SEEDS)
def test_each_client_s_bound_holds(scenario):
    for seed in range(SEEDS[scenario]):
        scenario(seed)


@pytest.mark.full
@pytest.mark.parametrize("scenario", SEEDS)
def test_each_client_s_bound_holds_for_many_more_seeds(scenario):
    for seed in range(SEEDS[scenario], 10 * SEEDS[scenario]):
        scenario(seed)


def nobody_gives_way(victims):
    return lambda *_, **__: iter(())


def anybody_gives_way(victims):
    def planted(self, sequence, held, has_req_index):
        others = (each.sequence for each in held if each.sequence.tenant == sequence.tenant)
        return (other for other in others if not fairness.is_protected(other))

    return planted


def order_by_arrival(candidates):
    return lambda queue, *rest: sorted(candidates(queue, *rest), key=lambda s: s.order)


def forget_overtakes(admit):
    return lambda queue, sequence, passed: queue.remove(sequence)


def charge_a_token_a_run(charge):
    def planted(self, sequences, *_):
        for sequence in sequences:
            if tenant := self.tenants.get(sequence.tenant):
                tenant.served += 1

    return planted


def protect_transfers_only(is_protected):
    return lambda sequence: sequence.imports


def instead(value):
    return lambda original: (lambda *_: value) if callable(original) else value


@pytest.mark.parametrize(
    ("owner", "name", "plant", "scenario", "complaint"),
    [
        (Fairness, "victims", nobody_gives_way, beside_a_greedy_client, "waits too long"),
        (Fairness, "victims", anybody_gives_way, simulate, "gave way to"),
        (fairness, "is_short", instead(False), beside_a_greedy_client, "waits too long"),
        (fairness, "is_protected", protect_transfers_only, simulate, "no progress"),
        (Queue, "candidates", order_by_arrival, beside_a_greedy_client, "waits too long"),
        (fairness, "is_owed", instead(False), amid_small_requests, "starved"),
        (Queue, "admit", forget_overtakes, amid_small_requests, "starved"),
        (Fairness, "charge", charge_a_token_a_run, between_two_tenants, "unequal shares"),
        (Fairness, "_level", instead(None), between_two_tenants, "unequal shares"),
        (admission, "RETRY_STEPS", instead(inf), beside_a_greedy_client, "waits too long"),
    ],
)
def test_a_planted_unfairness_is_caught_with_its_seed(
    monkeypatch, owner, name, plant, scenario, complaint
):
    monkeypatch.setattr(owner, name, plant(getattr(owner, name)))

    with pytest.raises(AssertionError, match=complaint) as caught:
        list(map(scenario, range(SEEDS.get(scenario, 500))))

    assert "To replay" in caught.value.__notes__[0]


def test_room_is_kept_for_a_tenant_even_if_nobody_can_be_preempted(monkeypatch):
    monkeypatch.setattr(fairness, "is_protected", lambda sequence: True)
    seeds = range(SEEDS[amid_small_requests])
    list(map(amid_small_requests, seeds))

    monkeypatch.setattr(Admission, "_is_held_back", lambda *_: False)
    with pytest.raises(AssertionError, match="starved"):
        list(map(amid_small_requests, seeds))
