"""The plan: what it derives, and what it refuses."""

import random

import pytest

from ferrule.config.options import settings_from
from ferrule.models import build_program
from ferrule.planning.planner import Hardware, make_plan
from ferrule.utils.errors import StartError
from tests.support.published import LLAMA_8B

GIB = 2**30
PROGRAM = build_program(LLAMA_8B)


def plan(memory_gib, tokenizer_size=None, **options):
    settings = settings_from({"model_path": "m", **options})
    return make_plan(PROGRAM, settings, Hardware(int(memory_gib * GIB)), tokenizer_size)


def test_sizes_are_those_of_the_published_model():
    made = plan(128)

    assert made.memory_bytes["weights"] == pytest.approx(2 * 8_030_261_248, rel=1e-4)
    assert made.kv.token_bytes == 128 * 1024
    assert made.context_length == 131072


def test_buffers_are_shared_between_layers():
    assert len(PROGRAM.buffers) < 12


def test_a_small_machine_gets_a_shorter_context_and_is_told_why():
    made = plan(20)

    assert 16384 < made.context_length == made.pages * 16 < 131072
    assert made.set_by["context_length"] == "the free memory"


@pytest.mark.parametrize(
    ("memory_gib", "options", "advice"),
    [
        (12, {}, "smaller model"),
        (20, {"context_length": 100_000}, r"use --context-length \d+"),
        (20, {"chunked_prefill_size": 65536}, "lower --chunked-prefill-size"),
        (20, {"mem_fraction_static": 0.5}, "raise --mem-fraction-static"),
        (20, {"max_total_tokens": 15}, "at least one page"),
        (999, {"context_length": 200_000}, "past the model's 131072"),
        (64, {"memory_pool_size": "600M"}, "has 600 MB, .* 131,072 tokens. Raise --memory-pool"),
    ],
)
def test_a_refusal_names_the_change_that_would_fit(memory_gib, options, advice):
    with pytest.raises(StartError, match=advice):
        plan(memory_gib, **options)


def test_a_memory_pool_bounds_the_figures_and_leaves_room_to_grow():
    made = plan(64, memory_pool_size="600M", context_length=2048)

    assert 590e6 < made.memory_bytes["kv"] <= 600e6
    assert made.usable_pages * made.kv.page_bytes == made.memory_bytes["kv"]
    assert made.set_by["pages"] == "--memory-pool-size"
    assert made.pages_within(6 * 10**9) > 9 * made.usable_pages


def test_copies_and_groups_divide_a_memory_pool():
    one, four = (
        plan(64, memory_pool_size="2G", context_length=2048, **options)
        for options in ({}, {"dp_size": 2, "tp_size": 2, "attn_dp_size": 2})
    )

    assert four.usable_pages == one.usable_pages // 4


def test_any_plan_fits_its_memory_and_one_whole_sequence():
    rng, made = random.Random(0), 0
    for _ in range(300):
        memory_gib = rng.uniform(14, 60)
        options = {
            "max_running_requests": rng.choice([None, 1, 4096]),
            "chunked_prefill_size": rng.choice([None, -1, 1, 8192]),
            "max_total_tokens": rng.choice([None, 16, 1000, 10**9]),
            "context_length": rng.choice([None, 1, 17, 100_000]),
            "mem_fraction_static": rng.choice([None, 0.6, 1]),
        }
        try:
            p = plan(memory_gib, **options)
        except StartError:
            continue
        made += 1
        assert sum(p.memory_bytes.values()) <= memory_gib * GIB, options
        assert p.pages >= p.pages_per_sequence >= 1, options
        assert p.max_batch_tokens > p.max_running_requests <= p.logit_rows, options
    assert made > 150
