"""Qwen3-Next, Qwen3.5, Nemotron and Granite 4: their gates, published forms and MTP layers."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from ferrule.models import build_program
from ferrule.utils.errors import StartError
from ferrule.weights.config import read_config
from tests.models.test_hybrids import FEW_TOKENS, REQUESTS, TREE, Driver
from tests.support.drafts import write_pair
from tests.support.families import FAMILIES, each_family, family_model
from tests.support.formats import write_quantized
from tests.support.judge import TOKENS, Judge, scores

EXACT = {"executor": "torch", "dtype": "float32", "tokens": TOKENS[:60]}


def no_convolution_tail(name, weight):
    if name.endswith("conv1d.weight"):
        weight[..., :-1] = 0


def no_attention_gate(name, weight):
    """The gate becomes a half everywhere."""
    if name.endswith("q_proj.weight"):
        weight.view(6, 2, -1)[:, 1] = 0
    elif name.endswith("o_proj.weight"):
        weight *= 2


def gate_in_place_of_x(name, weight):
    if name.endswith("in_proj.weight"):
        weight[:192] = weight[192:384]


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("qwen3_5", no_convolution_tail),
        ("qwen3_5", no_attention_gate),
        ("granite_4", no_convolution_tail),
        ("granite_4", gate_in_place_of_x),
    ],
)
def test_an_oracle_without_the_feature_disagrees(saved, name, change):
    @torch.no_grad()
    def adjust(model):
        for entry in model.named_parameters():
            change(*entry)

    assert Judge(saved(name), adjust=adjust).error(scores(saved(name))) > 3


@pytest.mark.parametrize("name", each_family("qwen3_5", among=["qwen3_5", "qwen3_5_moe"]))
def test_qwen_with_a_vision_tower_is_its_text_model(saved, tmp_path, name):
    text = family_model(name)
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    config = AutoConfig.for_model(
        name,
        text_config=text.config.to_dict(),
        vision_config=vision | {"out_hidden_size": 96, "num_position_embeddings": 4},
        tie_word_embeddings=text.config.tie_word_embeddings,
    )
    whole = AutoModelForImageTextToText.from_config(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    whole.to(torch.bfloat16).save_pretrained(tmp_path)
    mrope = {"rope_parameters": {"mrope_interleaved": True, "mrope_section": [2, 1, 1]}}

    assert "model.language_model.norm.weight" in load_file(tmp_path / "model.safetensors")
    assert (scores(tmp_path, mrope) == scores(saved(name))).all()


@pytest.mark.parametrize(
    ("name", "spelled"),
    [
        ("nemotron_h", {"layers_block_type": None, "hybrid_override_pattern": "M*M-"}),
        ("nemotron_h", {"time_step_limit": [0.0, 1e308], "rope_theta": 10000, "norm_eps": 1e-5}),
        ("nemotron_3", {"layers_block_type": ["mamba", "moe", "attention"]}),
        ("granite_4", {"layer_types": ["mamba", "attention"], "mamba_d_head": "auto"}),
        ("qwen3_next", {"layer_types": None, "full_attention_interval": 2}),
        ("qwen3_next", {"rope_parameters": None, "rope_theta": 500, "use_sliding_window": False}),
    ],
    ids=str,
)
def test_the_publisher_s_keys_mean_what_transformers_writes(saved, name, spelled):
    config = read_config(saved(name))

    assert build_program(config | spelled) == build_program(config)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("nemotron_h", {"time_step_limit": [0.001, 0.1]}),
        ("nemotron_h", {"hybrid_override_pattern": "M?M-", "layers_block_type": None}),
        ("nemotron_h", {"layers_block_type": [["mamba"]]}),
        ("nemotron_h", {"num_hidden_layers": 3}),
        ("nemotron_h", {"n_groups": 3}),
        ("nemotron_h", {"conv_kernel": 1}),
        ("nemotron_h", {"mlp_hidden_act": "silu"}),
        ("nemotron_h", {"sliding_window": 8}),
        ("granite_4", {"position_embedding_type": "alibi"}),
        ("granite_4", {"layer_types": ["mamba", "conv"]}),
        ("granite_4", {"normalization_function": "layernorm"}),
        ("qwen3_5", {"linear_num_key_heads": 3}),
        ("qwen3_5", {"linear_conv_kernel_dim": 1}),
        ("qwen3_5", {"linear_allow_neg_eigval": True}),
        ("qwen3_5", {"attn_output_gate": False}),
        ("qwen3_5", {"output_gate_type": "sigmoid"}),
        ("qwen3_5", {"hidden_act": "gelu"}),
    ],
    ids=str,
)
def test_a_key_that_cannot_be_applied_is_refused_by_name(saved, name, change):
    with pytest.raises(StartError, match=next(iter(change))):
        build_program(read_config(saved(name)) | change)


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("qwen3_next", "fp8-block"),
        pytest.param("qwen3_5", "modelopt-fp8", marks=pytest.mark.full),
        pytest.param("nemotron_3_latent", "modelopt-nvfp4", marks=pytest.mark.full),
        pytest.param("granite_4", "ct-fp8-channel", marks=pytest.mark.full),
    ],
)
def test_a_quantized_checkpoint_is_its_dequantized_twin(request, tmp_path, name, form):
    sizes = {"moe_intermediate_size": 64, "moe_shared_expert_intermediate_size": 64}
    config = {key: sizes.get(key, value) for key, value in FAMILIES[name].config.items()}
    folder, twin = write_quantized(tmp_path, form, FAMILIES[name].model_type, **config)
    stored, expected = load_file(folder / "model.safetensors"), scores(twin, **EXACT)

    assert any("in_proj" in key and tensor.itemsize == 1 for key, tensor in stored.items())
    assert np.abs(scores(folder, **EXACT) - expected).mean() < 1e-3
    for ranks in (1, 2) if request.node.get_closest_marker("full") else (1,):
        native = scores(folder, tokens=EXACT["tokens"], tp_size=ranks)
        assert np.median(np.abs(native - expected)) < 0.05


@pytest.mark.parametrize(
    "name", each_family("qwen3_5", among=["qwen3_5", "qwen3_next", "nemotron_3_latent"])
)
def test_a_checkpoint_s_own_mtp_layer_drafts_by_default_and_changes_no_bit(tmp_path, name):
    folder = write_pair(tmp_path, f"nextn of {name}", vocab_size=301).folder
    (tmp_path / "map.json").write_text(json.dumps(FEW_TOKENS))
    tree = TREE | {"speculative_token_map": str(tmp_path / "map.json")}
    if name == "qwen3_5":  # as published, with the layer beside the wrapped text model
        tensors = load_file(folder / "model.safetensors")
        wrapped = {
            k.replace("model.", "model.language_model."): t.clone() for k, t in tensors.items()
        }
        save_file(wrapped, folder / "model.safetensors")
    with Driver(folder) as driver:
        plain = driver.run(*REQUESTS)
    with Driver(folder, speculative_algorithm="AUTO") as driver:
        assert driver.executor.plan.hidden_width
        assert driver.run(*REQUESTS) == plain
    with Driver(folder, speculative_algorithm="NEXTN", **tree) as driver:
        first, second = driver.run(*REQUESTS), driver.run(*REQUESTS)

    assert first == second == plain
    assert all(answer.accepted > 10 for answer in first + second)
    assert second[1].cached_tokens == 32
