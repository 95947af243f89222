"""Step 3.7, built from the keys that its publisher uses."""

from tests.support.families.multimodal import TOWER, whole
from tests.support.families.small_model import Filled

LAYER_TYPES = ["full_attention", "sliding_attention", "full_attention", "sliding_attention"]
# The lists go on to an MTP layer. The limits are low enough for these weights to reach them.
STEP = {
    "num_hidden_layers": 3,
    "num_nextn_predict_layers": 1,
    "head_dim": 24,
    "pad_token_id": 0,
    "layer_types": LAYER_TYPES,
    "sliding_window": 40,
    "attention_other_setting": {"num_attention_heads": 8},
    "rope_theta": [5000.0, 100.0] * 2,
    "partial_rotary_factors": [0.5, 1.0] * 2,
    "rope_scaling": {"rope_type": "llama3", "factor": 4.0, "original_max_position_embeddings": 64}
    | {"low_freq_factor": 1.0, "high_freq_factor": 32.0},
    "moe_layers_enum": "1,2",
    "moe_num_experts": 8,
    "moe_top_k": 3,
    "moe_intermediate_size": 40,
    "share_expert_dim": 56,
    "moe_router_scaling_factor": 3.0,
    "swiglu_limits": [0, 0.8, 0.6, 0],
    "swiglu_limits_shared": [1.0, 0, 0.7, 0],
}
VISION = TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28}

FAMILIES = {
    "step3p7": whole(
        "step3p7",
        {"vision_config": VISION},
        STEP,
        [
            {"swiglu_limits": None},
            {"swiglu_limits_shared": None},
            {"moe_router_scaling_factor": 1.0},
            {"sliding_window": 80},
            {"rope_parameters": {"full_attention": {"factor": 1.0}}},
            {"rope_parameters": {"sliding_attention": {"partial_rotary_factor": 0.5}}},
            Filled("g_proj"),
            Filled("router_bias"),
        ],
    ),
}
