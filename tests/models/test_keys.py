"""Each key of a config is applied, known to change nothing, or refused by name."""

import json
import random
import re
import string

import pytest

from ferrule.models import build_program, drafts
from ferrule.utils.errors import StartError
from ferrule.weights.config import read_config
from ferrule.weights.schemes import read_scheme
from tests.support.published import DEEPSEEK_V3, GEMMA_3_4B, LLAMA_8B

SMALL = LLAMA_8B | {"num_hidden_layers": 4, "max_position_embeddings": 4096}
SPARSE = {"num_local_experts": 8, "moe_intermediate_size": 8}
CONFIGS = {
    **dict.fromkeys(("Llama", "Mistral", "Qwen2", "Qwen3", "Gemma3", "Granite", "SmolLM3"), SMALL),
    **{name: SMALL | {"num_local_experts": 8} for name in ("Mixtral", "GraniteMoe")},
    "Qwen3Moe": SMALL | SPARSE,
    "DeepseekV3": DEEPSEEK_V3 | {"num_hidden_layers": 4},
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1, "high_freq_factor": 4}
BASE = {"rope_theta": 5e5}
# What `ferrule train-draft` has written since format 1.
TRAINED_DRAFT = {
    "architectures": ["LlamaForCausalLMEagle"],
    "model_type": "llama",
    "num_hidden_layers": 1,
    "hidden_size": 4096,
    "intermediate_size": 128,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "bias": True,
    "vocab_size": 128256,
    "max_position_embeddings": 4096,
    "torch_dtype": "bfloat16",
    "ferrule_format_version": 1,
}


@pytest.fixture
def load(tmp_path):
    def load(config, changes=None):
        (tmp_path / "config.json").write_text(json.dumps(config))
        config = read_config(tmp_path, json.dumps(changes or {}))
        read_scheme(tmp_path, config)
        return build_program(config)

    return load


def advice(error):
    return json.loads(re.search(r"--json-model-override-args '(.*)'", str(error))[1])


@pytest.mark.parametrize("family", CONFIGS)
@pytest.mark.parametrize("place", ["", "text_config", "rope_scaling", "quantization_config"])
def test_a_key_that_nobody_knows_is_refused_and_the_advice_works(load, family, place):
    rng = random.Random(family + place)
    key = "".join(rng.choices(string.ascii_lowercase, k=12))
    extra = {key: rng.choice([True, False, 0, 2.5, "on", [1], {"a": 1}])}
    clean = CONFIGS[family] | {"architectures": [f"{family}ForCausalLM"]}
    clean = {"quantization_config": {"quant_method": "fp8"}} | clean

    with pytest.raises(StartError, match=key) as caught:
        load(config := clean | ({place: clean.get(place, {}) | extra} if place else extra))

    assert load(config, advice(caught.value)) == load(clean)


@pytest.mark.parametrize(
    ("keys", "name"),
    [
        ({"sliding_window": 128}, "sliding_window"),
        ({"layer_types": ["sliding_attention"] * 4}, "layer_types"),
        ({"logits_scaling": 8.0}, "logits_scaling"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"is_causal": False}, "is_causal"),
        ({"hidden_act": "silu", "hidden_activation": "gelu_new"}, "hidden_act"),
        ({"rope_scaling": {"factor": 4.0}}, "rope_scaling.factor"),
        ({"rope_scaling": YARN | {"low_freq_factor": 2}}, "rope_scaling.low_freq_factor"),
        ({"rope_local_base_freq": 100}, "sliding_attention.rope_theta"),
    ],
    ids=str,
)
def test_a_known_key_that_this_family_would_drop_is_refused(load, keys, name):
    with pytest.raises(StartError, match=f"{name} is") as caught:
        load(SMALL | keys)

    load(SMALL | keys, advice(caught.value))


@pytest.mark.parametrize(
    "keys",
    [
        {"is_llama_config": True, "rope_interleaved": False, "transformers.js_config": {"a": 1}},
        {"unsloth_version": "2025.3", "unsloth_fixed": True, "_name_or_path": "x"},
        {"_attn_implementation_autoset": True, "pad_token_id": 0, "attention_dropout": 0.1},
        {"do_sample": False, "max_length": 20, "pruned_heads": {}, "is_encoder_decoder": False},
        {"sliding_window": 4096, "layer_types": ["full_attention"] * 4},
        {"sliding_window": 128, "use_sliding_window": False, "max_window_layers": 2},
        {"rope_scaling": {"type": "dynamic", "factor": 2.0}},
    ],
    ids=lambda keys: next(iter(keys)),
)
def test_what_tools_leave_in_a_config_changes_nothing(load, keys):
    assert load(SMALL | keys) == load(SMALL)


@pytest.mark.parametrize(
    ("stored", "changes", "meant"),
    [
        ({"rope_parameters": BASE}, {"rope_parameters": YARN}, BASE | YARN),
        ({"rope_parameters": BASE}, {"rope_scaling": YARN}, BASE | YARN),
        (BASE, {"rope_parameters": YARN}, BASE | YARN),
        ({"rope_parameters": BASE | YARN}, {"rope_theta": 7e4}, YARN | {"rope_theta": 7e4}),
        ({"rope_parameters": BASE | YARN}, {"rope_scaling": None}, BASE),
        (BASE | {"rope_scaling": LLAMA3}, {"rope_parameters": None}, BASE),
        (BASE | {"rope_scaling": LLAMA3}, {"rope_parameters": YARN}, BASE | YARN),
        (BASE | {"rope_scaling": LLAMA3}, {"rope_parameters": {"rope_type": "default"}}, BASE),
        (
            BASE | {"rope_scaling": YARN},
            {"rope_parameters": {"rope_theta": 7e4}},
            YARN | {"rope_theta": 7e4},
        ),
        (
            {"rope_parameters": BASE | YARN},
            {"rope_scaling": {"factor": 2.0}},
            BASE | YARN | {"factor": 2.0},
        ),
        (
            {"rope_parameters": BASE | LLAMA3},
            {"rope_scaling": {"type": "yarn"}, "rope_theta": 7e4},
            YARN | {"rope_theta": 7e4},
        ),
    ],
)
def test_a_rope_override_wins_in_any_spelling_and_keeps_the_rest(load, stored, changes, meant):
    assert load(SMALL | stored, changes) == load(SMALL | {"rope_parameters": meant})


def test_a_rope_override_reaches_the_layers_of_gemma_that_it_names(load):
    def gemma(overall, local):
        ropes = {"full_attention": overall, "sliding_attention": local}
        return (
            SMALL
            | {"architectures": ["Gemma3ForCausalLM"], "num_hidden_layers": 6}
            | {"rope_parameters": ropes}
        )

    stored, local = gemma(BASE | YARN, {"rope_theta": 50}), {"rope_theta": 70}

    assert load(stored, {"rope_scaling": None}) == load(gemma(BASE, {"rope_theta": 50}))
    assert load(stored, {"rope_local_base_freq": 70}) == load(gemma(BASE | YARN, local))
    changes = {"rope_parameters": {"sliding_attention": local}}
    assert load(stored, changes) == load(gemma(BASE | YARN, local))


def test_yarns_attn_factor_multiplies_its_magnitude(load):
    def magnitude(**keys):
        ops = load(SMALL | {"rope_scaling": YARN | keys}).ops
        return next(op.rope.magnitude for op in ops if hasattr(op, "rope"))

    assert magnitude(attn_factor=0.5) == magnitude() / 2


def test_a_trained_length_beside_the_rope_counts_until_an_override_names_one(load):
    stored = SMALL | {"rope_scaling": YARN, "original_max_position_embeddings": 2048}

    assert load(stored).context_length == 4 * 2048
    assert load(stored, {"rope_scaling": YARN}).context_length == 4 * 4096


def test_an_override_wins_over_another_spelling_of_its_key(load):
    assert load(SMALL | {"dtype": "bfloat16"}, {"torch_dtype": "float16"}).dtype == "float16"
    assert (
        load(
            SMALL | SPARSE | {"architectures": ["Qwen3MoeForCausalLM"]}, {"num_experts": 16}
        ).experts
        == 16
    )


def test_text_config_decides_the_network_as_in_transformers(load):
    assert load(GEMMA_3_4B | {"hidden_size": 1152}) == load(GEMMA_3_4B)


@pytest.mark.parametrize("kind", [drafts.eagle, drafts.eagle3])
def test_a_drafts_keys_are_accounted_for_too(kind):
    target = build_program(SMALL)
    copied = {"sliding_window": 512, "use_sliding_window": False, "max_window_layers": 28}
    copied |= {"eagle_config": {"use_aux_hidden_state": True, "use_mtp_layernorm": False}}

    assert kind(target, TRAINED_DRAFT | copied, True) == kind(target, TRAINED_DRAFT, True)
    for keys in ({"norm_before_residual": True}, {"eagle_config": {"norm_between": True}}):
        with pytest.raises(StartError, match=r"norm_be.* delete it from the file"):
            kind(target, TRAINED_DRAFT | keys, True)
