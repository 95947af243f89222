"""DeepSeek-V4, with each kind of layer, and an indexer whose choices no rounding can tip.

The indexer is built as those in `sparse` are. Its compressor takes one token of the group before.
"""

import math
import re

import torch
from safetensors.torch import save_file

from tests.support.families.small_model import YARN, Filled, SmallModel
from tests.support.families.sparse import CONSTANT, SIGNS, reserve_channels

CSA, HCA = "compressed_sparse_attention", "heavily_compressed_attention"
PUBLISHED = {
    r"^model\.": "",
    "embed_tokens": "embed",
    "lm_head": "head",
    r"hc_head\.hc_": "hc_head_",
    r"(attn|ffn)_hc\.": r"hc_\1_",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn": "attn",
    r"\.mlp\.": ".ffn.",
    r"compressor\.indexer\.(scorer\.)?(?=q_b|weights)": "indexer.",
    r"compressor\.indexer": "indexer.compressor",
    r"compressor\.kv_norm": "compressor.norm",
    r"compressor\.gate_proj": "compressor.wgate",
    "position_bias": "ape",
    "sinks": "attn_sink",
    "q_a_norm": "q_norm",
    r"(q_a|q_b|kv|o_a|o_b)_proj": r"w\1",
    "e_score_correction_bias": "bias",
    "gate_proj": "w1",
    "down_proj": "w2",
    r"\.up_proj": ".w3",
}


def published_tensors(model):
    tensors = {}
    for name, tensor in model.to(torch.bfloat16).state_dict().items():
        for pattern, replacement in PUBLISHED.items():
            name = re.sub(pattern, replacement, name)
        module, _, word = name.rpartition(".")
        if not module.endswith(".experts"):
            tensors[name] = tensor
            continue
        for number, expert in enumerate(tensor):
            words = ["w2"] if word == "w2" else ["w1", "w3"]
            for own, part in zip(words, expert.chunk(len(words)), strict=True):
                tensors[f"{module}.{number}.{own}.weight"] = part.clone()
    return tensors


def save_as_published(model, folder):
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    save_file(published_tensors(model), folder / "model.safetensors", {"format": "pt"})


def choose_entries_clearly(indexer, attention, sign):
    """Head 0 prefers near entries. Head 1, through a negative weight, shuns the row's own class."""
    frequencies, dim = indexer.rotary_emb.compress_inv_freq, indexer.head_dim
    pair = dim - 2 * len(frequencies) + 2 * int((frequencies - 0.007).abs().argmin())
    attention.q_a_proj.weight[:2] = torch.eye(attention.q_a_proj.in_features)[[CONSTANT, sign]]
    attention.q_a_norm.weight[:2] = 1
    indexer.position_bias[1, :dim], indexer.position_bias[2, dim:] = 60, 30
    indexer.kv_norm.weight[:] = 1
    for half in indexer.kv_proj.weight.view(2, dim, -1):  # Four equal dims of 16 are exactly +-2.
        half[[pair, 0, 1, 2], [CONSTANT, CONSTANT, CONSTANT, sign]] = 1
    heads = indexer.q_b_proj.weight.view(-1, dim, indexer.q_b_proj.in_features)
    heads[0, [pair, pair + 1, 0], 0] = torch.tensor([math.cos(0.6), math.sin(0.6), 2])
    heads[1, 2, 1] = 4
    indexer.scorer.weights_proj.weight[:2, CONSTANT] = torch.tensor([1.0, -1.0])


def make_features_matter(model):
    reserve_channels(model.model, 0.5, unit_gain=1)
    for number, layer in enumerate(model.model.layers):
        attention, gate = layer.self_attn, layer.mlp.gate
        attention.sinks.normal_(2, 1)
        for connection in (layer.attn_hc, layer.ffn_hc):
            connection.base.normal_(0, 1)
        if layer.mlp.is_hash:
            ranking = torch.rand(len(gate.tid2eid), gate.num_experts).argsort()
            gate.tid2eid[:] = ranking[:, : gate.top_k]
            gate.tid2eid[::5, 1] = gate.tid2eid[::5, 0]  # Pruned models list some experts twice.
        if compressor := attention.compressor:
            compressor.position_bias.normal_(0, 2)
            if compressor.indexer:
                choose_entries_clearly(compressor.indexer, attention, SIGNS + number % 4)


V4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", CSA, HCA, CSA],
    "mlp_layer_types": ["hash_moe", "hash_moe", "moe", "moe"],
    "compress_rates": {CSA: 4, HCA: 32},  # so that an entry spans three pages
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "partial_rotary_factor": 0.125,
    "rope_theta": 500.0,
    "compress_rope_theta": 80.0,
    "rope_parameters": {key: value for key, value in YARN.items() if key != "rope_theta"},
    "sliding_window": 12,
    "q_lora_rank": 32,
    "o_groups": 4,
    "o_lora_rank": 32,
    "index_n_heads": 3,
    "index_head_dim": 16,
    "index_topk": 6,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "intermediate_size": 64,
    "moe_intermediate_size": 64,
    "swiglu_limit": 1.5,
}
# The sizes of DeepSeek-V4-Flash, in its publisher's spelling.
FLASH = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "vocab_size": 129280,
    "hidden_size": 4096,
    "num_hidden_layers": 43,
    "num_attention_heads": 64,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 1024,
    "o_lora_rank": 1024,
    "n_routed_experts": 256,
    "moe_intermediate_size": 2048,
    "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0],
    "rope_theta": 10000,
    "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536},
}

FAMILIES = {
    "deepseek_v4": SmallModel(
        "deepseek_v4",
        V4,
        [
            {"sliding_window": 13},
            {"index_topk": 512},
            {"index_topk": 7},
            {"hc_sinkhorn_iters": 1},
            {"swiglu_limit": 10.0},
            {"routed_scaling_factor": 1.0},
            {"rope_parameters": {"main": {"rope_theta": 80.0}}},
            {"rope_parameters": {"compress": {"rope_theta": 80.0, "rope_type": "default"}}},
            Filled("attn_sink", -30.0),
            Filled("2.attn.compressor.ape"),
            Filled("2.attn.compressor.wgate"),
            Filled("1.attn.compressor.ape"),
            Filled("indexer.compressor.ape"),
            Filled("weights_proj", 1.0),
            Filled("tid2eid", 1),
            Filled("gate.bias"),
            Filled("hc_attn_fn"),
            Filled("hc_ffn_base"),
            Filled("hc_head_scale", -8.0),
        ],
        make_features_matter,
        save=save_as_published,
        hybrid=True,
    ),
}
