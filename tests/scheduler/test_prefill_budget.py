"""Prefill is sized so that streams stay smooth."""

import pytest

from ferrule.protocol.request import Request
from ferrule.scheduler.prefill_budget import PrefillBudget, work_of
from tests.simulation.rig import Rig, make_plan

PLAN = make_plan(pages=2048, page_size=16, max_prefill_tokens=2048)


def budget_at(rows_a_second):
    budget = PrefillBudget(PLAN)
    for _ in range(5):
        budget.record(rows_a_second, 0, seconds=1.0)
    return budget


def test_with_nobody_decoding_prefill_takes_its_whole_budget():
    assert budget_at(100).rows(decoders=0, position=0, backlog=9000) == 2048


@pytest.mark.parametrize(
    ("budget", "rows"),
    [
        (PrefillBudget(PLAN), 64),
        (budget_at(100), 64),
        (budget_at(10**6), 2048),
        (PrefillBudget(make_plan(9, 4, 2, 16)), 16),
    ],
    ids=["unmeasured", "slow", "fast", "a small plan"],
)
def test_a_chunk_has_64_rows_or_more_and_stays_within_the_plan(budget, rows):
    assert budget.rows(decoders=1, position=0, backlog=9000) == rows


def test_a_stopped_process_and_tiny_prefills_do_not_shrink_the_chunks():
    budget = budget_at(2000)
    before = budget.rows(1, 0, 9000)

    for _ in range(2):
        budget.record(500, 1, seconds=600.0)
    for _ in range(10):
        budget.record(3, 1, seconds=0.03)

    assert budget.rows(1, 0, 9000) == before
    assert work_of(before, 0) == pytest.approx(500, abs=3)


def test_a_few_leftover_tokens_join_the_last_chunk():
    assert [PrefillBudget(PLAN).rows(1, 0, backlog) for backlog in (70, 100)] == [70, 64]


@pytest.mark.parametrize("doubling_position", [1500, 4000, 30000])
@pytest.mark.parametrize("overlap", [True, False])
def test_steps_take_a_quarter_second_as_a_long_prompt_gets_dearer(doubling_position, overlap):
    rig = Rig(PLAN, overlap)
    times, position = [], 0

    def seconds(step):
        nonlocal position
        rows = sum(seq.rows for seq in step.scheduled if seq.sequence_id == 1)
        times.append(0.02 + rows * (1 + (position + rows / 2) / doubling_position) / 2000)
        position += rows
        return times[-1]

    rig.submit(Request([5], 200))
    rig.turn()
    rig.seconds = seconds
    long = rig.clients[rig.submit(Request(list(range(6000)), 1))]
    while not long.finish:
        rig.turn()

    assert max(times) < 0.33
    assert min(times[6:-1]) > 0.19
    assert set(long.turns) <= set(rig.clients[0].turns)
