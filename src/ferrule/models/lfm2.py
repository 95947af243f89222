"""LFM2, with gated short convolutions in place of most attention; and its MoE."""

from collections.abc import Callable

from ferrule.models import inert
from ferrule.models.config import LARGEST_COUNT, LARGEST_SIZE, Config, Family
from ferrule.models.llama import qkv
from ferrule.models.mistral import EXPERTS, top_k
from ferrule.models.rope import read_rope, rope_keys
from ferrule.program.builder import Builder
from ferrule.program.rules import Rope, Routing
from ferrule.program.splits import Column, QueryHeads, Row
from ferrule.program.values import Value
from ferrule.weights.unapplied import Inert, any_value

MOST_TAPS = 16


def lfm2(b: Builder, c: Config, feed_forward: Callable[[Builder, int, Value], Value]) -> None:
    rope, eps = read_rope(c, rope_keys(c, theta=1e6), c.head_dim), c.number("norm_eps")
    attends = attention_layers(c)
    x = b.embed("model.embed_tokens", c.vocab, c.hidden)
    for index, layer in enumerate(b.each("model.layers", c.layers)):
        h = layer.norm("operator_norm", x, eps)
        if attends[index]:
            x += attention(layer.at("self_attn"), c, h, rope, eps)
        else:
            x += gated_conv(layer.at("conv"), c, h)
        x += feed_forward(layer.at("feed_forward"), index, layer.norm("ffn_norm", x, eps))
    tied = c.flag("tie_embedding", c.tied)
    b.logits("lm_head", b.norm("model.embedding_norm", x, eps), c.vocab, tied)


def gated_conv(b: Builder, c: Config, x: Value) -> Value:
    """C * conv(B * x). Channels are independent, so ranks take them a head's worth at a time."""
    if c.hidden % c.heads:
        c.refuse("num_attention_heads", f"a divisor of hidden_size, {c.hidden}")
    bias, piece = c.flag("conv_bias"), (c.hidden, QueryHeads(c.heads, c.heads))
    kernel = c.size("conv_L_cache", 3, least=2, most=MOST_TAPS)
    input_gate, output_gate, x = b.fused("in_proj", x, piece, piece, piece, bias=bias)
    (x,) = b.short_conv("conv", b.multiply(input_gate, x), kernel=kernel, bias=bias)
    return b.linear("out_proj", b.multiply(output_gate, x), c.hidden, Row(), bias)


def attention(b: Builder, c: Config, x: Value, rope: Rope, eps: float) -> Value:
    q, k, v = qkv(b, x, c.heads, c.kv_heads, c.head_dim)
    q, k = b.norm("q_layernorm", q, eps), b.norm("k_layernorm", k, eps)
    return b.linear("out_proj", b.attention(q, k, v, rope), c.hidden, Row())


def mlp(b: Builder, c: Config, x: Value, width: int) -> Value:
    return b.linear("w2", b.gated("w1", "w3", x, width, Column(), "silu"), c.hidden, Row())


def mixture(b: Builder, c: Config, x: Value) -> Value:
    experts = c.size("num_experts", most=LARGEST_COUNT)
    weighting = c.flag("norm_topk_prob", True), c.positive("routed_scaling_factor", 1)
    routing = Routing(top_k(c, experts), "sigmoid", *weighting)
    bias = "expert_bias" if c.flag("use_expert_bias", True) else None
    width = c.size("moe_intermediate_size")
    return b.experts(EXPERTS, x, b.router("gate", x, experts), routing, width, "silu", bias)


def attention_layers(c: Config) -> list[bool]:
    """layer_types outranks full_attn_idxs, and with neither every layer attends."""
    listed = c.items("full_attn_idxs") if "full_attn_idxs" in c.raw else range(c.layers)
    usual = [index in listed for index in range(c.layers)]
    return c.by_layer("layer_types", {"conv": False, "full_attention": True}, usual)


def dense(b: Builder, c: Config) -> None:
    width = c.size("block_ff_dim", c.size("intermediate_size", 12288))
    factor, multiple = c.positive("block_ffn_dim_multiplier", 1), c.size("block_multiple_of", 256)
    if c.flag("block_auto_adjust_ff_dim", True):  # As in Llama's own code.
        width = -(-int(factor * (2 * width // 3)) // multiple) * multiple
        if not 0 < width <= LARGEST_SIZE:
            c.refuse("block_ffn_dim_multiplier", f"one that gives a width from 1 to {LARGEST_SIZE}")
    lfm2(b, c, lambda block, _, x: mlp(block, c, x, width))


def sparse(b: Builder, c: Config) -> None:
    first, width = c.size("num_dense_layers", 2, least=0), c.size("intermediate_size", 7168)
    lfm2(b, c, lambda block, i, x: mlp(block, c, x, width) if i < first else mixture(block, c, x))


DEFAULTS = {"num_key_value_heads": 8, "max_position_embeddings": 128000, "norm_eps": 1e-5}
DEFAULTS |= {"tie_word_embeddings": True}
# The training code's names for keys that are read above, and how it drew the first weights.
INERT: Inert = {
    **any_value("block_dim conv_dim conv_dim_out num_heads block_norm_eps"),
    **any_value("*_init_scale *_use_xavier_init"),
    **dict.fromkeys(["block_use_swiglu", "use_pos_enc"], (True,)),
}
LFM2 = Family(dense, DEFAULTS, inert=INERT)
LFM2_MOE = Family(sparse, DEFAULTS | {"num_experts_per_tok": 4}, inert={**INERT, **inert.EXPERTS})
