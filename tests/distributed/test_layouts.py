"""Every layout, as real processes, gives one rank's logprobs; and on a CPU the same bits always."""

import random
from functools import cache

import numpy as np
import pytest

from ferrule.protocol.request import Logprobs, Request, Sampling
from tests.support.driver import Driver
from tests.support.families import FAMILIES, write_clearly_routed, write_family
from tests.support.formats import write_quantized
from tests.support.layouts import LAYOUTS, MODELS
from tests.support.oracle import random_tokens

TOKENS = random_tokens(90)
# In CI, each layout and each model runs at least once. The full set has every combination.
QUICK = {
    ("native", "dense", "bf16"): ["tp3", "dp2 of 2, overlap"],
    ("native", "dense", "fp8"): ["tp8"],
    ("native", "moe", "bf16"): ["ep2 of 2", "dp3"],
    ("native", "moe", "fp8"): ["tp2", "normal"],
    ("native", "mla", "bf16"): ["dp2 of 2, ep4", "auto, groups of 2, overlap"],
    ("native", "mla", "fp8"): ["tp4", "low latency"],
    ("torch", "dense", "bf16"): ["tp3"],
    ("torch", "moe", "bf16"): ["dp2 of 2, ep4"],
    ("torch", "mla", "fp8"): ["auto, groups of 2, overlap"],
}
CASES = [
    pytest.param(executor, model, form, name, marks=[pytest.mark.full] * (not quick))
    for executor in ("native", "torch")
    for model in MODELS
    for form in ("bf16", "fp8")
    for name, options in LAYOUTS.items()
    if model != "dense" or not {"ep_size", "moe_a2a_backend"} & set(options)
    for quick in [name in QUICK.get((executor, model, form), ())]
]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    @cache
    def write(model, form, **changes):
        root, (family, sizes) = tmp_path_factory.mktemp(model), MODELS[model]
        if form == "bf16":
            return write_family(root, family, **sizes | changes)
        model_type, config = FAMILIES[family].model_type, FAMILIES[family].config
        return write_quantized(root, "fp8-block", model_type, **config | sizes | changes)[0]

    return write


@pytest.fixture(scope="module")
def clearly_routed(tmp_path_factory):
    (family, sizes), two_of_four = MODELS["moe"], {"num_local_experts": 4, "num_experts_per_tok": 2}
    return write_clearly_routed(tmp_path_factory.mktemp("routed"), family, **sizes, **two_of_four)


@cache
def one_rank(folder, **options):
    with Driver(folder, **options) as driver:
        return driver.score(TOKENS)[0]


def requests(count):
    rng = random.Random(0)
    prompts = [rng.choices(range(301), k=rng.choice([1, 7, 40, 90])) for _ in range(count)]
    samplings = [Sampling(temperature=seed % 2, seed=seed) for seed in range(count)]
    pairs = zip(prompts, samplings, strict=True)
    return [Request(p, rng.randint(2, 9), s, logprobs=Logprobs(top=2)) for p, s in pairs]


@pytest.mark.parametrize(("executor", "model", "form", "layout"), CASES)
def test_a_layout_matches_one_rank_and_no_load_changes_its_answers(
    written, executor, model, form, layout
):
    folder, batch = written(model, form), requests(11)
    # In bf16, rounding flips a router's choice now and then, and that hides small errors.
    options = {"executor": executor, "dtype": "float32" if executor == "torch" else "auto"}
    limits = {"chunked_prefill_size": 100, "disable_radix_cache": True}

    with Driver(folder, **options, **limits, **LAYOUTS[layout]) as driver:
        errors = np.abs(driver.score(TOKENS)[0] - one_rank(folder, **options))
        together = driver.run(*batch)
        alone = [driver.run(request)[0] for request in batch[:5]]

    assert errors.mean() < (1e-4 if executor == "torch" else 0.01)
    assert [answer.finish.kind for answer in together] == ["length"] * len(batch)
    if executor == "native":
        assert alone == together[:5]
    else:
        assert [answer.tokens for answer in alone] == [answer.tokens for answer in together[:5]]


@pytest.mark.full
@pytest.mark.parametrize("layout", ["tp3", "dp2 of 2, ep4", "auto, groups of 2, overlap"])
@pytest.mark.parametrize(("dtype", "backend"), [("bfloat16", "auto"), ("float16", "triton")])
def test_the_torch_executor_splits_in_16_bits(clearly_routed, layout, dtype, backend):
    folder = clearly_routed
    options = {"executor": "torch", "dtype": dtype, "attention_backend": backend}
    exact = one_rank(folder, executor="torch", dtype="float32")

    with Driver(folder, **options, **LAYOUTS[layout], cuda_graph_max_bs=2) as driver:
        errors = np.abs(driver.score(TOKENS)[0] - exact)

    assert errors.mean() < 2 * np.abs(one_rank(folder, **options) - exact).mean()


@pytest.mark.parametrize("model", ["dense", "mla"])
def test_splitting_an_fp8_cache_changes_less_than_its_format_does(written, model):
    folder, fp8 = written(model, "bf16"), {"kv_cache_dtype": "fp8_e4m3"}

    with Driver(folder, tp_size=2, **fp8) as driver:
        errors = np.abs(driver.score(TOKENS)[0] - one_rank(folder, **fp8))

    assert errors.mean() < np.abs(one_rank(folder, **fp8) - one_rank(folder)).mean()


def test_both_dispatch_modes_and_overlap_give_the_same_bits(written):
    def answers(**options):
        with Driver(written("mla", "bf16"), **LAYOUTS["normal"] | options) as driver:
            return driver.run(*requests(9)), driver.comm_stats

    normal, plain = answers()
    quick, capped = answers(
        deepep_mode="low_latency", deepep_max_dispatch_tokens=5, enable_two_batch_overlap=True
    )
    mixed, chosen = answers(deepep_mode="auto", deepep_max_dispatch_tokens=5)

    assert normal == quick == mixed
    assert (plain.low_latency_passes, capped.normal_passes, capped.peak_rows) == (0, 0, 5)
    assert min(chosen.low_latency_passes, chosen.normal_passes) > 0
    rows = sum(len(request.prompt) + request.max_new_tokens - 1 for request in requests(9))
    assert sum(plain.expert_rows) == sum(capped.expert_rows) == rows * 2 * 4  # layers, top_k
