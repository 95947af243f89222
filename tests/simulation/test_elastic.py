"""The scheduler and the pool resizer, while the pool's share comes and goes and commits fail."""

import random
from collections import Counter

from msgspec.structs import replace

from ferrule.memory.budget import PoolMember
from ferrule.memory.registry import PoolRegistry
from ferrule.protocol.footprint import CHUNK_BYTES
from ferrule.protocol.plan import Elastic
from ferrule.protocol.request import Request
from ferrule.worker.pool_resizer import TRIM_S, PoolResizer
from tests.simulation.rig import Rig, make_plan
from tests.simulation.traffic import random_rig, simulate


class Neighbours:
    """Stands for the other members of a pool, and for the system."""

    def __init__(self, rng, rig):
        self.rng, self.rig, self.now_s = rng, rig, 0.0
        self.share = self.floor = rig.plan.floor_bytes * rig.plan.mesh.groups
        self.held = self.least = rig.plan.empty_footprint().bytes * rig.plan.mesh.groups
        self.size = self.limit = 5 * self.floor
        self.resizer = PoolResizer(rig.plan, rig.scheduler, self.resize, self, lambda: self.now_s)

    def tend(self):
        self.now_s += self.rng.choice([0.03, 0.03, 0.3, 1])
        if self.rng.random() < 0.1:
            self.share = int(self.floor * self.rng.choice([1, 1, 1.5, 5]))
            self.resizer.ring()
        return self.resizer.tend()

    def negotiate(self, demand, used, cached):
        assert demand.held == self.held, "the record is wrong"
        return self.share, self.share

    def hold(self, held):
        assert held <= max(self.share, self.held), "past the share"
        if refused := held > self.held and self.rng.random() < 0.1:
            self.rig.seen["a neighbour was quicker"] += 1
        self.held = self.held if refused else held
        return not refused

    def resize(self, change):
        executor, plan, seen = self.rig.executor, self.rig.plan, self.rig.seen
        leaving, coming = (
            {change.group * plan.pages + page for extent in extents for page in plan.extent(extent)}
            for extents in (change.release, change.commit)
        )
        assert not leaving & executor.pinned(), "a page in flight is released"
        executor.committed = (executor.committed | coming) - leaving
        executor.release(leaving)
        seen["shrunk under load"] += bool(leaving and executor.in_flight)
        seen["failed commit"] += (failed := bool(coming) and self.rng.random() < 0.1)
        return not failed


def test_two_busy_members_come_to_equal_shares_within_a_request_s_life():
    registry, clock, rng = PoolRegistry("pool"), [0.0], random.Random(0)
    plan = make_plan(pages=400, max_running_requests=40, context_length=64, max_prefill_tokens=200)
    plan = replace(plan, elastic=Elastic(16, [CHUNK_BYTES // 16], 0))

    def member():
        rig = Rig(plan)
        joined = PoolMember(registry, registry.enter()[0], "", plan.floor_bytes, 20 * CHUNK_BYTES)
        resizer = PoolResizer(plan, rig.scheduler, lambda change: True, joined, lambda: clock[0])
        rig.tend, rig._check_pages = resizer.tend, lambda: None
        return rig

    def run(rigs, turns):
        for rig in rigs * turns:
            while len(rig.live) < 60:
                rig.submit(Request(rng.choices(range(12), k=20), rng.randint(10, 40)))
            clock[0] += 0.03
            rig.turn()
        return [rig.scheduler.groups[0].pool.granted // 16 for rig in rigs]

    first, second = member(), member()

    assert run([first], 50) == [19]
    assert run([first, second], 70) == [10, 10]


def test_a_pool_that_shrinks_and_grows_changes_no_answer_and_empties_at_rest():
    made = []

    def elastic_rig(rng):
        strides = [rng.randint(CHUNK_BYTES // 3, CHUNK_BYTES), rng.choice([4096, CHUNK_BYTES // 5])]
        elastic = Elastic(rng.randint(1, 3), strides, 0, pads=rng.random() < 0.5)
        elastic = replace(elastic, state_bytes=len(made) % 2 * 7 * CHUNK_BYTES)
        rig = random_rig(rng, lambda plan: replace(plan, pages=3 * plan.pages, elastic=elastic))
        made.append(Neighbours(rng, rig))
        rig.tend, rig.executor.committed = made[-1].tend, set()
        return rig

    seen = sum((simulate(seed, elastic_rig) for seed in range(100)), Counter())
    for each in made:
        for _ in range(2):
            each.now_s += TRIM_S
            timeout_s = each.resizer.tend()
        assert (timeout_s, each.held, each.rig.executor.committed) == (None, each.least, set())
        plan = each.rig.plan
        regions = len(plan.elastic.strides) * plan.mesh.groups
        # A region's first page takes one chunk, and its scratch page up to two more.
        fewest, most = (regions, 3 * regions) if plan.elastic.pads else (0, 0)
        states = plan.elastic.state_bytes * plan.mesh.groups
        assert fewest <= (each.held - states) / CHUNK_BYTES <= most

    cases = ("shrunk under load", "failed commit", "a neighbour was quicker", "pre-emption")
    assert min(seen[case] for case in cases) > 20
