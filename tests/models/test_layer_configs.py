"""Gemma 4 and DeciLM, whose layers differ in shape."""

from copy import deepcopy

import pytest

from ferrule.models import build_program
from ferrule.program.cache import cache_specs
from ferrule.utils.errors import StartError
from ferrule.weights.config import read_config
from tests.support.families.decilm import BLOCKS


def first_block(part, **keys):
    blocks = deepcopy(BLOCKS)
    blocks[0][part] |= keys
    return {"block_configs": blocks}


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("decilm", first_block("attention", window_length=64), "0.attention.window_length is 64"),
        ("decilm", first_block("ffn", replace_with_linear=True), "0.ffn.replace_with_linear is"),
        ("decilm", first_block("attention", n_heads_in_group=4), "n_heads_in_group is 4"),
        ("decilm", {"block_configs": BLOCKS[:2]}, "a list of 5 layers"),
        ("decilm", {"block_configs": [BLOCKS[1]] * 5}, "some layer has attention"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention is"),
        ("gemma4", {"per_layer_config": {"1": {"sliding_window": 9}}}, "1.sliding_window is 9"),
        ("gemma4_moe", {"num_global_key_value_heads": 4}, "num_global_key_value_heads is 4"),
        ("gemma4_small", {"num_kv_shared_layers": 5}, "num_kv_shared_layers is 5"),
        ("gemma4_small", {"vocab_size_per_layer_input": 9}, "vocab_size_per_layer_input is 9"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_layer_that_is_not_served_is_refused_by_name(saved, name, keys, message):
    with pytest.raises(StartError, match=message):
        build_program(read_config(saved(name)) | keys)


@pytest.mark.parametrize(
    ("name", "heads"), [("decilm", [2, 6, 1]), ("gemma4", [3, 1, 3, 1]), ("gemma4_small", [2] * 4)]
)
def test_only_layers_with_kv_of_their_own_have_a_cache(saved, name, heads):
    assert [spec.heads for spec in cache_specs(build_program(read_config(saved(name))))] == heads
