"""How a config.json becomes a program: defaults, nested keys and refusals."""

import json

import pytest
from transformers import AutoConfig

from ferrule.models import build_program
from ferrule.text.generation import end_token_ids
from ferrule.utils.errors import StartError
from ferrule.weights.config import read_config
from tests.support.published import DEEPSEEK_V3, GEMMA_3_4B

SIZES = {"vocab_size": 64, "hidden_size": 256, "intermediate_size": 64}
SIZES |= {"num_hidden_layers": 30, "num_attention_heads": 64}
SPARSE = {"moe_intermediate_size": 8, "n_routed_experts": 64}
LEAST = {
    "LlamaForCausalLM": ("llama", {}),
    "MistralForCausalLM": ("mistral", {}),
    "MixtralForCausalLM": ("mixtral", {"num_local_experts": 8}),
    "Qwen2ForCausalLM": ("qwen2", {"use_sliding_window": True}),
    "Qwen3ForCausalLM": ("qwen3", {}),
    "Qwen3MoeForCausalLM": ("qwen3_moe", {"num_experts": 16, "moe_intermediate_size": 8}),
    "Gemma3ForCausalLM": ("gemma3_text", {}),
    "GraniteForCausalLM": ("granite", {}),
    "GraniteMoeForCausalLM": ("granitemoe", {"num_local_experts": 8}),
    "DeepseekV2ForCausalLM": ("deepseek_v2", SPARSE | {"num_experts_per_tok": 6}),
    "DeepseekV3ForCausalLM": ("deepseek_v3", SPARSE),
}


@pytest.mark.parametrize("architecture", LEAST)
def test_missing_keys_take_the_defaults_of_transformers(architecture):
    model_type, keys = LEAST[architecture]
    least = SIZES | keys | {"architectures": [architecture]}
    if model_type == "deepseek_v3":
        least["num_attention_heads"] = 128
    whole = AutoConfig.for_model(model_type, **least).to_dict()

    assert build_program(least) == build_program(whole)


def test_gemmas_nested_config(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(GEMMA_3_4B))
    config = read_config(tmp_path)
    program = build_program(config)

    assert (program.outputs["logits"].width, program.context_length) == (262208, 131072)
    assert [op.mask.size for op in program.attentions[:7]] == [1024] * 5 + [0, 1024]
    assert end_token_ids(tmp_path, config, None) == {1, 106}
    for override in ('{"sliding_window": 8}', '{"text_config": {"sliding_window": 8}}'):
        changed = build_program(read_config(tmp_path, override))
        assert (changed.attentions[0].mask.size, len(changed.attentions)) == (8, 34)


def test_end_tokens_that_only_the_nested_config_lists(tmp_path):
    nested = {"eos_token_id": None, "text_config": {"eos_token_id": [5, 99], "vocab_size": 50}}
    (tmp_path / "config.json").write_text(json.dumps(nested))

    assert end_token_ids(tmp_path, read_config(tmp_path), None) == {5}


def test_deepseek_v3_has_its_published_scale_and_context():
    program = build_program(DEEPSEEK_V3)

    assert program.attentions[0].scale == pytest.approx(0.135234, abs=1e-6)
    assert program.context_length == 163840


@pytest.mark.parametrize(
    ("architecture", "key", "value"),
    [
        ("Gemma3ForCausalLM", "final_logit_softcapping", 30.0),
        ("Gemma3ForCausalLM", "attn_logit_softcapping", 50.0),
        ("Gemma3ForCausalLM", "use_bidirectional_attention", True),
        ("Gemma3ForCausalLM", "layer_types", ["full_attention"]),
        ("Qwen2ForCausalLM", "dual_chunk_attention_config", {"chunk_size": 262144}),
        ("Qwen3ForCausalLM", "layer_types", ["linear_attention"] * 30),
        ("Qwen3MoeForCausalLM", "mlp_only_layers", 3),
        ("MistralForCausalLM", "rope_parameters", {"llama_4_scaling_beta": 0.1}),
        ("MixtralForCausalLM", "num_experts_per_tok", 9),
        ("DeepseekV3ForCausalLM", "n_group", 7),
        ("DeepseekV3ForCausalLM", "n_group", 64),
        ("DeepseekV3ForCausalLM", "topk_group", 9),
        ("DeepseekV3ForCausalLM", "num_experts_per_tok", 33),
        ("DeepseekV3ForCausalLM", "scoring_func", "tanh"),
        ("DeepseekV3ForCausalLM", "qk_rope_head_dim", 7),
        ("DeepseekV3ForCausalLM", "n_routed_experts", 2**24),
        ("LlamaForCausalLM", "head_dim", 2**24),
        ("LlamaForCausalLM", "rms_norm_eps", 10**400),
        ("LlamaForCausalLM", "rope_scaling", {"type": "linear", "factor": 1e308}),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_cannot_be_computed_is_refused_by_name(architecture, key, value):
    config = SIZES | LEAST[architecture][1] | {"architectures": [architecture], key: value}

    with pytest.raises(StartError, match=f"config.json: {key}"):
        build_program(config)
