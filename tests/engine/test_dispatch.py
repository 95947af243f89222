"""Replay and blame, against a model of a worker that crashes at will."""

import random

import pytest

from ferrule.config.settings import Settings
from ferrule.engine.dispatch import GUILTY_AFTER_KILLS, Dispatcher
from ferrule.engine.output.state import OutputState
from ferrule.engine.router import DpRank
from ferrule.engine.stats import Stats, StatsLogger
from ferrule.protocol.messages import Abort, Finish, Load, Report, Update
from ferrule.protocol.plan import KvLayout, Plan, Vocab
from ferrule.protocol.request import CacheKey
from tests.support.service import seq_input

PLAN = Plan(KvLayout(), Vocab(10000, 10000), 64, 1024, 3, 64, 64, 64)


class World:
    """A worker whose nth token is n. It dies when a sequence reaches the token its salt names."""

    def __init__(self, seq_inputs):
        self.dispatcher = Dispatcher(StatsLogger(Settings(model_path=""), Stats()))
        self.sequences = [
            OutputState(one, index, DpRank(0, 0), None) for index, one in enumerate(seq_inputs)
        ]
        self.crashes = 0
        self.boot()
        self.dispatcher.add(self.sequences)

    def boot(self):
        self.held, self.ids = {}, set()
        self.dispatcher.resume(PLAN, self.receive)

    def receive(self, events):
        for event in events:
            if isinstance(event, Abort):
                self.held.pop(event.sequence_id, None)
            else:
                assert event.sequence_id not in self.ids
                self.ids.add(event.sequence_id)
                self.held[event.sequence_id] = [event.request, len(event.output)]

    def crash(self, killed):
        self.crashes += 1
        self.dispatcher.crashed(killed)
        self.boot()

    def step(self, poison_kills=False):
        batch = dict(list(self.held.items())[: PLAN.max_running_requests])
        assert batch, "live sequences wait, and the worker has none"
        self.dispatcher.report(Report([], Load(), list(batch)))
        if any(request.cache_key.salt == str(done) for request, done in batch.values()):
            return self.crash(poison_kills)
        updates = []
        for sequence_id, (request, done) in batch.items():
            self.held[sequence_id][1] += 1
            finish = Finish("length") if done + 1 == request.max_new_tokens else None
            updates.append(Update(sequence_id, [done], finish=finish))
            if finish:
                del self.held[sequence_id]
        return self.dispatcher.report(Report(updates, Load()))


@pytest.mark.parametrize("seed", range(200))
def test_the_guilty_fail_and_the_innocent_lose_nothing(seed):
    rng = random.Random(seed)
    salts = [str(rng.randrange(8)) if rng.random() < 0.2 else "" for _ in range(10)]
    world = World([seq_input(n, 8, cache_key=CacheKey(salt)) for n, salt in enumerate(salts)])
    left = set()
    while world.dispatcher.live:
        assert world.crashes < 300
        if rng.random() < 0.2:
            world.crash(killed=True)
        elif rng.random() < 0.02:
            left.add(leaver := rng.choice(list(world.dispatcher.live)))
            world.dispatcher.end([leaver], Finish("abort"))
        else:
            world.step()

    for sequence, salt in zip(world.sequences, salts, strict=True):
        if sequence not in left:
            assert sequence.finish.kind == ("error" if salt else "length")
            assert sequence.tokens.tolist() == list(range(int(salt or 8)))
    assert not world.held
    assert not world.dispatcher.by_request


def test_a_lone_request_survives_any_number_of_kills_between_its_tokens():
    world = World([seq_input(0, 30)])
    while world.dispatcher.live:
        for _ in range(GUILTY_AFTER_KILLS):
            world.crash(killed=True)
        world.step()
    assert world.sequences[0].tokens.tolist() == list(range(30))


def test_a_request_that_always_draws_the_out_of_memory_killer_is_failed_with_its_choices():
    world = World([*[seq_input(0, cache_key=CacheKey("0"))] * 4, seq_input(1)])
    while world.dispatcher.live:
        world.step(poison_kills=True)
    assert [sequence.finish.kind for sequence in world.sequences] == [*["error"] * 4, "length"]
    assert world.crashes == GUILTY_AFTER_KILLS + 1
