"""What the prefix cache shares, keeps and forgets."""

import pytest

from ferrule.protocol.request import CacheKey, Logprobs, Request
from tests.simulation.rig import Rig, make_plan


def tokens(first, length):
    return list(range(first, first + length))


def serve(rig, prompt, max_new_tokens=1, **options):
    sequence_id = rig.submit(Request(prompt, max_new_tokens, **options))
    rig.run()
    return rig.clients[sequence_id]


@pytest.mark.parametrize(("length", "cached"), [(4, 0), (5, 4), (16, 12), (17, 16), (19, 16)])
def test_a_hit_covers_full_pages_and_never_the_last_token(length, cached):
    rig = Rig()
    serve(rig, tokens(0, length))

    again = serve(rig, tokens(0, length))

    assert (again.cached_tokens, again.rows) == (cached, length - cached)


def test_the_next_turn_of_a_chat_finds_the_last_answer():
    rig = Rig()
    first = serve(rig, tokens(0, 6), 11)

    assert serve(rig, tokens(0, 6) + first.tokens + [1, 2]).cached_tokens == 16


def test_pages_are_shared_while_their_sequence_still_runs():
    rig = Rig()
    first = rig.submit(Request(tokens(0, 17), 100))
    rig.turn()
    rig.turn()

    second = rig.submit(Request(tokens(0, 17), 1))
    rig.turn()
    rig.turn()

    assert rig.live == {first}
    assert rig.clients[second].cached_tokens == 16


def test_only_equal_salts_share():
    rig = Rig()

    hits = [
        serve(rig, tokens(0, 9), cache_key=CacheKey(salt)).cached_tokens
        for salt in ("a", "b", "", "a")
    ]

    assert hits == [0, 0, 0, 8]


def test_a_disabled_cache_keeps_nothing_and_makes_nobody_wait():
    rig = Rig(disable_radix_cache=True)
    for _ in range(3):
        rig.submit(Request(tokens(0, 17), 1))
    rig.run()

    assert [client.turns for client in rig.clients] == [[1]] * 3
    assert rig.scheduler.load.cached_pages == 0


def test_eviction_takes_the_end_of_the_least_recently_used_prompt():
    rig = Rig(make_plan(pages=9))
    used_again, forgotten = tokens(0, 17), tokens(100, 17)
    for prompt in (used_again, forgotten, used_again, tokens(200, 9)):
        serve(rig, prompt)

    assert serve(rig, used_again).cached_tokens == 16
    assert serve(rig, forgotten).cached_tokens == 8


def test_the_lowest_free_pages_are_used_first():
    rig = Rig(disable_radix_cache=True)
    serve(rig, tokens(0, 20))
    serve(rig, tokens(0, 24))

    assert [step.scheduled[0].pages for step in rig.steps] == [tokens(0, 5), tokens(0, 6)]


def test_a_flush_forgets_all_but_the_pages_in_use():
    rig = Rig()
    serve(rig, tokens(0, 17))
    rig.submit(Request(tokens(100, 17), 20))
    rig.turn()
    rig.turn()

    rig.flush()
    rig.run()

    assert serve(rig, tokens(0, 17)).cached_tokens == 0
    assert serve(rig, tokens(100, 17)).cached_tokens == 16


def test_a_flush_forgets_an_ended_sequence_whose_last_run_is_in_flight():
    rig = Rig()
    first = rig.submit(Request(tokens(0, 17), 20))
    rig.turn()
    rig.turn()
    rig.abort(first)
    assert rig.in_flight(first)

    rig.flush()

    assert serve(rig, tokens(0, 17)).cached_tokens == 0


@pytest.mark.parametrize("policy", ["lpm", "fcfs"])
@pytest.mark.parametrize("overlap", [True, False])
def test_requests_that_arrive_together_compute_a_shared_prefix_once(policy, overlap):
    rig = Rig(make_plan(pages=256, max_running_requests=16), overlap, schedule_policy=policy)
    for index in range(16):
        rig.submit(Request(tokens(0, 200) + tokens(1000 * index, 3), 1))
    rig.run()

    assert sum(client.rows for client in rig.clients) == 200 + 16 * 3


def test_those_who_wait_for_a_prefix_do_not_hold_up_others():
    rig = Rig()
    for prompt in (tokens(0, 20), tokens(0, 20), tokens(100, 20)):
        rig.submit(Request(prompt, 1))
    rig.run()

    assert [client.turns for client in rig.clients] == [[1], [3], [1]]


def test_another_takes_over_a_shared_prefix_when_its_first_sequence_is_aborted():
    rig = Rig(make_plan(max_prefill_tokens=16))
    first, second = (rig.submit(Request(tokens(0, 100), 1)) for _ in range(2))
    for _ in range(3):
        rig.turn()

    rig.abort(first)
    rig.run()

    assert rig.clients[second].cached_tokens == 32


@pytest.mark.parametrize(("start", "cached"), [(1, 0), (8, 4), (9, 8), (20, 16), (21, 20)])
def test_a_hit_stops_short_of_the_rows_that_score_the_prompt(start, cached):
    rig = Rig()
    serve(rig, tokens(0, 21))

    scored = serve(rig, tokens(0, 21), logprobs=Logprobs(prompt_start=start))

    assert (scored.cached_tokens, len(scored.prompt_scores)) == (cached, 21 - start)


def test_scoring_a_cached_prompt_that_fills_the_pool_needs_no_second_copy():
    rig = Rig(make_plan(pages=8))
    serve(rig, tokens(0, 24))

    scored = serve(rig, tokens(0, 24), 8, logprobs=Logprobs(prompt_start=1))

    assert (len(scored.tokens), scored.preemptions) == (8, 0)


def test_a_request_for_no_tokens_caches_its_prompt():
    rig = Rig()

    warm_up = serve(rig, tokens(0, 16), 0)

    assert (warm_up.tokens, warm_up.finish.kind) == ([], "length")
    assert serve(rig, tokens(0, 17)).cached_tokens == 16


def test_a_faulty_run_and_the_run_after_it_cache_nothing():
    rig = Rig(make_plan(max_prefill_tokens=8))
    faults = iter([False, True, False])
    rig.executor.fails = lambda seq: next(faults, False)

    failed = serve(rig, tokens(0, 40))

    assert (failed.finish.kind, failed.rows) == ("error", 24)
    assert serve(rig, tokens(0, 40)).cached_tokens == 8
