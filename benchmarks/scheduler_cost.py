"""Print the scheduler's own time a step as its load grows: python benchmarks/scheduler_cost.py."""

import random
from collections.abc import Iterator
from itertools import count, islice
from time import thread_time

from msgspec.structs import replace

from ferrule.config.mesh import Mesh
from ferrule.config.settings import Settings
from ferrule.distributed.backend import split_step
from ferrule.distributed.messages import Forward
from ferrule.protocol.messages import Abort, Submit
from ferrule.protocol.plan import KvLayout, Plan, Vocab
from ferrule.protocol.request import CacheKey, Request, as_tokens
from ferrule.protocol.step import SequenceOutput, Step, StepOutput
from ferrule.scheduler.scheduler import Scheduler
from ferrule.utils.channel import frame

SAMPLED, SILENT = SequenceOutput([7]), SequenceOutput()


class Bench:
    """The worker's loop around an executor that takes no time."""

    def __init__(
        self, max_running_requests: int = 256, pages: int = 65536, groups: int = 1
    ) -> None:
        kv, vocab = KvLayout(), Vocab(50000, 50000)
        plan = Plan(
            kv,
            vocab,
            pages,
            pages * kv.page_size,
            max_running_requests,
            2048 + max_running_requests,
            2048,
            max_running_requests,
        )
        self.plan = plan = replace(plan, mesh=Mesh(groups, groups))
        self.scheduler = Scheduler(plan, Settings(model_path=""))
        self.running: Step | None = None
        self.ids = count()
        self.rng = random.Random(0)

    def requests(self, number: int, prompt: int, output: int, tenants: int = 1) -> list[Submit]:
        """Each is a call of its own."""
        submits = []
        for n in islice(self.ids, number):
            tokens, key = self.rng.choices(range(50000), k=prompt), CacheKey("", str(n % tenants))
            request = Request(as_tokens(tokens), output, cache_key=key, call_id=n)
            submits.append(Submit(n, request, group=n % self.plan.mesh.groups))
        return submits

    def handle(self, events: list[Submit] | list[Abort]) -> float:
        """Give the seconds an event."""
        start = thread_time()
        for event in events:
            self.scheduler.handle(event)
        return (thread_time() - start) / len(events)

    def turn(self, turns: int) -> float:
        """Give the seconds a step, with the making of its output included."""
        start = thread_time()
        for _ in range(turns):
            step = self.scheduler.next_step()
            if self.running:
                results = [SAMPLED if seq.sample else SILENT for seq in self.running.scheduled]
                self.scheduler.commit(StepOutput(results, 0.01))
            self.running = step
        return (thread_time() - start) / turns


def decode(running: int, waiting: int = 0, warm_up: int = 100) -> float:
    bench = Bench(max_running_requests=running)
    bench.handle(bench.requests(running + waiting, 100, warm_up + 2000))
    bench.turn(warm_up)
    load = bench.scheduler.load
    assert (load.running, load.waiting) == (running, waiting)
    return bench.turn(1000)


def decode_in_a_full_pool(waiting: int) -> float:
    bench = Bench(pages=256)
    bench.handle(bench.requests(1, 2100, 1900) + bench.requests(1, 2100, 1))
    bench.handle(bench.requests(waiting - 1, 100, 1))
    bench.turn(100)
    assert bench.scheduler.load.running == 1
    return bench.turn(1000)


def churn(waiting: int, tenants: int = 1) -> float:
    """About four sequences end and four begin in each step."""
    bench = Bench()
    submits = bench.requests(256 + waiting + 1200, 100, 0, tenants)
    for submit in submits:
        submit.request = replace(submit.request, max_new_tokens=bench.rng.randint(32, 96))
    bench.handle(submits)
    bench.turn(100)
    seconds = bench.turn(200)
    assert bench.scheduler.load.waiting >= waiting
    return seconds


def evicting_request(pages: int) -> float:
    """A whole request of 512 + 1 tokens, when the tree holds every page of the pool."""
    bench = Bench(max_running_requests=1, pages=pages)
    for number in (pages // 32 + 1, 200):
        bench.handle(bench.requests(number, 512, 1))
        seconds = bench.turn(2 * number)
    assert bench.scheduler.idle
    assert bench.scheduler.load.cached_pages == pages
    return 2 * seconds


def on_ranks(groups: int, each: int) -> tuple[float, float]:
    """With a group on each rank: the scheduler's time, and that of encoding its commands."""
    bench = Bench(max_running_requests=each, groups=groups)
    bench.handle(bench.requests(groups * each, 20, 2000))
    bench.turn(10)
    assert bench.scheduler.load.running == groups * each
    seconds, start = bench.turn(64), thread_time()
    for _ in range(16):
        assert bench.running
        for part in split_step(bench.running, bench.plan)[0]:
            frame(Forward(0, part, [each] * groups))
    return seconds, (thread_time() - start) / 16


def figures() -> Iterator[tuple[str, float]]:
    yield "step: 1 running", decode(1)
    yield "step: 1 running, 100,000 tokens into its output", decode(1, warm_up=100_000)
    yield "step: 1 running, 8,192 waiting to be admitted", decode(1, 8192)
    yield "step: 1 running, 8,192 waiting for pages", decode_in_a_full_pool(8192)
    yield "step: 32 running", decode(32)
    yield "step: 256 running", decode(256)
    yield "step: 256 running, 2,000 waiting", decode(256, 2000)
    for waiting in (2000, 8192):
        yield f"step: 256 running, {waiting:,} waiting, 4 replaced a step", churn(waiting)
        yield "  of 4 tenants", churn(waiting, tenants=4)
    for pages in (8192, 81920):
        yield f"request of 512 tokens: tree of {pages:,} pages", evicting_request(pages)
    for groups in (8, 64, 256):
        for each in (1, 32, 128):
            scheduling, sending = on_ranks(groups, each)
            yield f"step: {groups} groups of {each} running", scheduling
            yield "  its commands", sending
    for queued in (512, 8192):
        bench = Bench()
        yield f"submit: {queued:,} queued", bench.handle(bench.requests(queued, 100, 1))
        yield f"abort: {queued:,} queued", bench.handle([Abort(i) for i in range(queued)])


if __name__ == "__main__":
    for name, seconds in figures():
        print(f"{name:<56}{seconds * 1e6:8.1f} µs")
