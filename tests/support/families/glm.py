"""GLM-4.5."""

from tests.support.families.small_model import Filled, SmallModel

FAMILIES = {
    "glm4_moe": SmallModel(
        "glm4_moe",
        {"num_hidden_layers": 3, "head_dim": 24, "attention_bias": True, "use_qk_norm": True}
        | {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
        | {"routed_scaling_factor": 2.5},
        [
            {"rope_parameters": {"partial_rotary_factor": 1.0}},
            {"routed_scaling_factor": 1.0},
            {"norm_topk_prob": False},
            Filled("e_score_correction_bias"),
            Filled("shared_experts"),
            Filled("q_norm", 1),
            Filled("v_proj.bias"),
        ],
    ),
}
