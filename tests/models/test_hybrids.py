"""Recurrent state changes no bit, whatever else is on. These run for every hybrid family."""

import json
import mmap
from functools import cache, partial

import numpy as np
import pytest
from msgspec.structs import replace

from ferrule.protocol.messages import Flush
from ferrule.protocol.request import Logprobs, Request, Sampling
from ferrule.protocol.step import Resize
from ferrule.utils.errors import StartError
from tests.backends.torch.traffic import assert_alike
from tests.support import driver as real
from tests.support.families import FAMILIES, each_family
from tests.support.judge import TOKENS
from tests.support.random_drafts import write_draft
from tests.support.transfers import disaggregated

HYBRIDS = [name for name, small in FAMILIES.items() if small.hybrid]
# These hold every kind of recurrence. The others differ from them in layers that have no state.
QUICK = "lfm2", "lfm2_conv_only", "lfm2_moe", "qwen3_5", "granite_4", "deepseek_v4"
every_hybrid = pytest.mark.parametrize("name", each_family(*QUICK, among=HYBRIDS))
Driver = partial(real.Driver, cpu_threads=1)
TORCH = {"executor": "torch", "dtype": "float32"}
TREE = {"speculative_num_steps": 4, "speculative_eagle_topk": 3, "speculative_num_draft_tokens": 24}
NGRAMS = TREE | {"speculative_algorithm": "NGRAM"}
FEW_TOKENS = (5, 6, 7)  # so that drafts are often right and often wrong


def request(prompt, new_tokens=60, seed=1):
    sampling = Sampling(logit_bias=dict.fromkeys(FEW_TOKENS, 40.0), temperature=4.0, seed=seed)
    return Request(prompt, new_tokens, sampling, logprobs=Logprobs(top=2))


# Their last tokens lie after, at and before a page's edge, and one is the first token too.
REQUESTS = [request(TOKENS[n : 2 * n], seed=n) for n in (33, 48, 31, 1)]


@pytest.fixture(scope="module")
def plain(saved):
    @cache
    def answers(name, **options):
        with Driver(saved(name), disable_radix_cache=True, **options) as driver:
            return [driver.run(each)[0] for each in REQUESTS]

    return answers


def cold(folder, each, **options):
    with Driver(folder, **options) as driver:
        return driver.run(each)[0]


@every_hybrid
@pytest.mark.parametrize("options", [{}, NGRAMS], ids=["plain", "speculated"])
def test_a_second_turn_reuses_the_first_turn_and_its_answer(saved, name, options):
    with Driver(saved(name), **options) as driver:
        for seed in range(6):  # An edge falls on a run's own row, or on any accepted node.
            prompt = TOKENS[seed : 40 + 2 * seed]
            (first,) = driver.run(request(prompt, seed=seed))
            turn = request(prompt + first.tokens + TOKENS[:2], 8)
            (second,) = driver.run(turn)
            driver.scheduler.handle(Flush())
            (flushed,) = driver.run(turn)

            assert second.cached_tokens == (len(prompt) + 59) // 16 * 16
            assert flushed.cached_tokens == 0
            assert second == flushed
            assert bool(first.accepted) == bool(options)


def test_a_turn_that_drops_the_end_of_the_last_prompt_still_hits(saved):
    turn = request(TOKENS[:63] + TOKENS[:20], 4)
    with Driver(saved("lfm2")) as driver:
        driver.run(request(TOKENS[:66], 4))
        (answer,) = driver.run(turn)

    assert answer.cached_tokens == 48
    assert answer == cold(saved("lfm2"), turn)


@every_hybrid
@pytest.mark.parametrize(
    "options",
    [
        {"chunked_prefill_size": 7, "cpu_threads": 2},
        {"max_mamba_cache_size": 3},
        NGRAMS | {"max_mamba_cache_size": 7},
        NGRAMS | {"disable_radix_cache": True},
        {"speculative_algorithm": "AUTO"},
    ],
    ids=["chunks", "one at a time", "few checkpoints", "no cache", "the default drafts"],
)
def test_in_a_crowd_and_again(saved, plain, name, options):
    with Driver(saved(name), **options) as driver:
        assert driver.run(*REQUESTS) == driver.run(*REQUESTS) == plain(name)


@every_hybrid
@pytest.mark.parametrize("options", [{}, NGRAMS], ids=["plain", "speculated"])
def test_preempted(saved, plain, name, options):
    requests, tokens, expected = REQUESTS, 208, plain(name)
    if name == "deepseek_v4":  # Its windows give pages back, so only long answers outgrow a pool.
        requests, tokens = [request(TOKENS[n : 2 * n], 140, seed=n) for n in range(1, 9)], 160
        expected = [cold(saved(name), each) for each in requests]
    with Driver(saved(name), max_total_tokens=tokens, **options) as driver:
        answers = driver.run(*requests)

    assert answers == expected
    assert any(answer.preemptions for answer in answers)


@every_hybrid
def test_a_new_worker_carries_on_from_the_tokens(saved, plain, name):
    expected = plain(name)[0]
    with Driver(saved(name)) as driver:
        (rest,) = driver.run(REQUESTS[0], output=expected.tokens[:21])

    assert (rest.tokens, rest.scores) == (expected.tokens[21:], expected.scores[21:])


@every_hybrid
@pytest.mark.parametrize("algorithm", ["EAGLE", "STANDALONE"])
def test_with_a_draft_model(saved, plain, tmp_path, name, algorithm):
    own = algorithm == "EAGLE"
    draft = write_draft(tmp_path / "draft", saved(name), algorithm) if own else saved("qwen3")
    (tmp_path / "map.json").write_text(json.dumps(FEW_TOKENS))
    options = TREE | {"speculative_algorithm": algorithm, "speculative_eagle_topk": 2}
    options |= {"speculative_draft_model_path": str(draft)}
    with Driver(saved(name), speculative_token_map=str(tmp_path / "map.json"), **options) as driver:
        first, second = driver.run(*REQUESTS), driver.run(*REQUESTS)

    assert first == second == plain(name)
    assert all(answer.accepted > 10 for answer in first + second)
    assert second[1].cached_tokens == 32


def test_a_hybrid_is_refused_as_a_draft(saved):
    draft = {"speculative_draft_model_path": str(saved("lfm2"))}
    with pytest.raises(StartError, match="recurrent layers, and so cannot draft as STANDALONE"):
        Driver(saved("qwen3"), speculative_algorithm="STANDALONE", **draft)


@every_hybrid
def test_disaggregated(saved, plain, name):
    with (
        Driver(saved(name), disaggregation_mode="prefill", chunked_prefill_size=24) as prefill,
        Driver(saved(name), disaggregation_mode="decode", **NGRAMS) as decode,
    ):
        answers = [disaggregated(prefill, decode, each) for each in 2 * REQUESTS]

    assert answers == 2 * plain(name)
    assert decode.scheduler.load.prefilled == 0


@pytest.mark.parametrize("name", each_family("lfm2", among=HYBRIDS))
def test_disaggregated_between_layouts(saved, plain, name):
    groups = {"tp_size": 2, "attn_dp_size": 2}
    with (
        Driver(saved(name), disaggregation_mode="prefill", tp_size=2) as two,
        Driver(saved(name), disaggregation_mode="decode", **groups) as by_group,
    ):
        answers = [disaggregated(two, by_group, each) for each in REQUESTS]

    assert_first_scores_alike(answers, plain(name))


@pytest.mark.full
@every_hybrid
@pytest.mark.parametrize("executor_options", [{}, TORCH], ids=["native", "torch"])
def test_disaggregated_to_more_ranks(saved, plain, name, executor_options):
    start = partial(Driver, saved(name), **executor_options)
    with (
        start(disaggregation_mode="prefill") as one,
        start(disaggregation_mode="decode", tp_size=4) as four,
    ):
        answers = [disaggregated(one, four, replace(each, max_new_tokens=2)) for each in REQUESTS]

    assert_first_scores_alike(answers, plain(name, **executor_options))


def assert_first_scores_alike(answers, expected):
    """Ranks add in another order. The first token is the one that a misplaced state moves most."""
    got, wanted = ([[p for _, p in a.scores[0].top] for a in each] for each in (answers, expected))
    np.testing.assert_allclose(got, wanted, rtol=0, atol=0.05)


@pytest.mark.parametrize("name", each_family("lfm2", among=HYBRIDS))
def test_two_ranks_speculate_and_cache_to_the_bit(saved, plain, name):
    with Driver(saved(name), tp_size=2, chunked_prefill_size=24, **NGRAMS) as driver:
        first, second = driver.run(*REQUESTS), driver.run(*REQUESTS)

    assert first == second == plain(name, tp_size=2)
    assert first[0].accepted
    assert second[0].cached_tokens == 32


@pytest.mark.full
@every_hybrid
def test_attention_groups_speculate_and_cache_to_the_bit(saved, plain, name):
    groups = {"tp_size": 2, "attn_dp_size": 2}
    with Driver(saved(name), chunked_prefill_size=24, **groups, **NGRAMS) as driver:
        first, second = driver.run(*REQUESTS), driver.run(*REQUESTS)

    assert first == second == plain(name, **groups)
    assert first[1].accepted
    assert second[1].cached_tokens == 32


@pytest.mark.parametrize("name", each_family("lfm2", among=HYBRIDS))
def test_on_torch_speculated_cached_and_disaggregated(saved, plain, name):
    expected, start = plain(name, **TORCH), partial(Driver, saved(name), **TORCH)
    turn = request([*REQUESTS[0].prompt, *expected[0].tokens[:49]], 4)
    with (
        start(disaggregation_mode="prefill", chunked_prefill_size=24) as prefill,
        start(disaggregation_mode="decode", **NGRAMS) as decode,
    ):
        answers = [disaggregated(prefill, decode, REQUESTS[0]), *decode.run(*REQUESTS[1:])]
        (second,) = decode.run(turn)

    assert_alike(answers, expected)
    assert_alike(second, cold(saved(name), turn, **TORCH))
    assert all(answer.accepted for answer in answers)
    assert second.cached_tokens == 80


@every_hybrid
def test_a_state_that_is_not_finite_ends_its_request_and_is_not_cached(saved, plain, name):
    """In the last layer, and in a chunk with no logits: no later row may have to find it."""
    with Driver(saved(name), chunked_prefill_size=16) as driver:
        backend = driver.executor.target
        forward, live = backend.forward, backend.states.layer(backend.program.recurrences[-1])

        def poison_the_second_chunk(step):
            if step is (driver.steps[1:2] or [None])[0]:
                live[step.scheduled[0].req_index] = np.nan
            forward(step)

        backend.forward = poison_the_second_chunk
        (failed,), (again,) = driver.run(REQUESTS[1]), driver.run(REQUESTS[1])

    assert (failed.finish.kind, failed.tokens) == ("error", [])
    assert again == plain(name)[1]
    assert again.cached_tokens == 16


def test_at_rest_only_cached_checkpoints_keep_their_memory(saved):
    def rest():
        free = driver.scheduler.groups[0].pool.states.free.returned
        driver.executor.control(Resize(0, rest=True, free_checkpoints=list(free))).result()
        return np.count_nonzero(driver.executor.target.states.space.memory)

    prompt = TOKENS[:37]  # The last step's accepted nodes are still to be replayed at rest.
    with Driver(saved("lfm2"), max_mamba_cache_size=90, **NGRAMS) as driver:
        first, *_ = driver.run(request(prompt), *(request(TOKENS[n:99]) for n in range(1, 20)))
        cached_bytes, turn = rest(), request(prompt + first.tokens, 4)
        (second,) = driver.run(turn)
        driver.scheduler.handle(Flush())
        flushed_bytes = rest()

    assert second.cached_tokens == 96
    assert second == cold(saved("lfm2"), turn)
    assert flushed_bytes < cached_bytes
    assert flushed_bytes <= mmap.PAGESIZE
