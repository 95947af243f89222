"""Norms across ranks and each kind of mixture give one rank's logprobs when rows travel too."""

import numpy as np
import pytest

from tests.support.judge import TOKENS, scores
from tests.support.layouts import LAYOUTS

GATHERED, DISPATCHED = "dp2 of 2, overlap", "auto, groups of 2, overlap"


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "layout", "executor"),
    [
        ("olmo3", "tp3", "torch"),
        ("olmo3", GATHERED, "native"),
        ("minimax_m2", DISPATCHED, "native"),
        ("step3p7", "dp2 of 2, ep4", "native"),
        ("step3p7", "low latency", "torch"),
        # Experts with biases; an input that the router weighs; a router with an input of its own.
        *(
            (name, layout, "native")
            for name in ("gpt_oss", "llama4_scout", "gemma4_moe")
            for layout in (GATHERED, DISPATCHED)
        ),
        ("llama4_scout", "low latency", "torch"),
        # Recurrent state, with a gated shared expert; with experts in a latent; with a shared MLP.
        *(
            (name, layout, "native")
            for name in ("qwen3_5_moe", "nemotron_3_latent", "granite_4_moe")
            for layout in ("tp3", "dp2 of 2, ep4", DISPATCHED)
        ),
        ("qwen3_5_moe", "low latency", "torch"),
        ("nemotron_3_latent", "low latency", "torch"),
    ],
)
def test_a_family_runs_in_other_layouts(saved, name, layout, executor):
    options = {"executor": executor, "dtype": "float32", "tokens": TOKENS[:60]}

    errors = scores(saved(name), **options, **LAYOUTS[layout]) - scores(saved(name), **options)

    assert np.abs(errors).mean() < (1e-4 if executor == "torch" else 0.01)
