"""What is particular to some families: their layouts, spellings and defaults."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import Gemma3Config, Gemma3ForConditionalGeneration

from ferrule.utils.errors import StartError
from tests.support.families import family_model, llama, write_family
from tests.support.families.small_model import YARN
from tests.support.judge import Judge

# Those that transformers 4 wrote too.
FIRST = [*llama.FAMILIES, "qwen2", "qwen3", "qwen3_moe", "gemma3", "deepseek_v2", "deepseek_v3"]
# One tensor of the experts, as their publishers name it, and as transformers 5 does in memory.
LAYOUTS = {
    "mixtral": ("block_sparse_moe.experts.7.w3.weight", "mlp.experts.gate_up_proj"),
    "qwen3_moe": ("mlp.experts.7.up_proj.weight", "mlp.experts.gate_up_proj"),
    "granite_moe": ("block_sparse_moe.input_linear.weight", "block_sparse_moe.experts.down_proj"),
    "deepseek_v3": ("mlp.experts.7.up_proj.weight", "mlp.experts.gate_up_proj"),
}


def tensors_of(folder):
    return load_file(folder / "model.safetensors")


@pytest.mark.parametrize("name", LAYOUTS)
def test_experts_load_as_published_and_as_transformers_holds_them(saved, score, tmp_path, name):
    family_model(name).to(torch.bfloat16).save_pretrained(tmp_path, save_original_format=False)

    for folder, tensor in zip((saved(name), tmp_path), LAYOUTS[name], strict=True):
        assert f"model.layers.1.{tensor}" in tensors_of(folder)
    assert (score(tmp_path) == score(saved(name))).all()


@pytest.mark.parametrize("name", FIRST)
def test_the_spelling_of_transformers_4(saved, score, tmp_path, name):
    config = json.loads((saved(name) / "config.json").read_text())
    rope = config.pop("rope_parameters")
    if "full_attention" in rope:
        config["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        rope = rope["full_attention"]
    config["rope_theta"], kind = rope.pop("rope_theta"), rope.pop("rope_type")
    config["rope_scaling"] = None if kind == "default" else rope | {"type": kind}
    config["torch_dtype"] = config.pop("dtype")
    config.pop("layer_types", None)
    if name == "qwen3_moe":
        config |= {"num_experts": config.pop("num_local_experts"), "max_window_layers": 6}
    shutil.copy(saved(name) / "model.safetensors", tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(config))

    assert (score(tmp_path) == score(saved(name))).all()


@pytest.mark.parametrize("published", [True, False])
def test_gemma_with_a_vision_tower_is_its_text_model(saved, score, tmp_path, published):
    text = family_model("gemma3")
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 32, "patch_size": 16}
    config = Gemma3Config(text_config=text.config, vision_config=vision, mm_tokens_per_image=4)
    whole = Gemma3ForConditionalGeneration(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.to(torch.bfloat16).save_pretrained(tmp_path, save_original_format=published)

    norm = "language_model.model.norm.weight" if published else "model.language_model.norm.weight"
    assert norm in tensors_of(tmp_path)
    assert (score(tmp_path) == score(saved("gemma3"))).all()


def test_smollm3_has_no_rope_in_every_fourth_layer_unless_its_config_lists_them(saved, score):
    folder = saved("smollm3")

    assert (score(folder, no_rope_layers=None, no_rope_layer_interval=None) == score(folder)).all()
    with pytest.raises(StartError, match=r"no_rope_layers is .* 5 times 0 or 1"):
        score(folder, no_rope_layers=[1, 0])


def test_deepseek_v2_normalizes_in_place_of_scaling_as_its_publisher_does(saved, score):
    def normalize(model):
        def hook(router, inputs, outputs):
            logits, weights, chosen = outputs
            return logits, weights / weights.sum(-1, keepdim=True), chosen

        for layer in model.model.layers[1:]:
            layer.mlp.gate.register_forward_hook(hook)

    folder = saved("deepseek_v2")
    assert Judge(folder, adjust=normalize).error(score(folder, norm_topk_prob=True)) < 1


def test_deepseek_reads_mscale_alone_as_its_publisher_does(score, tmp_path):
    """transformers skips mscale when mscale_all_dim is 0, so it is told the product."""
    write_family(tmp_path, "deepseek_v3", rope_parameters=YARN | {"attention_factor": 1.1386})

    assert Judge(tmp_path).error(score(tmp_path, rope_parameters=YARN | {"mscale": 0.5})) < 1


def test_only_deepseeks_prediction_layer_may_be_left_over(saved, score, tmp_path):
    folder = saved("deepseek_v3")
    shutil.copy(folder / "config.json", tmp_path)
    extra = {"model.layers.3.eh_proj.weight": torch.zeros(96, 192)}
    save_file(tensors_of(folder) | extra, tmp_path / "model.safetensors")

    assert (score(tmp_path) == score(folder)).all()
    with pytest.raises(StartError, match=re.escape("model.layers.3.eh_proj.weight is left over")):
        score(tmp_path, num_nextn_predict_layers=0)
