"""How sequences share steps, end, and give way when pages run out."""

import random

import pytest

from ferrule.protocol.messages import Finish, Load
from ferrule.protocol.request import Logprobs, Request
from tests.simulation.executor import answer
from tests.simulation.rig import Rig, make_plan


def shapes(rig):
    return [[(seq.rows, seq.sample) for seq in step.scheduled] for step in rig.steps]


@pytest.mark.parametrize("overlap", [True, False])
def test_chunks_mix_with_decoding_and_nothing_runs_past_the_last_token(overlap):
    rig = Rig(make_plan(max_prefill_tokens=8), overlap)
    rig.submit(Request([9, 9, 9], 4))
    rig.submit(Request(list(range(11)), 1))
    rig.run()

    assert shapes(rig) == [
        [(3, True), (5, False)],
        [(1, True), (6, True)],
        [(1, True)],
        [(1, True)],
    ]


def test_a_step_carries_only_changes():
    rig = Rig()
    rig.submit(Request(list(range(7)), 4))
    rig.run()

    assert [len(step.new_sequences) for step in rig.steps] == [1, 0, 0, 0]
    assert [step.scheduled[0].pages for step in rig.steps] == [[0, 1], [], [2], []]


def test_the_token_sampled_after_a_stop_token_is_dropped():
    tokens = answer(Request([1, 2], 9), 0)[0]
    rig = Rig()
    client = rig.clients[rig.submit(Request([1, 2], 9, stop_token_ids=frozenset(tokens[:1])))]
    rig.run()

    assert len(rig.steps) == 2
    assert (client.tokens, client.finish) == (tokens[:1], Finish("stop", tokens[0]))


def test_a_stop_token_in_the_last_place_counts_as_a_stop():
    tokens = answer(Request([1, 2], 1), 0)[0]
    rig = Rig()
    client = rig.clients[rig.submit(Request([1, 2], 1, stop_token_ids=frozenset(tokens)))]
    rig.run()

    assert client.finish.kind == "stop"


def test_an_aborted_sequence_keeps_its_pages_until_its_step_ends():
    rig = Rig(disable_radix_cache=True)
    sequence_id = rig.submit(Request(list(range(8)), 9))
    rig.turn()

    rig.abort(sequence_id)
    assert (rig.scheduler.load, rig.scheduler.idle) == (Load(used_pages=2, prefilled=7), False)
    rig.turn()
    assert (rig.scheduler.load, rig.scheduler.idle) == (Load(prefilled=7), True)


def test_an_abort_hits_its_target_alone_and_an_unknown_id_nobody():
    rig = Rig(make_plan(max_running_requests=1))
    for _ in range(3):
        rig.submit(Request([1], 5))
    rig.turn()

    rig.abort(1)
    rig.abort(77)
    rig.run()

    assert [len(client.tokens) for client in rig.clients] == [5, 0, 5]


def test_a_replay_computes_its_output_again_and_reports_only_what_is_new():
    rig = Rig()
    request = Request(list(range(10)), 8, logprobs=Logprobs(prompt_start=1))
    rig.submit(request, replayed=6)
    rig.run()

    assert shapes(rig) == [[(16, True)], [(1, True)]]
    assert rig.clients[0].tokens == answer(request, 0)[0]


def test_prompt_scores_are_chunked_to_fit_the_logit_rows():
    rig = Rig(make_plan(max_running_requests=4))
    rig.submit(Request(list(range(9)), 1, logprobs=Logprobs(prompt_start=1)))
    rig.run()

    assert shapes(rig) == [[(4, False)], [(4, False)], [(1, True)]]


@pytest.mark.parametrize("overlap", [True, False])
def test_preemption_picks_the_lowest_priority_and_then_the_latest(overlap):
    rig = Rig(make_plan(pages=24), overlap)
    for first, priority in enumerate([-1, 0, 0]):
        rig.submit(Request([first], 40, priority=priority))
    rig.run()
    assert [client.preemptions > 0 for client in rig.clients] == [True, False, False]

    for first in range(3):
        rig.submit(Request([first + 10], 40))
    rig.run()
    assert [client.preemptions > 0 for client in rig.clients[3:]] == [False, False, True]


@pytest.mark.parametrize("disable_radix_cache", [True, False])
def test_a_crowd_in_a_small_pool_recomputes_little(disable_radix_cache):
    rng = random.Random(0)
    plan = make_plan(pages=96, page_size=16, max_running_requests=32, max_prefill_tokens=512)
    rig = Rig(plan, disable_radix_cache=disable_radix_cache)
    for first in range(40):
        rig.submit(Request([first] * rng.randint(20, 200), rng.randint(20, 400)))
    rig.run()

    needed = sum(len(client.request.prompt) + len(client.tokens) - 1 for client in rig.clients)
    assert 0 < max(client.preemptions for client in rig.clients) <= 3
    assert sum(client.rows for client in rig.clients) < 1.35 * needed
