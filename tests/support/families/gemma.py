"""Gemma 3."""

from tests.support.families.small_model import ROPE, SmallModel

GEMMA = {
    "num_hidden_layers": 3,
    "head_dim": 24,
    "query_pre_attn_scalar": 40,
    "sliding_window": 40,
    "sliding_window_pattern": 2,
    "rope_parameters": {
        "sliding_attention": ROPE,
        "full_attention": {"rope_type": "linear", "rope_theta": 3000.0, "factor": 8.0},
    },
}

FAMILIES = {
    "gemma3": SmallModel(
        "gemma3_text",
        GEMMA,
        [
            {"query_pre_attn_scalar": 24},
            {"rope_scaling": {"rope_type": "default"}},
            {"rope_parameters": None, "rope_theta": 3000, "rope_local_base_freq": 500},
            {"layer_types": None, "sliding_window_pattern": 3},
        ],
    ),
}
