"""gpt-oss, Llama 4 and MiMo-V2-Flash."""

import json

import torch
from safetensors.torch import save_file

from tests.support import families
from tests.support.families.small_model import ROPE, WRONG_BASE, YARN, Filled, SmallModel


def large_sinks(model):
    for name, weight in model.named_parameters():
        if name.endswith("sinks"):
            weight.copy_(torch.linspace(1, 6, len(weight)))


def save_multimodal(model, folder):
    """As Meta publishes Llama 4: the text model beside a tower, and its config inside another."""
    model.to(torch.bfloat16).save_pretrained(folder)
    tensors = {f"language_model.{name}": tensor for name, tensor in model.state_dict().items()}
    tensors["vision_model.class_embedding"] = torch.ones(4)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    text = json.loads((folder / "config.json").read_text())
    del text["architectures"], text["layer_types"], text["moe_layers"]
    outer = {"architectures": ["Llama4ForConditionalGeneration"], "model_type": "llama4"}
    text |= {"no_rope_layers": []}
    (folder / "config.json").write_text(json.dumps(outer | {"text_config": text}))


def write_clearly_routed(folder, name, **changes):
    """As its namesake in this package, for routers named so and experts stored transposed."""
    model = families.family_model(name, **changes)
    experts, embedding = model.config.num_local_experts, model.model.embed_tokens.weight
    with torch.no_grad():
        ranking = torch.rand(len(embedding), experts).argsort()
        embedding[:, :experts] = torch.linspace(1, -1, experts)[ranking]
        for key, tensor in model.named_parameters():
            if key.endswith("router.weight"):
                tensor.copy_(torch.eye(*tensor.shape))
            elif key.endswith(("o_proj.weight", "down_proj.weight")):
                tensor[:experts] = 0
            elif key.endswith(("o_proj.bias", "router.bias", "down_proj", "down_proj_bias")):
                tensor[..., :experts] = 0
            elif key.endswith("post_attention_layernorm.weight"):
                tensor[:experts] = 1
    FAMILIES[name].save(model, folder)
    return folder


UNTRUNCATED = YARN | {"truncate": False, "original_max_position_embeddings": 230}
LLAMA4 = {
    "head_dim": 16,
    "num_local_experts": 4,
    "intermediate_size": 64,
    "intermediate_size_mlp": 160,
    "no_rope_layer_interval": 2,
    "attention_chunk_size": 40,
    "floor_scale": 20,
    "attn_scale": 0.4,
    "rope_parameters": ROPE,
}
MIMO_ROPES = {
    "full_attention": ROPE | {"partial_rotary_factor": 0.334},
    "sliding_attention": ROPE | {"partial_rotary_factor": 0.334, "rope_theta": 20.0},
}

FAMILIES = {
    "gpt_oss": SmallModel(
        "gpt_oss",
        {"head_dim": 16, "sliding_window": 40, "rope_parameters": UNTRUNCATED}
        | {"num_local_experts": 8, "num_experts_per_tok": 3, "intermediate_size": 96}
        | {"swiglu_limit": 1.5},
        [
            Filled("sinks", -1e4),
            Filled("gate_up_proj_bias"),
            Filled("down_proj_bias"),
            Filled("router.bias"),
            {"swiglu_limit": 100},
            {"swiglu_alpha": 1},
            {"layer_types": ["full_attention", "sliding_attention"]},
            {"rope_parameters": UNTRUNCATED | {"truncate": True}},
        ],
        large_sinks,
    ),
    "llama4_scout": SmallModel(
        "llama4_text",
        LLAMA4,
        [
            WRONG_BASE,
            {"use_qk_norm": False},
            {"attn_temperature_tuning": False},
            {"floor_scale": 100},
            {"attention_chunk_size": 41},
            {"layer_types": ["full_attention"] * 2},
            {"no_rope_layers": [1, 1]},
        ],
    ),
    "llama4_maverick": SmallModel(
        "llama4_text",
        LLAMA4 | {"interleave_moe_layer_step": 2, "use_qk_norm": False},
        [{"use_qk_norm": True}, {"no_rope_layer_interval": 4}],
        save=save_multimodal,
    ),
    "mimo_v2_flash": SmallModel(
        "mimo_v2_flash",
        {"num_hidden_layers": 3, "num_attention_heads": 8, "head_dim": 24, "v_head_dim": 16}
        | {"sliding_window": 20, "rope_parameters": MIMO_ROPES}
        | {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 40},
        [
            Filled("sink", -1e4),
            {"attention_value_scale": 1},
            {"sliding_window_size": 30},
            {"rope_parameters": {"sliding_attention": {"rope_theta": 500.0}}},
            {"rope_parameters": {"full_attention": {"partial_rotary_factor": 1.0}}},
        ],
        large_sinks,
    ),
}
