"""Phi-3, 3.5 and 4: Llama, stored with one linear for q, k and v and one for the gate and up."""

from ferrule.models.config import Config, Family
from ferrule.models.rope import read_rope, rope_keys
from ferrule.program.builder import Builder
from ferrule.program.rules import Rope
from ferrule.program.splits import Column, KvHeads, QueryHeads, Row
from ferrule.program.values import Value


def phi3(b: Builder, c: Config) -> None:
    if c.rope.raw.get("rope_type") == "yarn":  # what some of the first configs call LongRoPE
        c.rope.raw["rope_type"] = "longrope"
    rope = read_rope(c, rope_keys(c), c.head_dim, partial=1)
    window, width = c.size("sliding_window", 0, least=0), c.size("intermediate_size")
    if window >= c.size("max_position_embeddings"):
        window = 0
    x = b.embed("model.embed_tokens", c.vocab, c.hidden)
    for layer in b.each("model.layers", c.layers):
        x += attention(layer.at("self_attn"), c, layer.norm("input_layernorm", x), rope, window)
        h, mlp = layer.norm("post_attention_layernorm", x), layer.at("mlp")
        h = mlp.gated("gate_up_proj", "gate_up_proj", h, width, Column(), c.activation)
        x += mlp.linear("down_proj", h, c.hidden, Row())
    b.logits("lm_head", b.norm("model.norm", x), c.vocab, c.tied)


def attention(b: Builder, c: Config, x: Value, rope: Rope, window: int) -> Value:
    queries = c.heads * c.head_dim, QueryHeads(c.heads, c.kv_heads)
    keys = c.kv_heads * c.head_dim, KvHeads(c.heads, c.kv_heads)
    q, k, v = b.fused("qkv_proj", x, queries, keys, keys)
    return b.linear("o_proj", b.attention(q, k, v, rope, window=window), c.hidden, Row())


PHI3 = Family(
    phi3,
    {
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
    },
    inert={
        **dict.fromkeys(["attention_bias", "lm_head_bias"], (False,)),
        **dict.fromkeys(["full_attn_mod", "interpolate_factor"], (1,)),
    },
    rope_adds_context=False,
)
