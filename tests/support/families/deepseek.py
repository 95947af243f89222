"""DeepSeek-V2 and V3."""

from tests.support.families.small_model import YARN, SmallModel

DEEPSEEK = {
    "num_hidden_layers": 3,
    "num_key_value_heads": 6,
    "first_k_dense_replace": 1,
    "q_lora_rank": 56,
    "kv_lora_rank": 48,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 16,
    "v_head_dim": 20,
    "n_routed_experts": 16,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 40,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
    "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.707},
}

FAMILIES = {
    "deepseek_v2": SmallModel(
        "deepseek_v2",
        DEEPSEEK | {"topk_method": "group_limited_greedy"},
        [{"topk_method": "greedy"}, {"norm_topk_prob": True}, {"topk_group": 1}],
    ),
    "deepseek_v2_lite": SmallModel(
        "deepseek_v2",
        DEEPSEEK | {"q_lora_rank": None, "attention_bias": True},
        [{"topk_method": "group_limited_greedy"}, {"rope_interleave": False}],
    ),
    "deepseek_v3": SmallModel(
        "deepseek_v3",
        DEEPSEEK | {"rms_norm_eps": 0.01},
        [
            {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0}},
            {"scoring_func": "softmax"},
            {"routed_scaling_factor": 1.0},
            {"norm_topk_prob": False},
            {"topk_group": 4},
            {"n_group": 8, "topk_group": 4},
        ],
    ),
}
