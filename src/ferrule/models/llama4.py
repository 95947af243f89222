"""Llama 4's text model: chunked layers with RoPE, global ones without, and one expert a token."""

from dataclasses import replace

from ferrule.models import inert
from ferrule.models.config import LARGEST_COUNT, Config, Family
from ferrule.models.llama import gated_mlp, qkv
from ferrule.models.rope import read_rope, rope_keys
from ferrule.models.smollm3 import rope_layers
from ferrule.program.builder import Builder, ExpertNames
from ferrule.program.rules import Rope, Routing, TemperatureTuning
from ferrule.program.splits import Row
from ferrule.program.values import Value
from ferrule.weights.unapplied import any_value

ROUTING = Routing(1, "sigmoid", normalize=False, weighs_input=True)


def llama4(b: Builder, c: Config) -> None:
    rope = read_rope(c, rope_keys(c, 5e5), c.head_dim, interleaved=True)
    rotates, sparse = rope_layers(c), _moe_layers(c)
    chunks, tuning = _chunks(c, rotates), _tuning(c)
    x = b.embed("model.embed_tokens", c.vocab, c.hidden)
    for index, layer in enumerate(b.each("model.layers", c.layers)):
        h, block = layer.norm("input_layernorm", x), layer.at("self_attn")
        x += attention(block, c, h, rope if rotates[index] else None, chunks[index], tuning)
        h, block = layer.norm("post_attention_layernorm", x), layer.at("feed_forward")
        if index in sparse:
            x += mixture(block, c, h)
        else:
            x += gated_mlp(block, c, h, c.size("intermediate_size_mlp"))
    b.logits("lm_head", b.norm("model.norm", x), c.vocab, c.tied)


def attention(
    b: Builder, c: Config, x: Value, rope: Rope | None, chunk: int, tuning: TemperatureTuning | None
) -> Value:
    bias = c.flag("attention_bias")
    q, k, v = qkv(b, x, c.heads, c.kv_heads, c.head_dim, bias=bias)
    if c.flag("use_qk_norm") and rope:
        # The model norms after it rotates, which is the same but for RoPE's magnitude.
        q, k, rope = b.norm(None, q), b.norm(None, k), replace(rope, magnitude=1.0)
    mixed = b.attention(q, k, v, rope, chunk=chunk, tuning=None if rope else tuning)
    return b.linear("o_proj", mixed, c.hidden, Row(), bias)


def mixture(b: Builder, c: Config, x: Value) -> Value:
    experts, width = c.size("num_local_experts", most=LARGEST_COUNT), c.size("intermediate_size")
    if c.size("num_experts_per_tok") != 1:
        c.refuse("num_experts_per_tok", "1")
    shared, names = gated_mlp(b.at("shared_expert"), c, x, width), ExpertNames(transposed=True)
    logits = b.router("router", x, experts)
    return b.experts(names, x, logits, ROUTING, width, c.activation, shared=shared)


def _moe_layers(c: Config) -> list[int]:
    step = c.size("interleave_moe_layer_step", 1)
    if "moe_layers" not in c.raw:
        return list(range(step - 1, c.layers, step))
    if any(type(index) is not int for index in c.items("moe_layers")):
        c.refuse("moe_layers", "a list of layer numbers")
    return c.items("moe_layers")


def _chunks(c: Config, rotates: list[bool]) -> list[int]:
    """Each layer's chunk size, or 0. Layers with RoPE have one, unless layer_types says which."""
    size = c.size("attention_chunk_size", 0, least=0)
    kinds = {"full_attention": False} | ({"chunked_attention": True} if size else {})
    return [size * is_chunked for is_chunked in c.by_layer("layer_types", kinds, rotates)]


def _tuning(c: Config) -> TemperatureTuning | None:
    tuning = TemperatureTuning(c.number("attn_scale"), c.size("floor_scale"))
    key = "attn_temperature_tuning"
    # The first configs have a 4 where later ones have true.
    is_on = c.size(key, least=0) if type(c.get(key)) is int else c.flag(key)
    return tuning if is_on else None


LLAMA4 = Family(
    llama4,
    {
        "head_dim": 128,
        "num_key_value_heads": 8,
        "num_experts_per_tok": 1,
        "use_qk_norm": True,
        "attention_chunk_size": 8192,
        "attn_temperature_tuning": True,
        "floor_scale": 8192,
        "attn_scale": 0.1,
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 131072,
    },
    inert=inert.EXPERTS | any_value("intermediate_size_mlp for_llm_compressor"),
)
