"""Qwen2 and Qwen3."""

from tests.support.families.small_model import WRONG_BASE, YARN, Filled, SmallModel

QWEN = {"head_dim": 24, "use_sliding_window": True, "sliding_window": 40}

FAMILIES = {
    "qwen2": SmallModel(
        "qwen2",
        QWEN | {"max_window_layers": 1, "rope_parameters": YARN},
        [
            {"rope_parameters": YARN | {"attention_factor": 1.0}},
            {"layer_types": None, "max_window_layers": 0},
            {"layer_types": None, "use_sliding_window": False},
        ],
    ),
    "qwen3": SmallModel(
        "qwen3",
        QWEN | {"max_window_layers": 1, "tie_word_embeddings": True},
        [WRONG_BASE, {"layer_types": ["sliding_attention", "full_attention"]}, Filled("k_norm", 1)],
    ),
    "qwen3_moe": SmallModel(
        "qwen3_moe",
        QWEN
        | {"num_hidden_layers": 6, "decoder_sparse_step": 2, "mlp_only_layers": [3]}
        | {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 40},
        [WRONG_BASE, {"norm_topk_prob": True}, {"use_sliding_window": False}],
    ),
}
