"""The tables for part of a head and for LongRoPE, against transformers' own."""

import numpy as np
import pytest
from transformers import LlamaConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ferrule.models.config import Config
from ferrule.models.rope import context_length, read_rope, rope_keys
from ferrule.utils.errors import StartError

SIZES = {"vocab_size": 9, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES["max_position_embeddings"] = 4096
LONGROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.5,
    "original_max_position_embeddings": 128,
    "short_factor": [1, 1.1, 1.2, 1.3],
    "long_factor": [1, 3, 9, 27],
}


def read(rule, asked=0, partial=1.0):
    c = Config(SIZES | {"rope_parameters": rule})
    c.asked_context = asked
    return read_rope(c, rope_keys(c), c.head_dim, partial=partial), context_length(c, True)


@pytest.mark.parametrize(
    ("rule", "length", "context"),
    [
        (LONGROPE, 0, 128),
        (LONGROPE, 128, 128),
        (LONGROPE, 129, 4096),
        (LONGROPE | {"attention_factor": 1.5}, 4096, 4096),
        ({"rope_type": "proportional", "partial_rotary_factor": 0.25, "factor": 2.0}, 0, 4096),
        ({"rope_type": "linear", "partial_rotary_factor": 0.75, "factor": 1.0}, 0, 4096),
    ],
)
def test_a_table_is_the_one_that_transformers_uses_at_the_asked_length(rule, length, context):
    theirs = LlamaConfig(**SIZES, rope_parameters=rule | {"rope_theta": 1e4})
    frequencies, magnitude = ROPE_INIT_FUNCTIONS[rule["rope_type"]](theirs, seq_len=length)

    rope, limit = read(rule, length)

    np.testing.assert_allclose(rope.frequencies, frequencies, rtol=1e-6)
    assert (rope.magnitude, limit) == (pytest.approx(magnitude), context)


@pytest.mark.parametrize(
    ("rule", "partial", "message"),
    [
        (LONGROPE, None, "partial_rotary_factor is 0.5; it must be 1"),
        (LONGROPE | {"long_factor": [1, 2]}, 1, "long_factor .* must be 4 positive numbers"),
        (LONGROPE | {"short_factor": [1, 2, 0, "4"]}, 1, "short_factor .* 4 positive numbers"),
        ({"partial_rotary_factor": 2}, 1, "must be at most 1"),
        ({"partial_rotary_factor": 0.01}, 1, "leave a pair"),
        ({"partial_rotary_factor": 0.2}, 1, "an even number"),
    ],
)
def test_a_bad_rule_is_refused_by_name(rule, partial, message):
    with pytest.raises(StartError, match=message):
        read(rule, partial=partial)
