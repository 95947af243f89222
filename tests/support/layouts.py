"""Layouts of ranks, and models with sizes that divide badly among them."""

DEEPEP = {"moe_a2a_backend": "deepep"}
LAYOUTS = {
    **{f"tp{ranks}": {"tp_size": ranks} for ranks in (2, 3, 4, 8)},
    "dp3": {"tp_size": 3, "dp_size": 3, "enable_dp_attention": True},
    "dp2 of 2, overlap": {"tp_size": 4, "attn_dp_size": 2, "enable_two_batch_overlap": True},
    "ep2 of 2": {"tp_size": 4, "ep_size": 2},
    "dp2 of 2, ep4": {"tp_size": 4, "attn_dp_size": 2, "ep_size": 4},
    "normal": DEEPEP | {"tp_size": 3, "attn_dp_size": 3, "deepep_mode": "normal"},
    "low latency": DEEPEP
    | {"tp_size": 2, "deepep_mode": "low_latency", "deepep_max_dispatch_tokens": 7},
    "auto, groups of 2, overlap": DEEPEP
    | {"tp_size": 4, "attn_dp_size": 2, "enable_two_batch_overlap": True}
    | {"deepep_max_dispatch_tokens": 7},
}
# Nine heads, and MLPs of two and a half FP8 blocks.
_SIZES = {"hidden_size": 288, "num_attention_heads": 9, "intermediate_size": 320}
_GROUPED = _SIZES | {"num_key_value_heads": 3, "head_dim": 32}
MODELS = {
    "dense": ("qwen2", _GROUPED),
    "moe": ("mixtral", _GROUPED),
    "mla": (
        "deepseek_v3",
        _SIZES | {"num_key_value_heads": 9, "v_head_dim": 32, "moe_intermediate_size": 288},
    ),
}
