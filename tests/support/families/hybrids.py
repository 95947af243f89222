"""Qwen3-Next, Qwen3.5, Nemotron-H and Granite 4, with states that last for tens of tokens."""

import math
from functools import partial

import torch

from tests.support.families.small_model import EXPERTS, ROPE, Filled, SmallModel

QWEN = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "rope_parameters": ROPE | {"partial_rotary_factor": 0.25},
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 22,
    "linear_value_head_dim": 64,
}
QWEN_EXPERTS = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 40,
    "shared_expert_intermediate_size": 56,
}
NEMOTRON = {
    "head_dim": 24,
    "mamba_num_heads": 8,
    "mamba_head_dim": 32,
    "n_groups": 2,
    "ssm_state_size": 20,
    "chunk_size": 32,
}
NEMOTRON_EXPERTS = {
    "layers_block_type": ["linear_attention", "moe", "full_attention"],
    "num_hidden_layers": 3,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 40,
    "moe_shared_expert_intermediate_size": 56,
    "routed_scaling_factor": 2.5,
}
GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.8,
    "logits_scaling": 2.0,
    "shared_intermediate_size": 56,
    "layer_types": ["linear_attention", "full_attention"],
    "mamba_n_heads": 4,
    "mamba_d_state": 24,
    "mamba_chunk_size": 32,
}
# No state at all, one that never fades, no step bias, and every tap of the convolution alike.
STATE_FAULTS = [
    Filled("A_log", 20),
    Filled("A_log", -20),
    Filled("dt_bias"),
    Filled("conv1d.w", 0.6),
]


def lasting(model):
    """A head forgets in about 8 to 160 tokens."""
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.copy_(torch.linspace(math.log(0.03), math.log(0.6), len(weight)))
        elif name.endswith("dt_bias"):
            weight.normal_(-1.5, 0.3)
        elif name.endswith("q_norm.weight"):
            weight.normal_(0, 0.7)


hybrid = partial(SmallModel, tweak=lasting, hybrid=True)
FAMILIES = {
    "qwen3_5": hybrid(
        "qwen3_5_text",
        QWEN | {"tie_word_embeddings": True},
        [
            *STATE_FAULTS,
            Filled("in_proj_b"),
            Filled("in_proj_a"),
            Filled("in_proj_z", 0.1),
            Filled("linear_attn.norm", 1),
            Filled("q_norm"),
            {"rope_parameters": {"partial_rotary_factor": 1.0}},
        ],
    ),
    "qwen3_5_moe": hybrid(
        "qwen3_5_moe_text",
        QWEN | QWEN_EXPERTS | {"linear_value_head_dim": 48},
        [Filled("shared_expert_gate"), {"num_experts_per_tok": 2}],
    ),
    "qwen3_next": hybrid(
        "qwen3_next",
        QWEN | QWEN_EXPERTS | {"mlp_only_layers": [1], "linear_value_head_dim": 12},
        [Filled("in_proj_ba"), {"norm_topk_prob": False}],
    ),
    "nemotron_h": hybrid(
        "nemotron_h",
        NEMOTRON
        | {"layers_block_type": ["linear_attention", "full_attention", "linear_attention", "mlp"]}
        | {"num_hidden_layers": 4, "use_bias": True, "mlp_bias": True},
        [*STATE_FAULTS, Filled("mixer.D"), Filled("conv1d.bias"), {"layer_norm_epsilon": 0.2}],
    ),
    "nemotron_3": hybrid(
        "nemotron_h",
        NEMOTRON | NEMOTRON_EXPERTS,
        [{"routed_scaling_factor": 1.0}, Filled("e_score_correction_bias")],
    ),
    "nemotron_3_latent": hybrid(
        "nemotron_h",
        NEMOTRON | NEMOTRON_EXPERTS | {"moe_latent_size": 48},
        [{"norm_topk_prob": False}, Filled("shared_experts")],
    ),
    "granite_4": hybrid(
        "granitemoehybrid",
        GRANITE | {"num_local_experts": 0, "position_embedding_type": "rope"},
        [{"position_embedding_type": "nope"}, Filled("mamba.D"), Filled("A_log", 20)],
    ),
    "granite_4_moe": hybrid(
        "granitemoehybrid",
        GRANITE | EXPERTS | {"position_embedding_type": "nope"},
        [{"position_embedding_type": "rope"}, Filled("shared_mlp"), {"residual_multiplier": 0.6}],
    ),
}
