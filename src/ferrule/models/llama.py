"""Llama, and the blocks that other families borrow from it."""

from ferrule.core.builder import Builder, Heads
from ferrule.core.program import Rope, Value
from ferrule.models.config import Config
from ferrule.models.rope import read_rope, rope_keys


def llama(b: Builder, c: Config) -> None:
    rope = read_rope(c, rope_keys(c), c.head_dim)
    x = b.embed("model.embed_tokens", c.vocab, c.hidden)
    for layer in b.each("model.layers", c.layers):
        x += attention(layer.at("self_attn"), c, layer.norm("input_layernorm", x), rope)
        x += gated_mlp(layer.at("mlp"), c, layer.norm("post_attention_layernorm", x))
    b.logits("lm_head", b.norm("model.norm", x), c.vocab, c.tied)


def attention(b: Builder, c: Config, x: Value, rope: Rope) -> Value:
    bias = c.flag("attention_bias")
    queries, keys = Heads(c.heads, c.head_dim), Heads(c.kv_heads, c.head_dim)
    q, k, v = b.linears(x, {"q_proj": queries, "k_proj": keys, "v_proj": keys}, bias)
    return b.linear("o_proj", b.attention(q, k, v, rope), c.hidden, bias)


def gated_mlp(b: Builder, c: Config, x: Value) -> Value:
    bias = c.flag("mlp_bias")
    inner = b.gated("gate_proj", "up_proj", x, c.size("intermediate_size"), c.activation, bias)
    return b.linear("down_proj", inner, c.hidden, bias)
