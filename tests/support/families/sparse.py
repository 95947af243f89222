"""DeepSeek-V3.2, GLM-5 and MiniMax-M3, with indexers whose choices no rounding can tip.

An indexer reads only channels that the embedding alone writes: a constant, and signs that put each
token in a class. A class outweighs any distance. Within it, one slow pair of RoPE ranks positions
by their distance, in steps of about five times the rounding of a bf16 key, for 300 tokens.
"""

import math

import torch
from transformers import AutoConfig, MiniMaxM3SparseForConditionalGeneration

from tests.support.families.deepseek import DEEPSEEK
from tests.support.families.small_model import RESIDUAL_WRITERS, ROPE, Filled, SmallModel
from tests.support.oracle import random_model

CONSTANT, SIGNS = 16, 17  # channels, after those that `write_clearly_routed` takes
CHANNELS = slice(CONSTANT, SIGNS + 4)


def reserve_channels(text, positive_share, unit_gain):
    embedding = text.embed_tokens.weight
    embedding[:, CHANNELS] = torch.where(torch.rand(len(embedding), 5) < positive_share, 0.5, -0.5)
    embedding[:, CONSTANT] = 0.5
    for name, weight in text.named_parameters():
        if name.endswith(RESIDUAL_WRITERS):
            weight[..., CHANNELS, :] = 0
        elif name.endswith("input_layernorm.weight"):
            weight[CHANNELS] = unit_gain
        elif ".indexer." in name:
            weight.zero_()


def slow_pair(text, interleaved):
    """Its two dims, and a query whose product with the key (1, 0) falls with their distance."""
    frequencies = text.rotary_emb.inv_freq
    pair = int((frequencies - 0.011).abs().argmin())
    phase = min(1.2, 3.1 - 180 * float(frequencies[pair]))
    dims = [2 * pair, 2 * pair + 1] if interleaved else [pair, pair + len(frequencies)]
    return dims, torch.tensor([math.cos(phase), math.sin(phase)])


def choose_tokens_clearly(model):
    """Head 0 prefers near tokens. Head 1, through a negative weight, shuns the row's own class."""
    text, dim = model.model, model.config.index_head_dim
    reserve_channels(text, 0.5, unit_gain=1)
    dims, query = slow_pair(text, model.config.model_type == "glm_moe_dsa")
    for number, layer in enumerate(text.layers):
        attention, sign = layer.self_attn, SIGNS + number % 4
        if (indexer := attention.indexer) is None:
            continue
        attention.q_a_proj.weight[:2] = torch.eye(model.config.hidden_size)[[CONSTANT, sign]]
        attention.q_a_layernorm.weight[:2] = 1
        # LayerNorm makes these two +-4, which the gain makes +-1.
        indexer.wk.weight[-2:, sign] = torch.tensor([1.0, -1.0])
        indexer.k_norm.weight[-2:] = (2 / dim) ** 0.5
        indexer.k_norm.bias[[dims[0], -3]] = 1
        heads = indexer.wq_b.weight.view(-1, dim, indexer.wq_b.in_features)
        heads[0, dims, 0], heads[0, -3, 0], heads[1, -2, 1] = query, 2, 4
        indexer.weights_proj.weight[:2, CONSTANT] = torch.tensor([1.0, -1.0])


def choose_blocks_clearly(model):
    """Each head of each layer looks for the nearest blocks that hold a rare class of its own."""
    text = model.model.language_model
    reserve_channels(text, 0.08, unit_gain=0)
    dims, query = slow_pair(text, interleaved=False)
    for number, layer in enumerate(text.layers):
        if (indexer := layer.self_attn.indexer) is None:
            continue
        first_sign = SIGNS + 2 * (number % 2)
        # Four equal dims of 16 are exactly +-2 after the norm.
        indexer.k_proj.weight[[dims[0], -3], CONSTANT] = 1
        indexer.k_proj.weight[[-2, -1], [first_sign, first_sign + 1]] = 1
        for head, weight in enumerate(indexer.q_proj.weight.view(2, 16, -1)):
            weight[dims, CONSTANT], weight[head - 2, CONSTANT] = query, 1.5


def with_a_vision_tower(model_type, **config):
    """transformers writes the publisher's tensor names only for the whole model."""
    text = random_model(model_type, **config)
    vision = {"hidden_size": 24, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "patch_size": 2}
    both = {"text_config": text.config, "vision_config": vision, "projector_hidden_size": 8}
    whole = MiniMaxM3SparseForConditionalGeneration(AutoConfig.for_model("minimax_m3_vl", **both))
    whole.model.language_model, whole.lm_head = text.model, text.lm_head
    return whole.eval()


DSA = DEEPSEEK | {"index_topk": 16, "index_n_heads": 3, "index_head_dim": 32}
GLM = DSA | {"rope_parameters": ROPE, "n_group": 1, "topk_group": 1, "num_hidden_layers": 4}
MINIMAX = {
    "num_hidden_layers": 3,
    "head_dim": 24,
    "rotary_dim": 12,
    "rope_parameters": ROPE | {"rope_theta": 300.0, "partial_rotary_factor": 0.5},
    "layer_types": ["full_attention", "indexed_attention", "indexed_attention"],
    "mlp_layer_types": ["dense", "sparse", "dense"],
    "num_local_experts": 8,
    "num_experts_per_tok": 3,
    "intermediate_size": 40,
    "dense_intermediate_size": 72,
    "shared_intermediate_size": 48,
    "swiglu_limit": 1.5,
    "index_n_heads": 2,
    "index_head_dim": 16,
    "index_block_size": 8,
    "index_topk_blocks": 4,
}

FAMILIES = {
    "deepseek_v32": SmallModel(
        "deepseek_v32",
        DSA,
        [
            {"index_topk": 512},
            {"index_topk": 17},
            {"indexer_rope_interleave": True},
            Filled("k_norm.bias"),
            Filled("weights_proj", 1.0),
        ],
        choose_tokens_clearly,
    ),
    "glm_moe_dsa": SmallModel(
        "glm_moe_dsa",
        GLM
        | {"indexer_types": ["full", "shared"] * 2, "mlp_layer_types": ["dense"] * 3 + ["sparse"]},
        [
            {"index_topk": 512},
            {"indexer_rope_interleave": False},
            {"indexer_types": ["full", "shared", "shared", "shared"]},
        ],
        choose_tokens_clearly,
    ),
    "minimax_m3": SmallModel(
        "minimax_m3_vl_text",
        MINIMAX,
        [
            {"index_topk_blocks": 64},
            {"index_topk_blocks": 5},
            {"index_block_size": 16, "index_topk_blocks": 2},
            {"index_local_blocks": 0},
            {"swiglu_limit": 7.0},
            {"routed_scaling_factor": 1.0},
        ],
        choose_blocks_clearly,
        with_a_vision_tower,
        load=lambda folder, dtype: MiniMaxM3SparseForConditionalGeneration.from_pretrained(
            folder, dtype=dtype
        ),
    ),
}
