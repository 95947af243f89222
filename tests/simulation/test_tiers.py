"""The tiered cache changes no answer, whatever the disk does, and saves what it should."""

from collections import Counter

import pytest
from msgspec.structs import replace

from ferrule.planning.tiers import entry_widths
from ferrule.protocol.footprint import CHUNK_BYTES
from ferrule.protocol.plan import Elastic, Tiers, Transfers
from ferrule.protocol.request import CacheKey, Request
from ferrule.protocol.tiers import Stalled
from ferrule.scheduler.host_cache import HostCache
from ferrule.scheduler.managers import StateManager
from ferrule.scheduler.restores import Restores
from ferrule.scheduler.sequence import Sequence
from tests.simulation.rig import Rig, make_plan
from tests.simulation.test_elastic import Neighbours
from tests.simulation.traffic import random_rig, simulate

HARD_CASES = [
    "a used file is gone",
    "abort amid a lookup",
    "failed read",
    "failed write",
    "hit in files",
    "hit in host memory",
    "restore for an export",
    "restore of a checkpoint",
    "restore of a window",
    "stalled disk",
]
KINDS = {
    "full": {},
    "window": {"windows": (0, 6, 6)},
    "only windows": {"windows": (5, 9)},
    "recurrent": {"checkpoints": 6},
}
PROMPT = [n % 11 for n in range(41)]


def with_tiers(plan, buffers=200, step_buffers=8, files=True):
    parts = plan.transfers.state_parts if plan.transfers else 2 * bool(plan.states)
    widths = entry_widths(plan, layout := Transfers(0, 1, {}, parts))
    host = replace(layout, staging_buffers=max(buffers, 2 * max(widths)))
    return replace(plan, tiers=Tiers(host, widths, step_buffers, storage_bytes=int(files)))


def settle(rig):
    while not rig.scheduler.idle or rig.disk.busy or rig.scheduler.load.pending_offloads:
        rig.turn()


def simulate_tiers(seed):
    rigs = []

    def tiered_rig(rng):
        sizes = rng.choice([0, 8, 30, 200]), rng.choice([1, 3, 50]), rng.random() < 0.7
        elastic = Elastic(2, [CHUNK_BYTES // 2], 0) if seed % 4 == 0 else None
        rig = random_rig(rng, lambda plan: with_tiers(replace(plan, elastic=elastic), *sizes))
        rigs.append(rig)
        if rig.role and seed % 4:  # A decode server restores nothing for its imports.
            rig.role = "prefill"
        if elastic:
            rig.tend, rig.executor.committed = Neighbours(rng, rig).tend, set()
        rig.disk.rng, rig.disk.speed = rng, rng.choice([0.3, 0.8, 1])
        rig.disk.fault_rate = rng.choice([0, 0.02, 0.2])
        return rig

    seen = simulate(seed, tiered_rig)
    settle(rig := rigs[0])
    rig.flush()
    assert rig.scheduler.load.host_buffers == 0, f"seed {seed} lost a buffer"
    for number, client in enumerate(rig.clients):
        seen["hit in host memory"] += client.restored[0] > 0
        seen["hit in files"] += client.restored[1] > 0
        exports = rig.peer.exporting.get(number) is not None
        seen["restore for an export"] += exports and any(client.restored)
    for step in rig.steps:
        seen["restore of a checkpoint"] += bool(step.restores.states)
        windows = (rig.plan.caches[group].window for _, group, _ in step.restores.pages)
        seen["restore of a window"] += any(windows)
        for copies in (step.offloads, step.restores):
            most = rig.plan.tiers.step_buffers + max(rig.plan.tiers.widths)
            assert len(copies.pages) + len(copies.states) < most, "a step copies too much"
    return seen


def ask(rig, prompt=PROMPT, **fields):
    number = rig.submit(Request(prompt, 3, **fields))
    settle(rig)
    return rig.clients[number]


def restarted(rig):
    again = Rig(rig.plan)
    again.disk.files = rig.disk.files
    return again


@pytest.mark.parametrize("seeds", [80, pytest.param(500, marks=pytest.mark.full)])
def test_random_seeds_give_right_answers_and_meet_every_hard_case(seeds):
    seen = sum(map(simulate_tiers, range(seeds)), Counter())

    assert {case: seen[case] for case in HARD_CASES if not seen[case]} == {}


@pytest.mark.parametrize("kind", KINDS)
def test_an_evicted_prefix_comes_back_from_host_memory(kind):
    plan = make_plan(context_length=48, max_prefill_tokens=8, **KINDS[kind])
    rig = Rig(with_tiers(replace(plan, pages=plan.pages_to_run(48)), files=False))
    ask(rig)
    ask(rig, [11] * 44)

    again = ask(rig)

    assert (again.cached_tokens, again.rows) == (40, 3)
    assert again.restored[0] >= 36


@pytest.mark.parametrize("kind", KINDS)
def test_files_serve_a_new_worker_through_the_smallest_host_cache(kind):
    ask(rig := Rig(with_tiers(make_plan(context_length=48, **KINDS[kind]), buffers=0)))
    rig = restarted(rig)

    strangers = [ask(rig, cache_key=key) for key in (CacheKey("salt"), CacheKey(tenant="b"))]
    again = ask(rig)

    assert (again.cached_tokens, again.restored) == (40, (0, 40))
    assert [client.cached_tokens for client in strangers] == [0, 0]


def test_a_hit_ends_at_a_file_that_cannot_be_read_and_that_file_is_written_again():
    ask(rig := Rig(with_tiers(make_plan())))
    rig, names = restarted(rig), list(rig.disk.files)
    number = rig.submit(Request(PROMPT, 3))
    rig.disk.act()  # The lookup finds them all.
    del rig.disk.files[names[6]]

    settle(rig)

    assert rig.clients[number].cached_tokens == 24
    assert set(rig.disk.files) == set(names)


def test_a_stream_gets_a_token_in_every_step_while_another_sequence_waits_for_the_disk():
    ask(rig := Rig(with_tiers(make_plan(), step_buffers=2)))
    rig = restarted(rig)
    stream = rig.submit(Request([11], 40))
    waiting = rig.submit(Request(PROMPT, 3))
    rig.turn()
    rig.disk.act = lambda: None
    for _ in range(10):
        rig.turn()
    assert rig.clients[waiting].rows == 0

    rig.scheduler.hear(Stalled())
    rig.run()

    assert rig.clients[stream].turns == list(range(1, 41))
    assert rig.clients[waiting].cached_tokens == 0


def ignore_a_failed_read(read):
    return lambda restores, ok: read(restores, True)


def name_pages_by_their_first_token(page_content):
    return lambda sequence, index, size: page_content(sequence, index, size)[:4]


def keep_a_buffer(release):
    return lambda host, entry: None if entry.reading else release(host, entry)


def start_from_zeros(finish_restore):
    def planted(states, sequence):
        finish_restore(states, sequence)
        states._release_initial(sequence, release_transfer=False)

    return planted


@pytest.mark.parametrize(
    ("owner", "name", "plant"),
    [
        (Restores, "read", ignore_a_failed_read),
        (HostCache, "release", keep_a_buffer),
        (StateManager, "finish_restore", start_from_zeros),
        (Sequence, "page_content", name_pages_by_their_first_token),
    ],
)
def test_a_planted_bug_is_caught(monkeypatch, owner, name, plant):
    monkeypatch.setattr(owner, name, plant(getattr(owner, name)))

    with pytest.raises(AssertionError, match=r"wrong|lost a buffer|two contents|never written"):
        list(map(simulate_tiers, range(200)))
