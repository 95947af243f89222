"""A small random checkpoint of each family, written by transformers."""

from copy import deepcopy

import torch

from tests.support.oracle import random_model

ROPE = {"rope_type": "default", "rope_theta": 500.0}
YARN = ROPE | {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 32}
QWEN = {"head_dim": 24, "use_sliding_window": True, "sliding_window": 40}
GRANITE = {
    "embedding_multiplier": 6.0,
    "attention_multiplier": 0.15,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.0,
}
EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 3, "intermediate_size": 72}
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
# The model type that transformers knows it by, and its config.
FAMILIES = {
    "smollm3": (
        "smollm3",
        {"num_hidden_layers": 5, "rope_parameters": YARN}
        | {"use_sliding_window": True, "sliding_window": 40},
    ),
    "mistral": ("mistral", {"sliding_window": 40, "head_dim": 24}),
    "mixtral": ("mixtral", EXPERTS),
    "qwen2": ("qwen2", QWEN | {"max_window_layers": 1, "rope_parameters": YARN}),
    "qwen3": ("qwen3", QWEN | {"max_window_layers": 1, "tie_word_embeddings": True}),
    "qwen3_moe": (
        "qwen3_moe",
        QWEN
        | {"num_hidden_layers": 6, "decoder_sparse_step": 2, "mlp_only_layers": [3]}
        | {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 40},
    ),
    "gemma3": ("gemma3_text", GEMMA),
    "granite": ("granite", GRANITE | {"attention_bias": True, "mlp_bias": True}),
    "granite_moe": ("granitemoe", GRANITE | EXPERTS),
    "deepseek_v2": ("deepseek_v2", DEEPSEEK | {"topk_method": "group_limited_greedy"}),
    "deepseek_v2_lite": ("deepseek_v2", DEEPSEEK | {"q_lora_rank": None, "attention_bias": True}),
    "deepseek_v3": ("deepseek_v3", DEEPSEEK | {"rms_norm_eps": 0.01}),
}


def family_model(name, **changes):
    model_type, config = FAMILIES[name]
    model = random_model(model_type, **deepcopy(config | changes))
    for buffer_name, buffer in model.named_buffers():
        if buffer_name.endswith("e_score_correction_bias"):
            buffer.normal_(0, 0.1)
    return model


def write_family(folder, name, **changes):
    family_model(name, **changes).to(torch.bfloat16).save_pretrained(folder)
    return folder


def write_clearly_routed(folder, name, **changes):
    """Its routers choose by margins that rounding cannot cross, since a flip moves a logprob far.

    They read one channel for each expert, which only the embedding writes.
    """
    model = family_model(name, **changes)
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    routers = [tensor for key, tensor in tensors.items() if key.endswith("mlp.gate.weight")]
    experts, embedding = len(routers[0]), model.model.embed_tokens.weight
    with torch.no_grad():
        ranking = torch.rand(len(embedding), experts).argsort()
        embedding[:, :experts] = torch.linspace(1, -1, experts)[ranking]
        for router in routers:
            router.copy_(torch.eye(*router.shape))
        for key, tensor in tensors.items():
            if key.endswith(("o_proj.weight", "down_proj.weight", "experts.down_proj")):
                tensor[..., :experts, :] = 0
            elif key.endswith("post_attention_layernorm.weight"):
                tensor[:experts] = 1
            elif key.endswith("e_score_correction_bias"):
                tensor.zero_()
    model.to(torch.bfloat16).save_pretrained(folder)
    return folder
