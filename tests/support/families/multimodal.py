"""Whole multimodal models, with a tiny tower, whose oracle is given text alone."""

from functools import partial

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.support.families.deepseek import DEEPSEEK
from tests.support.families.small_model import ROPE, WRONG_BASE, Filled, SmallModel
from tests.support.oracle import SMALL, randomize

TOWER = {"hidden_size": 16, "intermediate_size": 16}
QWEN_TOWER = TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 96, "patch_size": 2}
QWEN_TOWER |= {"num_position_embeddings": 4, "deepstack_visual_indexes": [0]}
KIMI_TOWER = TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 2}
MROPE = ROPE | {"mrope_section": [4, 4, 4], "mrope_interleaved": True}
QWEN = {"head_dim": 24, "rope_parameters": MROPE}


def build_whole(outer, model_type, **text):
    torch.manual_seed(0)
    tied = {"tie_word_embeddings": text.get("tie_word_embeddings", False)}
    config = AutoConfig.for_model(model_type, text_config=SMALL | text | tied, **outer, **tied)
    return randomize(AutoModelForImageTextToText.from_config(config, dtype=torch.float32))


def load_whole(folder, dtype):
    return AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype)


def save_transposed(model, folder):
    """Qwen publishes each layer's experts as [expert, input, output]."""
    model.to(torch.bfloat16).save_pretrained(folder, save_original_format=False)
    tensors = load_file(folder / "model.safetensors")
    tensors |= {name: t.mT.contiguous() for name, t in tensors.items() if ".experts." in name}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def whole(model_type, outer, text, faults, **more):
    build = partial(build_whole, outer)
    return SmallModel(model_type, text, faults, build=build, load=load_whole, **more)


FAMILIES = {
    "qwen3_vl": whole(
        "qwen3_vl",
        {"vision_config": QWEN_TOWER},
        QWEN | {"tie_word_embeddings": True},
        [WRONG_BASE, Filled("q_norm", 1)],
    ),
    "qwen3_vl_moe": whole(
        "qwen3_vl_moe",
        {"vision_config": QWEN_TOWER},
        QWEN | {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 40},
        [WRONG_BASE, {"norm_topk_prob": False}, {"num_experts_per_tok": 2}],
        save=save_transposed,
    ),
    "kimi_k25": whole(
        "kimi_k25",
        {"vision_config": KIMI_TOWER, "projection_hidden_size": 16},
        DEEPSEEK | {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 2.827},
        [{"routed_scaling_factor": 1.0}, {"n_group": 4}, Filled("e_score_correction_bias")],
    ),
}
