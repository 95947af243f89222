"""LFM2's configs, in the keys of Liquid AI's own training code."""

import pytest

from ferrule.models import build_program
from ferrule.program.ops import ShortConv
from ferrule.utils.errors import StartError

LFM2_350M = {
    "architectures": ["Lfm2ForCausalLM"],
    "vocab_size": 65536,
    "num_hidden_layers": 16,
    "full_attn_idxs": [2, 5, 8, 10, 12, 14],
    "block_ff_dim": 6656,
    "block_out_init_scale": 1.0,
    **dict.fromkeys(["hidden_size", "block_dim", "conv_dim", "conv_dim_out"], 1024),
    **dict.fromkeys(["num_attention_heads", "num_heads"], 16),
    **dict.fromkeys(["block_use_swiglu", "conv_use_xavier_init", "use_pos_enc"], True),
}


def test_the_smallest_model_has_its_parameters():
    program = build_program(LFM2_350M)

    assert program.parameters() == 354_483_968
    assert sum(isinstance(op, ShortConv) for op in program.ops) == 10


def test_tie_embedding_outranks_the_usual_key():
    untied = build_program(LFM2_350M | {"tie_embedding": False, "tie_word_embeddings": True})

    assert untied.parameters() == 354_483_968 + 65536 * 1024


@pytest.mark.parametrize(
    "change",
    [
        {"conv_L_cache": 1},
        {"layer_types": ["sliding_attention"] * 16},
        {"layer_types": ["conv"]},
        {"block_use_swiglu": False},
        {"use_pos_enc": False},
        {"block_ffn_dim_multiplier": 1e-9},
    ],
    ids=str,
)
def test_another_network_is_refused_by_its_key(change):
    with pytest.raises(StartError, match=next(iter(change))):
        build_program(LFM2_350M | change)
