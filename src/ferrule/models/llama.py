"""Llama, and the blocks that other families borrow from it."""

from ferrule.models.config import Config, Family
from ferrule.models.rope import read_rope, rope_keys
from ferrule.program.builder import Builder
from ferrule.program.parameters import Part
from ferrule.program.rules import Rope
from ferrule.program.splits import Column, KvHeads, QueryHeads, Row
from ferrule.program.values import Value


def llama(b: Builder, c: Config) -> None:
    c.no_windows()
    rope = read_rope(c, rope_keys(c), c.head_dim)
    x = b.embed("model.embed_tokens", c.vocab, c.hidden)
    b.load_image(x)
    for layer in b.each("model.layers", c.layers):
        x += attention(layer.at("self_attn"), c, layer.norm("input_layernorm", x), rope)
        x += gated_mlp(layer.at("mlp"), c, layer.norm("post_attention_layernorm", x))
    b.logits("lm_head", b.norm("model.norm", x), c.vocab, c.tied)


def attention(
    b: Builder,
    c: Config,
    x: Value,
    rope: Rope | None,
    window: int = 0,
    scale: float | None = None,
    qk_norm: bool = False,
    qkv_bias: bool = False,
    across_heads: bool = False,  # the norms on q and k each span all heads
    bidirectional: bool = False,
) -> Value:
    bias = c.flag("attention_bias")
    q, k, v = qkv(b, x, c.heads, c.kv_heads, c.head_dim, bias=bias or qkv_bias)
    if qk_norm:
        groups = 1 if across_heads else 0
        q, k = b.norm("q_norm", q, groups=groups), b.norm("k_norm", k, groups=groups)
    mixed = b.attention(q, k, v, rope, scale, window, bidirectional=bidirectional)
    return b.linear("o_proj", mixed, c.hidden, Row(), bias and not qkv_bias)


def qkv(
    b: Builder,
    x: Value,
    heads: int,
    kv_heads: int,
    dim: int,
    value_dim: int = 0,
    *,
    bias: bool = False,
) -> list[Value]:
    return b.linears(
        x,
        Part("q_proj", heads * dim, QueryHeads(heads, kv_heads)),
        Part("k_proj", kv_heads * dim, KvHeads(heads, kv_heads)),
        Part("v_proj", kv_heads * (value_dim or dim), KvHeads(heads, kv_heads)),
        bias=bias,
    )


def gated_mlp(b: Builder, c: Config, x: Value, width: int | None = None) -> Value:
    bias, width = c.flag("mlp_bias"), width or c.size("intermediate_size")
    inner = b.gated("gate_proj", "up_proj", x, width, Column(), c.activation, bias)
    return b.linear("down_proj", inner, c.hidden, Row(), bias)


LLAMA = Family(llama)
