"""Quantized text models inside multimodal checkpoints."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from ferrule.weights.schemes import read_scheme
from tests.support.families import FAMILIES
from tests.support.formats import write_quantized
from tests.support.judge import scores

LAYER = "model.layers.0"
NAMINGS = [LAYER, f"language_model.{LAYER}", "model.language_model.layers.0"]


@pytest.mark.parametrize("layer", NAMINGS)
@pytest.mark.parametrize("prefix", ["", "language_model."])
def test_settings_name_a_module_either_way_whatever_the_tensors_do(tmp_path, layer, prefix):
    """With no weights to look at, as in `ferrule plan`, modules have no prefix."""
    group = {"targets": ["Linear"], "weights": {"num_bits": 4}}
    packed = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    escaped = layer.replace(".", r"\.")
    for settings in [
        {"quant_algo": "NVFP4", "ignore": [f"{layer}.self_attn*"]},
        {
            "quant_algo": "MIXED_PRECISION",
            "quantized_layers": {layer + ".mlp": {"quant_algo": "FP8"}},
        },
        {"quant_method": "fp8", "modules_to_not_convert": [f"{layer}.self_attn"]},
        packed | {"config_groups": {"0": group}, "ignore": [f"re:{escaped}.self_attn"]},
    ]:
        reader = read_scheme(tmp_path, {"quantization_config": settings}).reader

        assert reader(f"{prefix}{LAYER}.mlp.up_proj"), settings
        assert not reader(f"{prefix}{LAYER}.self_attn.q_proj"), settings


@pytest.mark.parametrize("form", ["ct-w4", "modelopt-nvfp4"])
def test_kimi_in_its_published_forms_is_the_deepseek_inside_it(tmp_path, form):
    """Moonshot has its int4 settings in text_config, and NVIDIA its own in a file beside it."""
    sizes = {"q_lora_rank": 64, "kv_lora_rank": 64, "v_head_dim": 32, "moe_intermediate_size": 64}
    sizes |= {"num_hidden_layers": 2, "n_routed_experts": 8, "num_attention_heads": 6}
    text = FAMILIES["kimi_k25"].config | sizes | {"hidden_size": 192}
    folder, _ = write_quantized(tmp_path, form, "deepseek_v3", **text)
    expected = scores(folder)
    tensors = {f"language_model.{k}": v for k, v in load_file(folder / "model.safetensors").items()}
    tensors |= {f"{name}.0.weight": torch.zeros(2) for name in ("vision_tower", "mm_projector")}
    save_file({k: v.clone() for k, v in tensors.items()}, tmp_path / "wrapped")
    (tmp_path / "wrapped").replace(folder / "model.safetensors")
    config = {"architectures": ["KimiK25ForConditionalGeneration"], "vision_config": {}}
    config["text_config"] = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config))

    assert any(tensor.dtype in (torch.int32, torch.uint8) for tensor in tensors.values())
    assert (scores(folder) == expected).all()
