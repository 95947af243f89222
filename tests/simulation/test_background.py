"""A batch runs below interactive requests, on a clock that charges for each step and each row."""

from collections import Counter
from random import Random

import pytest
from msgspec.structs import replace

from ferrule.scheduler.admission import Admission
from ferrule.scheduler.background import UNLIMITED, BackgroundBudget
from ferrule.scheduler.scheduler import Scheduler
from tests.simulation.contention import replay_note, request
from tests.simulation.rig import Rig, make_plan
from tests.simulation.traffic import random_rig, simulate

STEP_S, ROW_S = 0.02, 0.002


def seconds(step):
    return STEP_S + ROW_S * sum(seq.rows for seq in step.scheduled)


class Server:
    """A rig whose batch never runs out of rows."""

    def __init__(self, rng, plan, rows=0, tenants=("",), **settings):
        self.rig, self._rng, self._rows, self._tenants = Rig(plan, **settings), rng, rows, tenants
        self.rig.seconds, self.rig._check_pages = seconds, lambda: None
        self._awaited = 0  # the oldest step that was in flight during the last turn
        self._shape = rng.choice([(4, 100), (100, 4), (100, 100)])

    def turn(self):
        rig, rng = self.rig, self._rng
        while len(rig.live) < self._rows:
            prompt, output = (rng.randint(n // 2, n) for n in self._shape)
            row = request(rng, prompt, output, rng.choice(self._tenants), priority=9, call_id=1)
            rig.submit(replace(row, background=True), group=rng.randrange(rig.plan.mesh.groups))
        self._awaited = len(rig.steps) - len(rig.executor.in_flight)
        rig.turn()

    def run_until(self, done):
        """Gives the steps that it took, for a request that came while the worker awaited one."""
        rig, first = self.rig, self._awaited
        for _ in range(5000):
            if done():
                return rig.steps[first : len(rig.steps) - len(rig.executor.in_flight)]
            self.turn()
        raise AssertionError("it waits too long")

    def send(self, sent):
        return self.rig.clients[self.rig.submit(sent)]


def first_token(seed):
    with replay_note(first_token, seed) as rng:
        plan = make_plan(
            pages=rng.choice([32, 64, 1000]),
            page_size=16,
            max_running_requests=rng.choice([1, 4, 32]),
            max_prefill_tokens=rng.choice([32, 256]),
            context_length=256,
            windows=rng.choice([(0,), (0,), (0, 24)]),
        )
        plan = replace(plan, mesh=replace(plan.mesh, ranks=2, groups=rng.choice([1, 1, 2])))
        settings = {"schedule_low_priority_values_first": rng.random() < 0.3}
        idle, busy = Server(rng, plan, **settings), Server(rng, plan, 80, **settings)
        for _ in range(3):
            for _ in range(rng.randint(2, 25)):
                busy.turn()
            idle.rig.run()
            idle.turn()
            sent = request(rng, rng.choice([4, 40, 250]), 2, rng.choice(["", "other"]), -9)
            took = {}
            for server in (idle, busy):
                client = server.send(sent)
                took[server] = [*map(seconds, server.run_until(lambda c=client: c.tokens))]
                server.run_until(lambda c=client: c.finish)
            assert sum(took[busy][1:]) <= 2 * sum(took[idle]), "the first token is late"
        return busy.rig.scheduler.load.preemptions


def test_a_first_token_takes_at_most_twice_its_idle_time_plus_one_step():
    assert sum(map(first_token, range(20))) > 0


def builds_ahead(next_step):
    def planted(self):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Scheduler, "_background_rows_in_flight", 0)
            return next_step(self)

    return planted


@pytest.mark.parametrize(
    ("owner", "name", "plant"),
    [
        (Scheduler, "next_step", builds_ahead),
        (BackgroundBudget, "rows", lambda _: lambda *_: UNLIMITED),
        (Admission, "_give_way", lambda _: lambda *_: False),
    ],
)
def test_each_rule_is_needed_for_that(monkeypatch, owner, name, plant):
    monkeypatch.setattr(owner, name, plant(getattr(owner, name)))

    with pytest.raises(AssertionError, match="late"):
        list(map(first_token, range(30)))


def roomy(pages=1000):
    return make_plan(pages, 16, max_running_requests=32, context_length=256)


def test_a_stream_keeps_half_its_speed_and_the_batch_gets_the_rest():
    rng = Random(0)
    server = Server(rng, roomy(), 80)
    server.run_until(lambda: server.rig.turns > 40)
    client = server.send(request(rng, 4, 200))
    server.run_until(lambda: client.tokens)

    steps = server.run_until(lambda: client.finish)

    assert 1.5 < sum(map(seconds, steps)) / (200 * (STEP_S + ROW_S)) < 2


def test_a_batch_does_not_evict_a_chat_s_last_turn():
    rng = Random(0)
    server = Server(rng, make_plan(64, 16, max_running_requests=2, context_length=256), 8)
    sent = request(rng, 200, 1)
    first = server.send(sent)
    server.run_until(lambda: first.finish and server.rig.served[""] > 3 * 64 * 16)

    again = server.send(sent)
    server.run_until(lambda: again.finish)

    assert again.cached_tokens == 192


def test_tenants_batches_get_equal_shares():
    rng = Random(0)
    server = Server(rng, roomy(), 200, ["many"] * 3 + ["few"])
    few = [request(rng, 50, 50, "few", call_id=2) for _ in range(100)]
    for row in few:
        server.send(replace(row, background=True))

    server.run_until(lambda: server.rig.served.total() > 8000)

    assert 0.4 < server.rig.served["few"] / server.rig.served.total() < 0.6


def with_background(rng):
    rig = random_rig(rng)
    rig.background_share = rng.choice([0.3, 0.7, 1])
    return rig


@pytest.mark.parametrize(
    "seeds", [range(50), pytest.param(range(50, 1500), marks=pytest.mark.full)]
)
def test_every_invariant_holds_with_background_work(seeds):
    seen = sum((simulate(seed, with_background) for seed in seeds), Counter())

    assert seen["background gave way"] > 0
