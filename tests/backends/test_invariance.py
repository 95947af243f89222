"""Same request, same answer: on the CPU no load and no setting changes a bit of the output."""

import random

import pytest

from ferrule.protocol.request import Logprobs, Request, Sampling
from ferrule.scheduler.pages import PagePool
from tests.support.driver import Driver
from tests.support.families import write_family


def make_request(seed, prompt_length, new_tokens=6, vocab=300):
    rng = random.Random(seed)
    sampling = Sampling(
        temperature=rng.choice([0, 0.8]), top_p=0.95, frequency_penalty=0.3, seed=seed
    )
    prompt = [rng.randrange(3, vocab) for _ in range(prompt_length)]
    return Request(prompt, new_tokens, sampling, logprobs=Logprobs(top=3))


REQUEST = make_request(seed=5, prompt_length=270, new_tokens=56)


# The real SmolLM2 or a small random model of a family, and the settings to serve it with.
MODELS = {
    "smollm": ("smollm", {}),
    "latent attention and grouped experts": ("deepseek_v3", {}),
    "sliding window and experts": ("qwen3_moe", {}),
    "local and global layers, fp8 cache": ("gemma3", {"kv_cache_dtype": "fp8_e4m3"}),
    "latent, all fp8": ("deepseek_v3", {"quantization": "fp8", "kv_cache_dtype": "fp8_e4m3"}),
    "experts in mxfp4": ("granite_moe", {"quantization": "mxfp4"}),
}


@pytest.fixture(scope="module", params=MODELS)
def model(request, tmp_path_factory):
    """A folder, and the settings to serve it with."""
    name, options = MODELS[request.param]
    if name == "smollm":
        return request.getfixturevalue(name), options
    return write_family(tmp_path_factory.mktemp(name), name), options


@pytest.fixture(scope="module")
def driver(model):
    def start(**options):
        return Driver(model[0], **model[1] | options)

    return start


@pytest.fixture(scope="module")
def alone(driver):
    with driver(chunked_prefill_size=2048, cpu_threads=2) as d:
        (answer,) = d.run(REQUEST)
    assert REQUEST.sampling.temperature > 0
    assert len(answer.tokens) == len(answer.scores) == 56
    assert len(set(answer.tokens)) > 5
    return answer


def test_among_31_others(driver, alone):
    others = [make_request(100 + i, 1 + i, new_tokens=8) for i in range(31)]
    with driver() as d:
        answers = d.run(*others[:15], REQUEST, *others[15:])

    assert max(len(step.scheduled) for step in d.steps) == 32
    assert answers[15] == alone


def test_with_a_cache_hit(driver, alone):
    with driver() as d:
        d.run(Request([*REQUEST.prompt[:200], 7, 7], 1))
        (answer,) = d.run(REQUEST)

    assert answer.cached_tokens == 192
    assert answer == alone


def test_in_chunks_of_16(driver, alone):
    with driver(chunked_prefill_size=16) as d:
        assert d.run(REQUEST) == [alone]

    assert max(seq.rows for step in d.steps for seq in step.scheduled) == 16


def test_after_a_preemption(driver, alone, monkeypatch):
    # A window needs so few pages that the usual headroom would rule pre-emption out.
    monkeypatch.setattr(PagePool, "headroom", lambda *_: 0)
    with driver(max_total_tokens=400, disable_radix_cache=True, chunked_prefill_size=64) as d:
        others = [make_request(1, 30, new_tokens=70)]
        if any(group.window for group in d.executor.plan.caches):
            others = [make_request(seed, 2, new_tokens=90) for seed in range(8)]
        *_, answer = d.run(*others, REQUEST)

    assert answer.preemptions > 0
    assert answer == alone


@pytest.mark.parametrize("threads", [1, 7, 64])
def test_on_any_number_of_threads(driver, alone, threads):
    with driver(cpu_threads=threads) as d:
        assert d.run(REQUEST) == [alone]
