"""LFM2: with attention, with none, and with experts."""

import torch

from tests.support.families.small_model import ROPE, WRONG_BASE, Filled, SmallModel


def draw_expert_biases(model):
    for name, buffer in model.named_buffers():
        if name.endswith("expert_bias"):
            buffer.copy_(torch.randn_like(buffer).mul(0.2).bfloat16())


def layers(*types):
    return {"layer_types": list(types), "num_hidden_layers": len(types), "rope_parameters": ROPE}


FAMILIES = {
    "lfm2": SmallModel(
        "lfm2",
        layers("conv", "full_attention", "conv") | {"conv_bias": True, "block_multiple_of": 16},
        [WRONG_BASE, {"norm_eps": 0.01}, Filled("conv.conv.weight", 0.5), Filled("conv.conv.bias")],
        hybrid=True,
    ),
    "lfm2_conv_only": SmallModel(
        "lfm2",
        layers("conv", "conv")
        | {"conv_L_cache": 4, "block_auto_adjust_ff_dim": False}
        | {"use_cache": False},  # transformers' cache needs an attention layer
        [Filled("conv.conv.weight", 0.5)],
        hybrid=True,
    ),
    "lfm2_moe": SmallModel(
        "lfm2_moe",
        layers("conv", "conv", "full_attention")
        | {"num_dense_layers": 1, "num_experts": 8, "num_experts_per_tok": 3}
        | {"moe_intermediate_size": 40, "routed_scaling_factor": 1.5},
        [{"norm_topk_prob": False}, {"routed_scaling_factor": 1.0}, Filled("expert_bias")],
        tweak=draw_expert_biases,
        hybrid=True,
    ),
}
