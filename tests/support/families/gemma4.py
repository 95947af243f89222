"""Gemma 4, in the shapes of its three sizes."""

import json

import torch

from tests.support.families.multimodal import whole
from tests.support.families.small_model import ROPE, Filled, SmallModel, save_pretrained

EXPERTS = 8
GLOBAL_ROPE = {"rope_type": "proportional", "rope_theta": 3000.0, "partial_rotary_factor": 0.25}
GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 40,
    "rope_parameters": {"sliding_attention": ROPE, "full_attention": GLOBAL_ROPE},
    "final_logit_softcapping": 4.0,
    "tie_word_embeddings": True,
    "hidden_size_per_layer_input": 0,
}
LARGE = GEMMA4 | {"attention_k_eq_v": True, "num_key_value_heads": 3}
LARGE["num_global_key_value_heads"] = 1
UNIFIED_VISION = {"patch_size": 2, "mm_embed_dim": 8, "mm_posemb_size": 4, "output_proj_dims": 8}


def tweak(model):
    """Scores have no scale, so a trained model's query gains are small."""
    for name, tensor in model.state_dict().items():
        if name.endswith("q_norm.weight"):
            tensor *= 0.3
        elif name.endswith("layer_scalar"):
            tensor.uniform_(0.5, 0.9)


def tweak_experts(model):
    """A norm magnifies the experts' sum, so one tipped choice would hide every other error.

    As in `write_clearly_routed`, routers read channels that only the embedding writes.
    """
    tweak(model)
    table = model.get_input_embeddings().weight
    table[:, :EXPERTS] = torch.linspace(0.2, -0.2, EXPERTS)[
        torch.rand(len(table), EXPERTS).argsort()
    ]
    for layer in model.model.language_model.layers:
        layer.post_attention_layernorm.weight[:EXPERTS] = 0
        layer.post_feedforward_layernorm.weight[:EXPERTS] = 0
        layer.router.scale[:EXPERTS] = 30
        layer.router.proj.weight[:] = torch.eye(EXPERTS, table.shape[1])[torch.randperm(EXPERTS)]
        layer.router.per_expert_scale.uniform_(0.3, 2)


def save_as_google(model, folder):
    """With the global layers' sizes under keys of their own, and not in per_layer_config."""
    save_pretrained(model, folder)
    config = json.loads((folder / "config.json").read_text())
    own = config["text_config"].pop("per_layer_config")["1"]
    config["text_config"]["global_head_dim"] = own["head_dim"]
    config["text_config"]["num_global_key_value_heads"] = own["num_key_value_heads"]
    (folder / "config.json").write_text(json.dumps(config))


def global_rope(**changes):
    return {"rope_parameters": {"full_attention": GLOBAL_ROPE | changes}}


FAMILIES = {
    "gemma4": SmallModel(
        "gemma4_text",
        LARGE,
        [
            {"final_logit_softcapping": None},
            {"sliding_window": 41},
            global_rope(partial_rotary_factor=1.0),
            global_rope(rope_theta=300.0),
            Filled("layer_scalar", 1),
            Filled("k_norm", 1),
        ],
        tweak,
    ),
    "gemma4_moe": whole(
        "gemma4",
        {"vision_config": None, "audio_config": None},
        LARGE
        | {"enable_moe_block": True, "num_experts": EXPERTS, "top_k_experts": 3}
        | {"moe_intermediate_size": 40, "use_bidirectional_attention": "vision", "pad_token_id": 0},
        [
            {"top_k_experts": 2},
            Filled("per_expert_scale", 1),
            Filled("router.scale", 1),
            Filled("pre_feedforward_layernorm_2", 1),
        ],
        tweak=tweak_experts,
        save=save_as_google,
    ),
    "gemma4_unified": whole(
        "gemma4_unified",
        {"vision_config": UNIFIED_VISION, "audio_config": {"audio_embed_dim": 8}},
        {key: value for key, value in LARGE.items() if key != "hidden_size_per_layer_input"}
        | {"pad_token_id": 0},
        [{"sliding_window": 80}],
        tweak=tweak,
    ),
    "gemma4_small": SmallModel(
        "gemma4_text",
        GEMMA4
        | {"num_hidden_layers": 6, "layer_types": ["sliding_attention", "full_attention"] * 3}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
        | {"hidden_size_per_layer_input": 24, "vocab_size_per_layer_input": 301},
        [
            Filled("embed_tokens_per_layer"),
            Filled("per_layer_model_projection"),
            Filled("layers.4.self_attn.q_norm"),
            Filled("layers.5.self_attn.q_norm"),
        ],
        tweak,
    ),
}
