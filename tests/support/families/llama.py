"""Llama's closest kin: SmolLM3, Mistral and Granite."""

from tests.support.families.small_model import EXPERTS, WRONG_BASE, YARN, SmallModel

GRANITE = {
    "embedding_multiplier": 6.0,
    "attention_multiplier": 0.15,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.0,
}

FAMILIES = {
    "smollm3": SmallModel(
        "smollm3",
        {"num_hidden_layers": 5, "rope_parameters": YARN}
        | {"use_sliding_window": True, "sliding_window": 40},
        [
            {"no_rope_layers": [1] * 5},
            {"no_rope_layers": None, "no_rope_layer_interval": 2},
            {"layer_types": None, "use_sliding_window": False},
        ],
    ),
    "mistral": SmallModel(
        "mistral",
        {"sliding_window": 40, "head_dim": 24},
        [WRONG_BASE, {"sliding_window": None}, {"sliding_window": 41}],
    ),
    "mixtral": SmallModel(
        "mixtral", EXPERTS, [WRONG_BASE, {"num_experts_per_tok": 2}, {"sliding_window": 40}]
    ),
    "granite": SmallModel(
        "granite",
        GRANITE | {"attention_bias": True, "mlp_bias": True},
        [
            {"embedding_multiplier": 5},
            {"attention_multiplier": 0.25},
            {"residual_multiplier": 0.7},
            {"logits_scaling": 1.8},
        ],
    ),
    "granite_moe": SmallModel(
        "granitemoe",
        GRANITE | EXPERTS,
        [WRONG_BASE, {"num_experts_per_tok": 2}, {"residual_multiplier": 0.8}],
    ),
}
