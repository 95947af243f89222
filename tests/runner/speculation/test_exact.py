"""Whatever drafts, and whatever else is on, the output is that of plain decoding, to the bit."""

import random
from functools import cache, partial

import numpy as np
import pytest
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from ferrule.protocol.request import Logprobs, Request, Sampling
from ferrule.runner.speculation.tree_policy import TreePolicy
from tests.support import driver as real
from tests.support.drafts import KINDS, VOCAB
from tests.support.families import write_family

Driver = partial(real.Driver, cpu_threads=1)  # A second thread only slows so small a model.
WIDE = {"speculative_num_steps": 5, "speculative_eagle_topk": 8, "speculative_num_draft_tokens": 64}
TREES = {"wide": WIDE, "chain": {"speculative_num_steps": 3}}
SAMPLINGS = [
    Sampling(),
    Sampling(temperature=1.0, seed=1),
    Sampling(temperature=0.7, top_p=0.9, top_k=12, min_p=0.02, seed=2),
    Sampling(1.3, 0.2, 0.3, {5: 2.0, 6: -100.0}),
    Sampling(frequency_penalty=0.1, temperature=2.0, seed=3),
]


def make_request(index, prompt_length, new_tokens=40):
    prompt = random.Random(index).choices(range(VOCAB), k=prompt_length)
    return Request(prompt, new_tokens, SAMPLINGS[index % 5], logprobs=Logprobs(top=3))


# One crosses a block of attention, and one ends with the context.
REQUESTS = [make_request(i, n) for i, n in enumerate([1, 30, 240, 472, 64])]
REQUESTS += [
    replace(make_request(6, 50, 200), stop_token_ids=frozenset([3, 4]), min_new_tokens=20),
    replace(make_request(7, 40, 9), logprobs=Logprobs(2, (7, 9), prompt_start=1)),
]


@pytest.fixture(scope="module", params=KINDS)
def pair(request, pairs):
    return pairs(request.param)


@cache
def plain(folder, **options):
    with Driver(folder, **options) as driver:
        return driver.run(*REQUESTS)


def accepted(answers):
    return sum(answer.accepted for answer in answers)


@pytest.mark.parametrize("tree", TREES)
def test_one_at_a_time(pair, tree):
    with Driver(pair.folder, **pair.options, **TREES[tree]) as driver:
        answers = [driver.run(request)[0] for request in REQUESTS]

    assert answers == plain(pair.folder)
    assert answers[5].finish.kind == "stop"
    assert accepted(answers) > 10
    if tree == "wide":
        assert all(answer.accepted for answer in answers[1:5])
        # N-grams offer only what followed their longest matches, which does not fill the tree.
        largest = 38 if pair.options["speculative_algorithm"] == "NGRAM" else 63
        assert max(answer.most_drafted for answer in answers) == largest


def test_together_in_small_chunks_and_again_from_the_cache(pair):
    with Driver(
        pair.folder, **pair.options, **WIDE, chunked_prefill_size=16, cpu_threads=2
    ) as driver:
        first, second = driver.run(*REQUESTS), driver.run(*REQUESTS)

    assert first == second == plain(pair.folder)
    assert second[2].cached_tokens == 224
    assert min(accepted(first), accepted(second)) > 10


def test_with_the_tree_left_to_the_engine(pair, monkeypatch):
    monkeypatch.setattr(TreePolicy, "_rate", lambda *_: 1e-3)  # Drafting always pays.
    with Driver(pair.folder, **pair.options) as driver:
        answers = [*driver.run(*REQUESTS[:2]), *driver.run(*REQUESTS[2:])]

    assert answers == plain(pair.folder)
    assert accepted(answers) > 10


def test_after_preemptions(pair):
    requests = [make_request(i, 20, 150) for i in range(4)]
    with Driver(pair.folder) as driver:
        expected = driver.run(*requests)
    with Driver(pair.folder, **pair.options, **WIDE, max_total_tokens=320) as driver:
        answers = driver.run(*requests)

    assert answers == expected
    assert any(answer.preemptions for answer in answers)
    assert accepted(answers) > 50


def test_with_quantized_weights_and_cache(pair):
    options = {"quantization": "int4", "kv_cache_dtype": "fp8_e4m3"}
    with Driver(pair.folder, **pair.options, **WIDE, **options) as driver:
        answers = driver.run(*REQUESTS)

    assert answers == plain(pair.folder, **options)
    assert accepted(answers) > 10


def test_a_replay_goes_on_alike(pair):
    expected = plain(pair.folder)[1]
    with Driver(pair.folder, **pair.options, **WIDE) as driver:
        (answer,) = driver.run(REQUESTS[1], output=expected.tokens[:11])

    assert (answer.tokens, answer.scores) == (expected.tokens[11:], expected.scores[11:])
    assert answer.accepted


class NoRepeats:
    """A grammar: no token is one of the last eight."""

    def __init__(self, tokens=()):
        self.tokens = list(tokens)

    def mask_after(self, accepted):
        return NoRepeats([*self.tokens, *accepted]).mask()

    def advance(self, token_ids):
        self.tokens += token_ids

    def mask(self):
        return np.array([~sum({1 << token for token in self.tokens[-8:]}) % 2**32]).astype(np.int32)


def test_under_a_grammar(pair):
    with Driver(pair.folder) as driver:
        expected = driver.run(*REQUESTS, grammar=NoRepeats)
    with Driver(pair.folder, **pair.options, **WIDE) as driver:
        answers = driver.run(*REQUESTS, grammar=NoRepeats)

    assert answers == expected != plain(pair.folder)
    assert accepted(answers) > 15


@pytest.mark.parametrize("family", ["gemma3", "qwen3_moe", "mistral"])
def test_under_a_sliding_window(tmp_path, family):
    folder = write_family(tmp_path, family, vocab_size=VOCAB)
    options = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": str(folder)}
    with Driver(folder, **options, **WIDE, speculative_draft_model_quantization="int4") as driver:
        answers = driver.run(*REQUESTS)

    assert answers == plain(folder)
    assert accepted(answers) > 100


@pytest.mark.parametrize("tree", TREES)
def test_a_draft_token_that_is_not_finite_is_harmless_unless_accepted(pairs, tmp_path, tree):
    pair = pairs("standalone")
    tensors = load_file(pair.folder / "model.safetensors")
    tensors["model.embed_tokens.weight"][9] = float("nan")
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_bytes((pair.folder / "config.json").read_bytes())
    requests = [
        Request([1, 2], 80, Sampling(logit_bias={9: bias}, temperature=1.0)) for bias in (-100, 0)
    ]
    with Driver(tmp_path) as driver:
        expected = driver.run(*requests)
    with Driver(tmp_path, **pair.options, **TREES[tree]) as driver:
        answers = driver.run(*requests)

    assert [answer.finish.kind for answer in expected] == ["length", "error"]
    assert answers == expected


def test_the_torch_executor_gives_the_same_tokens(pair):
    """In float32, where the batch moves no logit enough to change a token."""
    options = {"executor": "torch", "dtype": "float32"}
    requests = [REQUESTS[0], REQUESTS[1], REQUESTS[4], REQUESTS[6]]
    with Driver(pair.folder, **options) as driver:
        expected = driver.run(*requests)
    with Driver(pair.folder, **options, **pair.options, **WIDE) as driver:
        answers = driver.run(*requests)

    assert [answer.tokens for answer in answers] == [answer.tokens for answer in expected]
    assert accepted(answers) > 8
